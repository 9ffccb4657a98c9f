"""Stores each node's network speed in a file on the head. `up` and `doctor` write it, and `plan` reads it."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TypedDict

from .. import paths
from ..files import file_io

FORMAT = 1


class LinkSpeed(TypedDict):
    """The speed of one node's network link, as its interface reports it and as `doctor` measured it."""

    ip: str
    reported: float  # Gbit/s, by the interface; 0 if it does not say
    measured: float  # Gbit/s, by `doctor`; 0 if it has not


def read(cluster: str, head: str) -> dict[str, LinkSpeed]:
    """Returns the stored network speed of each node, by the node's name."""
    record = file_io.read_json(_path(cluster, head))
    return record.get("nodes", {}) if record.get("format") == FORMAT else {}


def store(cluster: str, head: str, found: dict[str, LinkSpeed]) -> None:
    """Merges the network speeds in `found` into the file on the head.

    A measured speed is kept until the next measurement, or until the node's address or interface changes.
    """
    nodes = read(cluster, head)
    for name, new in found.items():
        old = nodes.get(name, new)
        is_same_link = (old["ip"], old["reported"]) == (new["ip"], new["reported"])
        nodes[name] = old if is_same_link and not new["measured"] else new
    with contextlib.suppress(OSError):  # a head that was never started has no folder; plans do without
        file_io.write_json(_path(cluster, head), {"format": FORMAT, "nodes": nodes})


def _path(cluster: str, head: str) -> Path:
    return paths.node_dir(cluster, head) / "links.json"
