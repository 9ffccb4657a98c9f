"""Finds the first real error in a failed run's log, and its node. Later errors mostly follow from it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from clusterctl import console
from clusterctl.runfolder import protocol
from clusterctl.runfolder.spec import STUCK, UNSTUCK

# The first that matches a line counts.
KINDS = [
    (
        rf"^({protocol.WARNING})?{STUCK}",
        "see where it stood: `clusterctl fetch ID --only stacks`. If it was only slow, raise recovery.stall; "
        "with recovery.max_failures above 0, a stuck job is started again",
    ),
    (
        r"CUDA out of memory|CUDA error: out of memory|NPU out of memory|No available memory for the cache",
        "a GPU ran out of memory. Lower train.micro_tokens or rollout.gpu_memory_utilization, or set "
        "train.zero_stage = 3, train.offload = true or train.lora_rank; "
        "`clusterctl doctor` shows others on the GPU",
    ),
    (
        r"running low on memory|ray\.exceptions\.OutOfMemoryError|\bMemoryError|can(no|')t allocate memory",
        "a node ran out of memory. Put fewer learners on each node, turn train.offload off, "
        "or lower object_store_memory in the inventory",
    ),
    (
        r"No space left on device|Disk quota exceeded|OutOfDiskError",
        "a disk is full. `clusterctl du` shows what takes the room: remove runs that you no longer need, "
        "lower checkpoint.keep, or set data_dir or storage to a larger disk",
    ),
    (
        r"Watchdog caught collective operation timeout|NCCL.*([Tt]ime ?out|timed out)|ncclRemoteError",
        "a collective timed out: one rank stalled, or a link is broken. Run `clusterctl doctor --collective`",
    ),
    (
        r"has been marked dead|node (has )?died|NodeDiedError|node was terminated",
        "a node was lost. Bring it back with `clusterctl up`; with recovery.max_failures above 0, "
        "a job then goes on by itself",
    ),
]
_ERROR = re.compile(r"(?:^|\) |: )(?:[\w.]+\.)?\w*(Error|Exception)(\(\w+\))?: \S")
_VLLM = re.compile(r"ERROR [\d-]+ [\d:]+ \[\S+:\d+\] ")  # before each line of its tracebacks
_IP = re.compile(r"(?:\bip[=:]|IP:|address:) ?(\d+\.\d+\.\d+\.\d+)")


@dataclass(frozen=True)
class Cause:
    line: str
    ip: str | None  # None: the head, where the driver runs
    advice: str


def first_cause(lines: Iterable[str]) -> Cause | None:
    """Returns the first error since the engine last started. One of a known kind goes before any other."""
    known = other = recent_ip = None
    for line in (_VLLM.sub("", console.plain(line)) for line in lines):
        if line.startswith(protocol.WARNING) and "starting it again" in line:
            known = other = recent_ip = None
        if known and STUCK in known.line and line == protocol.NOTE + UNSTUCK:
            known = None
        found = _IP.search(line)
        if found and "ray::" in line:  # heads the traceback of an error in an actor
            recent_ip = found[1]
        ip = found[1] if found else recent_ip
        advice = next((advice for pattern, advice in KINDS if re.search(pattern, line)), "")
        if advice and not known:
            known = Cause(line.strip()[:400], ip, advice)
        elif not other and _ERROR.search(line) and "RayTaskError" not in line:
            other = Cause(line.strip()[:400], ip, "")
    return known or other
