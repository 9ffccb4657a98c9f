"""Each of vLLM's workers imports this, before it compiles the model. It patches how LoRA is applied."""

from typing import Any

import torch

from clusterctl.trainer import private
from clusterctl.trainer.sampling.vllm_rpc import LORA_LAYER, WorkerExtension

__all__ = ["WorkerExtension"]

_round_then_add = private.require("vllm", f"{LORA_LAYER}._apply_sync")


def _add_then_round(layer: Any, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Matches the learners. vLLM adds LoRA's change to a rounded product, which drops most of a small one."""
    weight, rows = layer.base_layer.weight, inputs.flatten(0, -2)
    if weight.dim() != 2:  # a CPU kernel has repacked the weight
        return _round_then_add(layer, inputs, bias)
    change = layer._apply_lora_to_output(rows, rows.new_zeros(rows.shape[0], weight.shape[0]))
    output = torch.addmm(change, rows, weight.T).view(*inputs.shape[:-1], -1)
    return output if bias is None else output + bias


private.require("vllm", LORA_LAYER)._apply_sync = _add_then_round
