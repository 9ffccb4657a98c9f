"""Reads each GPU's health and processes from nvidia-smi, without root.

The runner sends this module to its Ray actors by value, so the module imports little.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from .. import Refusal
from . import nvidia_smi

if TYPE_CHECKING:  # Python 3.8 lacks it, and never evaluates these annotations
    from typing import NotRequired

SECONDS = 30  # without persistence mode, eight GPUs take several seconds to wake
# The values of `fault` and `warning`. They are shown, and code compares them only with these constants.
LOST = "off the bus"
RESET = "needs a reset"
REBOOT = "needs a reboot of the node"
PROHIBITED = "its compute mode is Prohibited"
NO_FABRIC = "its NVLink fabric is not ready"
FAULTS = {
    "remapped_rows.failure": "a row remap failed",
    "ecc.errors.uncorrected.volatile.total": "uncorrectable ECC errors",
    "remapped_rows.pending": "a row remap is pending",
    "retired_pages.pending": "a page retirement is pending",
}
# For nvidia-smi's fields whose value is a word: the field, the values that make a GPU unusable, and the
# fault.
STATES = (
    ("gpu_recovery_action", "Reboot", REBOOT),
    ("gpu_recovery_action", "Reset|Drain|Recover", RESET),
    ("compute_mode", "Prohibited", PROHIBITED),
    ("fabric.state", "Not Started|In Progress", NO_FABRIC),
)
HOT = "throttled by heat"
# Drivers from 535 call these clocks_event_reasons, and still take the old names.
WARNINGS = {
    "clocks_throttle_reasons.hw_power_brake_slowdown": "throttled by the power brake",
    "clocks_throttle_reasons.hw_thermal_slowdown": HOT,
    "clocks_throttle_reasons.sw_thermal_slowdown": HOT,
    "clocks_throttle_reasons.hw_slowdown": "throttled by the hardware",
}
IGNORE = "CLUSTERCTL_GPU_IGNORE"  # a variable that lists the programs that do not make a GPU count as busy
IGNORED = (
    "nvidia-cuda-mps-server,Xorg,Xwayland,gnome-shell,gnome-remote-desktop-daemon,kwin_wayland,kwin_x11,"
    "nautilus,snapd-desktop-integration,xdg-desktop-portal-gnome,nxnode.bin,dcvagent,rustdesk,sunshine"
)
HIDDEN = (
    "hidden"  # the name given to a process that the driver does not list, such as one in another container
)
# The MiB that an idle GPU may use beyond the memory of its listed processes: without a display, and with one.
SPARE_MIB = 1024
DISPLAY_MIB = 4096
_FIELDS = ["pstate", *FAULTS, *WARNINGS, *dict.fromkeys(field for field, _, _ in STATES)]
_FIELDS += ["memory.used", "display_active"]
_MODEL_FIELDS = ["name", "memory.total", "compute_cap"]
_HARMLESS = re.compile(r"\s*$|WARNING|No running|Unable to determine the device handle")
_REMAPS = ["remapped_rows.pending", "remapped_rows.failure"]
_NO_DRIVER = re.compile(r"couldn't communicate with|couldn't find libnvidia-ml|No devices were found")
_NO_HANDLE = re.compile(r"Unable to determine the device handle for (?:GPU(\d{1,2}):\s)?.*", re.I)
_MOST_GPUS = 64


class GpuUser(TypedDict):
    """A process that computes on a GPU."""

    pid: int  # 0 for HIDDEN
    user: str
    name: str
    memory: str  # "N MiB", or empty. `_users` reads the number back


class GpuProduct(TypedDict):
    """A GPU's product name, memory size and CUDA compute capability."""

    name: str
    memory: int  # bytes; 0 if the driver does not say
    capability: float | None


class GpuHealth(TypedDict):
    """One GPU's fault, warning and processes. A fault makes the GPU unusable, and a warning only slows it."""

    index: int
    uuid: str  # empty for a GPU that has fallen off the PCI bus
    fault: str
    warning: str
    users: list[GpuUser]
    exclusive: NotRequired[bool]  # the GPU's compute mode admits one process at a time
    model: NotRequired[GpuProduct]


def read(seconds: float = SECONDS, ignore: str | None = None, models: bool = False) -> list[GpuHealth]:
    """Returns the health and the processes of each GPU on this node, or [] without an NVIDIA driver.

    Raises DriverFailure if nvidia-smi fails, or if one call of it takes longer than `seconds`.
    `ignore` lists the programs to leave out, in place of the variable CLUSTERCTL_GPU_IGNORE.
    With `models`, each GPU's entry also has its `model`.
    """
    fields = _FIELDS + _MODEL_FIELDS if models else _FIELDS
    rows, lost = query(fields, seconds)
    lost_gpus = [_lost(index) for index in lost]
    if not rows:
        return lost_gpus

    options = []
    if lost:  # ask only about the GPUs that still answer
        options = ["-i", ",".join(row["index"] for row in rows)]
    if _REMAPS[0] not in rows[0]:
        rows = _with_remaps(rows, options, seconds)

    if ignore is None:
        ignore = os.environ.get(IGNORE, IGNORED)
    ignored = {name.strip() for name in ignore.split(",")}
    processes = _processes(options, seconds)

    gpus = []
    for row in rows:
        users = _users(row, processes.get(row["uuid"], []), ignored)
        gpus.append(_health(row, users))
    return sorted(gpus + lost_gpus, key=lambda gpu: gpu["index"])


