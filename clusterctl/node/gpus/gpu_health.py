"""Reads each GPU's health and processes, as nvidia-smi tells them to a user without root.

The runner sends this module to its actors by value, so it imports little.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from .. import Refusal

if TYPE_CHECKING:  # Python 3.8 lacks it, and never evaluates these annotations
    from typing import NotRequired

SECONDS = 30  # without persistence mode, eight cards take several seconds to wake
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
# The fields whose value is a word: a pattern of those that make a card unusable, and the fault.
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
IGNORE = "CLUSTERCTL_GPU_IGNORE"  # the programs that do not count as a card's users
IGNORED = (
    "nvidia-cuda-mps-server,Xorg,Xwayland,gnome-shell,gnome-remote-desktop-daemon,kwin_wayland,kwin_x11,"
    "nautilus,snapd-desktop-integration,xdg-desktop-portal-gnome,nxnode.bin,dcvagent,rustdesk,sunshine"
)
HIDDEN = "hidden"  # the name of a user that the driver does not list, as in a container
# The MiB that a card may have in use beyond its listed processes': without a display, and with one.
SPARE_MIB = 1024
DISPLAY_MIB = 4096
_FIELDS = ["pstate", *FAULTS, *WARNINGS, *dict.fromkeys(field for field, _, _ in STATES)]
_FIELDS += ["memory.used", "display_active"]
_MODEL_FIELDS = ["name", "memory.total", "compute_cap"]
_HARMLESS = re.compile(r"\s*$|WARNING|No running|Unable to determine the device handle")
_REMAPS = ["remapped_rows.pending", "remapped_rows.failure"]
_NO_DRIVER = re.compile(r"couldn't communicate with|couldn't find libnvidia-ml|No devices were found")
_NO_HANDLE = re.compile(r"Unable to determine the device handle for (?:GPU(\d{1,2}):\s)?.*", re.I)
_MOST_CARDS = 64
_hung: list[subprocess.Popen[str]] = []

# The kinds of a driver's failure, each of which has a repair of its own.
VERSION_MISMATCH = "version_mismatch"  # of the kernel module and the libraries
UNRESPONSIVE = "unresponsive"  # the driver hangs, or has lost a GPU
BROKEN = "broken"  # any other


class DriverFailure(Refusal):
    """nvidia-smi failed. `kind` is VERSION_MISMATCH, UNRESPONSIVE or BROKEN."""

    def __init__(self, message: str, kind: str = BROKEN) -> None:
        super().__init__(message)
        self.kind = kind


class GpuUser(TypedDict):
    pid: int  # 0 for HIDDEN
    user: str
    name: str
    memory: str  # "N MiB", or empty. `_users` reads the number back


class CardModel(TypedDict):
    name: str
    memory: int  # bytes; 0 if the driver does not say
    capability: float | None


class CardHealth(TypedDict):
    index: int
    uuid: str  # empty for a card that is off the bus
    fault: str
    warning: str
    users: list[GpuUser]
    exclusive: NotRequired[bool]  # it admits one process at a time
    model: NotRequired[CardModel]


def survey(seconds: float = SECONDS, ignore: str | None = None, models: bool = False) -> list[CardHealth]:
    """Returns [] without an NVIDIA driver. Raises DriverFailure if it fails, or a call takes `seconds`.

    `ignore` stands in for the variable IGNORE. With `models`, each card has its `model`.
    """
    rows, lost = query(_FIELDS + _MODEL_FIELDS * models, seconds)
    if not rows:
        return list(map(_lost, lost))
    only = ["-i", ",".join(row["index"] for row in rows)] if lost else []
    if _REMAPS[0] not in rows[0]:  # older drivers have a query of their own for these
        said = _smi("remapped-rows", ["gpu_uuid", *_REMAPS], only, seconds)
        remaps = {uuid: values for uuid, *values in re.findall(r"^(\S+), (.*), (.*)$", said, re.M)}
        rows = [{**row, **dict(zip(_REMAPS, remaps.get(row["uuid"], [])))} for row in rows]
    ignore = os.environ.get(IGNORE, IGNORED) if ignore is None else ignore
    processes = _processes(only, seconds)
    ignored = {name.strip() for name in ignore.split(",")}
    cards = [_health(row, _users(row, processes.get(row["uuid"], []), ignored)) for row in rows]
    return sorted([*cards, *map(_lost, lost)], key=lambda card: card["index"])


def watch(log: Callable[[str], None], every: float = 60) -> None:
    """Logs each change in the health of the driver and the cards, for ever, unless there is no driver."""
    before: dict[str, str] = {}
    while True:
        try:
            cards = survey()
            if not cards and not before:
                return
            now = {f"GPU {card['index']}": card["fault"] or card["warning"] for card in cards}
            now["the GPU driver"] = "" if cards else "it lists no GPU"
        except Refusal as error:
            now = {"the GPU driver": str(error)}
        for name, trouble in now.items():
            if trouble != before.get(name, ""):
                log(f"{name}: {trouble}" if trouble else f"{name} is well again")
        before.update(now)
        time.sleep(every)


def query(fields: list[str], seconds: float = SECONDS) -> tuple[list[dict[str, str]], list[int]]:
    """Returns a row for each card, and the indices of the cards that are off the bus.

    A row has `index`, `uuid` and those of the fields that the driver knows.
    """
    if not shutil.which("nvidia-smi"):
        return [], []
    fields = ["index", "uuid", *fields]
    said = _smi("gpu", fields, [], seconds)
    while (refused := re.search(r'Field "(.*)" is not a valid', said)) and refused[1] in fields[2:]:
        fields = [one for one in fields if one != refused[1] and not {one, refused[1]} <= set(_REMAPS)]
        said = _smi("gpu", fields, [], seconds)
    rows = _rows(said, fields)
    missing = list(_NO_HANDLE.finditer(said))
    if rows and all(found[1] for found in missing):
        return rows, sorted({int(found[1]) for found in missing})
    if missing:
        return _query_each(fields, seconds, said)
    if _NO_DRIVER.search(said) and not on_bus():  # a CPU node installed from the GPU nodes' image
        return [], []
    raise _failure(said)


def on_bus() -> int:
    """Counts NVIDIA's display and 3D controllers on the PCI bus, except those kept for virtual machines."""
    count = 0
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            count += (
                (device / "vendor").read_text().strip() == "0x10de"
                and (device / "class").read_text().startswith("0x03")
                and (device / "driver").resolve().name != "vfio-pci"
            )
    return count


