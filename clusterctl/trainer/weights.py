"""The policy's weights as transformers and vLLM know them: whole, and with LoRA merged."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.trainer import models, zero
from clusterctl.trainer.stream import Metadata

ADAPTER = "default"  # peft's name for the only one


class PolicyWeights:
    """Implements `sampling.Weights`."""

    def __init__(self, model: nn.Module) -> None:
        self.adapted = {f"{name}.weight": layer for name, layer in models.lora_layers(model).items()}
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if ".lora_" not in name:
                unique.setdefault(id(tensor), (name.replace(".base_layer.", "."), tensor))
        self.tensors = dict(unique.values())

    def metadata(self) -> Metadata:
        return [(name, tensor.dtype, zero.full_shape(tensor)) for name, tensor in self.tensors.items()]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.tensors.items():
            yield name, _merged(tensor, self.adapted[name]) if name in self.adapted else _whole(tensor)


def _whole(tensor: Tensor) -> Tensor:
    if not hasattr(tensor, "ds_id"):
        return tensor.detach()
    with zero.gathered([tensor]):
        return tensor.detach().clone()


@torch.no_grad()
def _merged(weight: Tensor, layer: Any) -> Tensor:
    down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    with zero.gathered([weight, down, up]):
        change = layer.scaling[ADAPTER] * up.float() @ down.float()
        return (weight + (change.T if layer.fan_in_fan_out else change)).to(weight.dtype).contiguous()
