"""Speeds up decoding on a CPU by keeping copies of the linear weights in oneDNN's own memory layout.

Given an ordinary weight, oneDNN rearranges it for every matrix product. With few rows, that takes a third of
the time. The copies last for as long as one batch is decoded.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.trainer import fast_paths
from clusterctl.trainer.model import cpu

FEWEST_ROUNDS = 16  # with fewer decoding rounds, the copies cost more time than they save
SMALLEST = 1 << 16  # a weight with fewer elements is not copied
MOST_BYTES = 2 << 30  # of all copies together


class PrepackedWeights:
    """Holds copies of a model's linear weights in oneDNN's layout, for faster products on a CPU.

    Only trainable weights are copied, since the memory of their gradients is free during sampling.
    """

    def __init__(self, model: Any, rows: int, rounds: int) -> None:
        self.products: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        pays_off = rounds >= FEWEST_ROUNDS and cpu.uses_onednn()
        room = MOST_BYTES if pays_off else 0
        for layer in model.modules():
            if _suits(layer) and layer.weight.nbytes <= room and _is_sound():
                self.products[layer] = _product(layer.weight, layer.bias, rows)
                room -= layer.weight.nbytes

    def product(self, layer: nn.Module) -> Callable[[Tensor], Tensor]:
        """Returns the function that applies a linear layer, with the copy of its weight if there is one."""
        if layer in self.products:
            return self.products[layer]
        return lambda x: nn.functional.linear(x, layer.weight, layer.bias)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the model's linear layers compute with the copied weights inside the `with` block."""
        for layer, product in self.products.items():
            vars(layer)["forward"] = product
        try:
            yield
        finally:
            for layer in self.products:
                del vars(layer)["forward"]


def _suits(layer: nn.Module) -> bool:
    """Returns True for an unpatched `nn.Linear` whose weight is large, trainable, in fp32 and on the CPU."""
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
    """Copies a weight into oneDNN's layout, and returns the linear function that uses the copy.

    The layout is tuned for inputs of `rows` rows.
    """
    arranged = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs, arranged, bias, "none", [], "")


@functools.cache
def _is_sound() -> bool:
    """Checks once that products with a weight in oneDNN's layout match those of `functional.linear`.

    It also tries fewer rows than the layout was tuned for, since a batch shrinks as responses end.
    """
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    weight = random(200, 328)
    bias = random(200)
    batches = [random(1, rows, 328) for rows in (16, 5, 1)]
    return fast_paths.verify(
        "decoding with weights in oneDNN's layout",
        lambda: list(map(_product(weight, bias, 16), batches)),
        lambda: [nn.functional.linear(batch, weight, bias) for batch in batches],
        fast_paths.ROUNDING[torch.float32],
    )
