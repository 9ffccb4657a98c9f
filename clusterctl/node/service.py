"""Starts, inspects and stops a cluster's supervisor on this node: the process that keeps Ray running."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import Refusal, paths
from .files import file_io
from .host import autostart, container, net, procs
from .loader import PACKAGE
from .records import NodeSpec, ServiceState

FORMAT = 1  # of spec.json, state.json and members.json


def _stored(path: Path) -> Any:
    """Reads a JSON state file. Raises Refusal if a newer clusterctl wrote it in a later format."""
    document = file_io.read_json(path)
    if document.get("format", FORMAT) > FORMAT:
        raise Refusal(f"{path} was written by a newer clusterctl; upgrade this one")
    return document


def state(cluster: str) -> ServiceState:
    """Returns the state of the cluster's Ray on this node, corrected for a supervisor that has died."""
    live = paths.live_dir(cluster)
    if live.parent.exists():
        paths.private(live.parent)

    found: ServiceState = _stored(live / "state.json")
    if not found:
        return {"phase": "down", "running": False}

    if not procs.living(found["supervisor"]) and found["phase"] != "failed":
        found["phase"] = "unsupervised" if procs.living(found.get("ray")) else "down"
    found["spec"] = _stored(live / "spec.json")
    found["running"] = found["phase"] not in ("down", "failed")
    return found


def access(cluster: str) -> ServiceState:
    """Returns the state of Ray on this node, together with the running cluster's authentication token."""
    token = file_io.contents(paths.live_dir(cluster) / "token").decode()
    return {**state(cluster), "token": token or None}


def _head_token(cluster: str) -> str:
    """Returns the cluster's authentication token, and creates it on first use.

    The token never changes, so that pre-started nodes can rejoin after `down` and `up`.
    """
    path = paths.cluster_dir(cluster) / "token"
    if not path.exists():
        file_io.write(path, os.urandom(32).hex().encode())
    return path.read_text().strip()


@contextlib.contextmanager
def _locked(cluster: str) -> Iterator[None]:
    """Holds the cluster's file lock on this node, so that two commands cannot start two supervisors."""
    with (paths.live_dir(cluster) / "lock").open("w") as lock:
        paths.await_lock(lock.fileno(), 45, "another `up` or `down` has been busy here for 45 s; try again")
        yield


def start(spec: NodeSpec, secret: str | None, at_boot: bool = False) -> ServiceState:
    """Starts the supervisor on this node unless it is already running, and returns the state of Ray.

    The head chooses the ports and the token, and reports them. A worker is given the token as `secret`. A
    supervisor that runs another version of this code is replaced, while Ray and its jobs keep running.
    """
    cluster = spec["cluster"]
    paths.prepare(cluster, spec["node"])

    with _locked(cluster), contextlib.ExitStack() as reservations:
        found = access(cluster)
        keep_ray = found["running"] and _has_role(found, spec, secret)
        if not keep_ray:
            procs.end(cluster, [found.get("supervisor"), found.get("ray")])
            held: list[int] = []
            if spec["head"]:
                spec = _with_ports(spec, reservations, held)
                secret = _head_token(cluster)
            _store({**spec, "format": FORMAT}, secret)
            _spawn(spec, {"proven": at_boot}, held)
            return access(cluster)

        if found["phase"] == "healthy" and _outdated(found["spec"]):
            _store(found["spec"], found["token"])  # if that fails, the old supervisor stays
            while pid := procs.living(found["supervisor"]):
                procs.send({pid}, signal.SIGKILL)
                time.sleep(0.01)
        elif found["phase"] != "unsupervised":
            return found
        elif _outdated(found["spec"]):
            _store(found["spec"], found["token"])  # another release's code may lack the module to start

        adopted: ServiceState = {"ray": found["ray"], "agent_port": found["agent_port"], "proven": True}
        _spawn(found["spec"], adopted, [])
        return access(cluster)


def _has_role(running: ServiceState, spec: NodeSpec, secret: str | None) -> bool:
    """True if the running Ray has the role that `spec` asks for: the head, or a worker of the same head."""
    current = running["spec"]
    if spec["head"] or current["head"]:
        return spec["head"] and current["head"]

    joined = (current["head_ip"], current["port"], running["token"])
    wanted = (spec["head_ip"], spec["port"], secret)
    return joined == wanted


def _with_ports(spec: NodeSpec, reservations: contextlib.ExitStack, held: list[int]) -> NodeSpec:
    """Reserves the head's Ray port and dashboard port, and returns `spec` with both filled in.

    The previous ports are preferred, so that workers and clients find the head again. The file descriptors of
    the reservations are appended to `held`.
    """

    def reserve(ports: list[int | None]) -> int:
        reserved = net.reserve(ports)
        if not reserved:
            raise Refusal(
                f"port {ports[-1]} is in use; change [cluster] port, or leave it out to get a free one"
            )
        port, claim = reserved
        reservations.enter_context(claim)
        held.append(claim.fileno())
        return port

    before: NodeSpec = _stored(paths.node_dir(spec["cluster"], spec["node"]) / "spec.json")
    usual_ports = [before.get("port"), *range(6379, 6479)]
    port = reserve([spec["port"]] if spec["port"] else usual_ports)
    dashboard_port = reserve([before.get("dashboard_port"), *range(8265, 8365)])
    return {**spec, "port": port, "dashboard_port": dashboard_port}


def _sources() -> dict[str, str]:
    """Returns the files to store, by path, from those that the laptop sent. It is empty when run from disk.

    The subpackages' `__init__.py` hold only a docstring, and are left out. A stored subpackage then never
    hides a module of the same name, which `up` of another release may write to this folder.
    """
    sent = getattr(__spec__.loader, "files", {})
    return {path: text for path, text in sent.items() if not path.endswith("/__init__.py")}


