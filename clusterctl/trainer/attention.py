"""Attention over sequences that lie end to end, plugged into any model of transformers.

A model set to the implementation NAME takes an `attend=` argument, and calls it in every attention layer.
"""

import functools
import inspect
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "clusterctl_packed"


class Attend(Protocol):
    def __call__(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        """All tensors are [tokens, heads, head size]. A token sees the last `window` tokens, itself too."""


class Packed:
    """Causal attention within each sequence. It costs the sum of their squares, not the square of the sum."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        self.calls = 0

    def __call__(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        self.calls += 1
        if query.is_cuda and query.dtype == torch.bfloat16 and (kernel := _flash_kernel()):
            longest = max(self.lengths)
            return kernel(
                *(part.contiguous() for part in (query, key, value)),
                *(self.bounds, self.bounds, longest, longest),
                scale=scale,
                window_size=(window - 1 if window else -1, 0),
                enable_gqa=query.shape[1] != key.shape[1],
            )
        sequences = zip(*(part.split(self.lengths) for part in (query, key, value)), strict=True)
        return torch.cat([_causal(q, k, v, scale, window) for q, k, v in sequences])


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    mask = None
    if window and len(query) > window:
        mask = (
            torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).tril().triu(1 - window)
        )
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    output = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output[0].transpose(0, 1)


@functools.cache
def _flash_kernel() -> Callable[..., Tensor] | None:
    """FlashAttention for all sequences in one call, if this torch and this GPU have it."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    complete = {"scale", "window_size", "enable_gqa"} <= inspect.signature(varlen_attn).parameters.keys()
    return varlen_attn if complete and torch.cuda.get_device_capability() >= (8, 0) else None


def _forward(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    if "attend" not in options:
        raise NotImplementedError("its layers do not pass arguments on to their attention")
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has a soft cap or sinks")
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    output = options["attend"](
        layer, query, key, value, options.get("scaling"), options.get("sliding_window")
    )
    return output[None], None


AttentionInterface.register(NAME, _forward)
