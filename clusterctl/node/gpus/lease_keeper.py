"""The two keeper processes that hold one GPU's lease, so that it outlasts the broker and the lease holder.

Each keeper has the lease's sockets open, and replaces the other keeper if that one dies. The lease holder
kills both to release the lease. They exit by themselves only after the raylet and all of its jobs have ended.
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
MARK = "CLUSTERCTL_LEASE_OF"  # in their environment: the raylet's identity, and Ray's ID of the GPU
POLL_SECONDS = 0.5
START_SECONDS = 60
_MODULE = __name__.partition(".node.")[2]  # this module's path below `node`, which the keeper imports
_PROGRAM = """{loader}
sys.meta_path.insert(0, Importer({sources!r}))
import_module(PACKAGE + ".{module}").keep({raylet!r})
"""


def start(sources: dict[str, str], raylet: str, gpu: str, lease: list[socket.socket]) -> None:
    """Starts the two keeper processes for a GPU, hands them the lease's sockets, and closes the sockets here.

    clusterctl is not installed on the node, so `sources` holds the text of each module that a keeper imports.
    """
    program = _PROGRAM.format(loader=sources["loader.py"], sources=sources, module=_MODULE, raylet=raylet)
    try:
        subprocess.run(
            [sys.executable, "-I", "-S", "-", NAME, gpu],
            input=program.encode(),
            env={**os.environ, MARK: f"{raylet} {gpu}"},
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


def exist(raylet: str, gpu: str) -> bool:
    """True if a keeper process holds the lease of this GPU for the raylet with this process identity."""
    return bool(procs.members(f"{raylet} {gpu}", [], MARK))


def end(raylet: str, gpu: str) -> None:
    """Releases a GPU's lease by ending its keeper processes."""
    procs.end(f"{raylet} {gpu}", [None], mark=MARK)


def keep(raylet: str) -> None:
    """The main function of a lease keeper. It keeps two processes alive while the GPU's lease is needed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `down` sends SIGTERM while jobs still run
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if os.fork():  # detach, since Ray kills the children of an actor that ends
        return

    lifetime = _lifetime(raylet)
    while next(lifetime, False):
        with _fork_partner() as partner:
            while not select.select([partner], [], [], POLL_SECONDS)[0]:
                if not next(lifetime, False):
                    return


def _lifetime(raylet: str) -> Iterator[bool]:
    """Yields True for as long as the raylet is alive, or any job process that has outlived the raylet."""
    while procs.living(raylet):
        yield True

    survivors: list[str | None] = []
    for pids in procs.jobs(os.environ.get(procs.MARK)).values():
        survivors += [procs.identity(pid) for pid in pids]
    while any(map(procs.living, survivors)):
        yield True


def _fork_partner() -> socket.socket:
    """Forks a second keeper.

    In both processes, returns a socket that becomes readable when the other dies.
    """
    parent_end, child_end = socket.socketpair()
    is_child = False
    try:
        is_child = os.fork() == 0
    except OSError:  # at the limit of processes, a single keeper holds the lease until a retry succeeds
        time.sleep(POLL_SECONDS)

    if is_child:
        parent_end.close()
        return child_end
    child_end.close()
    return parent_end
