"""Finds and ends the processes of one cluster or one run, and no others. It never goes by their names."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from .. import Refusal

MARK = "CLUSTERCTL_MEMBER_OF"  # in the environment of everything that Ray starts for a cluster
RUN_MARK = "CLUSTERCTL_PROCESS_OF"  # the same for a run's job; its value is the submission
PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become a subreaper: descendants that detach themselves stay below, where `members` finds them."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _stat(pid: int) -> list[str] | None:
    """Returns the fields of /proc/PID/stat after the name, or None once every thread has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None
    return fields if fields and (fields[0] not in "ZX" or int(fields[17]) > 1) else None


def identity(pid: int) -> str | None:
    """Returns a name for the process that, unlike its PID, is never reused."""
    fields = _stat(pid)
    return f"{pid} {fields[19]} {boot_id()}" if fields else None


def living(name: str | None) -> int | None:
    """Returns the PID of the process with this identity, or None once it has ended."""
    if not name:
        return None
    pid = int(name.split()[0])
    return pid if identity(pid) == name else None


def outlives(name: str | None, seconds: float) -> bool:
    """Returns whether the process with this identity still runs `seconds` from now."""
    deadline = time.monotonic() + seconds
    while living(name) and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(living(name))


def environment(pid: int | None) -> dict[str, str]:
    """Returns the variables that the process was started with; none if it has ended or is another user's."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def jobs(cluster: str | None) -> dict[str, set[int]]:
    """Returns the processes of each of the cluster's jobs, by its submission.

    `cluster` is None on a node whose Ray was started by hand.
    """
    marks = (environment(int(entry.name)) for entry in Path("/proc").glob("[0-9]*"))
    submissions = {found[RUN_MARK] for found in marks if RUN_MARK in found and found.get(MARK) == cluster}
    return {submission: members(submission, [], RUN_MARK) for submission in submissions}


def members(cluster: str | None, roots: Iterable[str | None], mark: str = MARK) -> set[int]:
    """Returns the roots, this user's processes whose variable `mark` is `cluster`, and their descendants.

    With RUN_MARK, pass a run's submission as `cluster`.
    """
    variable = f"{mark}={cluster}".encode()
    found = {pid for pid in map(living, roots) if pid}
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        fields = _stat(int(entry.name))
        if not fields:
            continue
        children.setdefault(int(fields[1]), []).append(int(entry.name))
        with contextlib.suppress(OSError):
            mine = cluster is not None and entry.stat().st_uid == os.getuid()
            if mine and variable in (entry / "environ").read_bytes().split(b"\0"):
                found.add(int(entry.name))
    queue = list(found)
    while queue:
        new = set(children.get(queue.pop(), ())) - found
        found |= new
        queue.extend(new)
    return found - {os.getpid()}


def end(cluster: str | None, roots: list[str | None], grace: float = 0, mark: str = MARK) -> int:
    """End the `members` and return how many there were. `grace` lets Ray shut down first.

    The first root, the supervisor, adopts orphans. It is frozen and killed last, so that no process escapes.
    """
    adopter = {pid for pid in [living(roots[0])] if pid and pid != os.getpid()}
    send(adopter, signal.SIGSTOP)
    seen = members(cluster, roots, mark)
    if grace:
        send(seen - adopter, signal.SIGTERM)
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and any(map(_stat, seen - adopter)):
            time.sleep(0.05)
    roots = [*roots, *map(identity, seen)]
    deadline = time.monotonic() + 30  # a process may take long to give a GPU back
    while left := members(cluster, roots, mark):
        if time.monotonic() > deadline:
            send(adopter, signal.SIGKILL)
            raise Refusal(
                f"processes {sorted(left - adopter)} outlived SIGKILL by 30 s: they are stuck in a driver "
                "or a network disk, or belong to another user"
            )
        send(left - adopter or adopter, signal.SIGKILL)
        time.sleep(0.02)
    return len(seen)


def send(pids: Iterable[int], number: int) -> None:
    """Signal the oldest process first: a shell whose child dies before it would exit without its `trap`."""
    started = {pid: int(fields[19]) for pid in pids if (fields := _stat(pid))}
    for pid in sorted(started, key=lambda pid: (started[pid], pid)):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
