"""Frozen linear layers: their forward pass under a LoRA adapter, and a version with 4-bit NF4 weights."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from clusterctl.trainer.model import nf4


def linear_plus(layer: Any, inputs: Tensor, change: Tensor | None = None) -> Tensor:
    """Applies a frozen linear layer to `inputs`, [..., input features], and adds `change` to the result.

    `change` is a LoRA adapter's output, [..., output features]. It is added inside the matrix product, before
    the result is rounded to bf16, so that a small change is not lost.
    """
    change_rows = None if change is None else _rows(change)
    output = _AddThenRound.apply(change_rows, _rows(inputs), layer)
    if layer.bias is not None:
        output = output + layer.bias
    return output.view(*inputs.shape[:-1], output.shape[-1])


def _rows(tensor: Tensor) -> Tensor:
    """Flattens a tensor of [..., features] to [rows, features]."""
    return torch.atleast_2d(tensor).flatten(0, -2)


class _AddThenRound(torch.autograd.Function):
    """Computes `change + rows @ weight` for a frozen layer, without saving the weight for backward.

    The backward pass reads the weight from the layer again. Plain autograd would keep it alive: as a view
    that ZeRO-3 could not free, or as an NF4 matrix at its full dequantized size.
    """

    @staticmethod
    def forward(context: Any, change: Tensor | None, rows: Tensor, layer: Any) -> Tensor:
        context.matrix = lambda: layer.weight if isinstance(layer, Conv1D) else layer.weight.T
        if change is None:
            return rows @ context.matrix()
        return torch.addmm(change, rows, context.matrix())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        change_needs_grad, rows_need_grad, _ = context.needs_input_grad
        grad_change = gradient if change_needs_grad else None
        grad_rows = gradient @ context.matrix().T if rows_need_grad else None
        return grad_change, grad_rows, None


class Nf4Layer(nn.Module):
    """A frozen linear layer that stores its weight in 4-bit NF4, and dequantizes it on each read of `weight`.

    It holds the matrix in buffers of bytes, which DeepSpeed neither casts nor sends to other ranks.
    """

    forward = linear_plus

    def set_matrix(self, matrix: nf4.Nf4Matrix, dtype: torch.dtype) -> None:
        """Stores an NF4 matrix as this layer's weight. `dtype` is the dtype to which it is dequantized."""
        self.matrix_shape = matrix.shape
        self.weight_dtype = dtype
        for name in nf4.PARTS:
            self.register_buffer(name, getattr(matrix, name).view(torch.uint8), persistent=False)

    @property
    def matrix(self) -> nf4.Nf4Matrix:
        group_scales = self.group_scales.view(torch.float32)
        offset = self.offset.view(torch.float32)
        return nf4.Nf4Matrix(self.matrix_shape, self.packed, self.scale_codes, group_scales, offset)

    @property
    def weight(self) -> Tensor:
        """The layer's weight at full size, dequantized again on every access."""
        values = self.matrix.values(self.weight_dtype)
        return values.T if isinstance(self, Conv1D) else values


class Nf4Linear(Nf4Layer, nn.Linear):
    """An `nn.Linear` whose frozen weight is stored in 4-bit NF4."""


class Nf4Conv1D(Nf4Layer, Conv1D):
    """A transformers `Conv1D` (GPT-2's transposed linear layer) whose frozen weight is stored in NF4."""


NF4_KINDS = {nn.Linear: Nf4Linear, Conv1D: Nf4Conv1D}


def convert_to_nf4(layer: nn.Module, matrix: nf4.Nf4Matrix) -> None:
    """Converts a linear layer in place, so that its weight is the given NF4 matrix.

    The layer stays an instance of its original class, which is how peft recognizes it.
    """
    dtype = layer.weight.dtype
    del layer.weight
    layer.__class__ = NF4_KINDS[type(layer)]
    layer.set_matrix(matrix, dtype)


def nf4_layers(model: nn.Module) -> dict[str, Nf4Layer]:
    """Returns a model's NF4 layers by name, without the ".base_layer" that a LoRA adapter adds to a name."""
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, Nf4Layer))
    return {name.removesuffix(".base_layer"): layer for name, layer in layers}
