"""What a head knows of the other nodes, and whether that still holds.

While a head is away, another node may take its place and go on with its runs. So after a boot the record is
out of date, until the nodes' histories have been compared again.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
from pathlib import Path
from typing import TypedDict, cast

from .. import Refusal, paths, service
from ..files import file_io
from ..host import net, procs
from ..records import NodeSpec
from ..runs import ray_packages
from ..runs.histories import History

FORMAT = 1
UNSETTLED_SECONDS = 10  # for which a comparison that was not complete is used, so that a command makes one
DIAL_SECONDS = 3


class HeadRecord(TypedDict, total=False):
    format: int
    histories: list[History]  # of the runs that have a folder elsewhere, or a later backup
    peers: list[str]  # the other nodes' IPs
    boot: str | None  # in which the histories were compared
    at: float  # by that boot's monotonic clock
    settled: bool  # no other head could change them
    fresh: bool  # never stored: they need not be compared again


def read(cluster: str, node: str) -> HeadRecord:
    record = cast(HeadRecord, file_io.read_json(_path(cluster, node)))
    if record.get("format", FORMAT) > FORMAT:
        raise Refusal(f"{_path(cluster, node)} was written by a newer clusterctl; upgrade this one")
    if record.get("boot") != _boot():
        return {**record, "settled": False, "fresh": False}
    return {**record, "fresh": record["settled"] or time.monotonic() - record["at"] < UNSETTLED_SECONDS}


def store(cluster: str, node: str, record: HeadRecord) -> None:
    """A node that was never started stores nothing, unless `up` is about to start it and names its peers."""
    if "peers" in record:
        paths.prepare(cluster, node)
    _change(cluster, node, {**record, "boot": _boot(), "at": time.monotonic()})


def outdate(cluster: str, node: str) -> bool:
    """Note that another node acts as the head. Returns whether this one runs as a head too."""
    if read(cluster, node).get("boot"):
        _change(cluster, node, {"boot": None})
    found = service.state(cluster)
    return found["running"] and found["spec"]["head"]


def _change(cluster: str, node: str, changes: HeadRecord) -> None:
    path = _path(cluster, node)
    try:
        file_io.write_json(path, {**file_io.read_json(path), **changes, "format": FORMAT})
    except OSError:  # with no record, as on a full disk, every command compares
        with contextlib.suppress(OSError):
            path.unlink()


def _path(cluster: str, node: str) -> Path:
    return paths.node_dir(cluster, node) / "head.json"


def _boot() -> str:
    """A container keeps the kernel's boot ID, but not its first process."""
    return procs.identity(1) or procs.boot_id()


def may_be_replaced(spec: NodeSpec, dashboard: str, token: str) -> bool:
    """Whether this head has started by itself, and is followed by at most half of the nodes that are on."""
    record = read(spec["cluster"], spec["node"])
    if record["settled"] or not record.get("peers"):
        return False
    listed = json.loads(ray_packages.ask_ray("GET", f"{dashboard}/api/v0/nodes?limit=10000", token))
    joined = {row["node_ip"] for row in listed["data"]["result"]["result"] if row["state"] == "ALIVE"}
    absent = [{"ip": ip, "port": spec["port"], "greeting": None} for ip in {*record["peers"]} - joined]
    refused = os.strerror(errno.ECONNREFUSED)
    on = [answer for answer in net.dial(absent, DIAL_SECONDS) if answer.get("error", refused) == refused]
    return len(on) >= len(joined | {spec["ip"]})
