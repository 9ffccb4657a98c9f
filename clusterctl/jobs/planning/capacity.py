"""A cluster's capacity, and how the inventory alone gives it, with no network and no SSH library."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from clusterctl.config.inventory import LOCAL, NODE_LABEL, Inventory
from clusterctl.engines.base import Capacity

ASSUMED_CPUS = 256


@dataclass(frozen=True)
class ClusterCapacity:
    inventory: Inventory
    nodes: list[Capacity]
    free: list[Capacity] | None = None  # what no job holds now; like `installed` and `disk`, only if live
    installed: Callable[[str], str | None] | None = None  # the version of a package in the runtime
    warnings: list[str] = field(default_factory=list)
    disk: Callable[[], int] | None = None  # the bytes that the run's folder may take


def declared(inventory: Inventory) -> ClusterCapacity:
    nodes, unknown = [], defaultdict(list)
    for name, node in inventory.nodes.items():
        gpus, npus = (len(ids) if isinstance(ids, list) else ids or 0 for ids in (node.gpus, node.npus))
        assumed = (os.cpu_count() or 1) if inventory.login(name).host == LOCAL else ASSUMED_CPUS
        cpus = assumed if node.cpus is None else node.cpus
        others = node.resources | ({"NPU": npus} if npus else {})
        labels = node.labels | {NODE_LABEL: name}
        nodes.append(Capacity(name, cpus, gpus, others, labels, node.gpu_memory, head=name == inventory.head))
        if node.gpus is None and node.npus is None:
            unknown["gpus, so none are counted"].append(name)
        if node.cpus is None and assumed == ASSUMED_CPUS:
            unknown[f"cpus, so {ASSUMED_CPUS} are assumed"].append(name)
    warnings = [f"{some(names)}: the inventory gives no {what}" for what, names in unknown.items()]
    return ClusterCapacity(inventory, nodes, warnings=warnings if nodes else ["the inventory lists no nodes"])


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
