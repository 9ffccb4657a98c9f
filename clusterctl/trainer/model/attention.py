"""Attention over sequences that lie end to end, plugged into any model of transformers.

A model set to the implementation NAME takes an `attend=` argument, and calls it in every attention layer.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from clusterctl.trainer.model import cpu, cpu_attention
from clusterctl.trainer.model.packing import Layout

NAME = "clusterctl_packed"
FLASH_HEAD_SIZES = range(8, 257, 8)

# It takes a layer; queries, keys and values as [tokens, heads, head size]; the scale; and the window, which
# is how many tokens each token sees, itself included.
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float | None, int | None], Tensor]


class PackedAttention:
    """Causal attention within each sequence, and from it to its prefix. `layout` must be on the device."""

    kernels: ClassVar[set[str]] = set()  # names, for the log, of those that this process has used
    may_use_flash: ClassVar[bool] = True  # until it fails its check in kernels/flash.py

    def __init__(
        self, lengths: list[int], device: torch.device, fused: bool = True, layout: Layout | None = None
    ) -> None:
        self.lengths = lengths
        self.fused = fused
        self.layout = layout or Layout.of(lengths).to(device)
        self.bounds = self.layout.bounds
        self.longest = max(lengths)
        self.most_keys = max(own + p.length for own, p in zip(lengths, self.layout.prefixes, strict=True))
        self.calls = 0

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        self.calls += 1
        if self.fused and self.may_use_flash and _suits_flash(q, v) and (kernel := _flash_kernel()):
            self.kernels.add("FlashAttention")
            return self._flash(kernel, q, k, v, scale, window)
        if self.fused:
            self.kernels.add("torch's attention on each sequence")
        sequences = zip(q.split(self.lengths), self._seen(k), self._seen(v), strict=True)
        return torch.cat([_causal(q, k, v, scale, window) for q, k, v in sequences if len(q)])

    def _seen(self, keys: Tensor) -> Iterator[Tensor]:
        """Yields each sequence's keys or values, after those of its prefix."""
        parts = keys.split(self.lengths)
        for own, (source, shared) in zip(parts, self.layout.prefixes, strict=True):
            yield torch.cat([parts[source][:shared], own]) if shared else own

    def _flash(
        self,
        kernel: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        """Where there are more keys than queries, the kernel aligns the last query with the last key."""
        if self.layout.keys is not None:
            k = k[self.layout.keys]
            v = v[self.layout.keys]
        options = {"enable_gqa": q.shape[1] != k.shape[1]}
        if "enable_gqa" not in inspect.signature(kernel).parameters:  # torch 2.11 lacks it
            share = q.shape[1] // k.shape[1]
            options = {}
            k, v = (part.repeat_interleave(share, 1) for part in (k, v))
        return kernel(
            *(part.contiguous() for part in (q, k, v)),
            *(self.bounds, self.layout.key_bounds, self.longest, self.most_keys),
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            **options,
        )


def use(model: Any, implementation: str) -> None:
    """Sets the attention implementation of the language model. A vision or audio tower keeps its own."""
    register()
    text = model.config.get_text_config()
    parts = {key: implementation for key in model.config.sub_configs if getattr(model.config, key) is text}
    model.set_attn_implementation(parts or implementation)


def avoid_cudnn() -> None:
    """Keeps this process's attention off cuDNN, which builds a graph for each shape. Ours seldom repeat."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def has_flash(q: Tensor, v: Tensor) -> bool:
    """Whether FlashAttention can take such queries and values here."""
    return _suits_flash(q, v) and _flash_kernel() is not None


def _suits_flash(q: Tensor, v: Tensor) -> bool:
    size = q.shape[2]
    return q.is_cuda and q.dtype == torch.bfloat16 and size in FLASH_HEAD_SIZES and size == v.shape[2]


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """The queries are those of the last keys."""
    if cpu_attention.suits(q, k, window):
        return cpu_attention.causal(q, k, v, scale)
    mask = None
    before = len(k) - len(q)
    if before or (window and len(k) > window):
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(before)
        mask = mask.triu(before + 1 - window) if window else mask
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    gqa = q.shape[1] != k.shape[1]
    output = cpu.attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=gqa)
    return output[0].transpose(0, 1)


@functools.cache
def _flash_kernel() -> Callable[..., Tensor] | None:
    """Returns variable-length FlashAttention, if this torch and this GPU have it."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    complete = {"scale", "window_size"} <= inspect.signature(varlen_attn).parameters.keys()
    return varlen_attn if complete and torch.cuda.get_device_capability() >= (8, 0) else None


def _forward(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    if "attend" not in options:
        raise NotImplementedError("its layers do not pass arguments on to their attention")
    if options.get("softcap"):
        raise NotImplementedError("its attention has a soft cap")
    if options.get("s_aux") is not None:
        raise NotImplementedError("its attention has sinks")
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    output = options["attend"](layer, q, k, v, options.get("scaling"), options.get("sliding_window"))
    return output[None], None


def register() -> None:
    """Makes NAME known to transformers. That imports its models' code, which the driver does not need."""
    transformers.AttentionInterface.register(NAME, _forward)
