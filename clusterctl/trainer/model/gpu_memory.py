"""Measures a learner's GPU memory: what is free, and what a training pass keeps for each token."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clusterctl.trainer.model import activations

PROBE_TOKENS = 128  # and half as many


class Saved(NamedTuple):
    """The bytes that a pass keeps for its backward pass, for each of its tokens."""

    tokens: int
    in_all: float
    in_mlps: float


def free_and_total(device: torch.device) -> tuple[int, int] | None:
    """None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()


def free_bytes(device: torch.device) -> int | None:
    """Returns what was left at the peak since `reset_peak`, or None on a CPU."""
    sizes = free_and_total(device)
    if not sizes:
        return None
    return sizes[0] - (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def saved_by(forward: Callable[[], Tensor], model: nn.Module, tokens: int) -> tuple[Tensor, Saved]:
    """Returns the output of a forward pass, and what its layers keep."""
    sizes: dict[int, int] = {}
    marks: list[int] = []  # the bytes so far, as each MLP begins and ends

    def count(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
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
    return output, Saved(tokens, sum(sizes.values()) / tokens, in_mlps / tokens)


def at_length(short: Saved, long: Saved, tokens: int) -> Saved:
    """Extends two probes to a longer sequence. Eager attention keeps a score for each pair of tokens."""
    growth = max(0.0, long.in_all - short.in_all) / max(1, long.tokens - short.tokens)
    return Saved(tokens, long.in_all + growth * max(0, tokens - long.tokens), long.in_mlps)
