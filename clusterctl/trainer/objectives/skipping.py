"""Leaves episodes with no advantage out of the learners' passes, where their gradient is exactly zero."""

from collections import Counter

from torch import Tensor

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.trainer.objectives import gap
from clusterctl.trainer.rollout.batch import RolloutBatch


def is_exact(job: SamplingJob) -> bool:
    """True if skipping changes no gradient.

    A KL term, an entropy bonus and a critic learn from every token, whatever its advantage.
    """
    return not (job.algorithm.kl_coef or job.algorithm.entropy_coef or job.has_critic)


def needed_episodes(
    batch: RolloutBatch, indices: list[int], advantages: Tensor, multiple: int, checks_gap: bool
) -> list[int]:
    """Returns those of a minibatch's episodes that have an advantage, and as few others as are needed.

    The shortest others round the number up to a multiple of `multiple`, so that the learners get equal
    shares. With `checks_gap`, enough tokens of each sampler are kept to compute `rollout/gap`, since a broken
    sampler gets the same reward for every response, and would otherwise never be checked.
    """
    has_advantage = advantages[indices].any(1).tolist()
    kept = {index for index, has in zip(indices, has_advantage, strict=True) if has}
    if checks_gap:
        kept_first = sorted(indices, key=lambda index: index not in kept)
        kept |= _needed_for_the_gap(batch, kept_first)

    lacking = -len(kept) % multiple if kept else multiple
    spare = sorted(set(indices) - kept, key=lambda index: batch.episodes[index].longest_sequence)
    kept.update(spare[:lacking])
    return [index for index in indices if index in kept]


def _needed_for_the_gap(batch: RolloutBatch, indices: list[int]) -> set[int]:
    """Returns each sampler's first episodes, until they hold enough tokens of the newest weights."""
    newest = max(batch.episodes[index].sequences[-1].versions[-1] for index in indices)
    tokens: Counter[int] = Counter()
    chosen = set()
    for index in indices:
        episode = batch.episodes[index]
        if tokens[episode.sampler] >= gap.LEAST_TOKENS:
            continue
        count = episode.versions.count(newest)
        if count:
            tokens[episode.sampler] += count
            chosen.add(index)
    return chosen
