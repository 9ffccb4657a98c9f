"""Causal attention on a CPU, computed as matrix products that have only a few different shapes.

oneDNN compiles a kernel for each shape, and torch's own attention has new shapes for each length. Here the
queries go in blocks, and the keys are padded to whole blocks, so that a few kernels serve all sequences.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model import cpu

BLOCK = 64

# Beyond these limits, torch's own attention is as fast.
FEWEST_QUERIES = 24
SMALLEST_HEAD = 32
MOST_KEYS = 1024


def suits(q: Tensor, k: Tensor, window: int | None) -> bool:
    """Returns True if this module's `causal` supports these inputs, and is faster than torch's attention.

    `q` and `k` are [tokens, heads, head size].
    """
    has_good_size = len(q) >= FEWEST_QUERIES and q.shape[2] >= SMALLEST_HEAD and len(k) <= MOST_KEYS
    is_supported = q.is_cpu and q.dtype == torch.float32 and len(k) <= (window or math.inf)
    return has_good_size and is_supported and cpu.uses_onednn() and _is_sound()


def causal(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Computes causal attention for one sequence on a CPU. All tensors are [tokens, heads, head size].

    If there are fewer queries than keys, the queries belong to the last keys.
    """
    if scale is None:
        scale = q.shape[2] ** -0.5
    return _Blocked.apply(q, k, v, scale)


class _Blocked(torch.autograd.Function):
    """Causal attention over blocks of queries, as an autograd function that saves only its inputs.

    The backward pass recomputes the attention weights.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale = scale
        blocks = _Blocks(q, k, v, scale)
        output = q.new_empty(*blocks.queries.shape[:3], v.shape[2])
        for index, (_, values, weights) in enumerate(blocks):
            torch.bmm(weights, values, out=output[index])
        return blocks.joined(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        blocks = _Blocks(q, k, v, ctx.scale)
        grad = blocks.split(grad)
        grad_q = torch.empty_like(blocks.queries)
        grad_k = torch.zeros_like(blocks.keys)
        grad_v = torch.zeros_like(blocks.values)

        softmax_backward = torch.ops.aten._softmax_backward_data
        for index, (keys, values, weights) in enumerate(blocks):
            seen = slice(keys.shape[1])
            grad_v[:, seen].add_(weights.mT @ grad[index])
            grad_scores = softmax_backward(grad[index] @ values.mT, weights, -1, q.dtype)
            grad_k[:, seen].add_(grad_scores.mT @ blocks.queries[index])
            torch.bmm(grad_scores, keys, out=grad_q[index])

        grad_k = grad_k[:, : len(k)].transpose(0, 1)
        grad_v = grad_v[:, : len(k)].transpose(0, 1)
        return blocks.joined(grad_q.mul_(ctx.scale)), grad_k, grad_v, None


class _Blocks:
    """One sequence's queries, keys and values, padded and arranged in blocks of `BLOCK` tokens.

    The queries are [blocks, key heads, BLOCK * query heads per key head, head size]. The keys and the values
    are [key heads, padded tokens, head size].
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
        self.count = len(q)
        self.before = len(k) - len(q)  # keys that come before the first query
        self.heads = k.shape[1]
        self.share = q.shape[1] // k.shape[1]  # query heads for each key head
        self.queries = self.split(q * scale)
        padding = (0, 0, 0, -len(k) % BLOCK)
        self.keys = pad(k.transpose(0, 1), padding)
        self.values = pad(v.transpose(0, 1), padding)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields, for each block of queries, the keys and values it can see and its attention weights."""
        offset = self.before % BLOCK
        future = _causal_mask(offset, self.share)
        for index, queries in enumerate(self.queries):
            start = self.before - offset + index * BLOCK
            end = min(start + future.shape[1], self.keys.shape[1])
            keys = self.keys[:, :end].contiguous()
            scores = queries @ keys.mT
            scores[:, :, start:].add_(future[:, : end - start])
            yield keys, self.values[:, :end], scores.softmax(-1)

    def split(self, tokens: Tensor) -> Tensor:
        """Pads [tokens, query heads, head size] to whole blocks, and arranges it like `self.queries`."""
        tokens = pad(tokens, (0, 0, 0, 0, 0, -self.count % BLOCK))
        blocks = tokens.reshape(-1, BLOCK, self.heads, self.share, tokens.shape[2])
        return blocks.transpose(1, 2).flatten(2, 3).contiguous()

    def joined(self, blocks: Tensor) -> Tensor:
        """Undoes `split`: turns blocks back into [tokens, query heads, head size], without the padding."""
        tokens = blocks.unflatten(2, (BLOCK, self.share)).transpose(1, 2)
        return tokens.reshape(-1, self.heads * self.share, blocks.shape[3])[: self.count]


@functools.lru_cache(maxsize=BLOCK)
def _causal_mask(offset: int, share: int) -> Tensor:
    """Returns the additive causal mask for one block of queries: -inf on future keys, and 0 elsewhere.

    The block's first query lies `offset` positions into a block of keys. Each row is repeated `share` times,
    once for each query head of a key head.
    """
    mask = torch.full((BLOCK, 2 * BLOCK if offset else BLOCK), -math.inf).triu(offset + 1)
    return mask.repeat_interleave(share, 0)


@functools.cache
def _is_sound() -> bool:
    """Checks once that blocked attention gives the same outputs and gradients as torch's attention."""

    def plain(*parts: Tensor) -> list[Tensor]:
        q, k, v = (part.transpose(0, 1) for part in parts)
        seen = torch.ones(70, 100, dtype=torch.bool).tril(30)
        return [scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(0, 1)]

    def fast(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [causal(q, k, v, None)]

    inputs = fast_paths.noise([(70, 4, 32), (100, 2, 32), (100, 2, 32)], torch.float32, torch.device("cpu"))
    # The caller may be within a checkpointed layer, which must not count these tensors as its own.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        return fast_paths.verify_with_gradients("attention in blocks", fast, plain, inputs)
