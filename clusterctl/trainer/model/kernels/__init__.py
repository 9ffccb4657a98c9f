"""The kernels that a model runs on. Each is held against the plain path before its first use."""

from typing import Any

import torch

from clusterctl.trainer.model.kernels import flash, liger, on_cpu


def install(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Gives a loaded model the kernels that pass their checks. Among learners this is a collective."""
    if device.type == "cpu" and dtype == torch.float32:
        on_cpu.install(model)
    if device.type != "cuda":
        return
    if model.forward_pass.packed:
        flash.check(model.config.get_text_config(), dtype, device)
    liger.install(model, dtype, device)
