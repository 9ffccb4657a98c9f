"""Starts the GPU broker for `up`, and waits until it has withheld the GPUs that are not leased."""

from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.ray import job_package
from clusterctl.control.ray.ray_api import RayNode
from clusterctl.control.ssh.host import Host
from clusterctl.node.gpus import gpu_broker

_BROKER_PACKAGES = ("clusterctl/node/", "clusterctl/common/runfolder/", "clusterctl/runner/")
_BROKER_FILES = ("clusterctl/__init__.py", "clusterctl/common/__init__.py", "clusterctl/errors.py")


def establish(nodes: Nodes, listed: list[RayNode], seconds: float) -> None:
    """A head that `up` did not start is somebody else's, and so are the rules for its GPUs."""
    with_gpus = [node for node in listed if node.resources.get("GPU")]
    alive = [node.id for node in with_gpus if node.alive]

    def guard(head: Host) -> None:
        head.remote(gpu_broker.install)(nodes.cluster, head.name, _code() if with_gpus else b"")
        if alive:
            head.remote(gpu_broker.await_guard, wait=seconds + 30)(nodes.cluster, alive, seconds)

    if not nodes.inventory.cluster.address:
        nodes.each(guard, [nodes.inventory.head])


def _code() -> bytes:
    """Returns the archive of the code that the broker imports."""
    needed = {
        name: file
        for name, file in job_package.our_code().items()
        if name.startswith(_BROKER_PACKAGES) or name in _BROKER_FILES
    }
    return job_package.archive(needed)
