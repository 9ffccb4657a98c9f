"""NF4 layers in vLLM's workers, which hold the very matrices that the learners do.

`vllm-bnb-plugin` does not: it rounds each shard of tensor parallelism by itself, and routed experts too.
Here whole matrices are rounded, and vLLM then fuses and splits their bytes as it does any weight.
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

from clusterctl.config import sources
from clusterctl.errors import BadInput
from clusterctl.runfolder.records import note
from clusterctl.trainer.model import nf4
from clusterctl.trainer.model.rounded_base import RoundedBase
from clusterctl.trainer.sampling.vllm_adapter import LOAD_NF4

READ_DIRECTLY = ".kv_b_proj"  # latent attention takes its weight, and casts its inputs to that dtype
USE_TRANSFORMERS = 'set rollout.backend = "transformers"'


@register_weight_loader_v2_supported_method
class Nf4LinearMethod(LinearMethodBase):
    """Holds each row's bytes, and the scales of its blocks in fp32, which a split leaves as they are."""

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
        if not layer.weight_scale.isfinite().all():
            raise BadInput(f"vLLM has not loaded all of {layer.prefix} in NF4; {USE_TRANSFORMERS}")
        for name in ("weight", "weight_scale"):  # torch.compile takes only plain parameters
            setattr(layer, name, nn.Parameter(getattr(layer, name).data, requires_grad=False))

    def unpacked(self, layer: nn.Module, dtype: torch.dtype) -> Tensor:
        rows, width = layer.weight.shape
        return nf4.dequantize(layer.weight, layer.weight_scale, (rows, 2 * width), dtype, self.by_kernel)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.functional.linear(x, self.unpacked(layer, x.dtype), bias)


class Nf4Config(QuantizationConfig):
    """Decides which of vLLM's layers stay packed. The others get the same numbers, unpacked."""

    def __init__(self, base: RoundedBase) -> None:
        super().__init__()
        self.base = base
        self.by_kernel = nf4.has_kernels(base.device.type)
        self.packed: set[str] = set()  # by the learners' names
        self.renamed: dict[str, str] = {}  # those names, by vLLM's for their weights

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.renamed |= hf_to_vllm_mapper.apply_dict({f"{layer}.weight": layer for layer in self.base.layers})

    def get_quant_method(self, layer: nn.Module, prefix: str) -> LinearMethodBase | None:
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
        """Returns the learners' layers that make one of vLLM's, such as q, k and v, if all are rounded."""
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
        raise NotImplementedError("only `Nf4Loader` makes one")


@register_model_loader(LOAD_NF4)
class Nf4Loader(DefaultModelLoader):
    """Rounds each matrix as it is read. Leaves their checksums in the model's `base_checksums`."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="hf"))

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        device = torch.device(vllm_config.device_config.device)
        self.base = RoundedBase(f"{sources.ON_NODE}{model_config.model}", model_config.dtype, device)
        self.config, self.checksums = Nf4Config(self.base), dict[str, int]()
        # Where vLLM cannot apply a run's adapter, the engine works in fp32 and takes the sum of both.
        self.merges = self.base.merge is not None and vllm_config.lora_config is None
        if not self.merges:
            vllm_config.quant_config = self.config
            # It is part of the key of compiled graphs, which would else be those of the plain model.
            vllm_config.additional_config = {**vllm_config.additional_config, LOAD_NF4: self.config.by_kernel}
        model = super().load_model(vllm_config, model_config, prefix)
        unread = sorted(self.base.layers.keys() - self.checksums.keys())
        if unread:
            raise BadInput(
                f"the model's files have no weight named after {unread[0]}, so vLLM cannot round it to NF4 "
                f"as transformers does; {USE_TRANSFORMERS}"
            )
        if get_tensor_model_parallel_rank() == 0:
            note(f"vLLM holds {len(self.config.packed)} of the {len(self.checksums)} NF4 matrices in 4 bits")
        model.base_checksums = self.checksums
        return model

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        merge = self.base.merge
        for name, tensor in super().get_all_weights(model_config, model):
            layer = self.base.layer_of(name)
            if layer:
                yield from self._rounded(name, layer, self.base.matrix(layer, tensor))
            elif merge and name in merge.layers and not self.merges:
                yield name, merge.base(name, tensor).to(model_config.dtype)
            else:
                yield name, tensor

    def _rounded(self, name: str, layer: str, matrix: nf4.Nf4Matrix) -> Iterator[tuple[str, Tensor]]:
        self.checksums[layer] = matrix.checksum()
        if layer in self.config.packed:
            yield name, matrix.packed.view(matrix.shape[0], -1)
            yield f"{name}_scale", matrix.scales().view(matrix.shape[0], -1)
            return
        values = matrix.values(self.base.dtype)
        merge = self.base.merge
        values = values.T if self.base.is_transposed(layer) else values
        if merge and self.merges and name in merge.layers:
            values = values + merge.change(name, values)
        yield name, values
