"""Keeps the GPU broker running on the head: installs its code, starts it, and replaces it if it is frozen.

The broker is the process that leases GPUs for the cluster's jobs. The head's supervisor and the runner of
each job with GPUs all watch the broker, so it is replaced as long as any of these processes lives.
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
QUEUE = "clusterctl-queue"  # a folder in Ray's session folder, which holds the next three files
LOCK = "broker.lock"  # the broker locks it, touches it as a heartbeat, and writes its `procs.identity` in it
LOG = "broker.log"
REPORT = "verdicts.json"  # a `tickets.BrokerReport`
LOG_BYTES = 1 << 20
LOOK_SECONDS = 1  # between two polls of the broker
# A broker with no heartbeat for this many polls is killed. Polls are counted, and not seconds, so that a
# suspended machine does not trigger the kill.
FROZEN_POLLS = 20
LONGEST_BACKOFF = 30  # the most polls to wait before restarting a broker that keeps failing


class Watch:
    """A watchdog that starts the GPU broker when none runs, and kills a broker whose heartbeat has stopped.

    `launch` returns what is needed to start a broker: the runtime's Python, its environment variables, and a
    folder or archive that holds the clusterctl package.
    """

    def __init__(
        self, queue: Path, cluster: str, launch: Callable[[], tuple[str, dict[str, str], Path]]
    ) -> None:
        self._queue = queue
        self._cluster = cluster
        self._launch = launch
        self._heartbeat = 0  # the modification time of the lock file at the last poll
        self._silent_polls = 0  # since the heartbeat last changed
        self._backoff_polls = 0  # to wait between one start and the next
        self._polls_since_start = 0
        self.starts = 0

    def look(self) -> None:
        """Polls the GPU broker once, and starts or kills it if needed. Call this every LOOK_SECONDS."""
        lock = self._queue / LOCK
        self._polls_since_start += 1

        if is_locked(lock):
            heartbeat = lock.stat().st_mtime_ns
            if heartbeat == self._heartbeat:
                self._silent_polls += 1
            else:
                self._silent_polls = 0
            self._heartbeat = heartbeat

            if self._polls_since_start >= LONGEST_BACKOFF:  # the broker has stayed up
                self._backoff_polls = 0
            if self._silent_polls >= FROZEN_POLLS:
                _kill(lock)
        elif self._polls_since_start > self._backoff_polls:
            self._backoff_polls = min(2 * self._backoff_polls + 2, LONGEST_BACKOFF)
            self._polls_since_start = 0
            self.starts += 1
            self._start()

    def _start(self) -> None:
        """Starts a GPU broker in the background, detached from this process.

        The shell that starts the broker exits at once, so Ray does not see the broker as a runner's child.
        If two watchdogs start a broker at the same time, only one of the brokers gets the lock file.
        """
        python, env, code = self._launch()
        import_path = str(code)
        if env.get("PYTHONPATH"):
            import_path += ":" + env["PYTHONPATH"]
        env = {**env, "PYTHONPATH": import_path}
        command = ["sh", "-c", '"$@" &', "sh", python, "-B", "-m", MODULE, str(self._queue), self._cluster]

        self._queue.mkdir(exist_ok=True)
        with (self._queue / LOG).open("a") as log:
            if log.tell() > LOG_BYTES:
                log.truncate(0)
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            subprocess.run(command, env=env, cwd=self._queue, start_new_session=True, **streams)


def is_locked(path: Path) -> bool:
    """True if some process holds an exclusive `flock` on the file."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def become_broker(queue: Path) -> int | None:
    """Makes this process the cluster's GPU broker by locking the broker's lock file.

    Returns the file's descriptor, which the broker touches as its heartbeat, or None if another broker runs.
    """
    lock = os.open(queue / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        paths.await_lock(lock, 0.5, "")  # a watchdog's poll holds the lock for a moment
    except Refusal:
        return None

    with contextlib.suppress(OSError):
        identity = str(procs.identity(os.getpid()))
        length = os.write(lock, identity.encode())
        os.ftruncate(lock, length)
    return lock


def _kill(lock: Path) -> None:
    """Kills the GPU broker whose process identity is written in the lock file, if that process is alive."""
    pid = procs.living(file_io.contents(lock).decode())
    if pid:
        procs.send({pid}, signal.SIGKILL)


def _queue(cluster: str) -> Path:
    """Returns the folder of the job queue in the cluster's current Ray session."""
    return (paths.live_dir(cluster) / "session_latest").resolve() / QUEUE


def supervise(
    spec: NodeSpec, ray: str, python: Callable[[], tuple[str, dict[str, str]]], log: Callable[[str], None]
) -> None:
    """Keeps the GPU broker running for as long as the Ray process with the identity `ray` lives.

    No broker is started until `install` has stored the broker's code on this node.
    """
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
    """Stores the zip archive `data` as the GPU broker's code. Empty `data` deletes the stored code.

    If the code has changed, the running broker is killed, so that its watchdog restarts it with the new code.
    A broker of an earlier release is not killed, since its leases would end with it. It exits after its last
    job.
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
    """Returns the latest report that the GPU broker has written, or {} if there is none."""
    return file_io.read_json(_queue(cluster) / REPORT)


def manages_leases(cluster: str) -> bool:
    """True if a GPU broker that holds its leases in keeper processes runs, or is about to be started."""
    latest = report(cluster)
    if latest:
        return "format" in latest  # the report of an earlier release has no format
    return any(paths.cluster_dir(cluster).glob(f"nodes/*/{CODE}"))


def await_guard(cluster: str, nodes: list[str], seconds: float) -> None:
    """Waits until the GPU broker has blocked Ray from using the GPUs that this cluster has not leased.

    `nodes` are the Ray IDs of the nodes to wait for. Raises Refusal after `seconds`.
    """
    deadline = time.monotonic() + seconds
    queue = _queue(cluster)
    while time.monotonic() < deadline:
        latest = report(cluster)
        is_earlier_release = bool(latest) and "format" not in latest
        are_guarded = set(nodes) <= set(latest.get("guarded", ()))
        if is_locked(queue / LOCK) and (is_earlier_release or are_guarded):
            return
        time.sleep(0.1)
    raise Refusal(
        f"after {seconds:g} s, Ray can still give out GPUs that this cluster has not leased; run `up` again. "
        f"The end of {queue / LOG}:\n{file_io.tail(queue / LOG)}"
    )
