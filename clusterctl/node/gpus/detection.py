"""Detects a node's GPUs. A driver that fails or hangs is reported as a fault, never as "no GPUs"."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from ..records import Card, GpuFacts
from . import gpu_health

# Drivers before 510 lack compute_cap.
_FIELDS = ["memory.total", "driver_version", "name", "mig.mode.current", "compute_cap"]


def detect(wanted: bool = True) -> GpuFacts:
    """If the GPUs are not `wanted`, nvidia-smi is not run, so a hung driver cannot delay anything.

    Where a card is off the bus, `fault` names it, and `cards` are the others.
    """
    found: GpuFacts = {"cards": [], "driver": "", "fault": "", "fault_kind": "", "on_bus": 0, "amd": 0}
    if not wanted:
        return found
    found["on_bus"], found["amd"] = gpu_health.on_bus(), _amd()
    try:
        rows, lost = gpu_health.query(_FIELDS, gpu_health.SECONDS)
    except gpu_health.DriverFailure as error:
        return {**found, "fault": str(error), "fault_kind": error.kind}
    if lost:
        found["fault"] = f"GPU {','.join(map(str, lost))} is {gpu_health.LOST}"
        found["fault_kind"] = gpu_health.UNRESPONSIVE
    return {**found, "cards": list(map(_card, rows)), "driver": rows[0]["driver_version"] if rows else ""}


def _card(row: dict[str, str]) -> Card:
    is_split = row.get("mig.mode.current") == "Enabled"
    return {"index": int(row["index"]), "uuid": row["uuid"], **gpu_health.model_of(row), "mig": is_split}


def _amd() -> int:
    """Counts AMD's GPUs in the kernel's list, as ROCm and Ray do. The CPUs in that list have no SIMDs."""
    listed = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties")
    return sum(bool(re.search(r"^simd_count [1-9]", _read(file), re.M)) for file in listed)


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text().strip()
    return ""
