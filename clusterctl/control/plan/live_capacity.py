"""Reads a running cluster's capacity from Ray."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from clusterctl.common.config.inventory import NODE_LABEL, Inventory, Node
from clusterctl.common.runfolder import protocol
from clusterctl.control.engines.base import Capacity, Gpu
from clusterctl.control.plan import links
from clusterctl.control.plan.capacity import ClusterCapacity, listed_cards, some, with_cards
from clusterctl.control.ray.ray_api import RayApi, RayNode
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import RayStore, SshStore, Store
from clusterctl.control.runs.target import Target
from clusterctl.node.checks import link_speeds
from clusterctl.node.files import file_io
from clusterctl.node.gpus import gpu_broker
from clusterctl.runner import versions

RAYS_MODEL = "ray.io/accelerator-type"  # the label that names the model of a node's first GPU


def live(target: Target, resume: Run | None = None) -> ClusterCapacity:
    inventory = target.inventory
    api = target.live_api
    assert inventory
    listed = [node for node in api.nodes() if node.alive]
    latest = {(node.name, node.id if node.name == node.ip else ""): node for node in listed}
    names = {inventory.declared_ip(name): name for name in inventory.nodes}
    alive = [replace(node, name=names.get(node.name, node.name)) for node in latest.values()]
    alive.sort(key=lambda node: (not node.head, len(node.name), node.name))
    sizes = {name: node.gpu_memory for name, node in inventory.nodes.items()}
    unsized = any(node.resources.get("GPU") and not sizes.get(node.name) for node in alive)
    seen = _gpu_memory(api, inventory, alive) if unsized else {}
    report = _broker_report(target, alive)
    held = _held(api, report)
    nodes = [_capacity(node, {}, sizes.get(node.name) or seen.get(node.id)) for node in alive]
    nodes = _with_gpu_facts(nodes, alive, inventory, report)
    free = [_free(one, node, held[node.id], report) for one, node in zip(nodes, alive, strict=True)]
    absent = [name for name in inventory.nodes if name not in {node.name for node in alive}]
    warnings = [f"not alive, so not counted: {some(absent)}"] if absent and inventory.managed else []
    amd = [node.name for node in alive if node.resources.get("GPU") and _is_amd(node)]
    if amd:
        warnings.append(f"{some(amd)}: the GPUs are AMD's, which clusterctl does not support")
    disk = partial(_disk, target.store, resume)
    has_names = not report or "models" in report  # a broker of an earlier release lacks both
    speeds = links.of_nodes(inventory, _link_speeds(target) if len(nodes) > 1 else {})
    read_file = partial(_read_file, target.store) if isinstance(target.store, SshStore) else None
    return ClusterCapacity(
        inventory, nodes, free, partial(_installed, api), warnings, disk, has_names, speeds, read_file
    )


def _link_speeds(target: Target) -> dict[str, link_speeds.LinkSpeed]:
    if isinstance(target.store, SshStore) and target.cluster:
        return target.store.host.remote(link_speeds.read)(target.cluster, target.store.host.name)
    return {}


def _read_file(store: SshStore, path: str) -> bytes:
    return b"".join(store.host.remote(file_io.read)(path))


def _broker_report(target: Target, alive: list[RayNode]) -> dict[str, Any]:
    """The cards as the GPU broker last saw them, if there is one."""
    if isinstance(target.store, SshStore) and target.cluster and any("GPU" in one.resources for one in alive):
        return target.store.host.remote(gpu_broker.report)(target.cluster)
    return {}


def _with_gpu_facts(
    nodes: list[Capacity], alive: list[RayNode], inventory: Inventory, report: dict[str, Any]
) -> list[Capacity]:
    """A node's cards are those that its driver lists, or else the inventory; failing both, Ray's word."""
    models = report.get("models", {})
    found = []
    has_models = any(models.values()) or any(node.gpu_models for node in inventory.nodes.values())
    for one, node in zip(nodes, alive, strict=True):
        entry = inventory.nodes.get(node.name, Node())
        cards = seen = [
            Gpu(m["name"], m["memory"], m["capability"]) for m in models.get(node.id, {}).values()
        ]
        cards = cards or listed_cards(entry, int(one.gpus))
        if not has_models and RAYS_MODEL in node.labels:
            cards = [Gpu(node.labels[RAYS_MODEL])]
        known = with_cards(one, cards, entry.gpu_memory, can_pick=bool(seen))
        found.append(replace(known, exclusive=node.id in report.get("exclusive", [])))
    return found


def _free(whole: Capacity, node: RayNode, held: Mapping[str, float], report: dict[str, Any]) -> Capacity:
    """What no job holds of the node."""
    models = report.get("models", {}).get(node.id, {})
    cards = [*whole.cards]
    granted = {
        card for one in report.get("verdicts", {}).values() for at, card, _ in one["cards"] if at == node.id
    }
    for name in (models[card]["name"] for card in granted & models.keys()):
        taken = next((card for card in cards if card.model == name), None)
        if taken:
            cards.remove(taken)
    return replace(_capacity(node, held, None), cards=tuple(cards))


def _disk(store: Store, resume: Run | None) -> int:
    """The free bytes for run folders. A resumed run's checkpoints count as free, since it replaces them."""
    held = store.remote(file_io.tree)(f"{resume.id}/{protocol.CHECKPOINTS}") if resume else {}
    return store.remote(file_io.free_bytes)("") + sum(size for size, _ in held.values())


