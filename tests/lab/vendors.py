"""Stand-ins for what this machine lacks: GPUs, their vendors' tools, and environments with other versions.

Names, sizes, messages and exit statuses are those that the real tools give.
"""

import shlex
import uuid
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    mib: int | str
    capability: str
    mig: str = "[N/A]"


H100 = Card("NVIDIA H100 80GB HBM3", 81559, "9.0", "Disabled")
A100 = Card("NVIDIA A100-SXM4-80GB", 81920, "8.0", "Disabled")
MIG = A100._replace(mig="Enabled")
V100 = Card("Tesla V100-SXM2-32GB", 32768, "7.0")
P100 = Card("Tesla P100-PCIE-16GB", 16384, "6.0")
T4 = Card("Tesla T4", 15360, "7.5")
RTX_5090 = Card("NVIDIA GeForce RTX 5090", 32607, "12.0")
GB10 = Card("NVIDIA GB10", "[N/A]", "12.1")
DISPLAY = Card("NVIDIA DGX Display", 3911, "7.5")
DGX_STATION = [A100, A100, A100, DISPLAY, A100]

MISMATCH = 18, "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 580.178"
NOT_LOADED = (
    9,
    "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. "
    "Make sure that the latest NVIDIA driver is installed and running.\n",
)
NO_DEVICES = 6, "No devices were found"
LOST = "Unable to determine the device handle for GPU1: 0000:C1:00.0: Unknown Error"

FAULTS = {
    "ecc": {"ecc.errors.uncorrected.volatile.total": 2},
    "remap": {"remapped_rows.pending": "Yes"},
    "reset": {"pstate": "[GPU requires reset]"},
    "lost": {"lost": True},
    "drain": {"gpu_recovery_action": "Drain and Reset"},
    "reboot": {"gpu_recovery_action": "Reboot"},
    "prohibited": {"compute_mode": "Prohibited"},
    "exclusive": {"compute_mode": "Exclusive_Process"},
    "fabric": {"fabric.state": "In Progress"},
    "hidden": {"memory.used": 30000},
    "desktop": {"memory.used": 1900, "display_active": "Enabled"},
    "throttled": {
        f"clocks_throttle_reasons.{name}": "Active" for name in ("hw_slowdown", "hw_thermal_slowdown")
    },
}
_WELL = {
    "pstate": "P0",
    "compute_mode": "Default",
    "memory.used": 1,
    "display_active": "Disabled",
    "ecc.errors.uncorrected.volatile.total": 0,
    "retired_pages.pending": "[N/A]",
    "remapped_rows.pending": "No",
    "remapped_rows.failure": "No",
} | {
    f"clocks_throttle_reasons.{name}_slowdown": "Not Active"
    for name in ("hw", "hw_thermal", "sw_thermal", "hw_power_brake")
}

# An old driver stops at a lost GPU, and has the row remaps only in a query of their own.
_SMI = """#!/usr/bin/python3 -IS
import sys
gpus, apps, old = {gpus!r}, {apps!r}, {old!r}
kind, _, fields = sys.argv[1].partition("=")
fields = fields.split(",")
rows = apps if kind == "--query-compute-apps" else gpus
for field in fields:
    if rows and field not in rows[0] or old and kind == "--query-gpu" and "remapped" in field:
        print('Field "%s" is not a valid field to query.\\n' % field)
        sys.exit(2)
if "-i" in sys.argv:
    gpus = [gpu for gpu in gpus if str(gpu["index"]) in sys.argv[sys.argv.index("-i") + 1].split(",")]
if not gpus:
    print("No devices were found")
    sys.exit(6)
for gpu in gpus:
    if gpu.get("lost"):
        name = ("" if old else "%d: " % gpu["index"]) + "0000:C%d:00.0" % gpu["index"]
        print("Unable to determine the device handle for GPU%s: Unknown Error" % name)
        if old:
            sys.exit(255)
units = dict(used_memory="" if "nounits" in sys.argv[2] else " MiB")
for row in rows:
    if any(row["gpu_uuid"] == gpu["uuid"] and not gpu.get("lost") for gpu in gpus):
        print(", ".join(str(row[field]) + units.get(field, "") for field in fields))
"""
_NVCC = """nvcc: NVIDIA (R) Cuda compiler driver
Copyright (c) 2005-2025 NVIDIA Corporation
Cuda compilation tools, release {0}, V{0}.88
Build cuda_{0}.r{0}/compiler.36424714_0"""
_EPYC = "cpu_cores_count 96\nsimd_count 0\ngfx_target_version 0\nvendor_id 0\n"
_MI300X = "cpu_cores_count 0\nsimd_count 1216\ngfx_target_version 90402\nvendor_id 4098\ndevice_id 29857\n"


