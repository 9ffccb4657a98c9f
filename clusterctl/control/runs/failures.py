"""Finds the first real error in a failed run's log, and its node. Later errors are mostly consequences."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from clusterctl.common.runfolder import protocol
from clusterctl.control import console

LINE_LENGTH = 400  # an error line is cut to this many characters


class FailureKind(Enum):
    """The kinds of failure that are recognized in a log, and for which clusterctl has advice."""

    STUCK = auto()
    GPU_MEMORY = auto()
    NODE_MEMORY = auto()
    DISK_FULL = auto()
    COLLECTIVE_TIMEOUT = auto()
    NODE_LOST = auto()


# The first pattern that matches a line counts. Except for STUCK, these are the words of other programs.
_PATTERNS = {
    FailureKind.STUCK: (rf"^({protocol.WARNING})?{protocol.STUCK_MARKER}"),
    FailureKind.GPU_MEMORY: (
        r"CUDA out of memory|CUDA error: out of memory|NPU out of memory|No available memory for the cache"
    ),
    FailureKind.NODE_MEMORY: (
        r"running low on memory|ray\.exceptions\.OutOfMemoryError|\bMemoryError|can(no|')t allocate memory"
    ),
    FailureKind.DISK_FULL: (r"No space left on device|Disk quota exceeded|OutOfDiskError"),
    FailureKind.COLLECTIVE_TIMEOUT: (
        r"Watchdog caught collective operation timeout|NCCL.*([Tt]ime ?out|timed out)|ncclRemoteError"
    ),
    FailureKind.NODE_LOST: (r"has been marked dead|node (has )?died|NodeDiedError|node was terminated"),
}
_ADVICE = {
    FailureKind.STUCK: (
        "see where the job was stuck: `clusterctl fetch ID --only stacks`. If it was only slow, "
        "raise recovery.stall; with recovery.max_failures above 0, a stuck job is started again"
    ),
    FailureKind.GPU_MEMORY: (
        "a GPU ran out of memory. Lower train.micro_tokens or rollout.gpu_memory_utilization, or set "
        "train.zero_stage = 3, train.offload = true or train.lora_rank; "
        "`clusterctl doctor` shows other processes on the GPU"
    ),
    FailureKind.NODE_MEMORY: (
        "a node ran out of memory. Put fewer learners on each node, turn train.offload off, "
        "or lower object_store_memory in the inventory"
    ),
    FailureKind.DISK_FULL: (
        "a disk is full. `clusterctl du` shows what takes the room: remove runs that you no longer need, "
        "lower checkpoint.keep, or set data_dir or storage to a larger disk"
    ),
    FailureKind.COLLECTIVE_TIMEOUT: (
        "a collective timed out: one rank stalled, or a link is broken. Run `clusterctl doctor --collective`"
    ),
    FailureKind.NODE_LOST: (
        "a node was lost. Bring it back with `clusterctl up`; with recovery.max_failures above 0, "
        "a job then resumes by itself"
    ),
}
_ERROR = re.compile(r"(?:^|\) |: )(?:[\w.]+\.)?\w*(Error|Exception)(\(\w+\))?: \S")
_VLLM = re.compile(r"ERROR [\d-]+ [\d:]+ \[\S+:\d+\] ")  # the prefix of each line of vLLM's tracebacks
_IP = re.compile(r"(?:\bip[=:]|IP:|address:) ?(\d+\.\d+\.\d+\.\d+)")


@dataclass(frozen=True)
class Cause:
    """The line of a log that most likely explains why the run failed."""

    line: str
    ip: str | None  # of the node that had the error; None for the head, where the driver runs
    kind: FailureKind | None

    @property
    def advice(self) -> str:
        """What the user can do about this kind of failure, or "" if the kind is not known."""
        return _ADVICE[self.kind] if self.kind else ""


def first_cause(lines: Iterable[str]) -> Cause | None:
    """Returns the first error in a run's log since the job was last retried, or None if there is none.

    An error of a known `FailureKind` is preferred to any other, even to an earlier one.
    """
    known: Cause | None = None
    other: Cause | None = None
    recent_ip: str | None = None

    for raw_line in lines:
        line = _VLLM.sub("", console.plain(raw_line))

        if line.startswith(protocol.WARNING) and protocol.RETRY_MARKER in line:
            known = None
            other = None
            recent_ip = None
        if known and known.kind is FailureKind.STUCK and line == protocol.NOTE + protocol.UNSTUCK_MARKER:
            known = None

        address = _IP.search(line)
        if address and "ray::" in line:  # the first line of the traceback of an error in an actor
            recent_ip = address[1]
        ip = address[1] if address else recent_ip

        kind = _kind_of(line)
        if kind and not known:
            known = Cause(line.strip()[:LINE_LENGTH], ip, kind)
        elif not other and _ERROR.search(line) and "RayTaskError" not in line:
            other = Cause(line.strip()[:LINE_LENGTH], ip, None)

    return known or other


def _kind_of(line: str) -> FailureKind | None:
    for kind, pattern in _PATTERNS.items():
        if re.search(pattern, line):
            return kind
    return None
