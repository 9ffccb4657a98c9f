"""Starts, reports and stops the supervisor of one cluster on this node."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import Refusal, autostart, container, files, net, paths, procs
from .loader import PACKAGE

FORMAT = 1  # of spec.json, state.json and members.json


def _stored(path: Path) -> dict[str, Any]:
    document = files.read_json(path)
    if document.get("format", FORMAT) > FORMAT:
        raise Refusal(f"{path} was written by a newer clusterctl; upgrade this one")
    return document


def state(cluster: str) -> dict[str, Any]:
    """`phase` is down, starting, healthy, restarting, failed, or unsupervised where Ray alone is left."""
    live = paths.live_dir(cluster)
    if live.parent.exists():
        paths.private(live.parent)
    found = _stored(live / "state.json")
    if not found:
        return {"phase": "down", "running": False}
    if not procs.living(found["supervisor"]) and found["phase"] != "failed":
        found["phase"] = "unsupervised" if procs.living(found.get("ray")) else "down"
    found["spec"] = _stored(live / "spec.json")
    found["running"] = found["phase"] not in ("down", "failed")
    return found


def access(cluster: str) -> dict[str, Any]:
    """The state, and the token of the running cluster."""
    token = b"".join(files.read(str(paths.live_dir(cluster) / "token"))).decode()
    return {**state(cluster), "token": token or None}


def _head_token(cluster: str) -> str:
    """Made once and kept, so that pre-started nodes can join again after `down` and `up`."""
    path = paths.cluster_dir(cluster) / "token"
    if not path.exists():
        files.write(path, os.urandom(32).hex().encode())
    return path.read_text().strip()


@contextlib.contextmanager
def _turn(cluster: str) -> Iterator[None]:
    """Two commands at once must not start two supervisors."""
    deadline = time.monotonic() + 45
    with (paths.live_dir(cluster) / "lock").open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise Refusal("another `up` or `down` has been busy here for 45 s; try again") from None
                time.sleep(0.05)
        yield


def start(spec: dict[str, Any], secret: str | None, at_boot: bool = False) -> dict[str, Any]:
    """Start the supervisor unless it runs. The head chooses the ports and the token, and reports them."""
    cluster = spec["cluster"]
    paths.prepare(cluster, spec["node"])
    with _turn(cluster), contextlib.ExitStack() as reservations:
        found = access(cluster)
        stale = (
            found["running"]
            and not spec["head"]
            and (found["spec"]["port"], found["token"]) != (spec["port"], secret)
        )
        if found["running"] and not stale and found["phase"] != "unsupervised":
            return found
        first = {key: found[key] for key in ("ray", "agent_port")} if found["running"] and not stale else {}
        held: list[int] = []
        if first:
            spec = found["spec"]
        else:
            procs.end(cluster, [found.get("supervisor"), found.get("ray")])
            if spec["head"]:
                spec, secret = {**spec, **_ports(spec, reservations, held)}, _head_token(cluster)
            _store({**spec, "format": FORMAT}, secret)
        _spawn(cluster, spec["node"], {**first, "proven": at_boot or bool(first)}, held)
        return access(cluster)


def _ports(spec: dict[str, Any], reservations: contextlib.ExitStack, held: list[int]) -> dict[str, int]:
    """The same as last time where they are free, so that workers and clients find the head again."""
    before = _stored(paths.node_dir(spec["cluster"], spec["node"]) / "spec.json")
    wishes = {
        "port": [spec["port"]] if spec["port"] else [before.get("port"), *range(6379, 6479)],
        "dashboard_port": [before.get("dashboard_port"), *range(8265, 8365)],
    }
    chosen = {}
    for key, ports in wishes.items():
        reserved = net.reserve(ports)
        if not reserved:
            raise Refusal(
                f"port {ports[-1]} is in use; change [cluster] port, or leave it out to get a free one"
            )
        chosen[key] = reserved[0]
        held.append(reservations.enter_context(reserved[1]).fileno())
    return chosen


def _store(spec: dict[str, Any], secret: str | None) -> None:
    live, kept = paths.live_dir(spec["cluster"]), paths.node_dir(spec["cluster"], spec["node"])
    for folder in (live, kept):
        files.write_json(folder / "spec.json", spec)
        files.write(folder / "token", (secret or "").encode())
    (kept / PACKAGE).mkdir(exist_ok=True)
    for name, source in getattr(__spec__.loader, "files", {}).items():  # none if we run from that folder
        (kept / PACKAGE / f"{name}.py").write_text(source, encoding="utf-8")


def _spawn(cluster: str, node: str, adopted: dict[str, Any], held: list[int]) -> None:
    kept = paths.node_dir(cluster, node)
    with (kept / "supervisor.log").open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-E", "-S", "-m", f"{PACKAGE}.supervisor", cluster],
            cwd=kept,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=held,
        )
    first = {"format": FORMAT, "phase": "starting", "supervisor": procs.identity(child.pid), **adopted}
    files.write_json(paths.live_dir(cluster) / "state.json", first)
    assert child.stdin
    child.stdin.close()  # the supervisor waits for this, and from then on it alone writes the state


def wait(cluster: str, seconds: float) -> dict[str, Any]:
    """The state once Ray is healthy, or has failed, or `seconds` have passed; if not healthy, with a log."""
    deadline = time.monotonic() + seconds
    while True:
        found = state(cluster)
        if found["phase"] == "healthy":
            return found
        if found["phase"] not in ("starting", "restarting") or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    if "spec" not in found:
        return found
    log = paths.node_dir(cluster, found["spec"]["node"]) / "supervisor.log"
    return {**found, "log_path": str(log), "log": files.tail(log)}


def logs(cluster: str, node: str, lines: int) -> dict[str, str]:
    session = paths.live_dir(cluster) / "session_latest/logs"
    names = (
        "gcs_server.out",
        "gcs_server.err",
        "raylet.out",
        "raylet.err",
        "dashboard.log",
        "dashboard_agent.log",
    )
    found = [paths.node_dir(cluster, node) / "supervisor.log", *(session / name for name in names)]
    return {str(path): text for path in found if (text := files.tail(path, lines))}


def leave(cluster: str, grace: float = 0) -> int:
    """Stop, and for good: no start at the next boot, and no secret left behind."""
    try:
        return stop(cluster, grace)
    finally:
        shutil.rmtree(paths.cluster_dir(cluster) / "secrets", ignore_errors=True)
        autostart.remove(cluster)


def stop(cluster: str, grace: float = 0) -> int:
    """Returns the number of processes that were ended. Logs and run folders stay."""
    live = paths.live_dir(cluster)
    if not live.exists():
        return procs.end(cluster, [None])
    with _turn(cluster):
        found = state(cluster)
        ended = procs.end(cluster, [found.get("supervisor"), found.get("ray")], grace)
        for name in ("state.json", "spec.json", "token"):
            files.delete(live / name)
        container.remove(found.get("spec", {}).get("runtime", {}).get("container"))
        return ended


def members(cluster: str, nodes: dict[str, Any] | None = None) -> dict[str, Any]:
    """The head's record of how to reach each node that was started. With `nodes`, replaces it."""
    path = paths.cluster_dir(cluster) / "members.json"
    before = _stored(path).get("nodes", {})
    if nodes is not None and nodes != before and path.parent.exists():
        files.write_json(path, {"format": FORMAT, "nodes": nodes})
    return before


if __name__ == "__main__":  # at boot, in the node's folder
    start(_stored(Path("spec.json")), Path("token").read_text() or None, at_boot=True)
