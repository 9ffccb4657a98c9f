"""Detects a node's GPUs. A driver that fails or hangs is reported as a fault, never as "no GPUs"."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from ..records import DetectedGpu, GpuFacts
from . import gpu_health, nvidia_smi

# Drivers before 510 lack compute_cap.
_FIELDS = ["memory.total", "driver_version", "name", "mig.mode.current", "compute_cap"]


def detect(wanted: bool = True) -> GpuFacts:
    """Returns this node's GPUs, the version of the NVIDIA driver, and any fault of the driver.

    If the GPUs are not `wanted`, nvidia-smi is not run, so that a hung driver cannot delay anything.
    If a GPU has fallen off the PCI bus, `fault` names that GPU, and the other GPUs are still listed.
    """
    facts: GpuFacts = {"gpus": [], "driver": "", "fault": "", "fault_kind": "", "on_bus": 0, "amd": 0}
    if not wanted:
        return facts

    facts["on_bus"] = gpu_health.on_bus()
    facts["amd"] = _count_amd_gpus()
    try:
        rows, lost = gpu_health.query(_FIELDS, gpu_health.SECONDS)
    except nvidia_smi.DriverFailure as error:
        return {**facts, "fault": str(error), "fault_kind": error.kind}

    if lost:
        facts["fault"] = f"GPU {','.join(map(str, lost))} is {gpu_health.LOST}"
        facts["fault_kind"] = nvidia_smi.UNRESPONSIVE
    if rows:
        facts["gpus"] = [_gpu(row) for row in rows]
        facts["driver"] = rows[0]["driver_version"]
    return facts


def _gpu(row: dict[str, str]) -> DetectedGpu:
    """Converts one row of nvidia-smi's output into the record that describes a GPU."""
    is_split = row.get("mig.mode.current") == "Enabled"
    return {"index": int(row["index"]), "uuid": row["uuid"], **gpu_health.model_of(row), "mig": is_split}


def _count_amd_gpus() -> int:
    """Counts the AMD GPUs in the kernel's KFD topology, as ROCm and Ray do.

    The topology also lists CPUs, which are recognized by a SIMD count of 0.
    """
    count = 0
    for file in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        if re.search(r"^simd_count [1-9]", _read(file), re.M):
            count += 1
    return count


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text().strip()
    return ""