def _query_each(fields: list[str], seconds: float, first: str) -> tuple[list[dict[str, str]], list[int]]:
    """Older drivers stop at a card that is off the bus, and name it by its PCI address alone."""
    rows: list[dict[str, str]] = []
    lost: list[int] = []
    for index in range(_MOST_CARDS):
        said = _smi("gpu", fields, ["-i", str(index)], seconds)
        found = [row for row in _rows(said, fields) if row["index"] == str(index)]
        if found:
            rows += found
        elif "No devices were found" in said:
            if lost:
                return rows, lost
            break
        elif (missing := _NO_HANDLE.search(said)) and missing[1] in (None, str(index)):
            lost.append(index)
        else:
            break
    raise _failure(first)


def _smi(kind: str, fields: list[str], only: list[str], seconds: float) -> str:
    """Returns what nvidia-smi prints. Its exit status is no guide: it may be 0 with a card lost.

    In a hung driver it outlives SIGKILL, so its end is not awaited, and no second one is started.
    """
    _hung[:] = [child for child in _hung if child.poll() is None]
    if _hung:
        raise DriverFailure(f"nvidia-smi did not answer in {seconds:g} s", UNRESPONSIVE)
    command = ["nvidia-smi", f"--query-{kind}={','.join(fields)}", "--format=csv,noheader,nounits", *only]
    try:
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        said = child.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.5)
        _hung.append(child)
        raise DriverFailure(f"nvidia-smi did not answer in {seconds:g} s", UNRESPONSIVE) from None
    except OSError as error:
        raise DriverFailure(f"nvidia-smi cannot be run: {error.strerror}") from None
    if child.returncode and not said.strip():
        raise DriverFailure(f"nvidia-smi ended with {child.returncode}")
    return said


def _failure(said: str) -> DriverFailure:
    """Returns the failure that nvidia-smi's output describes."""
    words = ". ".join(line.strip(". ") for line in said.splitlines() if line.strip())[:300]
    if not words:
        return DriverFailure("nvidia-smi lists no GPU")

    if "version mismatch" in words:
        kind = VERSION_MISMATCH
    elif "device handle" in words or "off the bus" in words:
        kind = UNRESPONSIVE
    else:
        kind = BROKEN
    return DriverFailure(f'nvidia-smi says "{words}"', kind)