def _with_remaps(rows: list[dict[str, str]], options: list[str], seconds: float) -> list[dict[str, str]]:
    """Adds the fields about remapped memory rows to each GPU's row. Older drivers need a separate query."""
    output = nvidia_smi.run("remapped-rows", ["gpu_uuid", *_REMAPS], options, seconds)
    remaps = {}
    for uuid, *values in re.findall(r"^(\S+), (.*), (.*)$", output, re.M):
        remaps[uuid] = dict(zip(_REMAPS, values))
    return [{**row, **remaps.get(row["uuid"], {})} for row in rows]


def watch(log: Callable[[str], None], every: float = 60) -> None:
    """Logs each change in the health of the NVIDIA driver and the GPUs.

    It returns only if there is no driver.
    """
    before: dict[str, str] = {}
    while True:
        try:
            gpus = read()
            if not gpus and not before:
                return
            now = {f"GPU {gpu['index']}": gpu["fault"] or gpu["warning"] for gpu in gpus}
            now["the GPU driver"] = "" if gpus else "it lists no GPU"
        except Refusal as error:
            now = {"the GPU driver": str(error)}

        for name, trouble in now.items():
            if trouble != before.get(name, ""):
                log(f"{name}: {trouble}" if trouble else f"{name} is healthy again")
        before.update(now)
        time.sleep(every)


def query(fields: list[str], seconds: float = SECONDS) -> tuple[list[dict[str, str]], list[int]]:
    """Queries nvidia-smi. Returns a row for each GPU, and the indices of the GPUs that fell off the PCI bus.

    A row has `index`, `uuid`, and every requested field that the driver supports.
    """
    if not shutil.which("nvidia-smi"):
        return [], []

    fields, output = _query_supported(["index", "uuid", *fields], seconds)
    rows = nvidia_smi.parse_rows(output, fields)
    missing = list(_NO_HANDLE.finditer(output))
    if rows and all(match[1] for match in missing):  # the driver gave the index of every lost GPU
        return rows, sorted({int(match[1]) for match in missing})
    if missing:
        return _query_each(fields, seconds, output)
    if _NO_DRIVER.search(output) and not on_bus():  # a CPU node installed from the GPU nodes' image
        return [], []
    raise nvidia_smi.failure(output)


def _query_supported(fields: list[str], seconds: float) -> tuple[list[str], str]:
    """Queries all GPUs, and retries without each field that the driver rejects.

    Returns the remaining fields and nvidia-smi's output. The first two fields are never dropped.
    """
    while True:
        output = nvidia_smi.run("gpu", fields, [], seconds)
        rejected = re.search(r'Field "(.*)" is not a valid', output)
        if not rejected or rejected[1] not in fields[2:]:
            return fields, output

        unsupported = _REMAPS if rejected[1] in _REMAPS else [rejected[1]]
        fields = [field for field in fields if field not in unsupported]


def on_bus() -> int:
    """Counts NVIDIA's display and 3D controllers on the PCI bus, except those kept for virtual machines."""
    count = 0
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            if (device / "vendor").read_text().strip() != "0x10de":
                continue
            is_gpu = (device / "class").read_text().startswith("0x03")
            if is_gpu and (device / "driver").resolve().name != "vfio-pci":
                count += 1
    return count


def _query_each(
    fields: list[str], seconds: float, first_output: str
) -> tuple[list[dict[str, str]], list[int]]:
    """Queries the GPUs one by one, to find the indices of the GPUs that fell off the PCI bus.

    Older drivers stop their listing at such a GPU, and name it only by its PCI address. If no lost GPU can be
    identified, this raises the failure in `first_output`, which is the output of the query of all GPUs.
    """
    rows: list[dict[str, str]] = []
    lost: list[int] = []
    for index in range(_MOST_GPUS):
        output = nvidia_smi.run("gpu", fields, ["-i", str(index)], seconds)
        found = [row for row in nvidia_smi.parse_rows(output, fields) if row["index"] == str(index)]
        missing = _NO_HANDLE.search(output)
        if found:
            rows += found
        elif "No devices were found" in output:
            if lost:
                return rows, lost
            break
        elif missing and missing[1] in (None, str(index)):
            lost.append(index)
        else:
            break
    raise nvidia_smi.failure(first_output)