def _outdated(spec: NodeSpec) -> bool:
    """True if the code in the node's folder differs from the code that the laptop has just sent."""
    kept = paths.node_dir(spec["cluster"], spec["node"]) / PACKAGE
    return any(file_io.contents(kept / path) != text.encode() for path, text in _sources().items())


def _store(spec: NodeSpec, secret: str | None) -> None:
    """Writes what the supervisor needs to disk: the node's settings, the token and this package's code."""
    live = paths.live_dir(spec["cluster"])
    kept = paths.node_dir(spec["cluster"], spec["node"])
    for folder in (live, kept):
        file_io.write_json(folder / "spec.json", spec)
        file_io.write(folder / "token", (secret or "").encode())
    _store_code(kept / PACKAGE)


def _store_code(folder: Path) -> None:
    """Writes this package to `folder`, and deletes the modules that another release has left there."""
    sources = {folder / path: text for path, text in _sources().items()}
    if not sources:
        return

    for file, text in sources.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    for file in set(folder.rglob("*.py")) - set(sources):
        file.unlink()


def _spawn(spec: NodeSpec, adopted: ServiceState, held: list[int]) -> None:
    """Starts a detached supervisor process, and writes the first state.json for it.

    `adopted` is merged into that state, and may name a running Ray to take over. The supervisor inherits the
    file descriptors in `held`, which reserve the head's ports.
    """
    cluster = spec["cluster"]
    kept = paths.node_dir(spec["cluster"], spec["node"])
    with (kept / "supervisor.log").open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-E", "-S", "-m", f"{PACKAGE}.cluster.supervisor", cluster],
            cwd=kept,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=held,
        )

    first = {"format": FORMAT, "phase": "starting", "supervisor": procs.identity(child.pid), **adopted}
    file_io.write_json(paths.live_dir(cluster) / "state.json", first)
    assert child.stdin
    child.stdin.close()  # the supervisor waits for this, and from then on it alone writes the state


def wait(cluster: str, seconds: float) -> ServiceState:
    """Waits until Ray is healthy, has failed or `seconds` have passed, and returns the state of Ray.

    If Ray is not healthy, the state includes the end of the relevant log. A Ray that has worked before is
    restarted forever, so two more starts that end in a crash count as failure.
    """
    deadline = time.monotonic() + seconds
    restarts = state(cluster).get("restarts", 0)
    found = state(cluster)
    while found["phase"] in ("starting", "restarting") and time.monotonic() <= deadline:
        if found.get("log_path") and found.get("restarts", 0) >= restarts + 2:
            break
        time.sleep(0.05)
        found = state(cluster)

    if found["phase"] == "healthy" or "spec" not in found:
        return found
    log = Path(found.get("log_path") or paths.node_dir(cluster, found["spec"]["node"]) / "supervisor.log")
    return {**found, "log_path": str(log), "log": file_io.tail(log)}


def logs(cluster: str, node: str, lines: int) -> dict[str, str]:
    """Returns the last `lines` lines of the supervisor's log and of Ray's main logs, by path."""
    session = paths.live_dir(cluster) / "session_latest/logs"
    names = [f"{process}.{stream}" for process in ("gcs_server", "raylet") for stream in ("out", "err")]
    names += ["dashboard.log", "dashboard_agent.log"]
    found = [paths.node_dir(cluster, node) / "supervisor.log", *(session / name for name in names)]

    tails = {str(path): file_io.tail(path, lines) for path in found}
    return {path: text for path, text in tails.items() if text}


def leave(cluster: str, grace: float = 0) -> int:
    """Stops Ray on this node, deletes the cluster's secrets, and disables starting Ray at boot."""
    try:
        return stop(cluster, grace)
    finally:
        shutil.rmtree(paths.cluster_dir(cluster) / "secrets", ignore_errors=True)
        autostart.remove(cluster)


def stop(cluster: str, grace: float = 0) -> int:
    """Stops the supervisor and Ray, and returns the number of ended processes. Logs and run folders stay."""
    live = paths.live_dir(cluster)
    if not live.exists():
        return procs.end(cluster, [None])
    with _locked(cluster):
        found = state(cluster)
        ended = procs.end(cluster, [found.get("supervisor"), found.get("ray")], grace)
        for name in ("state.json", "spec.json", "token"):
            file_io.delete(live / name)
        spec = found.get("spec")
        if spec:
            container.remove(spec["runtime"].get("container"))
        return ended


def members(
    cluster: str, nodes: dict[str, Any] | None = None, details: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the SSH login of each started node, as recorded in the head's members.json.

    If `nodes` is given, it replaces the record, and the previous record is returned. Release 0.1 refuses a
    login with a key that it does not know, so later keys go in `details`.
    """
    path = paths.cluster_dir(cluster) / "members.json"
    before = _stored(path)
    after = {"format": FORMAT, "nodes": nodes, "details": details or {}}
    if nodes is not None and after != before and path.parent.exists():
        file_io.write_json(path, after)
    return before.get("nodes", {})


def members_in_full(cluster: str) -> dict[str, dict[str, Any]]:
    """Returns each node's SSH login from members.json, merged with the keys that are stored in `details`."""
    record = _stored(paths.cluster_dir(cluster) / "members.json")
    details = record.get("details", {})
    return {name: {**login, **details.get(name, {})} for name, login in record.get("nodes", {}).items()}


if __name__ == "__main__":  # at boot, in the node's folder
    start(_stored(Path("spec.json")), Path("token").read_text() or None, at_boot=True)
