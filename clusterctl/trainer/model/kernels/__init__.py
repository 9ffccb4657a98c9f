"""Faster kernels for a model's layers. Each is compared with the plain torch code before its first use."""

from typing import Any

import torch

from clusterctl.trainer.model.kernels import flash, liger, on_cpu


def install(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Patches a loaded model to use the fast kernels that pass their checks on this device.

    On learners this is a collective, so all ranks must call it.
    """
    if device.type == "cpu" and dtype == torch.float32:
        on_cpu.install(model)
    if device.type != "cuda":
        return
    if model.forward_pass.packed:
        flash.check(model.config.get_text_config(), dtype, device)
    liger.install(model, dtype, device)
