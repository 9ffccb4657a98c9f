"""Detects a node's GPUs. A driver that fails or hangs is reported as a fault, never as "no GPUs"."""

from __future__ import annotations

import contextlib
import re
import shutil
import subprocess
from pathlib import Path

from . import Refusal
from .records import Card, GpuFacts

SECONDS = 30  # without persistence mode, eight cards take several seconds to wake
_FIELDS = ["index", "uuid", "memory.total", "driver_version", "name"]
_NEWER_FIELDS = ["mig.mode.current", "compute_cap"]  # drivers before 510 refuse the second
_NO_DRIVER = re.compile(r"couldn't communicate with|couldn't find libnvidia-ml|No devices were found")


def detect(wanted: bool = True) -> GpuFacts:
    """If the GPUs are not `wanted`, nvidia-smi is not run, so a hung driver cannot delay anything."""
    found: GpuFacts = {"cards": [], "driver": "", "fault": "", "on_bus": 0, "amd": 0}
    if not wanted:
        return found
    found["on_bus"], found["amd"] = _on_bus(), _amd()
    try:
        rows = _rows() if shutil.which("nvidia-smi") else []
    except Refusal as error:
        # A CPU node that is installed from the GPU nodes' image has nvidia-smi, but no GPU.
        harmless = not found["on_bus"] and _NO_DRIVER.search(str(error))
        return found if harmless else {**found, "fault": str(error)}
    return {**found, "cards": list(map(_card, rows)), "driver": rows[0]["driver_version"] if rows else ""}


def smi(*arguments: str) -> str:
    """Returns what nvidia-smi prints. In a hung driver it outlives SIGKILL, so its end is not awaited."""
    try:
        child = subprocess.Popen(
            ["nvidia-smi", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
        said = child.communicate(timeout=SECONDS)[0]
    except subprocess.TimeoutExpired:
        child.kill()
        raise Refusal(f"nvidia-smi did not answer in {SECONDS} s") from None
    except OSError as error:
        raise Refusal(f"nvidia-smi cannot be run: {error.strerror}") from None
    if lost := re.search(r"Unable to determine the device handle.*", said):  # the status may be 0 even so
        raise Refusal(f'nvidia-smi says "{lost[0].strip()}"')
    if child.returncode:
        words = ". ".join(line.strip(". ") for line in said.splitlines() if line.strip())[:300]
        raise Refusal(f'nvidia-smi says "{words}"' if words else f"nvidia-smi ended with {child.returncode}")
    return said


def _rows() -> list[dict[str, str]]:
    try:
        return _query(_FIELDS + _NEWER_FIELDS)
    except Refusal as error:
        if "not a valid field" not in str(error):
            raise
    return _query(_FIELDS)


def _query(fields: list[str]) -> list[dict[str, str]]:
    said = smi(f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")
    lines = [line for line in said.splitlines() if line.strip() and not line.startswith("WARNING")]
    for line in lines:
        if not re.match(r"\d+, ", line) or line.count(", ") != len(fields) - 1:
            raise Refusal(f'nvidia-smi says "{line.strip()[:300]}"')
    return [dict(zip(fields, line.strip().split(", "))) for line in lines]


def _card(row: dict[str, str]) -> Card:
    """Parses a row. An unknown value reads "[N/A]", as does the memory of a GB10, which is the host's."""
    mib, capability = row["memory.total"], row.get("compute_cap", "")
    return {
        "index": int(row["index"]),
        "uuid": row["uuid"],
        "memory": int(mib) << 20 if mib.isdigit() else 0,
        "name": row["name"],
        "capability": float(capability) if re.fullmatch(r"\d+\.\d", capability) else None,
        "mig": row.get("mig.mode.current") == "Enabled",
    }


def _on_bus() -> int:
    """Counts NVIDIA's display and 3D controllers on the PCI bus, except those kept for virtual machines."""
    return sum(
        _read(device / "vendor") == "0x10de"
        and _read(device / "class").startswith("0x03")
        and (device / "driver").resolve().name != "vfio-pci"
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def _amd() -> int:
    """Counts AMD's GPUs in the kernel's list, as ROCm and Ray do. The CPUs in that list have no SIMDs."""
    listed = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties")
    return sum(bool(re.search(r"^simd_count [1-9]", _read(file), re.M)) for file in listed)


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text().strip()
    return ""
