"""Samples a run's processes on this node: their Python stacks, and whether they are at work.

It needs neither root nor ptrace. runner/startup/sitecustomize.py is what answers, in each process.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import tempfile
import time
from pathlib import Path
from typing import TypedDict

from ..host import procs

SAMPLES = 40
SAMPLE_SECONDS = 0.05
WORKING_STACKS = 8  # a thread that shows so many different ones is at work; one that polls shows fewer
ANSWER_SECONDS = 3
_LOGGING = re.compile(r'/(logging/__init__|warnings)\.py"')


class ProcessSample(TypedDict):
    pid: int
    parent: int
    command: str
    state: str  # as `ps` shows it
    name: str  # such as "learner 1" or "rank 1", if it is one of several ranks
    threads: list[str]  # each one's frames, innermost first; the main thread is last
    working: bool
    disk_bytes: int  # read and written so far


def set_name(name: str) -> None:
    """Name this process as a rank. The name is that of an open file, which shows even if it is frozen."""
    with contextlib.suppress(OSError):
        prefix = f"clusterctl-{os.environ.get(procs.RUN_MARK)}-{os.getpid()}-"
        Path(tempfile.mkstemp(f".{name}", prefix)[1]).unlink()


def sample(submission: str, insist: bool = False) -> list[ProcessSample]:
    """With `insist`, a process whose thread does not answer is asked by a signal."""
    held = {int(entry.name): _held(entry, submission) for entry in Path("/proc").glob("[0-9]*")}
    asked = {pid: found for pid, found in held.items() if found.keys() >= {"requests", "answers"}}
    _take_answers(asked)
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


def _held(process: Path, submission: str) -> dict[str, tuple[Path, str]]:
    """Returns the link in /proc, and its target, of each of the process's own unlinked files, by ending."""
    own = re.compile(rf".*/clusterctl-{re.escape(submission)}-{process.name}-\w+\.([\w ]+) \(deleted\)")
    found = {}
    with contextlib.suppress(OSError):
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                match = own.fullmatch(os.readlink(link))
                if match:
                    found[match[1]] = link, match[0]
    return found


def _open(file: tuple[Path, str]) -> int:
    """The process may have closed the file since, and opened another under its number."""
    descriptor = os.open(file[0], os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    if os.readlink(f"/proc/self/fd/{descriptor}") != file[1]:
        os.close(descriptor)
        raise FileNotFoundError(file[1])
    return descriptor


def _request(fifo: tuple[Path, str]) -> None:
    with os.fdopen(_open(fifo), "wb", buffering=0) as file:
        file.write(b"?")


def _await_answers(asked: dict[int, dict[str, tuple[Path, str]]], seconds: float) -> list[int]:
    """Returns the processes that have not answered by then."""
    deadline = time.monotonic() + seconds
    while True:
        silent = []
        for pid, found in asked.items():
            with contextlib.suppress(OSError):
                silent += [] if found["answers"][0].stat().st_size else [pid]
        if not silent or time.monotonic() >= deadline:
            return silent
        time.sleep(0.1)


def _take_answers(asked: dict[int, dict[str, tuple[Path, str]]]) -> dict[int, str]:
    answers = {}
    for pid, found in asked.items():
        with contextlib.suppress(OSError), os.fdopen(_open(found["answers"]), "r+b") as file:
            answers[pid] = file.read().decode(errors="replace")
            file.truncate(0)
    return answers


def _describe(pid: int, name: str, answers: str) -> ProcessSample:
    process = Path(f"/proc/{pid}")
    state, parent = (process / "stat").read_text(errors="replace").rpartition(")")[2].split()[:2]
    dumps = [_threads(dump) for dump in answers.split("\0")[:-1] or [answers]]
    stacks: dict[str, set[str]] = {}
    for thread, stack in (item for dump in dumps for item in dump.items() if not _LOGGING.search(item[1])):
        stacks.setdefault(thread, set()).add(stack)
    variables = ""
    counts = []
    with contextlib.suppress(OSError):  # a process may hide these, and a kernel may lack the second
        variables = (process / "environ").read_text(errors="replace")
        counts = re.findall(r"^(?:read|write)_bytes: (\d+)", (process / "io").read_text(), re.M)
    ranks = re.findall(r"(?:^|[\0\n])RANK=(\d+)\0", f"{variables}\0{answers}")
    return {
        "pid": pid,
        "parent": int(parent),
        "command": " ".join((process / "cmdline").read_text(errors="replace").replace("\0", " ").split()),
        "state": state,
        "name": name or (f"rank {ranks[-1]}" if ranks else ""),
        "threads": [*dumps[-1].values()],
        "working": any(len(seen) >= WORKING_STACKS for seen in stacks.values()),
        "disk_bytes": sum(map(int, counts)),
    }


def _threads(dump: str) -> dict[str, str]:
    """Returns the frames of each thread in faulthandler's output, except the one that answers.

    That one has no frame until it first gets the GIL, so only the main thread is kept without frames.
    """
    found = re.findall(r"(hread 0x\w+|^Stack).*:\n((?:  .*\n)+)", dump, re.M)
    found = [(thread, stack) for thread, stack in found[:-1] if stack.startswith("  File ")] + found[-1:]
    return {thread: stack for thread, stack in found if not stack.endswith(" in _answer\n")}
