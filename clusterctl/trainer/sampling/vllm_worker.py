"""Patches vLLM's LoRA layers to match the learners' arithmetic, and registers this package's model loaders.

Each vLLM worker process imports this module before it loads the model.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from clusterctl.common.data import lora_merge
from clusterctl.trainer import private
from clusterctl.trainer.sampling.vllm_adapter import LOAD_BASE, LOAD_ROUNDED
from clusterctl.trainer.sampling.vllm_nf4 import Nf4LinearMethod
from clusterctl.trainer.sampling.vllm_rpc import LORA_LAYER, WorkerExtension

__all__ = ["WorkerExtension"]

_round_then_add = private.require("vllm", f"{LORA_LAYER}._apply_sync")


def _add_then_round(layer: Any, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Computes a vLLM LoRA layer as the learners do: it adds the adapter's output before rounding to bf16.

    vLLM's own version rounds the base layer's output first, which loses most of a small adapter's effect.
    `inputs` is [..., input features], and the result is [..., output features].
    """
    weight = layer.base_layer.weight
    rows = inputs.flatten(0, -2)
    method = layer.base_layer.quant_method
    if isinstance(method, Nf4LinearMethod):
        weight = method.unpacked(layer.base_layer, inputs.dtype)
    if weight.dim() != 2:  # a CPU kernel has repacked the weight
        return _round_then_add(layer, inputs, bias)

    change = layer._apply_lora_to_output(rows, rows.new_zeros(rows.shape[0], weight.shape[0]))
    output = torch.addmm(change, rows, weight.T).view(*inputs.shape[:-1], -1)
    return output if bias is None else output + bias


private.require("vllm", LORA_LAYER)._apply_sync = _add_then_round


@register_model_loader(LOAD_BASE)
@register_model_loader(LOAD_ROUNDED)
class MergeLoader(DefaultModelLoader):
    """A vLLM model loader for the merged model of a LoRA run, which is a `LoraMerge`.

    With `LOAD_BASE` it loads the base weights without the adapter. With `LOAD_ROUNDED` it loads the merged
    weights, rounded by `lora_merge.rounded` so that the rounding errors have no systematic direction.
    """

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="safetensors"))
        self.wants_base = load_config.load_format == LOAD_BASE

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        merge = lora_merge.find(Path(model_config.model))
        assert merge
        for name, tensor in super().get_all_weights(model_config, model):
            if name not in merge.layers:
                yield name, tensor
            elif self.wants_base:
                yield name, merge.base(name, tensor).to(model_config.dtype)
            else:
                yield name, lora_merge.rounded(tensor)
