"""Measures a learner's GPU memory: how much is free, and how much a training pass needs for each token."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clusterctl.trainer.model import activations

PROBE_TOKENS = 128  # memory is measured with a pass of this many tokens, and with one of half as many


class ActivationBytes(NamedTuple):
    """The bytes of activations, for each token, that a forward pass saves for its backward pass."""

    tokens: int  # the length of the sequence that these figures are for
    in_all: float  # in the whole model
    in_mlps: float  # the part of that in its dense MLPs


def free_and_total(device: torch.device) -> tuple[int, int] | None:
    """Empties torch's cache, and returns the GPU's free and total memory in bytes, or None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()


def free_bytes(device: torch.device) -> int | None:
    """Returns the GPU's free bytes at the moment of highest use since `reset_peak`, or None on a CPU."""
    sizes = free_and_total(device)
    if not sizes:
        return None
    free_now, _ = sizes
    freed_since_peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return free_now - freed_since_peak


def reset_peak(device: torch.device) -> None:
    """Restarts torch's record of the peak GPU memory use, which `free_bytes` reads."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def saved_by(forward: Callable[[], Tensor], model: nn.Module, tokens: int) -> tuple[Tensor, ActivationBytes]:
    """Runs `forward`, and returns its output and the activation bytes for each token that autograd saved."""
    sizes: dict[int, int] = {}
    marks: list[int] = []  # the bytes so far, as each MLP begins and ends

    def count(tensor: Tensor) -> Tensor:
        owner = tensor if tensor._base is None else tensor._base
        if not isinstance(owner, nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def mark(*_: object) -> None:
        marks.append(sum(sizes.values()))

    with ExitStack() as hooks:
        for mlp in activations.dense_mlps(model):
            hooks.enter_context(mlp.register_forward_pre_hook(mark))
            hooks.enter_context(mlp.register_forward_hook(mark))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor))
        output = forward()
    in_mlps = sum(marks[1::2]) - sum(marks[::2])
    return output, ActivationBytes(tokens, sum(sizes.values()) / tokens, in_mlps / tokens)


def at_length(short: ActivationBytes, long: ActivationBytes, tokens: int) -> ActivationBytes:
    """Extrapolates the activation bytes for each token to a sequence of `tokens`, from two shorter probes.

    The bytes for each token can grow with the length, since eager attention saves a score for each pair of
    tokens.
    """
    growth = max(0.0, long.in_all - short.in_all) / max(1, long.tokens - short.tokens)
    return ActivationBytes(tokens, long.in_all + growth * max(0, tokens - long.tokens), long.in_mlps)
