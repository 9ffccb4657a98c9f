"""Checks FlashAttention against plain attention, with packed sequences, shared prompts and windows."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model import attention
from clusterctl.trainer.model.packing import Layout, Prefix

NAME = "FlashAttention"
# Two responses share the start of the first sequence. No length is a multiple of the kernel's blocks.
LENGTHS = [531, 1, 77, 150]
PREFIXES = [Prefix(), Prefix(), Prefix(0, 300), Prefix(0, 300)]
WINDOW = 5  # so small that a token more or less changes the result beyond rounding


def check(config: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Turns FlashAttention off in this process, unless its outputs and gradients match plain attention's.

    The test uses the number and size of the attention heads in the model's `config`.
    """
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    size = size or config.hidden_size // heads
    _check(heads, kv_heads, size, dtype, device)


@functools.cache
def _check(heads: int, kv_heads: int, size: int, dtype: torch.dtype, device: torch.device) -> None:
    """Compares FlashAttention with plain attention once for these head sizes, and turns it off if wrong."""
    shapes = [(sum(LENGTHS), count, size) for count in (heads, kv_heads, kv_heads)]
    q, k, v = fast_paths.noise(shapes, dtype, device)
    if not attention.has_flash(q, v):
        return
    layout = Layout.of(LENGTHS, PREFIXES).to(device)

    def attend(fused: bool, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        kernel = attention.PackedAttention(LENGTHS, device, fused, layout)
        return [kernel(nn.Identity(), q, k, v, 2 * size**-0.5, window) for window in (None, WINDOW)]

    fast = functools.partial(attend, True)
    plain = functools.partial(attend, False)
    if not fast_paths.verify_with_gradients(NAME, fast, plain, [q, k, v]):
        attention.PackedAttention.may_use_flash = False
    attention.PackedAttention.kernels.clear()  # the log names those that the model's own passes use
