"""Describes what a cluster offers to jobs, and derives that from the inventory without any network call."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from clusterctl.common.config.inventory import LOCAL, NODE_LABEL, Inventory, Node
from clusterctl.control.engines.base import Capacity, Gpu
from clusterctl.control.plan.links import Link, of_nodes

ASSUMED_CPUS = 256
MIXED = "mixed"  # the model of a node's GPUs when they differ and Ray chooses among them


@dataclass(frozen=True)
class ClusterCapacity:
    """The resources of a cluster, as the planner sees them.

    `free`, `installed`, `disk` and `read_file` are known only for a running cluster.
    """

    inventory: Inventory
    nodes: list[Capacity]
    free: list[Capacity] | None = None  # the resources that no job holds now
    installed: Callable[[str], str | None] | None = None  # looks up a package's version in the runtime
    warnings: list[str] = field(default_factory=list)
    disk: Callable[[], int] | None = None  # returns the bytes that the run's folder may take
    # Whether a job can ask for nodes by name. It cannot on Kubernetes, nor under an older release's broker.
    has_names: bool = True
    links: dict[str, Link] = field(default_factory=dict)  # by node, for the nodes whose speed is known
    read_file: Callable[[str], bytes] | None = None  # reads a file on the head, if SSH reaches the head


def declared(inventory: Inventory) -> ClusterCapacity:
    """Returns the capacity that the inventory declares, with a warning for each assumed amount."""
    nodes = []
    unknown = defaultdict(list)
    for name, node in inventory.nodes.items():
        is_local = inventory.login(name).host == LOCAL
        assumed_cpus = (os.cpu_count() or 1) if is_local else ASSUMED_CPUS
        cpus = assumed_cpus if node.cpus is None else node.cpus
        gpu_count = _device_count(node.gpus)
        npu_count = _device_count(node.npus)
        resources = dict(node.resources)
        if npu_count:
            resources["NPU"] = npu_count

        labels = node.labels | {NODE_LABEL: name}
        capacity = Capacity(
            name, cpus, gpu_count, resources, labels, node.gpu_memory, head=name == inventory.head
        )
        gpus = listed_gpus(node, gpu_count)
        nodes.append(with_gpus(capacity, gpus, node.gpu_memory, can_pick=not inventory.cluster.address))

        if node.gpus is None and node.npus is None:
            unknown["gpus, so none are counted"].append(name)
        if node.cpus is None and assumed_cpus == ASSUMED_CPUS:
            unknown[f"cpus, so {ASSUMED_CPUS} are assumed"].append(name)

    warnings = [f"{first_names(names)}: the inventory gives no {what}" for what, names in unknown.items()]
    if not nodes:
        warnings = ["the inventory lists no nodes"]
    return ClusterCapacity(inventory, nodes, warnings=warnings, links=of_nodes(inventory, {}))


def _device_count(devices: int | list[int] | None) -> int:
    """Counts the GPUs or NPUs of an inventory entry, which gives a number or a list of indices."""
    if isinstance(devices, list):
        return len(devices)
    return devices or 0


def listed_gpus(node: Node, gpu_count: int) -> list[Gpu]:
    """Returns a record for each GPU in a node's `gpu_models`. A model without a count covers all its GPUs."""
    gpus = []
    for model in node.gpu_models:
        count = model.count or gpu_count
        gpus += [Gpu(model.name, model.memory, model.capability)] * count
    return gpus


def with_gpus(node: Capacity, gpus: Sequence[Gpu], declared_memory: int | None, can_pick: bool) -> Capacity:
    """Returns the node's capacity with the model, memory and compute capability of each GPU filled in.

    `can_pick` says that our own GPU broker chooses among the node's GPUs. Otherwise Ray may hand out any GPU,
    so each counts as the weakest. If all are of one model, `declared_memory` (the inventory's `gpu_memory`)
    overrides their memory.
    """
    if not gpus or not node.gpus:
        return node

    models = {gpu.model for gpu in gpus}
    if len(models) == 1:
        weakest = _weakest(gpus[0].model, gpus, node.gpu_memory)
        counted = [weakest._replace(memory=declared_memory or weakest.memory)] * int(node.gpus)
    elif can_pick:
        counted = []
        for gpu in gpus:
            same_model = [other for other in gpus if other.model == gpu.model]
            counted.append(_weakest(gpu.model, same_model, node.gpu_memory))
    else:
        counted = [_weakest(MIXED, gpus, node.gpu_memory)] * int(node.gpus)
    return replace(node, known_gpus=tuple(counted), gpu_memory=_weakest("", counted, None).memory)


def _weakest(model: str, gpus: Sequence[Gpu], default_memory: int | None) -> Gpu:
    """Returns a GPU record with the smallest memory and the lowest compute capability among `gpus`."""
    memory = min((gpu.memory for gpu in gpus if gpu.memory), default=default_memory)
    capability = min((gpu.capability for gpu in gpus if gpu.capability), default=None)
    return Gpu(model, memory, capability)


def first_names(names: list[str]) -> str:
    """Joins the first three names for a message, and says how many more there are."""
    text = ", ".join(names[:3])
    if len(names) > 3:
        text += f" and {len(names) - 3} more"
    return text
