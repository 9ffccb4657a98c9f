"""Decides which layers of a model are quantized to NF4, and computes their quantized matrices.

Learners and sampling engines both use this module, so that they hold identical weights.
"""

import safetensors
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from clusterctl.common.config.training import Train
from clusterctl.common.data import lora_merge
from clusterctl.common.runfolder import protocol
from clusterctl.errors import BadInput
from clusterctl.node.runs import run_models
from clusterctl.trainer.model import frozen_linear, loading, lora, nf4

STORED_ERROR = 1e-2  # between a stored matrix and the model's own weight, which may be rounded to bf16


class QuantizedBase:
    """The source of a model's NF4-quantized weight matrices.

    If the model is the merged result of a LoRA run, only its base is quantized, since quantizing the merged
    weights would erase the adapter. The caller must then apply the adapter of `merge`. If that run itself
    used NF4, its stored NF4 base is read and not computed again.
    """

    def __init__(self, source: str, dtype: torch.dtype, device: torch.device) -> None:
        self.source = source
        self.dtype = dtype
        self.device = device
        folder = loading.folder_of(source)
        skeleton = loading.skeleton(source, dtype)
        kinds = {name: type(skeleton.get_submodule(name)) for name in lora.targets(skeleton, Train())}
        self.layers = {name: kind for name, kind in kinds.items() if kind in frozen_linear.NF4_KINDS}
        self._by_weight = {lora_merge.unwrapped(f"{name}.weight"): name for name in self.layers}

        merge = lora_merge.find(folder)
        self.merge = merge if merge and lora.can_unmerge(source, merge) else None
        # Maps each layer that has a merged adapter to the name of its weight in the files.
        self._merged: dict[str, str] = {}
        if self.merge:
            self._merged = {layer: name for name, layer in self.merge.layers.items()}

        self.stored = run_models.nf4_base_of(folder)
        if self.stored and not self.merge:
            raise BadInput(
                f"model.path: {source} is the model of an NF4 run, but without its adapter, which "
                f"quantization would erase; put the run's {protocol.ADAPTER}/ in that folder"
            )
        if not self.layers:
            raise BadInput(f"model.quantization: {source} has no linear layer to quantize; remove the key")
        nf4.has_kernels(device.type)  # runs its test now, before any weight is loaded

    def layer_of(self, tensor: str) -> str | None:
        """Returns the name of the NF4 layer that a weight tensor belongs to, or None if it is not quantized.

        `tensor` is the weight's name, either in the model's files or in memory.
        """
        return self._by_weight.get(lora_merge.unwrapped(tensor))

    def is_transposed(self, layer: str) -> bool:
        """Returns True if the layer stores its weight as [inputs, outputs], as GPT-2's `Conv1D` does."""
        return self.layers[layer] is Conv1D

    def matrix(self, layer: str, weight: Tensor) -> nf4.Nf4Matrix:
        """Returns a layer's NF4 matrix on the device, given the layer's weight from the model's files."""
        name = self._merged.get(layer)
        if self.merge and name:
            # Subtract the merged adapter. Before quantizing, that takes fp64, so that all devices agree.
            exact = torch.float32 if self.stored else torch.float64
            weight = self.merge.base(name, self.merge.merged(name).to(self.device, exact))

        weight = weight.to(self.device, self.dtype)
        if self.is_transposed(layer):
            weight = weight.T
        if self.stored:
            return self._read(layer, weight)
        return nf4.Nf4Matrix.of(weight)

    def _read(self, layer: str, weight: Tensor) -> nf4.Nf4Matrix:
        """Reads a layer's matrix from the NF4 base that an earlier run stored.

        Raises BadInput if the file is damaged, or if the matrix no longer matches the model's `weight`.
        """
        fix = f"put back the run's own files, or delete {self.stored} to quantize the weights again"
        try:
            with safetensors.safe_open(str(self.stored), "pt") as file:
                parts = [file.get_tensor(f"{layer}.{part}").to(self.device, copy=True) for part in nf4.PARTS]
        except safetensors.SafetensorError as error:
            raise BadInput(f"model.path: the NF4 base of {self.source} is damaged: {error}; {fix}") from None

        matrix = nf4.Nf4Matrix(tuple(weight.shape), *parts)
        fits = [part.numel() for part in parts] == nf4.part_sizes(weight.numel())
        if not fits or not (matrix.values(self.dtype) - weight).norm() <= STORED_ERROR * weight.norm():
            raise BadInput(f"model.path: in {self.source}, {layer} differs from the stored NF4 base; {fix}")
        return matrix
