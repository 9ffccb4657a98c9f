"""Starts, reports and stops the supervisor of one cluster on this node."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import Refusal, files, net, paths, procs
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


def start(spec: dict[str, Any], secret: str | None, code: dict[str, str]) -> dict[str, Any]:
    """Start the supervisor unless it runs. The head chooses the ports and the token, and reports them."""
    cluster = spec["cluster"]
    paths.prepare(cluster, spec["node"])
    with _turn(cluster):
        found = state(cluster)
        if not found.get("running"):
            procs.end(cluster, [found.get("supervisor")])
            if spec["head"]:
                spec, secret = {**spec, **_ports(spec)}, _head_token(cluster)
            _store({**spec, "format": FORMAT}, secret, code)
            _spawn(cluster, spec["node"], {})
        elif found["phase"] == "unsupervised":
            _spawn(cluster, found["spec"]["node"], {key: found[key] for key in ("ray", "agent_port")})
        return access(cluster)


def _ports(spec: dict[str, Any]) -> dict[str, int]:
    before = _stored(paths.node_dir(spec["cluster"], spec["node"]) / "spec.json")
    wanted = spec["port"]
    port = net.free_port(wanted) if wanted else net.free_port(before.get("port"), 6379)
    if wanted and port != wanted:
        raise Refusal(f"port {wanted} is in use; change [cluster] port, or leave it out to get a free one")
    return {"port": port, "dashboard_port": net.free_port(before.get("dashboard_port"), 8265)}


def _store(spec: dict[str, Any], secret: str | None, code: dict[str, str]) -> None:
    live, kept = paths.live_dir(spec["cluster"]), paths.node_dir(spec["cluster"], spec["node"])
    for folder in (live, kept):
        files.write_json(folder / "spec.json", spec)
        files.write(folder / "token", (secret or "").encode())
    (kept / PACKAGE).mkdir(exist_ok=True)
    for name, source in code.items():
        (kept / PACKAGE / f"{name}.py").write_text(source, encoding="utf-8")


def _spawn(cluster: str, node: str, adopted: dict[str, Any]) -> None:
    kept = paths.node_dir(cluster, node)
    with (kept / "supervisor.log").open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-E", "-S", "-m", f"{PACKAGE}.supervisor", cluster],
            cwd=kept,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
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
        return ended


def members(cluster: str, nodes: dict[str, Any] | None = None) -> dict[str, Any]:
    """The head's record of how to reach each node that was started. With `nodes`, replaces it."""
    path = paths.cluster_dir(cluster) / "members.json"
    before = _stored(path).get("nodes", {})
    if nodes is not None and nodes != before and path.parent.exists():
        files.write_json(path, {"format": FORMAT, "nodes": nodes})
    return before
