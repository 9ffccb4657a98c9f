"""The head's cached record of the run histories on other nodes, and whether that record is still valid.

While a head is down, another node may become the head and continue its runs. So after a reboot the record
is out of date, until the run histories on all nodes have been compared again.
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
UNSETTLED_SECONDS = 10  # an incomplete comparison is reused for this long, so that a command makes only one
DIAL_SECONDS = 3


class HeadRecord(TypedDict, total=False):
    """The contents of head.json: the result of the last comparison of run histories across the nodes."""

    format: int
    histories: list[History]  # of the runs that have a folder elsewhere, or a later backup
    peers: list[str]  # the other nodes' IPs
    boot: str | None  # the ID of the boot during which the histories were compared
    at: float  # when they were compared, by that boot's monotonic clock
    settled: bool  # no other head could change the histories
    fresh: bool  # never stored: the histories need not be compared again


def read(cluster: str, node: str) -> HeadRecord:
    """Reads the head's record, and sets `fresh` if the run histories need not be compared again."""
    record = cast(HeadRecord, file_io.read_json(_path(cluster, node)))
    if record.get("format", FORMAT) > FORMAT:
        raise Refusal(f"{_path(cluster, node)} was written by a newer clusterctl; upgrade this one")

    if record.get("boot") != _boot():
        return {**record, "settled": False, "fresh": False}
    is_fresh = record["settled"] or time.monotonic() - record["at"] < UNSETTLED_SECONDS
    return {**record, "fresh": is_fresh}


def store(cluster: str, node: str, record: HeadRecord) -> None:
    """Saves the result of a comparison of run histories, with the current boot and time.

    A node that was never started has no folder and stores nothing. The exception is a record with `peers`,
    which `up` sends just before it starts the node.
    """
    if "peers" in record:
        paths.prepare(cluster, node)
    _change(cluster, node, {**record, "boot": _boot(), "at": time.monotonic()})


def outdate(cluster: str, node: str) -> bool:
    """Marks this node's record as out of date, because another node is now the head.

    Returns True if this node is also running as a head.
    """
    if read(cluster, node).get("boot"):
        _change(cluster, node, {"boot": None})
    found = service.state(cluster)
    return found["running"] and found["spec"]["head"]


def _change(cluster: str, node: str, changes: HeadRecord) -> None:
    """Merges `changes` into head.json. If the write fails, the file is deleted so that it cannot be stale."""
    path = _path(cluster, node)
    try:
        file_io.write_json(path, {**file_io.read_json(path), **changes, "format": FORMAT})
    except OSError:  # with no record, as on a full disk, every command compares the histories
        with contextlib.suppress(OSError):
            path.unlink()


def _path(cluster: str, node: str) -> Path:
    return paths.node_dir(cluster, node) / "head.json"


def _boot() -> str:
    """Returns an ID that changes whenever this machine, or the container that this runs in, is restarted.

    The identity of process 1 is preferred, since a restarted container keeps the kernel's boot ID.
    """
    return procs.identity(1) or procs.boot_id()


def may_be_replaced(spec: NodeSpec, dashboard: str, token: str) -> bool:
    """True if another node may have become the head while this head was down.

    That is possible if this head restarted without `up`, and at most half of the nodes that are powered on
    have joined its Ray.
    """
    record = read(spec["cluster"], spec["node"])
    if record["settled"] or not record.get("peers"):
        return False

    listed = json.loads(ray_packages.ask_ray("GET", f"{dashboard}/api/v0/nodes?limit=10000", token))
    joined = {row["node_ip"] for row in listed["data"]["result"]["result"] if row["state"] == "ALIVE"}
    absent = [{"ip": ip, "port": spec["port"], "greeting": None} for ip in set(record["peers"]) - joined]

    # A node that accepts or refuses a connection is powered on.
    refused = os.strerror(errno.ECONNREFUSED)
    answers = net.dial(absent, DIAL_SECONDS)
    absent_but_on = [answer for answer in answers if answer.get("error", refused) == refused]
    return len(absent_but_on) >= len(joined | {spec["ip"]})