def _rows(said: str, fields: list[str]) -> list[dict[str, str]]:
    rows = [line.strip().split(", ") for line in said.splitlines() if re.match(r"\d+, ", line)]
    if any(len(row) != len(fields) for row in rows):
        raise _failure(said)
    return [dict(zip(fields, row)) for row in rows]


def _health(row: dict[str, str], users: list[GpuUser]) -> CardHealth:
    """A count is a number, a flag is Yes, 1 or Active, and what a card lacks is "[N/A]"."""

    def first(phrases: dict[str, str]) -> str:
        raised = (field for field in phrases if re.fullmatch(r"Yes|Active|[1-9]\d*", row.get(field, "")))
        return phrases.get(next(raised, ""), "")

    values = " ".join(row.values())
    faults = [LOST * ("GPU is lost" in values), first(FAULTS)]
    faults += [fault for field, pattern, fault in STATES if re.search(pattern, row.get(field, ""))]
    faults += [RESET * ("requires reset" in values)]
    fault = next(filter(None, faults), "")
    uuid = "" if row["uuid"].startswith("[") else row["uuid"]
    card = CardHealth(index=int(row["index"]), uuid=uuid, fault=fault, warning=first(WARNINGS), users=users)
    if row.get("compute_mode", "").startswith("Exclusive") and not _has_mps():
        card["exclusive"] = True
    if not row.get("name", "[").startswith("["):
        card["model"] = model_of(row)
    return card


def model_of(row: dict[str, str]) -> CardModel:
    """An unknown value reads "[N/A]", as does the memory of a GB10, which is the host's."""
    mib = row["memory.total"]
    capability = row.get("compute_cap", "")
    return {
        "name": row["name"],
        "memory": int(mib) << 20 if mib.isdigit() else 0,
        "capability": float(capability) if re.fullmatch(r"\d+\.\d", capability) else None,
    }


def _has_mps() -> bool:
    """Under MPS, its server is a card's one process, and any number of clients compute through it."""
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def _lost(index: int) -> CardHealth:
    return CardHealth(index=index, uuid="", fault=LOST, warning="", users=[])


def _processes(only: list[str], seconds: float) -> dict[str, list[GpuUser]]:
    """Returns the compute processes by their card's UUID. A process's name may hold its arguments."""
    said = _smi("compute-apps", ["gpu_uuid", "pid", "used_memory", "process_name"], only, seconds)
    found = re.findall(r"^(\S+), (\d+|\[[^,]*\]), ([^,]*), (.*)$", said, re.M)
    if not found and not all(map(_HARMLESS.match, said.splitlines())):
        raise _failure(said)
    processes: dict[str, list[GpuUser]] = {}
    for uuid, pid, mib, command in found:
        name = "" if command.startswith("[") else Path(command.partition(" ")[0]).name
        name = "".join(filter(str.isprintable, name))[:40] or "unknown"
        memory = f"{mib} MiB" if mib.isdigit() else ""
        user = GpuUser(pid=int(pid), user=_owner(pid), name=name, memory=memory) if pid.isdigit() else None
        processes.setdefault(uuid, []).append(user or _hidden(memory))
    return processes


def _users(row: dict[str, str], processes: list[GpuUser], ignored: set[str]) -> list[GpuUser]:
    """Returns the processes that count. Memory that no listed process explains is a hidden one's."""
    users = [process for process in processes if process["name"] not in ignored]
    if users or HIDDEN in ignored or not row.get("memory.used", "").isdigit():
        return users
    explained = sum(int(process["memory"].split()[0]) for process in processes if process["memory"])
    unexplained = int(row["memory.used"]) - explained
    allowed = DISPLAY_MIB if row.get("display_active") == "Enabled" else SPARE_MIB
    return [_hidden(f"{unexplained} MiB")] if unexplained > allowed else []


def _hidden(memory: str) -> GpuUser:
    return GpuUser(pid=0, user="someone", name=HIDDEN, memory=memory)


def _owner(pid: str) -> str:
    try:
        uid = Path("/proc", pid).stat().st_uid
    except OSError:  # it has ended, or is hidden from us
        return "someone"
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)
