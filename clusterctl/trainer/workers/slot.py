"""Finds the node and the GPUs of a placement group's bundle.

Ray starts a process for each bundle to run `locate`, so this module must not import torch.
"""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import ray

from clusterctl.common.runfolder.spec import NODE_LABEL


@dataclass(frozen=True)
class Slot:
    """Where one process runs."""

    bundle: int  # its index in the placement group
    node: str  # the node's name
    ip: str
    gpus: tuple[str, ...]
    threads: str = "1"  # the value of OMP_NUM_THREADS
    node_id: str = ""  # Ray's

    def split(self) -> list[Self]:
        """Divides this reserved place on a node into one for each of its GPUs. Without GPUs it stays one."""
        if not self.gpus:
            return [self]
        return [replace(self, gpus=(gpu,)) for gpu in self.gpus]

    def __str__(self) -> str:
        text = f"{self.node} ({self.ip})"
        if self.gpus:
            text += f", GPU {','.join(self.gpus)}"
        return text


class RoleSlots(NamedTuple):
    """The slots of each kind of process, in the order of the ranks."""

    learners: list[Slot]
    critics: list[Slot]
    engines: list[Slot]


def locate(bundle: int) -> Slot:
    """Returns the slot of the calling process, which Ray has started in this bundle."""
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    gpus = tuple(map(str, ray.get_gpu_ids()))
    threads = os.environ.get("OMP_NUM_THREADS", "1")  # the user's, or else Ray's: the CPUs of this task
    ip = ray.util.get_node_ip_address()
    name = node["Labels"].get(NODE_LABEL, node["NodeManagerHostname"])
    return Slot(bundle, name, ip, gpus, threads, node_id)
