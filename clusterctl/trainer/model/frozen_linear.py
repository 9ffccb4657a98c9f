"""Linear layers that are not trained: their product under LoRA, and the kind that holds 4 bits a weight."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from clusterctl.trainer.model import nf4


def product_plus(layer: Any, inputs: Tensor, change: Tensor | None = None) -> Tensor:
    """Returns the layer's output. A `change` is added to the product before that is rounded."""
    rows = _AddThenRound.apply(None if change is None else _rows(change), _rows(inputs), layer)
    return (rows if layer.bias is None else rows + layer.bias).view(*inputs.shape[:-1], rows.shape[-1])


def _rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


class _AddThenRound(torch.autograd.Function):
    """`addmm` that reads the weight anew in each direction.

    Autograd would keep it: a view that ZeRO-3 could not free, or a matrix of 4 bits in its unpacked size.
    """

    @staticmethod
    def forward(context: Any, change: Tensor | None, rows: Tensor, layer: Any) -> Tensor:
        context.matrix = lambda: layer.weight if isinstance(layer, Conv1D) else layer.weight.T
        return rows @ context.matrix() if change is None else torch.addmm(change, rows, context.matrix())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        of_change, of_rows, _ = context.needs_input_grad
        return gradient if of_change else None, gradient @ context.matrix().T if of_rows else None, None


class Nf4Layer(nn.Module):
    """A linear layer whose `weight` is unpacked each time it is read.

    It holds the matrix as buffers of bytes, which DeepSpeed neither casts nor sends to other ranks.
    """

    forward = product_plus

    def hold(self, matrix: nf4.Nf4Matrix, dtype: torch.dtype) -> None:
        self.matrix_shape = matrix.shape
        self.weight_dtype = dtype
        for name in nf4.PARTS:
            self.register_buffer(name, getattr(matrix, name).view(torch.uint8), persistent=False)

    @property
    def matrix(self) -> nf4.Nf4Matrix:
        floats = (part.view(torch.float32) for part in (self.group_scales, self.offset))
        return nf4.Nf4Matrix(self.matrix_shape, self.packed, self.scale_codes, *floats)

    @property
    def weight(self) -> Tensor:
        values = self.matrix.values(self.weight_dtype)
        return values.T if isinstance(self, Conv1D) else values


class Nf4Linear(Nf4Layer, nn.Linear):
    pass


class Nf4Conv1D(Nf4Layer, Conv1D):
    pass


NF4_KINDS = {nn.Linear: Nf4Linear, Conv1D: Nf4Conv1D}


def put_in_nf4(layer: nn.Module, matrix: nf4.Nf4Matrix) -> None:
    """Replaces a layer's weight. The layer stays an instance of its kind, which is how peft finds it."""
    dtype = layer.weight.dtype
    del layer.weight
    layer.__class__ = NF4_KINDS[type(layer)]
    layer.hold(matrix, dtype)


def nf4_layers(model: nn.Module) -> dict[str, Nf4Layer]:
    """Returns them by the names that they have without an adapter."""
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, Nf4Layer))
    return {name.removesuffix(".base_layer"): layer for name, layer in layers}
