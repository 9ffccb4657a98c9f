"""NF4 (4-bit) linear layers for vLLM's workers, with exactly the same quantized values as the learners'.

`vllm-bnb-plugin` gives other values: it quantizes each tensor-parallel shard separately, and routed experts
too. Here whole matrices are quantized, and vLLM then fuses and splits their bytes as it does any weight.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_executor.parameter import ModelWeightParameter

from clusterctl.common.config import sources
from clusterctl.common.runfolder.records import note
from clusterctl.errors import BadInput
from clusterctl.trainer.model import nf4
from clusterctl.trainer.model.quantized_base import QuantizedBase
from clusterctl.trainer.sampling.vllm_adapter import LOAD_NF4

READ_DIRECTLY = ".kv_b_proj"  # latent attention takes its weight, and casts its inputs to that dtype
USE_TRANSFORMERS = 'set rollout.backend = "transformers"'


@register_weight_loader_v2_supported_method
class Nf4LinearMethod(LinearMethodBase):
    """Tells vLLM how to store and apply a linear layer whose weight is quantized to NF4.

    The layer holds `weight` as bytes, [rows, width / 2], and `weight_scale` in fp32,
    [rows, width / block size]. Splitting these over GPUs changes no value.
    """

    def __init__(self, by_kernel: bool) -> None:
        self.by_kernel = by_kernel

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *_: Any,
        weight_loader: Any,
        **__: Any,
    ) -> None:
        """Registers a layer's empty NF4 parameters. The scales start as NaN, which reveals any not loaded."""
        rows = sum(output_partition_sizes)
        width = input_size_per_partition
        tensors = {
            "weight": torch.zeros(rows, width // 2, dtype=torch.uint8),
            "weight_scale": torch.full((rows, width // nf4.BLOCK), math.nan, dtype=torch.float32),
        }
        for name, data in tensors.items():
            parameter = ModelWeightParameter(
                data=data, input_dim=1, output_dim=0, weight_loader=weight_loader
            )
            layer.register_parameter(name, parameter)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Checks that a layer's NF4 weight was loaded completely, and turns it into plain parameters."""
        if not layer.weight_scale.isfinite().all():
            raise BadInput(f"vLLM has not loaded all of {layer.prefix} in NF4; {USE_TRANSFORMERS}")
        for name in ("weight", "weight_scale"):  # torch.compile takes only plain parameters
            setattr(layer, name, nn.Parameter(getattr(layer, name).data, requires_grad=False))

    def unpacked(self, layer: nn.Module, dtype: torch.dtype) -> Tensor:
        """Dequantizes a layer's NF4 weight to `dtype`, as [output features, input features]."""
        rows, width = layer.weight.shape
        return nf4.dequantize(layer.weight, layer.weight_scale, (rows, 2 * width), dtype, self.by_kernel)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.functional.linear(x, self.unpacked(layer, x.dtype), bias)


class Nf4Config(QuantizationConfig):
    """Tells vLLM which of its linear layers to keep in 4-bit NF4.

    The other layers that the learners quantize get the same values, but dequantized.
    """

    def __init__(self, base: QuantizedBase) -> None:
        super().__init__()
        self.base = base
        self.by_kernel = nf4.has_kernels(base.device.type)
        self.packed: set[str] = set()  # the learners' names of the layers that stay in 4 bits
        self.renamed: dict[str, str] = {}  # maps vLLM's name of a weight to the learners' name of its layer

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """Records the names that vLLM gives to the weights of the quantized layers."""
        self.renamed |= hf_to_vllm_mapper.apply_dict({f"{layer}.weight": layer for layer in self.base.layers})

    def get_quant_method(self, layer: nn.Module, prefix: str) -> LinearMethodBase | None:
        """Returns how vLLM is to store a layer: in NF4, unquantized, or None if it is not a linear layer."""
        if not isinstance(layer, LinearBase):
            return None
        parts = self._parts(prefix)
        width = layer.input_size_per_partition if isinstance(layer, RowParallelLinear) else layer.input_size
        is_unusual = prefix.endswith(READ_DIRECTLY) or any(map(self.base.is_transposed, parts))
        if not parts or width % nf4.BLOCK or is_unusual:
            return UnquantizedLinearMethod()
        self.packed.update(parts)
        return Nf4LinearMethod(self.by_kernel)

    def _parts(self, prefix: str) -> list[str]:
        """Returns the names of the learners' layers that make up one vLLM layer, such as q, k and v.

        Returns an empty list unless all of them are quantized.
        """
        parent, _, name = prefix.rpartition(".")
        for names in ([name], self.packed_modules_mapping.get(name, [name])):
            weights = (f"{parent}.{part}.weight" for part in names)
            parts = [self.base.layer_of(weight) or self.renamed.get(weight) for weight in weights]
            if all(parts):
                return [part for part in parts if part]
        return []

    def get_name(self) -> str:
        return LOAD_NF4

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Nf4Config":
        raise NotImplementedError("an Nf4Config cannot be read from a file; `Nf4Loader` creates it")


@register_model_loader(LOAD_NF4)
class Nf4Loader(DefaultModelLoader):
    """A vLLM model loader that quantizes each matrix to NF4 as it is read from the model's files.

    It stores the matrices' checksums in the model's `base_checksums` attribute.
    """

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="hf"))

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        """Builds and loads vLLM's model with NF4 layers.

        Raises BadInput if one has no weight in the files.
        """
        device = torch.device(vllm_config.device_config.device)
        self.base = QuantizedBase(f"{sources.ON_NODE}{model_config.model}", model_config.dtype, device)
        self.config = Nf4Config(self.base)
        self.checksums: dict[str, int] = {}

        # Where vLLM cannot apply a run's adapter, the engine works in fp32 and takes the sum of both.
        self.merges = self.base.merge is not None and vllm_config.lora_config is None
        if not self.merges:
            vllm_config.quant_config = self.config
            # vLLM keys its cache of compiled graphs on this, and would otherwise reuse the plain model's.
            vllm_config.additional_config = {**vllm_config.additional_config, LOAD_NF4: self.config.by_kernel}

        model = super().load_model(vllm_config, model_config, prefix)
        unread = sorted(self.base.layers.keys() - self.checksums.keys())
        if unread:
            raise BadInput(
                f"the model's files have no weight named after {unread[0]}, so vLLM cannot quantize it "
                f"to NF4 as transformers does; {USE_TRANSFORMERS}"
            )

        if get_tensor_model_parallel_rank() == 0:
            note(f"vLLM holds {len(self.config.packed)} of the {len(self.checksums)} NF4 matrices in 4 bits")
        model.base_checksums = self.checksums
        return model

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yields the named tensors of the model's files, with the quantized layers' weights converted."""
        merge = self.base.merge
        for name, tensor in super().get_all_weights(model_config, model):
            layer = self.base.layer_of(name)
            if layer:
                yield from self._nf4_tensors(name, layer, self.base.matrix(layer, tensor))
            elif merge and name in merge.layers and not self.merges:
                yield name, merge.base(name, tensor).to(model_config.dtype)
            else:
                yield name, tensor

    def _nf4_tensors(self, name: str, layer: str, matrix: nf4.Nf4Matrix) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors that vLLM loads for one NF4 matrix, and records the matrix's checksum.

        These are the packed bytes and their scales if the layer stays in 4 bits, or else the dequantized
        weight.
        """
        self.checksums[layer] = matrix.checksum()
        if layer in self.config.packed:
            yield name, matrix.packed.view(matrix.shape[0], -1)
            yield f"{name}_scale", matrix.scales().view(matrix.shape[0], -1)
            return

        values = matrix.values(self.base.dtype)
        if self.base.is_transposed(layer):
            values = values.T
        merge = self.base.merge
        if merge and self.merges and name in merge.layers:
            values = values + merge.change(name, values)
        yield name, values
