"""Compares the samplers' log-probs with the learners'. A large gap means that they run different models."""

import torch
from torch import Tensor

from clusterctl.common.runfolder.records import Metrics
from clusterctl.errors import Error
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.sampling import vllm
from clusterctl.trainer.workers.worker_groups import Workers

LEAST_TOKENS = 256  # to end a run; among fewer, one token that rounds badly would decide


def check(
    workers: Workers, batch: RolloutBatch, log_prob: Tensor, current: Tensor, indices: list[int]
) -> Metrics:
    """Returns the mean gap of a token as metrics, and ends the run if it is above `algorithm.max_mismatch`.

    `log_prob` has the learners' log-probs for the episodes with these indices, and `current` marks the tokens
    that the same weights sampled. Each sampler is also checked alone, so that the mean cannot hide a bad one.
    """
    gaps = (log_prob[indices] - batch.rollout_log_prob[indices]).abs()
    current = current[indices]
    if not current.any():
        return {}
    metrics = {"rollout/gap": gaps[current].mean().item()}
    enough = min(LEAST_TOKENS, batch.count_tokens(indices))  # a lag may leave only a few current tokens

    if workers.samplers > 1:
        samplers = torch.tensor([batch.episodes[index].sampler for index in indices])
        for sampler in range(workers.samplers):
            own = gaps[current & (samplers == sampler)[:, None]]
            if len(own):
                metrics[f"rollout/gap/{sampler}"] = own.mean().item()
            if len(own) >= enough:
                _require_small(workers, own.mean().item(), _describe(workers, sampler))

    if current.sum() >= enough:
        _require_small(workers, metrics["rollout/gap"], "the sampler's log-probs")
    return metrics


def _describe(workers: Workers, sampler: int) -> str:
    group = workers.engines or workers.learners
    return f"the log-probs of {group.name} {sampler} on {group.slots[sampler]}"


def _require_small(workers: Workers, gap: float, subject: str) -> None:
    limit = workers.job.sampling.algorithm.max_mismatch
    if gap <= limit:  # false for NaN
        return
    switch = 'set rollout.backend = "transformers", or ' if workers.backend is vllm else ""
    raise Error(
        f"{subject} differ from the trainer's by {gap:.3g} a token, above "
        f"algorithm.max_mismatch = {limit:g}, so the two do not compute the same model; "
        f"{switch}raise the limit if this model rounds badly, and resume"
    )
