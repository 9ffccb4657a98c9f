"""Keeps the GPU broker running on the head: installs its code, starts it, and replaces it if it is frozen.

The supervisor and the runners of jobs with GPUs all watch it, so it is replaced if any of them lives.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import Refusal, paths
from ..files import file_io
from ..host import procs
from ..records import NodeSpec

MODULE = "clusterctl.runner.gpus"
CODE = "broker.zip"  # in the head's own folder
QUEUE = "clusterctl-queue"  # in the folder of Ray's session. It has the next three
LOCK = "broker.lock"  # locked and touched by the broker, and holds its `procs.identity`
LOG = "broker.log"
REPORT = "verdicts.json"  # a `tickets.BrokerReport`
LOG_BYTES = 1 << 20
LOOK_SECONDS = 1
FROZEN_LOOKS = 20  # a watcher counts its own looks, so a pause of the whole machine condemns nobody
LONGEST_PAUSE = 30  # looks, before a broker that keeps failing is started again


class Watch:
    """`launch` returns the runtime's Python, its variables, and a folder or archive with our package."""

    def __init__(
        self, queue: Path, cluster: str, launch: Callable[[], tuple[str, dict[str, str], Path]]
    ) -> None:
        self._queue = queue
        self._cluster = cluster
        self._launch = launch
        self._sign, self._silent = 0, 0  # the broker's last sign of life, and the looks since
        self._pause = self._since_start = 0  # in looks
        self.starts = 0

    def look(self) -> None:
        """Call it every LOOK_SECONDS."""
        lock = self._queue / LOCK
        self._since_start += 1
        if is_locked(lock):
            sign = lock.stat().st_mtime_ns
            self._sign, self._silent = sign, self._silent + 1 if sign == self._sign else 0
            self._pause *= self._since_start < LONGEST_PAUSE
            if self._silent >= FROZEN_LOOKS:
                _kill(lock)
        elif self._since_start > self._pause:
            self._pause = min(2 * self._pause + 2, LONGEST_PAUSE)
            self._since_start = 0
            self.starts += 1
            self._start()

    def _start(self) -> None:
        """The shell ends at once, so Ray sees no child of a runner. Of two brokers, one gets the lock."""
        python, env, code = self._launch()
        env = {**env, "PYTHONPATH": ":".join(filter(None, [str(code), env.get("PYTHONPATH")]))}
        command = ["sh", "-c", '"$@" &', "sh", python, "-B", "-m", MODULE, str(self._queue), self._cluster]
        self._queue.mkdir(exist_ok=True)
        with (self._queue / LOG).open("a") as log:
            if log.tell() > LOG_BYTES:
                log.truncate(0)
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            subprocess.run(command, env=env, cwd=self._queue, start_new_session=True, **streams)


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def take_post(queue: Path) -> int | None:
    """Makes this process the broker, and returns the open lock for it to touch; or None if there is one."""
    lock = os.open(queue / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        paths.await_lock(lock, 0.5, "")  # a watcher's look locks it for a moment
    except Refusal:
        return None
    with contextlib.suppress(OSError):
        os.ftruncate(lock, os.write(lock, str(procs.identity(os.getpid())).encode()))
    return lock


def _kill(lock: Path) -> None:
    pid = procs.living(file_io.contents(lock).decode())
    if pid:
        procs.send({pid}, signal.SIGKILL)


def _queue(cluster: str) -> Path:
    return (paths.live_dir(cluster) / "session_latest").resolve() / QUEUE


def supervise(
    spec: NodeSpec, ray: str, python: Callable[[], tuple[str, dict[str, str]]], log: Callable[[str], None]
) -> None:
    """Watches the broker while the process `ray` lives, once `install` has left its code."""
    cluster = spec["cluster"]
    address = f"{spec['ip']}:{spec['port']}"
    code = paths.node_dir(cluster, spec["node"]) / CODE

    def launch() -> tuple[str, dict[str, str], Path]:
        log("starting the GPU broker")
        interpreter, env = python()
        return interpreter, {**env, "RAY_ADDRESS": address}, code

    watch = Watch(_queue(cluster), cluster, launch)
    while procs.living(ray):
        try:
            if code.exists():
                watch.look()
        except (Refusal, OSError) as error:
            log(f"cannot start the GPU broker: {error}")
        time.sleep(LOOK_SECONDS)


def install(cluster: str, node: str, data: bytes = b"") -> None:
    """Keep the archive `data` as the broker's code, and replace a broker of other code. Empty, it is removed.

    A broker of an earlier release would take its leases with it, and is left to end with its last job.
    """
    code = paths.node_dir(cluster, node) / CODE
    if file_io.contents(code) == data:
        return
    if data:
        file_io.write(code, data)
    else:
        file_io.delete(code)
    if "format" in report(cluster):
        _kill(_queue(cluster) / LOCK)


def report(cluster: str) -> dict[str, Any]:
    return file_io.read_json(_queue(cluster) / REPORT)


def is_on_duty(cluster: str) -> bool:
    """Returns whether a broker with lease keepers runs, or is about to be started."""
    said = report(cluster)
    return "format" in said if said else any(paths.cluster_dir(cluster).glob(f"nodes/*/{CODE}"))


def await_guard(cluster: str, nodes: list[str], seconds: float) -> None:
    """Returns once Ray can give out no card of these nodes, by Ray's IDs, that the cluster has not leased."""
    deadline = time.monotonic() + seconds
    queue = _queue(cluster)
    while time.monotonic() < deadline:
        said = report(cluster)
        is_earlier_release = bool(said) and "format" not in said
        if is_locked(queue / LOCK) and (is_earlier_release or {*nodes} <= {*said.get("guarded", ())}):
            return
        time.sleep(0.1)
    raise Refusal(
        f"after {seconds:g} s, Ray can still give out GPUs that this cluster has not leased; run `up` again. "
        f"The end of {queue / LOG}:\n{file_io.tail(queue / LOG)}"
    )
