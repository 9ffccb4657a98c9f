"""Causal attention on a CPU, as products of a few fixed shapes.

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
FEWEST_QUERIES, SMALLEST_HEAD, MOST_KEYS = 24, 32, 1024  # beyond these, torch's attention is as fast


def suits(q: Tensor, k: Tensor, window: int | None) -> bool:
    """Whether `causal` is the faster way. All tensors here are [tokens, heads, head size]."""
    sized = len(q) >= FEWEST_QUERIES and q.shape[2] >= SMALLEST_HEAD and len(k) <= MOST_KEYS
    plain = q.is_cpu and q.dtype == torch.float32 and len(k) <= (window or math.inf)
    return sized and plain and cpu.uses_onednn() and _is_sound()


def causal(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """The queries are those of the last keys."""
    return _Blocked.apply(q, k, v, q.shape[2] ** -0.5 if scale is None else scale)


class _Blocked(torch.autograd.Function):
    """Keeps only its inputs. The backward pass computes the weights again."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale, blocks = scale, _Blocks(q, k, v, scale)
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
        for index, (keys, values, weights) in enumerate(blocks):
            seen = slice(keys.shape[1])
            grad_v[:, seen].add_(weights.mT @ grad[index])
            scores = torch.ops.aten._softmax_backward_data(grad[index] @ values.mT, weights, -1, q.dtype)
            grad_k[:, seen].add_(scores.mT @ blocks.queries[index])
            torch.bmm(scores, keys, out=grad_q[index])
        grad_k, grad_v = (part[:, : len(k)].transpose(0, 1) for part in (grad_k, grad_v))
        return blocks.joined(grad_q.mul_(ctx.scale)), grad_k, grad_v, None


class _Blocks:
    """Holds queries as [blocks, key heads, tokens x the heads that share one, head size]."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
        self.count = len(q)
        self.before = len(k) - len(q)
        self.heads = k.shape[1]
        self.share = q.shape[1] // k.shape[1]
        self.queries = self.split(q * scale)
        self.keys, self.values = (pad(part.transpose(0, 1), (0, 0, 0, -len(k) % BLOCK)) for part in (k, v))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields the keys and the values that each block sees, and its weights on them."""
        offset = self.before % BLOCK
        future = _future(offset, self.share)
        for index, queries in enumerate(self.queries):
            start = self.before - offset + index * BLOCK
            end = min(start + future.shape[1], self.keys.shape[1])
            keys = self.keys[:, :end].contiguous()
            scores = queries @ keys.mT
            scores[:, :, start:].add_(future[:, : end - start])
            yield keys, self.values[:, :end], scores.softmax(-1)

    def split(self, tokens: Tensor) -> Tensor:
        tokens = pad(tokens, (0, 0, 0, 0, 0, -self.count % BLOCK))
        blocks = tokens.reshape(-1, BLOCK, self.heads, self.share, tokens.shape[2])
        return blocks.transpose(1, 2).flatten(2, 3).contiguous()

    def joined(self, blocks: Tensor) -> Tensor:
        tokens = blocks.unflatten(2, (BLOCK, self.share)).transpose(1, 2)
        return tokens.reshape(-1, self.heads * self.share, blocks.shape[3])[: self.count]


@functools.lru_cache(maxsize=BLOCK)
def _future(offset: int, share: int) -> Tensor:
    """Returns the mask of a block of queries whose first is `offset` places into a block of keys."""
    mask = torch.full((BLOCK, 2 * BLOCK if offset else BLOCK), -math.inf).triu(offset + 1)
    return mask.repeat_interleave(share, 0)


@functools.cache
def _is_sound() -> bool:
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
