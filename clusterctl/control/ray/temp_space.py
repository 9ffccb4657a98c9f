"""Finds nodes with no free space in Ray's temporary folder.

Ray itself misreports a full disk as a worker that was killed for lack of memory.
"""

from clusterctl.control.ray.ray_api import RayApi
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.files import file_io

LEAST_BYTES = 4 << 20  # for our own code, and the logs of a job's first processes


def describe(node: str, folder: str, free: int) -> str:
    """Returns the message for a node whose disk for Ray's temporary folder is full."""
    return (
        f"the disk of {folder} on {node} is full ({free / 2**20:.1f} MiB free), "
        "and Ray keeps each job's code and logs there; free some space"
    )


def require(host: Host, node: str, extra_bytes: int = 0) -> None:
    """Raises an error unless the host's /tmp has enough free space.

    `node` is the host's name in the message.
    """
    free = host.remote(file_io.free_bytes)("/tmp")
    if free < LEAST_BYTES + extra_bytes:
        raise Error(describe(node, "/tmp", free))


def full_nodes(api: RayApi) -> list[str]:
    """Returns a message for each full disk that Ray uses on a live node.

    Ray's measurements are some seconds old. If Ray cannot be asked, the list is empty.
    """
    try:
        names = {node.id: node.name for node in api.nodes() if node.alive}
        summaries = api.node_summaries()
    except Error:
        return []

    messages = []
    for summary in summaries:
        name = names.get(summary.get("raylet", {}).get("nodeId"))
        if not name:
            continue
        for folder, disk in (summary.get("disk") or {}).items():
            if folder != "/" and disk["free"] < LEAST_BYTES:
                messages.append(describe(name, folder, disk["free"]))
    return messages
