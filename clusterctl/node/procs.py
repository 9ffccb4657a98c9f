"""Finds and ends the processes of one cluster, and no others. Names are never used."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from . import Refusal

MARK = "CLUSTERCTL_MEMBER_OF"  # in the environment of everything that Ray starts for a cluster


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _stat(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat that follow the name; None once every thread has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None
    return fields if fields and (fields[0] not in "ZX" or int(fields[17]) > 1) else None


def identity(pid: int) -> str | None:
    """Names one process for ever: a PID alone is used again."""
    fields = _stat(pid)
    return f"{pid} {fields[19]} {boot_id()}" if fields else None


def living(name: str | None) -> int | None:
    """The PID of the process with this identity, while it runs."""
    if not name:
        return None
    pid = int(name.split()[0])
    return pid if identity(pid) == name else None


def members(cluster: str, roots: Iterable[str | None]) -> set[int]:
    """The roots, this user's processes that carry the cluster's mark, and all below either."""
    mark = f"{MARK}={cluster}".encode()
    found = {pid for pid in map(living, roots) if pid}
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        fields = _stat(int(entry.name))
        if not fields:
            continue
        children.setdefault(int(fields[1]), []).append(int(entry.name))
        with contextlib.suppress(OSError):
            if entry.stat().st_uid == os.getuid() and mark in (entry / "environ").read_bytes().split(b"\0"):
                found.add(int(entry.name))
    queue = list(found)
    while queue:
        new = set(children.get(queue.pop(), ())) - found
        found |= new
        queue.extend(new)
    return found - {os.getpid()}


def end(cluster: str, roots: list[str | None], grace: float = 0) -> int:
    """End the cluster's processes and return how many there were. `grace` lets Ray sign off first.

    The first root, the supervisor, adopts orphans. It is frozen and dies last, so that none can slip away.
    """
    keeper = {pid for pid in [living(roots[0])] if pid and pid != os.getpid()}
    _signal(keeper, signal.SIGSTOP)
    seen = members(cluster, roots)
    if grace:
        _signal(seen - keeper, signal.SIGTERM)
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and any(map(_stat, seen - keeper)):
            time.sleep(0.05)
    roots = [*roots, *map(identity, seen)]
    deadline = time.monotonic() + 30  # a process may take long to give a GPU back
    while True:
        left = members(cluster, roots)
        if not left:
            return len(seen)
        if time.monotonic() > deadline:
            _signal(keeper, signal.SIGKILL)
            raise Refusal(
                f"processes {sorted(left - keeper)} outlived SIGKILL by 30 s: they are stuck in a driver "
                "or a network disk, or belong to another user"
            )
        _signal(left - keeper or keeper, signal.SIGKILL)
        time.sleep(0.02)


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
