"""Loads a transformers model with its linear layers in NF4, quantizing each weight as soon as it is read."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from clusterctl.trainer.model import frozen_linear, loading, nf4
from clusterctl.trainer.model.quantized_base import QuantizedBase

METHOD = "clusterctl_nf4"


def pretrained(source: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Loads a model as `loading.pretrained` does, but with its linear layers quantized to 4-bit NF4.

    For the model of a LoRA run it loads only the base, and sets `model.merge`. `lora.add` then adds the
    adapter.
    """
    quantize_op = _QuantizeOp(QuantizedBase(source, dtype, device))
    try:
        model = loading.pretrained(source, dtype, device, quantization_config=_Config(quantize_op))
    except Exception as error:
        raise (quantize_op.failure or error) from None
    model.merge = quantize_op.base.merge
    return model


def checksums(model: nn.Module) -> dict[str, int]:
    """Returns the checksum of each NF4 weight matrix in a model, by the name of its layer."""
    return {name: layer.matrix.checksum() for name, layer in frozen_linear.nf4_layers(model).items()}


class _QuantizeOp(ConversionOps):
    """The hook that quantizes each linear weight to NF4 while transformers loads a model.

    It keeps the NF4 matrix, and gives transformers a placeholder tensor that takes no memory.
    """

    def __init__(self, base: QuantizedBase) -> None:
        self.base = base
        self.matrices: dict[str, nf4.Nf4Matrix] = {}
        self.failure: Exception | None = None  # transformers would report it as a failed conversion

    def __deepcopy__(self, _: dict[int, Any]) -> "_QuantizeOp":
        return self  # transformers copies its config

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        tensors = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        try:
            return {name: self._quantize(name, tensor) for name, tensor in tensors.items()}
        except Exception as error:
            self.failure = self.failure or error
            raise

    def _quantize(self, name: str, tensor: Tensor) -> Tensor:
        """Quantizes and keeps a weight that belongs in NF4, and returns a placeholder.

        Others pass unchanged.
        """
        layer = self.base.layer_of(name)
        if not layer:
            return tensor
        self.matrices[layer] = self.base.matrix(layer, tensor)
        return tensor.new_zeros(()).expand(tensor.shape)


@register_quantization_config(METHOD)
class _Config(QuantizationConfigMixin):
    """The `quantization_config` that makes transformers load a model with this module's NF4 quantizer."""

    def __init__(self, quantize_op: _QuantizeOp) -> None:
        self.quant_method = METHOD
        self.quantize_op = quantize_op

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    """Plugs NF4 quantization into transformers' `from_pretrained`.

    With a quantizer, transformers reads one tensor at a time, and reserves GPU memory only for the quantized
    size.
    """

    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def get_quantize_ops(self) -> _QuantizeOp:
        return self.quantization_config.quantize_op

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.get_quantize_ops().base.layer_of(param_name) is not None

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 0.5 if self.param_needs_quantization(model, param_name) else param.element_size()

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """Puts the NF4 matrices into their layers after loading, and removes all traces of the quantizer."""
        matrices = self.get_quantize_ops().matrices
        for name in list(matrices):
            layer = model.get_submodule(name)
            matrix = matrices.pop(name)
            frozen_linear.convert_to_nf4(layer, matrix)

        conversions = model._weight_conversions
        self.remove_quantization_config(model)  # to transformers and to peft, it is a plain model from here
        model._weight_conversions = conversions
        for conversion in conversions:
            conversion.quantization_operation = None
        return model
