"""Copies of a model's weights in oneDNN's own layout, for as long as one batch is decoded on a CPU.

Given a plain weight, oneDNN rearranges it for each product. With few rows that takes a third of the time.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model import cpu

FEWEST_ROUNDS = 16  # that pay for the copies
SMALLEST = 1 << 16  # numbers in a weight
MOST_BYTES = 2 << 30


class ArrangedWeights:
    """Only weights that train are copied, since the room of their gradients is free meanwhile."""

    def __init__(self, model: Any, rows: int, rounds: int) -> None:
        self.products: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        room = MOST_BYTES if rounds >= FEWEST_ROUNDS and cpu.uses_onednn() else 0
        for layer in model.modules():
            if _suits(layer) and layer.weight.nbytes <= room and _is_sound():
                self.products[layer] = _product(layer.weight, layer.bias, rows)
                room -= layer.weight.nbytes

    def product(self, layer: nn.Module) -> Callable[[Tensor], Tensor]:
        return self.products.get(layer) or (lambda x: nn.functional.linear(x, layer.weight, layer.bias))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for layer, product in self.products.items():
            vars(layer)["forward"] = product
        try:
            yield
        finally:
            for layer in self.products:
                del vars(layer)["forward"]


def _suits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return False
    weight = layer.weight
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.requires_grad
        and weight.numel() >= SMALLEST
    )


def _product(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    arranged = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs, arranged, bias, "none", [], "")


@functools.cache
def _is_sound() -> bool:
    """The batch shrinks after the weights are arranged."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    weight, bias, batches = random(200, 328), random(200), [random(1, rows, 328) for rows in (16, 5, 1)]
    return fast_paths.verify(
        "decoding with weights in oneDNN's layout",
        lambda: [*map(_product(weight, bias, 16), batches)],
        lambda: [nn.functional.linear(batch, weight, bias) for batch in batches],
        fast_paths.ROUNDING[torch.float32],
    )
