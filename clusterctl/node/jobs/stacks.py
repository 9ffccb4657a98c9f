"""Samples the Python stacks of a run's processes on this node, to tell working processes from stuck ones.

It needs neither root nor ptrace: in each process, runner/startup/sitecustomize.py answers requests for its
stacks, through unlinked files that are reached by way of /proc.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import tempfile
import time
from pathlib import Path
from typing import Dict, Tuple, TypedDict

from ..host import procs

SAMPLES = 40
SAMPLE_SECONDS = 0.05
WORKING_STACKS = 8  # a thread with this many distinct stacks is working; a polling thread has fewer
ANSWER_SECONDS = 3
_LOGGING = re.compile(r'/(logging/__init__|warnings)\.py"')

_OpenFile = Tuple[Path, str]  # a link in /proc/PID/fd, and its target
_OpenFiles = Dict[str, _OpenFile]  # by the suffix of the file's name


class ProcessSample(TypedDict):
    """What sampling found out about one process of a run: its state, its stacks and its activity."""

    pid: int
    parent: int
    command: str
    state: str  # as `ps` shows it
    name: str  # such as "learner 1" or "rank 1", if it is one of several ranks
    threads: list[str]  # each thread's frames, innermost first; the main thread is last
    working: bool
    disk_bytes: int  # read and written so far


def set_name(name: str) -> None:
    """Labels this process with a name such as "learner 1", for reports of a stuck run.

    The label is the name of a file that the process keeps open, so it can be read even if the process is
    frozen.
    """
    with contextlib.suppress(OSError):
        prefix = f"clusterctl-{os.environ.get(procs.RUN_MARK)}-{os.getpid()}-"
        _, path = tempfile.mkstemp(f".{name}", prefix)  # the descriptor stays open
        Path(path).unlink()


def sample(submission: str, insist: bool = False) -> list[ProcessSample]:
    """Samples the stacks of a run's processes on this node for a few seconds, and describes each process.

    `submission` is the run's Ray submission ID. With `insist`, a process whose answering thread stays silent
    is made to dump its stacks by a signal.
    """
    held = {int(entry.name): _held(entry, submission) for entry in Path("/proc").glob("[0-9]*")}
    asked = {pid: found for pid, found in held.items() if found.keys() >= {"requests", "answers"}}
    _take_answers(asked)  # discard any that are left from earlier

    for _ in range(SAMPLES):
        for found in asked.values():
            with contextlib.suppress(OSError):
                _request(found["requests"])
        time.sleep(SAMPLE_SECONDS)

    if insist and _await_answers(asked, ANSWER_SECONDS):
        procs.send(_await_answers(asked, 0), signal.SIGURG)
        time.sleep(1)
    answers = _take_answers(asked)

    samples = []
    for pid in sorted(procs.members(submission, map(procs.identity, asked), procs.RUN_MARK)):
        name = min(held.get(pid, {}).keys() - {"requests", "answers"}, default="")
        with contextlib.suppress(OSError):  # it has ended
            samples.append(_describe(pid, name, answers.get(pid, "")))
    return samples


def _held(process: Path, submission: str) -> _OpenFiles:
    """Finds the unlinked files that a process keeps open for sampling, and returns them by their suffix.

    The suffixes are "requests", "answers", and the label from `set_name`.
    """
    own = re.compile(rf".*/clusterctl-{re.escape(submission)}-{process.name}-\w+\.([\w ]+) \(deleted\)")
    found = {}
    with contextlib.suppress(OSError):
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                match = own.fullmatch(os.readlink(link))
                if match:
                    found[match[1]] = (link, match[0])
    return found


def _open(file: _OpenFile) -> int:
    """Opens another process's file through its link in /proc, and returns the descriptor.

    Raises FileNotFoundError if the process has since closed that file and opened another under its number.
    """
    link, target = file
    descriptor = os.open(link, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    if os.readlink(f"/proc/self/fd/{descriptor}") != target:
        os.close(descriptor)
        raise FileNotFoundError(target)
    return descriptor


def _request(fifo: _OpenFile) -> None:
    """Asks a process for one dump of its stacks, by writing a byte to its FIFO."""
    with os.fdopen(_open(fifo), "wb", buffering=0) as file:
        file.write(b"?")


def _await_answers(asked: dict[int, _OpenFiles], seconds: float) -> list[int]:
    """Waits up to `seconds` for each process to dump its stacks. Returns the PIDs of those that have not."""
    deadline = time.monotonic() + seconds
    while True:
        silent = []
        for pid, found in asked.items():
            with contextlib.suppress(OSError):
                link, _ = found["answers"]
                if not link.stat().st_size:
                    silent.append(pid)
        if not silent or time.monotonic() >= deadline:
            return silent
        time.sleep(0.1)


def _take_answers(asked: dict[int, _OpenFiles]) -> dict[int, str]:
    """Returns the stack dumps that each process has written so far, by PID, and empties their files."""
    answers = {}
    for pid, found in asked.items():
        with contextlib.suppress(OSError), os.fdopen(_open(found["answers"]), "r+b") as file:
            answers[pid] = file.read().decode(errors="replace")
            file.truncate(0)
    return answers


def _describe(pid: int, name: str, answers: str) -> ProcessSample:
    """Builds the sample of one process, from /proc and from the stack dumps in `answers`."""
    process = Path(f"/proc/{pid}")
    status = (process / "stat").read_text(errors="replace")
    state, parent = status.rpartition(")")[2].split()[:2]

    complete_dumps = answers.split("\0")[:-1]
    dumps = [_threads(dump) for dump in complete_dumps or [answers]]

    variables = ""
    counts = []
    with contextlib.suppress(OSError):  # a process may hide these, and a kernel may lack the second
        variables = (process / "environ").read_text(errors="replace")
        counts = re.findall(r"^(?:read|write)_bytes: (\d+)", (process / "io").read_text(), re.M)
    ranks = re.findall(r"(?:^|[\0\n])RANK=(\d+)\0", f"{variables}\0{answers}")
    if not name and ranks:
        name = f"rank {ranks[-1]}"

    command_line = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
    return {
        "pid": pid,
        "parent": int(parent),
        "command": " ".join(command_line.split()),
        "state": state,
        "name": name,
        "threads": list(dumps[-1].values()),
        "working": _is_working(dumps),
        "disk_bytes": sum(map(int, counts)),
    }


def _is_working(dumps: list[dict[str, str]]) -> bool:
    """True if some thread shows many distinct stacks across the dumps. Stacks inside logging do not count."""
    stacks: dict[str, set[str]] = {}
    for dump in dumps:
        for thread, stack in dump.items():
            if not _LOGGING.search(stack):
                stacks.setdefault(thread, set()).add(stack)
    return any(len(seen) >= WORKING_STACKS for seen in stacks.values())


def _threads(dump: str) -> dict[str, str]:
    """Parses faulthandler's output into each thread's frames, leaving out the thread that writes the dumps.

    That thread has no frame until it first gets the GIL. So a thread without frames is dropped too, unless it
    is the main thread.
    """
    found = re.findall(r"(hread 0x\w+|^Stack).*:\n((?:  .*\n)+)", dump, re.M)
    found = [(thread, stack) for thread, stack in found[:-1] if stack.startswith("  File ")] + found[-1:]
    return {thread: stack for thread, stack in found if not stack.endswith(" in _answer\n")}