def _health(row: dict[str, str], users: list[GpuUser]) -> GpuHealth:
    """Converts a GPU's row of nvidia-smi output into its health record. An unknown value reads "[N/A]"."""
    gpu = GpuHealth(
        index=int(row["index"]),
        uuid="" if row["uuid"].startswith("[") else row["uuid"],
        fault=_fault(row),
        warning=_first_raised(row, WARNINGS),
        users=users,
    )
    if row.get("compute_mode", "").startswith("Exclusive") and not _has_mps():
        gpu["exclusive"] = True
    if "name" in row and not row["name"].startswith("["):
        gpu["model"] = model_of(row)
    return gpu


def _fault(row: dict[str, str]) -> str:
    """Returns the most serious fault in a GPU's row of nvidia-smi output, or "" if the GPU is usable."""
    values = " ".join(row.values())
    if "GPU is lost" in values:
        return LOST

    memory_fault = _first_raised(row, FAULTS)
    if memory_fault:
        return memory_fault

    for field, pattern, fault in STATES:
        if re.search(pattern, row.get(field, "")):
            return fault
    return RESET if "requires reset" in values else ""


def _first_raised(row: dict[str, str], descriptions: dict[str, str]) -> str:
    """Returns the description of the first field whose value is Yes, Active, or a count above 0."""
    for field, description in descriptions.items():
        if re.fullmatch(r"Yes|Active|[1-9]\d*", row.get(field, "")):
            return description
    return ""


def model_of(row: dict[str, str]) -> GpuProduct:
    """Reads a GPU's name, memory and compute capability from its row of nvidia-smi output.

    An unknown value reads "[N/A]". So does the memory of a GB10, which shares the host's memory.
    """
    mib = row["memory.total"]
    capability = row.get("compute_cap", "")
    return {
        "name": row["name"],
        "memory": int(mib) << 20 if mib.isdigit() else 0,
        "capability": float(capability) if re.fullmatch(r"\d+\.\d", capability) else None,
    }


def _has_mps() -> bool:
    """True if NVIDIA's Multi-Process Service runs, so that processes can share a GPU in exclusive mode."""
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def _lost(index: int) -> GpuHealth:
    """Returns the health record of a GPU that has fallen off the PCI bus."""
    return GpuHealth(index=index, uuid="", fault=LOST, warning="", users=[])


def _processes(options: list[str], seconds: float) -> dict[str, list[GpuUser]]:
    """Returns the compute processes on each GPU, keyed by the GPU's UUID."""
    fields = ["gpu_uuid", "pid", "used_memory", "process_name"]
    output = nvidia_smi.run("compute-apps", fields, options, seconds)
    found = re.findall(r"^(\S+), (\d+|\[[^,]*\]), ([^,]*), (.*)$", output, re.M)
    if not found and not all(map(_HARMLESS.match, output.splitlines())):
        raise nvidia_smi.failure(output)

    processes: dict[str, list[GpuUser]] = {}
    for uuid, pid, mib, command in found:
        memory = f"{mib} MiB" if mib.isdigit() else ""
        if pid.isdigit():
            user = GpuUser(pid=int(pid), user=_owner(pid), name=_program_name(command), memory=memory)
        else:
            user = _hidden(memory)
        processes.setdefault(uuid, []).append(user)
    return processes


def _program_name(command: str) -> str:
    """Returns a short, printable program name. nvidia-smi's process name may include a path and arguments."""
    if command.startswith("["):
        return "unknown"
    name = Path(command.partition(" ")[0]).name
    printable = "".join(filter(str.isprintable, name))
    return printable[:40] or "unknown"


def _users(row: dict[str, str], processes: list[GpuUser], ignored: set[str]) -> list[GpuUser]:
    """Returns the processes that make a GPU busy, leaving out the `ignored` programs.

    If much GPU memory is in use that no listed process explains, it is reported as one hidden process.
    """
    users = [process for process in processes if process["name"] not in ignored]
    if users or HIDDEN in ignored or not row.get("memory.used", "").isdigit():
        return users

    explained = sum(int(process["memory"].split()[0]) for process in processes if process["memory"])
    unexplained = int(row["memory.used"]) - explained
    allowed = DISPLAY_MIB if row.get("display_active") == "Enabled" else SPARE_MIB
    return [_hidden(f"{unexplained} MiB")] if unexplained > allowed else []


def _hidden(memory: str) -> GpuUser:
    """Returns the record of a GPU process that the driver does not identify."""
    return GpuUser(pid=0, user="someone", name=HIDDEN, memory=memory)


def _owner(pid: str) -> str:
    """Returns the name of the account that runs a process, or "someone" if that cannot be read."""
    try:
        uid = Path("/proc", pid).stat().st_uid
    except OSError:  # the process has ended, or is hidden from this account
        return "someone"
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)
