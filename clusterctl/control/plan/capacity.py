"""A cluster's capacity, and how the inventory alone gives it, with no network and no SSH library."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from clusterctl.common.config.inventory import LOCAL, NODE_LABEL, Inventory, Node
from clusterctl.control.engines.base import Capacity, Gpu
from clusterctl.control.plan.links import Link, of_nodes

ASSUMED_CPUS = 256
MIXED = "mixed"  # the model of unlike cards that Ray chooses among


@dataclass(frozen=True)
class ClusterCapacity:
    inventory: Inventory
    nodes: list[Capacity]
    free: list[Capacity] | None = None  # what no job holds now; like `installed` and `disk`, only if live
    installed: Callable[[str], str | None] | None = None  # the version of a package in the runtime
    warnings: list[str] = field(default_factory=list)
    disk: Callable[[], int] | None = None  # the bytes that the run's folder may take
    has_names: bool = True  # a job can name its nodes; not pods, nor under a GPU broker that gives no seats
    links: dict[str, Link] = field(default_factory=dict)  # of the nodes whose speed is known
    read_file: Callable[[str], bytes] | None = None  # on the head, where SSH reaches that


def declared(inventory: Inventory) -> ClusterCapacity:
    nodes = []
    unknown = defaultdict(list)
    for name, node in inventory.nodes.items():
        gpus, npus = (len(ids) if isinstance(ids, list) else ids or 0 for ids in (node.gpus, node.npus))
        assumed = (os.cpu_count() or 1) if inventory.login(name).host == LOCAL else ASSUMED_CPUS
        cpus = assumed if node.cpus is None else node.cpus
        others = node.resources | ({"NPU": npus} if npus else {})
        labels = node.labels | {NODE_LABEL: name}
        found = Capacity(name, cpus, gpus, others, labels, node.gpu_memory, head=name == inventory.head)
        nodes.append(
            with_cards(found, listed_cards(node, gpus), node.gpu_memory, not inventory.cluster.address)
        )
        if node.gpus is None and node.npus is None:
            unknown["gpus, so none are counted"].append(name)
        if node.cpus is None and assumed == ASSUMED_CPUS:
            unknown[f"cpus, so {ASSUMED_CPUS} are assumed"].append(name)
    warnings = [f"{some(names)}: the inventory gives no {what}" for what, names in unknown.items()]
    warnings = warnings if nodes else ["the inventory lists no nodes"]
    return ClusterCapacity(inventory, nodes, warnings=warnings, links=of_nodes(inventory, {}))


def listed_cards(node: Node, gpus: int) -> list[Gpu]:
    models = node.gpu_models
    return [Gpu(one.name, one.memory, one.capability) for one in models for _ in range(one.count or gpus)]


def with_cards(node: Capacity, cards: Sequence[Gpu], declared_memory: int | None, can_pick: bool) -> Capacity:
    """Only our own GPU broker `can_pick` among a node's cards. Without it, each counts as the least of them.

    The inventory's `gpu_memory` overrides the memory of like cards.
    """
    if not cards or not node.gpus:
        return node
    models = {card.model for card in cards}
    if len(models) == 1:
        least = _least(cards[0].model, cards, node.gpu_memory)
        cards = [least._replace(memory=declared_memory or least.memory)] * int(node.gpus)
    elif can_pick:
        cards = [
            _least(card.model, [one for one in cards if one.model == card.model], node.gpu_memory)
            for card in cards
        ]
    else:
        cards = [_least(MIXED, cards, node.gpu_memory)] * int(node.gpus)
    return replace(node, cards=tuple(cards), gpu_memory=_least("", cards, None).memory)


def _least(model: str, cards: Sequence[Gpu], memory: int | None) -> Gpu:
    memory = min((card.memory for card in cards if card.memory), default=memory)
    return Gpu(model, memory, min((card.capability for card in cards if card.capability), default=None))


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
