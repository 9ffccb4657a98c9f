"""Compares the samplers' log-probs with the learners'. A large gap means that they compute other models."""

import torch
from torch import Tensor

from clusterctl.common.runfolder.records import Metrics
from clusterctl.errors import Error
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.sampling import vllm
from clusterctl.trainer.workers.roles import Workers

LEAST_TOKENS = 256  # among fewer, one that rounds badly would decide


def check(
    workers: Workers, batch: RolloutBatch, logprobs: Tensor, current: Tensor, rows: list[int]
) -> Metrics:
    """`logprobs` has the learners' for `rows`, and `current` marks the tokens that the same weights sampled.

    Each sampler is also judged alone, so that one cannot hide in the mean.
    """
    gaps = (logprobs[rows] - batch.sampled[rows]).abs()
    current = current[rows]
    if not current.any():
        return {}
    metrics = {"rollout/gap": gaps[current].mean().item()}
    enough = min(LEAST_TOKENS, int(batch.lengths[rows].sum()))  # a lag may leave only a few
    samplers = torch.tensor([batch.trajectories[row].sampler for row in rows])
    for sampler in range(workers.samplers) if workers.samplers > 1 else ():
        own = gaps[current & (samplers == sampler)[:, None]]
        if len(own):
            metrics[f"rollout/gap/{sampler}"] = own.mean().item()
        if len(own) >= enough:
            _require_small(workers, own.mean().item(), _name(workers, sampler))
    if current.sum() >= enough:
        _require_small(workers, metrics["rollout/gap"], "the sampler's log-probs")
    return metrics


def _name(workers: Workers, sampler: int) -> str:
    group = workers.engines or workers.learners
    return f"the log-probs of {group.name} {sampler} on {group.slots[sampler]}"


def _require_small(workers: Workers, gap: float, whose: str) -> None:
    limit = workers.job.algorithm.max_mismatch
    if not gap <= limit:
        switch = 'set rollout.backend = "transformers", or ' if workers.backend is vllm else ""
        raise Error(
            f"{whose} differ from the trainer's by {gap:.3g} a token, above "
            f"algorithm.max_mismatch = {limit:g}, so the two do not compute the same model; "
            f"{switch}raise the limit if this model rounds badly, and resume"
        )
