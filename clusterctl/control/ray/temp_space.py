"""Finds nodes with no room in Ray's temporary folder. Ray reports that as a worker killed for memory."""

import contextlib

from clusterctl.control.ray.ray_api import RayApi
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.files import file_io

LEAST_BYTES = 4 << 20  # for our own code, and the logs of a job's first processes


def describe(node: str, folder: str, free: int) -> str:
    return (
        f"the disk of {folder} on {node} is full ({free / 2**20:.1f} MiB free), "
        "and Ray keeps each job's code and logs there; free some space"
    )


def require(host: Host, node: str, extra_bytes: int = 0) -> None:
    """Raises an error that names the host as `node`, unless its /tmp has room."""
    free = host.remote(file_io.free_bytes)("/tmp")
    if free < LEAST_BYTES + extra_bytes:
        raise Error(describe(node, "/tmp", free))


def full_nodes(api: RayApi) -> list[str]:
    """Returns a message for each full disk. Ray's measurements of them are some seconds old."""
    with contextlib.suppress(Error):
        names = {node.id: node.name for node in api.nodes() if node.alive}
        return [
            describe(name, folder, disk["free"])
            for node in api.node_summaries()
            if (name := names.get(node.get("raylet", {}).get("nodeId")))
            for folder, disk in (node.get("disk") or {}).items()
            if folder != "/" and disk["free"] < LEAST_BYTES
        ]
    return []
