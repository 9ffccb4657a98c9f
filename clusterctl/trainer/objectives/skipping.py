"""Leaves responses with no advantage out of the learners' passes, where their gradient is exactly zero."""

from collections import Counter

from torch import Tensor

from clusterctl.common.config.ppo import PpoJob
from clusterctl.trainer.objectives import gap
from clusterctl.trainer.rollout.batch import RolloutBatch


def is_exact(job: PpoJob) -> bool:
    """A KL term, an entropy bonus and a critic learn from every token, whatever its advantage."""
    return not (job.algorithm.kl_coef or job.algorithm.entropy_coef or job.has_critic)


def needed_rows(
    batch: RolloutBatch, rows: list[int], advantages: Tensor, unit: int, checks_gap: bool
) -> list[int]:
    """Returns a minibatch's rows that have an advantage, and as few others as the learners need.

    They need a multiple of `unit` rows. For `checks_gap` they need enough tokens of each sampler, since
    a broken one gets the same reward for every response.
    """
    has_advantage = advantages[rows].any(1).tolist()
    kept = {row for row, has in zip(rows, has_advantage, strict=True) if has}
    if checks_gap:
        kept |= _for_the_gap(batch, sorted(rows, key=lambda row: row not in kept))
    spare = sorted(set(rows) - kept, key=lambda row: len(batch.trajectories[row].tokens))
    kept.update(spare[: -len(kept) % unit if kept else unit])
    return [row for row in rows if row in kept]


def _for_the_gap(batch: RolloutBatch, rows: list[int]) -> set[int]:
    """Returns each sampler's first rows, up to enough tokens of the newest weights."""
    newest = max(batch.trajectories[row].versions[-1] for row in rows)
    tokens: Counter[int] = Counter()
    chosen = set()
    for row in rows:
        trajectory = batch.trajectories[row]
        if tokens[trajectory.sampler] < gap.LEAST_TOKENS and newest in trajectory.versions:
            tokens[trajectory.sampler] += trajectory.versions.count(newest)
            chosen.add(row)
    return chosen
