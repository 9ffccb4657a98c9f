"""The policy's weights in the forms in which they leave a learner. All are `SendableWeights`."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.trainer import private
from clusterctl.trainer.model import frozen_linear, lora, nf4, parking, zero
from clusterctl.trainer.model.lora import ADAPTER
from clusterctl.trainer.tensor_stream import Metadata


class ModuleWeights:
    """The weights under their names in memory, with LoRA's matrices unmerged. Tied weights come once."""

    def __init__(self, model: nn.Module) -> None:
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            unique.setdefault(id(tensor), (name, tensor))
        self.tensors = dict(unique.values())

    def metadata(self) -> Metadata:
        return [(name, tensor.dtype, zero.full_shape(tensor)) for name, tensor in self.tensors.items()]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.tensors.items():
            yield name, _whole(tensor)


class AdapterWeights(ModuleWeights):
    """LoRA's matrices alone, under their names in peft's files."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = {
            f"base_model.model.{name}.{side}.weight": getattr(layer, side)[ADAPTER].weight
            for name, layer in lora.layers(model).items()
            for side in lora.SIDES
        }


class Nf4Weights(ModuleWeights):
    """The base's matrices of 4 bits, as `RoundedBase` reads them."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = {
            f"{name}.{part}": getattr(layer.matrix, part)
            for name, layer in frozen_linear.nf4_layers(model).items()
            for part in nf4.PARTS
        }


class PolicyWeights:
    """Weights with the checkpoint's names and shapes. LoRA is merged in fp32: bf16 would round it away."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.adapted = {
            f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
            for name, layer in lora.layers(model).items()
        }
        self.tensors = {
            name.replace(".base_layer", ""): tensor
            for name, tensor in ModuleWeights(model).tensors.items()
            if ".lora_" not in name
        }
        self.rounded = {f"{name}.weight": layer for name, layer in frozen_linear.nf4_layers(model).items()}
        self.tensors |= {name: layer.weight.to("meta") for name, layer in self.rounded.items()}
        # transformers has no public way to say which conversions a checkpoint went through, and after a load
        # under ZeRO-3 it would revert even those that were not used.
        known = getattr(model, "_weight_conversions", None) or []
        used = [change for change in known if private.require("transformers", "was_used", change)()]
        self.conversions = model._weight_conversions = used
        self.revert = private.require("transformers", "core_model_loading.revert_weight_conversion")

    def metadata(self) -> Metadata:
        return self._metadata

    @functools.cached_property
    def _metadata(self) -> Metadata:
        def described(name: str) -> Tensor:
            dtype = torch.float32 if name in self.adapted else self.tensors[name].dtype
            return torch.empty(zero.full_shape(self.tensors[name]), dtype=dtype, device="meta")

        return [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self._converted(described)]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        parking.unpark(self.model)
        return self._converted(self._value)

    def _value(self, name: str) -> Tensor:
        tensor = self.rounded[name].weight.contiguous() if name in self.rounded else self.tensors[name]
        return _merged(tensor, self.adapted[name]) if name in self.adapted else _whole(tensor)

    def _converted(self, value: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Reverts the conversions one block at a time, since one may join several of a block's tensors."""
        if not self.conversions:
            yield from ((name, value(name)) for name in self.tensors)
            return
        blocks: dict[str, list[str]] = {}
        for name in self.tensors:
            block = re.match(r".*?\.\d+\.", name)
            blocks.setdefault(block[0] if block else name.rsplit(".", 2)[0], []).append(name)
        for names in blocks.values():
            stored = self.revert(self.model, {name: value(name) for name in names})
            yield from ((name, tensor.contiguous()) for name, tensor in stored.items())


def _whole(tensor: Tensor) -> Tensor:
    if not hasattr(tensor, "ds_id"):
        return tensor.detach()
    with zero.gathered([tensor]):
        return tensor.detach().clone()


@torch.no_grad()
def _merged(weight: Tensor, layer: Any) -> Tensor:
    down = layer.lora_A[ADAPTER].weight
    up = layer.lora_B[ADAPTER].weight
    with zero.gathered([weight, down, up]):
        if weight.dim() == 3:  # routed experts
            up, down, _ = layer.get_delta_factors(ADAPTER)
        change = layer.scaling[ADAPTER] * up.float() @ down.float()
        return (weight + (change.T if layer.fan_in_fan_out else change)).contiguous()
