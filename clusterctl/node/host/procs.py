"""Finds and ends the processes of one cluster or one run, and no others.

Processes are recognized by an environment variable or by their ancestry, never by their names.
"""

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
RUN_MARK = "CLUSTERCTL_PROCESS_OF"  # the same for a run's job; its value is Ray's submission ID
PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this process a subreaper, so that descendants that daemonize stay below it and can be found."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def boot_id() -> str:
    """Returns the kernel's random ID of the current boot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _stat(pid: int) -> list[str] | None:
    """Returns the fields of /proc/PID/stat after the name, or None once every thread has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None
    if not fields:
        return None

    is_zombie = fields[0] in "ZX"
    if is_zombie and int(fields[17]) <= 1:  # field 17 is the number of threads
        return None
    return fields


def identity(pid: int) -> str | None:
    """Returns a process's unique identity (PID, start time and boot ID), or None if it has ended."""
    fields = _stat(pid)
    return f"{pid} {fields[19]} {boot_id()}" if fields else None


def living(name: str | None) -> int | None:
    """Returns the PID of the process with this identity, or None once it has ended."""
    if not name:
        return None
    pid = int(name.split()[0])
    return pid if identity(pid) == name else None


def outlives(name: str | None, seconds: float) -> bool:
    """Waits up to `seconds` for the process with this identity to end. Returns True if it still runs."""
    deadline = time.monotonic() + seconds
    while living(name) and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(living(name))


def environment(pid: int | None) -> dict[str, str]:
    """Returns the environment that a process was started with, or {} if it has ended or is another user's."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def jobs(cluster: str | None) -> dict[str, set[int]]:
    """Returns the PIDs of each of the cluster's jobs on this node, by the job's Ray submission ID.

    `cluster` is None on a node whose Ray was started by hand.
    """
    submissions = set()
    for entry in Path("/proc").glob("[0-9]*"):
        variables = environment(int(entry.name))
        if RUN_MARK in variables and variables.get(MARK) == cluster:
            submissions.add(variables[RUN_MARK])
    return {submission: members(submission, [], RUN_MARK) for submission in submissions}


def members(cluster: str | None, roots: Iterable[str | None], mark: str = MARK) -> set[int]:
    """Returns the PIDs of the processes that belong to a cluster or a run, except this process.

    Those are the `roots` (process identities), this user's processes whose environment variable `mark` equals
    `cluster`, and the descendants of both. With RUN_MARK, pass a run's submission ID as `cluster`.
    """
    variable = f"{mark}={cluster}".encode()
    found = {pid for pid in map(living, roots) if pid}
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        fields = _stat(int(entry.name))
        if not fields:
            continue
        parent = int(fields[1])
        children.setdefault(parent, []).append(int(entry.name))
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
    """Kills the processes of a cluster or a run (see `members`), and returns how many there were.

    With `grace`, they first get SIGTERM and that many seconds to shut down. The first root is the supervisor,
    which adopts orphans. It is frozen first and killed last, so that no process escapes.
    """
    adopter_pid = living(roots[0])
    adopter = {adopter_pid} if adopter_pid and adopter_pid != os.getpid() else set()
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
        others = left - adopter
        send(others or adopter, signal.SIGKILL)
        time.sleep(0.02)
    return len(seen)


def send(pids: Iterable[int], number: int) -> None:
    """Sends the signal `number` to each of the processes, oldest first.

    The order matters: a shell whose child died first would exit without running its `trap`.
    """
    started = {}
    for pid in pids:
        fields = _stat(pid)
        if fields:
            started[pid] = int(fields[19])
    for pid in sorted(started, key=lambda pid: (started[pid], pid)):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
