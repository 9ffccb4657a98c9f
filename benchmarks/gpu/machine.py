"""This machine's GPUs, and the memory that is in use."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from clusterctl.common.config.memory_choices import GIB
from clusterctl.errors import BadInput
from tests.gpu_check import gpu_memory

QUERY = ["nvidia-smi", "--query-gpu=index,name,memory.total", "--format=csv,noheader,nounits"]
MOST_GPUS = 16  # the smallest batch divides by this


@dataclass(frozen=True)
class Gpus:
    """The GPUs that both trainers get."""

    indices: list[int]
    name: str
    memory: int  # bytes of each

    def __str__(self) -> str:
        return f"{len(self.indices)} x {self.name}, {self.memory / GIB:.0f} GiB each"


def choose(listing: str, wanted: list[int] | None) -> Gpus | None:
    """The largest kind of GPU in nvidia-smi's listing: a power of two of them, so that batches divide."""
    rows = re.findall(r"^(\d+), (.*), (\d+)$", listing, re.MULTILINE)
    found = {int(index): (int(mib) << 20, name) for index, name, mib in rows}
    missing = set(wanted or ()) - found.keys()
    if missing:
        raise BadInput(f"--gpus names {min(missing)}, but nvidia-smi lists {[*found]}; choose among those")
    if not found:
        return None
    memory, name = largest = max(found[index] for index in wanted or found)
    alike = [index for index in sorted({*(wanted or found)}) if found[index] == largest][:MOST_GPUS]
    return Gpus(alike[: 1 << len(alike).bit_length() - 1], name, memory)


def find_gpus(wanted: list[int] | None) -> Gpus | None:
    if not shutil.which(QUERY[0]):
        return choose("", wanted)
    return choose(subprocess.run(QUERY, capture_output=True, text=True, timeout=60).stdout, wanted)


def memory_used(gpus: Gpus | None) -> list[int]:
    """Bytes on each GPU; with none, in the host's memory."""
    if gpus:
        used = gpu_memory.used()
        return [used[index] for index in gpus.indices]
    kib = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
    return [(int(kib["MemTotal"]) - int(kib["MemAvailable"])) << 10]
