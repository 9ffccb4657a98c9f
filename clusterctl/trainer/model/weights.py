"""Exports a learner's policy weights as named tensors, for weight syncs and for saving the model.

Each class gives the weights in another form. All of them implement `SendableWeights`.
"""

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
    """A model's weights under their names in memory, with any LoRA matrices separate from the base.

    A tensor that is tied to another appears only once.
    """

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
    """Only the LoRA matrices of a model, under the names that they have in peft's adapter files."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = {}
        for name, layer in lora.layers(model).items():
            for side in lora.SIDES:
                self.tensors[f"base_model.model.{name}.{side}.weight"] = getattr(layer, side)[ADAPTER].weight


class Nf4Weights(ModuleWeights):
    """Only the NF4 matrices of a model, under the names by which `QuantizedBase` reads them back."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = {}
        for name, layer in frozen_linear.nf4_layers(model).items():
            for part in nf4.PARTS:
                self.tensors[f"{name}.{part}"] = getattr(layer.matrix, part)


class PolicyWeights:
    """A model's weights with the names and shapes of its original checkpoint files.

    A LoRA adapter is merged into its layers in fp32, since bf16 would round its small changes away.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

        self.adapted = {}  # the LoRA layers, by the name of the weight that each one changes
        for name, layer in lora.layers(model).items():
            module_name = name.replace(".base_layer", "")
            parameter_name = getattr(layer, "parameter_name", "weight")
            self.adapted[f"{module_name}.{parameter_name}"] = layer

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
        self.conversions = used
        model._weight_conversions = used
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
        """Returns one whole weight by its name in memory: dequantized, gathered, and with LoRA merged in."""
        tensor = self.rounded[name].weight.contiguous() if name in self.rounded else self.tensors[name]
        if name in self.adapted:
            return _merged(tensor, self.adapted[name])
        return _whole(tensor)

    def _converted(self, value: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights with the checkpoint's names and shapes.

        `value` fetches one by its name in memory.

        transformers may rename, fuse or split tensors when it loads them. This is undone one transformer
        block at a time, since a conversion may involve several tensors of a block.
        """
        if not self.conversions:
            for name in self.tensors:
                yield name, value(name)
            return

        blocks: dict[str, list[str]] = {}
        for name in self.tensors:
            numbered = re.match(r".*?\.\d+\.", name)  # such as "model.layers.3."
            block = numbered[0] if numbered else name.rsplit(".", 2)[0]
            blocks.setdefault(block, []).append(name)

        for names in blocks.values():
            stored = self.revert(self.model, {name: value(name) for name in names})
            yield from ((name, tensor.contiguous()) for name, tensor in stored.items())


def _whole(tensor: Tensor) -> Tensor:
    """Returns a parameter's full tensor, detached. If ZeRO-3 has sharded it, this is a collective."""
    if not hasattr(tensor, "ds_id"):
        return tensor.detach()
    with zero.gathered([tensor]):
        return tensor.detach().clone()


@torch.no_grad()
def _merged(weight: Tensor, layer: Any) -> Tensor:
    """Returns a base weight plus the change that its LoRA `layer` makes, in fp32."""
    down = layer.lora_A[ADAPTER].weight
    up = layer.lora_B[ADAPTER].weight
    with zero.gathered([weight, down, up]):
        if weight.dim() == 3:  # routed experts
            up, down, _ = layer.get_delta_factors(ADAPTER)
        change = layer.scaling[ADAPTER] * up.float() @ down.float()
        if layer.fan_in_fan_out:
            change = change.T
        return (weight + change).contiguous()
