"""Chooses the size of a pass, the recomputation and an engine's share from the GPU memory that is free."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clusterctl.config.ppo import PpoJob
from clusterctl.trainer.model.logprobs import CHUNK_LOGITS

GIB = 1 << 30
PROBE_TOKENS = 128
LOGIT_BYTES = 3 * 4 * CHUNK_LOGITS["cuda"]  # a chunk's logits, log-probs and gradient
USABLE = 0.75  # of the rest; fragmentation and the backward pass take some
LEAST_TOKENS, MOST_TOKENS = 1024, 32768  # beyond the second, a larger pass is no faster
EFFICIENT_TOKENS = 4096  # smaller passes lose more time than recomputation costs
MOST_SHARE, USUAL_SHARE, SPARE_SHARE = 0.9, 0.4, 0.1


@dataclass(frozen=True)
class PassMemory:
    """One rank's GPU memory for a training pass, in bytes."""

    room: float  # for activations
    per_token: float
    per_token_recomputed: float
    can_recompute: bool = True


class Backoff(NamedTuple):
    """How often the run has had to make its passes, and its engines, smaller."""

    passes: int = 0
    engine: int = 0


def free_bytes(device: torch.device) -> int | None:
    """Returns what is left for activations while gradients are held, or None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    gradients = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()  # a step has run
    return torch.cuda.mem_get_info()[0] - gradients


def saved_bytes(forward: Callable[[], Tensor]) -> tuple[Tensor, int]:
    """Returns the output of a forward pass, and the size of the activations that it keeps for backward."""
    sizes: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        return forward(), sum(sizes.values())


def is_left_open(job: PpoJob) -> bool:
    """Whether the job leaves the size of a pass or the recomputation to us."""
    return job.train.gradient_checkpointing is None or not (job.train.micro_tokens or job.train.micro_batch)


def choose_pass(job: PpoJob, ranks: list[PassMemory], backoff: int) -> tuple[int | None, bool]:
    """Returns `train.micro_tokens` and `train.gradient_checkpointing`. What the job sets stays."""
    train, caution = job.train, 0.5**backoff

    def fitting(recompute: bool) -> float:
        return caution * min(
            USABLE * (rank.room - LOGIT_BYTES) / (rank.per_token_recomputed if recompute else rank.per_token)
            for rank in ranks
        )

    given = train.micro_tokens or (train.micro_batch or 0) * job.length
    recompute = train.gradient_checkpointing
    if recompute is None:
        recompute = backoff > 1 or fitting(False) < max(given or EFFICIENT_TOKENS, job.length)
        recompute &= all(rank.can_recompute for rank in ranks)
    if given:
        return train.micro_tokens, recompute
    tokens = min(fitting(recompute), caution * MOST_TOKENS)
    return max(1, int(tokens // LEAST_TOKENS)) * LEAST_TOKENS, recompute


def engine_share(free: int, total: int, backoff: int) -> float:
    """Returns vLLM's `gpu_memory_utilization`. The rest is for weight syncs and the learner's growth."""
    share = (free - GIB) / total
    share = min(MOST_SHARE, max(share - SPARE_SHARE, min(share, USUAL_SHARE)))
    return max(1, math.floor(100 * share * 0.85**backoff)) / 100
