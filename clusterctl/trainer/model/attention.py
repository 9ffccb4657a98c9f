"""Attention over packed sequences (laid end to end, with no padding), for models of transformers.

A model whose attention implementation is set to `NAME` takes an `attend=` argument, and calls that function
in every attention layer.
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

# An attention function. It takes a layer; the queries, keys and values as [tokens, heads, head size]; the
# scale; and the sliding window, which is how many tokens each token sees, itself included.
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float | None, int | None], Tensor]


class PackedAttention:
    """Computes causal attention for a pack of sequences that are laid end to end.

    Each token attends within its own sequence, and to that sequence's shared prefix if it has one. `layout`
    must be on the device. With `fused=False`, FlashAttention is not used.
    """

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
        prefixes = self.layout.prefixes
        self.most_keys = max(own + prefix.length for own, prefix in zip(lengths, prefixes, strict=True))
        self.calls = 0

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Returns one layer's attention output. All tensors are [tokens, heads, head size]."""
        self.calls += 1
        if self.fused and self.may_use_flash and _suits_flash(q, v):
            kernel = _flash_kernel()
            if kernel:
                self.kernels.add("FlashAttention")
                return self._flash(kernel, q, k, v, scale, window)

        if self.fused:
            self.kernels.add("torch's attention on each sequence")
        sequences = zip(q.split(self.lengths), self._seen(k), self._seen(v), strict=True)
        return torch.cat([_causal(q, k, v, scale, window) for q, k, v in sequences if len(q)])

    def _seen(self, keys: Tensor) -> Iterator[Tensor]:
        """Yields the keys (or values) that each packed sequence attends to: its prefix's, then its own."""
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
        """Computes attention for the whole pack with one call of variable-length FlashAttention.

        A sequence with a prefix has more keys than queries. The kernel then aligns its last query with its
        last key.
        """
        if self.layout.keys is not None:
            k = k[self.layout.keys]
            v = v[self.layout.keys]

        if "enable_gqa" in inspect.signature(kernel).parameters:
            options = {"enable_gqa": q.shape[1] != k.shape[1]}
        else:  # torch 2.11 lacks it, so each key head is repeated for its query heads
            options = {}
            queries_per_key = q.shape[1] // k.shape[1]
            k = k.repeat_interleave(queries_per_key, 1)
            v = v.repeat_interleave(queries_per_key, 1)

        return kernel(
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            self.bounds,
            self.layout.key_bounds,
            self.longest,
            self.most_keys,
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
    """Stops torch from using cuDNN for attention in this process.

    cuDNN builds a graph for each new shape, and the shapes of our batches seldom repeat.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def has_flash(q: Tensor, v: Tensor) -> bool:
    """Returns True if FlashAttention is available, and supports these queries and values."""
    return _suits_flash(q, v) and _flash_kernel() is not None


def _suits_flash(q: Tensor, v: Tensor) -> bool:
    """Returns True if the queries are bf16 on a GPU, and FlashAttention supports the head sizes."""
    size = q.shape[2]
    return q.is_cuda and q.dtype == torch.bfloat16 and size in FLASH_HEAD_SIZES and size == v.shape[2]


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Computes causal attention for one sequence. All tensors are [tokens, heads, head size].

    If there are fewer queries than keys, the queries belong to the last keys.
    """
    if cpu_attention.suits(q, k, window):
        return cpu_attention.causal(q, k, v, scale)

    mask = None
    before = len(k) - len(q)
    if before or (window and len(k) > window):
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(before)
        if window:
            mask = mask.triu(before + 1 - window)

    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    gqa = q.shape[1] != k.shape[1]
    output = cpu.attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=gqa)
    return output[0].transpose(0, 1)


@functools.cache
def _flash_kernel() -> Callable[..., Tensor] | None:
    """Returns torch's variable-length FlashAttention function, or None if this torch or GPU lacks it."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    complete = {"scale", "window_size"} <= inspect.signature(varlen_attn).parameters.keys()
    return varlen_attn if complete and torch.cuda.get_device_capability() >= (8, 0) else None


def _forward(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """The attention function that transformers calls for `NAME`. It delegates to the `attend=` argument.

    The inputs are [1, heads, tokens, head size], and the output is [1, tokens, heads, head size]. If the
    layer needs a feature that packed attention lacks, it raises NotImplementedError with the reason for the
    log.
    """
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
    """Registers packed attention with transformers, under the implementation name `NAME`.

    This is not done on import, because it loads transformers' model code, which the driver does not need.
    """
    transformers.AttentionInterface.register(NAME, _forward)
