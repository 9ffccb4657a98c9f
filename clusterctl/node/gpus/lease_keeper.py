"""The two processes that hold one card's lease, so that it outlasts the broker and the lease holder.

Each has the lease's sockets open, and replaces the other if that dies. The lease holder ends both to give the
lease up. They end by themselves only after the raylet, once no process of its jobs is left.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from ..host import procs

NAME = "clusterctl-lease-keeper"  # on their command line
MARK = "CLUSTERCTL_LEASE_OF"  # in their environment: the raylet, and its name for the card
POLL_SECONDS = 0.5
START_SECONDS = 60
_MODULE = __name__.partition(".node.")[2]  # its path below this package, which the keeper imports
_PROGRAM = """{loader}
sys.meta_path.insert(0, Importer({sources!r}))
import_module(PACKAGE + ".{module}").keep({raylet!r})
"""


def start(sources: dict[str, str], raylet: str, card: str, lease: list[socket.socket]) -> None:
    """Hands the lease to a new pair. The node has no file of our code, so `sources` has its modules."""
    program = _PROGRAM.format(loader=sources["loader.py"], sources=sources, module=_MODULE, raylet=raylet)
    try:
        subprocess.run(
            [sys.executable, "-I", "-S", "-", NAME, card],
            input=program.encode(),
            env={**os.environ, MARK: f"{raylet} {card}"},
            cwd="/",
            pass_fds=[held.fileno() for held in lease],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            timeout=START_SECONDS,
            check=True,
        )
    finally:
        for held in lease:
            held.close()


def exist(raylet: str, card: str) -> bool:
    return bool(procs.members(f"{raylet} {card}", [], MARK))


def end(raylet: str, card: str) -> None:
    procs.end(f"{raylet} {card}", [None], mark=MARK)


def keep(raylet: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `down` sends it while jobs still run
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if os.fork():  # Ray kills the children of an actor that ends
        return
    lifetime = _lifetime(raylet)
    while next(lifetime, False):
        with _twin() as line:
            while not select.select([line], [], [], POLL_SECONDS)[0]:
                if not next(lifetime, False):
                    return


def _lifetime(raylet: str) -> Iterator[bool]:
    """Yields for as long as the raylet lives, or a job's process that has outlived it."""
    while procs.living(raylet):
        yield True
    jobs = procs.jobs(os.environ.get(procs.MARK))
    left = [procs.identity(pid) for pids in jobs.values() for pid in pids]
    while any(map(procs.living, left)):
        yield True


def _twin() -> socket.socket:
    """Forks. Each of the two gets a socket that becomes readable when the other has ended."""
    ours, theirs = socket.socketpair()
    try:
        if not os.fork():
            ours, theirs = theirs, ours
    except OSError:  # at the limit of processes, one keeper has to do for a while
        time.sleep(POLL_SECONDS)
    theirs.close()
    return ours
