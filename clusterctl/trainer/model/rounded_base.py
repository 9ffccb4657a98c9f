"""Which of a model's layers are rounded to NF4, and to what. Learners and engines all take them from here."""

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


class RoundedBase:
    """Rounding a LoRA run's merge would drop its adapter, so of such a model this is the base alone.

    An NF4 run has stored that base. The caller must then apply the adapter of `merge`.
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
        self.merge = merge if merge and lora.can_separate(source, merge) else None
        self._merged = {layer: name for name, layer in self.merge.layers.items()} if self.merge else {}
        self.stored = run_models.nf4_base_of(folder)
        if self.stored and not self.merge:
            raise BadInput(
                f"model.path: {source} is the model of an NF4 run, but without its adapter, which rounding "
                f"would drop; put the run's {protocol.ADAPTER}/ in that folder"
            )
        if not self.layers:
            raise BadInput(f"model.quantization: {source} has no plain linear layer to round; remove the key")
        nf4.has_kernels(device.type)

    def layer_of(self, tensor: str) -> str | None:
        """Returns the rounded layer whose weight has this name, in the files or in memory."""
        return self._by_weight.get(lora_merge.unwrapped(tensor))

    def is_transposed(self, layer: str) -> bool:
        return self.layers[layer] is Conv1D

    def matrix(self, layer: str, weight: Tensor) -> nf4.Nf4Matrix:
        """Returns the layer's matrix on the device, given its weight as the files have it."""
        if self.merge and (name := self._merged.get(layer)):  # in fp64, so that all devices agree
            exact = torch.float32 if self.stored else torch.float64
            weight = self.merge.base(name, self.merge.merged(name).to(self.device, exact))
        weight = weight.to(self.device, self.dtype)
        weight = weight.T if self.is_transposed(layer) else weight
        return self._read(layer, weight) if self.stored else nf4.Nf4Matrix.of(weight)

    def _read(self, layer: str, weight: Tensor) -> nf4.Nf4Matrix:
        """The stored matrix must still be that of the model's weights."""
        fix = f"put back the run's own files, or delete {self.stored} to round the weights anew"
        try:
            with safetensors.safe_open(str(self.stored), "pt") as file:
                parts = [file.get_tensor(f"{layer}.{part}").to(self.device, copy=True) for part in nf4.PARTS]
        except safetensors.SafetensorError as error:
            raise BadInput(f"model.path: the NF4 base of {self.source} is damaged: {error}; {fix}") from None
        matrix = nf4.Nf4Matrix(tuple(weight.shape), *parts)
        fits = [part.numel() for part in parts] == nf4.part_sizes(weight.numel())
        if not fits or not (matrix.values(self.dtype) - weight).norm() <= STORED_ERROR * weight.norm():
            raise BadInput(f"model.path: in {self.source}, {layer} is not that of its NF4 base; {fix}")
        return matrix