def _installed(api: RayApi, package: str) -> str | None:
    """The package's version in the head's runtime: "" if it does not say, None if it is not there."""
    return RayStore(api, "").ask(f"{versions.__name__} {package}", versions.REPLY, f"look for {package}")


def _capacity(node: RayNode, held: Mapping[str, float], gpu_memory: int | None) -> Capacity:
    left = {name: max(0, amount - held.get(name, 0)) for name, amount in node.resources.items()}
    memory = int(left.get("memory", 0) + left.get("object_store_memory", 0)) or None
    cpus = left.pop("CPU", 0)
    gpus = left.pop("GPU", 0)
    address = "" if NODE_LABEL in node.labels else node.ip
    return Capacity(node.name, cpus, gpus, left, node.labels, gpu_memory, memory, node.head, address=address)


def _held(api: RayApi, report: dict[str, Any]) -> dict[str, Counter[str]]:
    """The resources in use, by node. Those of an actor in a placement group have the group's own names."""
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for group in api.state("placement_groups"):
        in_use = group["state"] == "CREATED" and not group["name"].startswith(protocol.WITHHELD)
        for bundle in group["bundles"] if in_use else ():
            held[bundle["node_id"]].update(bundle["unit_resources"])
    for seat in (
        seat for verdict in report.get("verdicts", {}).values() for seat in verdict.get("seats", ())
    ):
        held[seat["node"]]["GPU"] += len(seat["cards"])
    for actor in api.state("actors"):
        if actor["state"] == "ALIVE":
            held[actor["node_id"]].update(actor["required_resources"] or {})
    return held


def _is_amd(node: RayNode) -> bool:
    return any(name.startswith("accelerator_type:AMD") for name in node.resources)


def _gpu_memory(api: RayApi, inventory: Inventory, alive: list[RayNode]) -> dict[str, int]:
    """The memory of each node's smallest GPU. Ray's agent reports all GPUs, also those not given to Ray."""
    read = {node["raylet"]["nodeId"]: node.get("gpus") for node in api.node_summaries() if "raylet" in node}
    found = {}
    for node in alive:
        listed = inventory.nodes[node.name].gpus if node.name in inventory.nodes else None
        sizes = [
            int(gpu.get("memoryTotal") or 0) << 20
            for gpu in read.get(node.id) or []
            if not isinstance(listed, list) or gpu.get("index") in listed
        ]
        largest = sorted(sizes, reverse=True)[: int(node.resources.get("GPU", 0))]
        if largest:
            found[node.id] = largest[-1]
    return found
