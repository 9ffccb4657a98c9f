"""Converts the entries of CUDA_VISIBLE_DEVICES into the GPU indices that nvidia-smi uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .. import Refusal
from . import gpu_health

VISIBLE = "CUDA_VISIBLE_DEVICES"


def indices(gpus: Sequence[str]) -> list[int]:
    """Returns nvidia-smi's index of each GPU, which is given by its index or by the start of its UUID."""
    rows, _ = gpu_health.query([])
    found = []
    for gpu in gpus:
        if gpu.isdecimal():
            found.append(int(gpu))
            continue

        matches = [row["index"] for row in rows if row["uuid"].startswith(gpu)]
        if len(matches) != 1:
            raise Refusal(
                f"{VISIBLE} names {gpu}, which does not match exactly one GPU in `nvidia-smi -L`. "
                "DeepSpeed's launcher takes only whole GPUs; name whole GPUs, or use the built-in trainer"
            )
        found.append(int(matches[0]))
    return found


def order_for(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variable that makes CUDA number GPUs as nvidia-smi does, if `env` names its GPUs by UUID.

    The variable is needed once `indices` has replaced those UUIDs with nvidia-smi's indices.
    """
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if "GPU-" in env.get(VISIBLE, "") else {}