def gpu_uuid(index):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(index))}"


def smi(cards, driver="580.65.06", users=None, faults=None):
    """The text of an nvidia-smi.

    By a GPU's index, `users` gives a PID or a (PID, program), and `faults` a key of FAULTS.
    """
    release = int(driver.split(".")[0])
    gpus = [
        {"index": index, "uuid": gpu_uuid(index), "name": card.name, "memory.total": card.mib}
        | {"gpu_uuid": gpu_uuid(index), "driver_version": driver, "mig.mode.current": card.mig}
        | ({"compute_cap": card.capability} if release >= 510 else {})
        | ({"gpu_recovery_action": "None", "fabric.state": "Completed"} if release >= 570 else {})
        | _WELL
        | (FAULTS[faults[index]] if index in (faults or {}) else {})
        for index, card in enumerate(cards)
    ]
    apps = []
    for index, user in (users or {}).items():
        pid, program = user if isinstance(user, tuple) else (user, "/usr/bin/python3")
        apps.append({"gpu_uuid": gpu_uuid(index), "pid": pid, "used_memory": 9000, "process_name": program})
    return _SMI.format(gpus=gpus, apps=apps, old=release < 560)


def saying(status, text):
    return f"#!/bin/sh\necho {shlex.quote(text)}\nexit {status}\n"


def nvcc(release):
    return saying(0, _NVCC.format(release))


def nvidia(node, cards, driver="580.65.06", users=None, faults=None):
    """A number stands for so many H100s."""
    cards = [H100] * cards if isinstance(cards, int) else cards
    node.install("nvidia-smi", smi(cards, driver, users, faults))


def nvidia_on_the_bus(node):
    """The kernel's record of an A100, whatever the state of its driver."""
    device = "/sys/bus/pci/devices/0000:07:00.0"
    node.sh(
        f"mount -t tmpfs x /sys/bus && mkdir -p {device} && cd {device}"
        " && echo 0x10de >vendor && echo 0x030200 >class",
        user="root",
    )


def amd(node, count):
    """The kernel's list of a machine with MI300X GPUs. It hides /sys/class, less the network interfaces."""
    nodes = "/sys/class/kfd/kfd/topology/nodes"
    script = ["cp -a /sys/class/net /run/net", "mount -t tmpfs x /sys/class", "cp -a /run/net /sys/class/net"]
    for index, text in enumerate([_EPYC] + [_MI300X] * count):
        script += [f"mkdir -p {nodes}/{index}", f"printf {shlex.quote(text)} >{nodes}/{index}/properties"]
    node.sh(" && ".join(script), user="root")


def fake_runtime(node, versions, cuda):
    """~/env: a real interpreter, and the records of packages that are not there."""
    node.sh("/usr/bin/python3 -m venv --without-pip env")
    packages = next((node.home / "env/lib").iterdir()).relative_to(node.home) / "site-packages"
    for name, version in versions.items():
        node.write(f"{packages}/{name}-{version}.dist-info/METADATA", "")
    node.write(f"{packages}/torch/version.py", f"cuda: Optional[str] = {cuda!r}\n")
