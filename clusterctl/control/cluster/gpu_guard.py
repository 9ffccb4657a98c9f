"""Starts the GPU broker for `up`, and waits until the broker has withheld from Ray the GPUs
that are not leased.
"""

from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.ray import job_package
from clusterctl.control.ray.ray_api import RayNode
from clusterctl.control.ssh.host import Host
from clusterctl.node.gpus import gpu_broker

_BROKER_PACKAGES = ("clusterctl/node/", "clusterctl/common/runfolder/", "clusterctl/runner/")
_BROKER_FILES = ("clusterctl/__init__.py", "clusterctl/common/__init__.py", "clusterctl/errors.py")


def establish(nodes: Nodes, listed: list[RayNode], seconds: float) -> None:
    """Installs the GPU broker on the head, and waits until it controls the GPUs of all live nodes.

    Does nothing if clusterctl did not start the head, since that cluster's owner decides how its GPUs are
    used.
    """
    if nodes.inventory.cluster.address:
        return

    with_gpus = [node for node in listed if node.resources.get("GPU")]
    alive = [node.id for node in with_gpus if node.alive]

    def guard(head: Host) -> None:
        code = _code() if with_gpus else b""
        head.remote(gpu_broker.install)(nodes.cluster, head.name, code)
        if alive:
            head.remote(gpu_broker.await_guard, wait=seconds + 30)(nodes.cluster, alive, seconds)

    nodes.each(guard, [nodes.inventory.head])


def _code() -> bytes:
    """Returns a zip archive of the clusterctl code that the GPU broker imports."""
    needed = {
        name: file
        for name, file in job_package.our_code().items()
        if name.startswith(_BROKER_PACKAGES) or name in _BROKER_FILES
    }
    return job_package.archive(needed)
