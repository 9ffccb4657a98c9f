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
from clusterctl.control.plan.capacity import ClusterCapacity, first_names, listed_gpus, with_gpus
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
    """Returns the running cluster's capacity, both in all and free now. `resume` is the run to be resumed."""
    inventory = target.inventory
    api = target.live_api
    assert inventory
    alive = _alive_nodes(api, inventory)

    declared_memory = {name: node.gpu_memory for name, node in inventory.nodes.items()}
    lacks_memory = any(node.resources.get("GPU") and not declared_memory.get(node.name) for node in alive)
    measured_memory = _gpu_memory(api, inventory, alive) if lacks_memory else {}
    report = _broker_report(target, alive)
    held = _held(api, report)

    nodes = []
    for node in alive:
        gpu_memory = declared_memory.get(node.name) or measured_memory.get(node.id)
        nodes.append(_capacity(node, {}, gpu_memory))
    nodes = _with_gpu_facts(nodes, alive, inventory, report)
    free = [_free(whole, node, held[node.id], report) for whole, node in zip(nodes, alive, strict=True)]

    recorded_speeds = _link_speeds(target) if len(nodes) > 1 else {}
    return ClusterCapacity(
        inventory,
        nodes,
        free,
        installed=partial(_installed, api),
        warnings=_warnings(inventory, alive),
        disk=partial(_disk, target.store, resume),
        has_names=not report or "models" in report,  # an older broker reports no models and takes no names
        links=links.of_nodes(inventory, recorded_speeds),
        read_file=partial(_read_file, target.store) if isinstance(target.store, SshStore) else None,
    )


def _alive_nodes(api: RayApi, inventory: Inventory) -> list[RayNode]:
    """Returns Ray's live nodes under their inventory names, the head first. A repeated name counts once."""
    latest = {}
    for node in api.nodes():
        if node.alive:
            is_unnamed = node.name == node.ip
            latest[node.name, node.id if is_unnamed else ""] = node

    names = {inventory.declared_ip(name): name for name in inventory.nodes}
    alive = [replace(node, name=names.get(node.name, node.name)) for node in latest.values()]
    return sorted(alive, key=lambda node: (not node.head, len(node.name), node.name))


def _warnings(inventory: Inventory, alive: list[RayNode]) -> list[str]:
    """Returns warnings about nodes that are down, and about nodes with AMD GPUs."""
    warnings = []
    alive_names = {node.name for node in alive}
    absent = [name for name in inventory.nodes if name not in alive_names]
    if absent and inventory.managed:
        warnings.append(f"not alive, so not counted: {first_names(absent)}")

    amd = [node.name for node in alive if node.resources.get("GPU") and _is_amd(node)]
    if amd:
        warnings.append(f"{first_names(amd)}: the GPUs are AMD's, which clusterctl does not support")
    return warnings


def _link_speeds(target: Target) -> dict[str, link_speeds.LinkSpeed]:
    """Reads the nodes' recorded link speeds from the head. Without SSH, none are known."""
    if isinstance(target.store, SshStore) and target.cluster:
        return target.store.host.remote(link_speeds.read)(target.cluster, target.store.host.name)
    return {}


def _read_file(store: SshStore, path: str) -> bytes:
    return b"".join(store.host.remote(file_io.read)(path))


def _broker_report(target: Target, alive: list[RayNode]) -> dict[str, Any]:
    """Returns the GPU broker's last report on the GPUs and their leases, or {} if there is none."""
    if isinstance(target.store, SshStore) and target.cluster and any("GPU" in one.resources for one in alive):
        return target.store.host.remote(gpu_broker.report)(target.cluster)
    return {}


def _with_gpu_facts(
    nodes: list[Capacity], alive: list[RayNode], inventory: Inventory, report: dict[str, Any]
) -> list[Capacity]:
    """Returns the nodes' capacities with their GPU models and their compute mode filled in.

    The models come from the NVIDIA driver, or else from the inventory. Ray's label is used only if those two
    name no model on any node.
    """
    models = report.get("models", {})
    has_models = any(models.values()) or any(node.gpu_models for node in inventory.nodes.values())
    found = []
    for capacity, node in zip(nodes, alive, strict=True):
        entry = inventory.nodes.get(node.name, Node())
        reported = models.get(node.id, {}).values()
        from_driver = [Gpu(model["name"], model["memory"], model["capability"]) for model in reported]
        gpus = from_driver or listed_gpus(entry, int(capacity.gpus))
        if not has_models and RAYS_MODEL in node.labels:
            gpus = [Gpu(node.labels[RAYS_MODEL])]

        known = with_gpus(capacity, gpus, entry.gpu_memory, can_pick=bool(from_driver))
        found.append(replace(known, exclusive=node.id in report.get("exclusive", [])))
    return found


def _free(whole: Capacity, node: RayNode, held: Mapping[str, float], report: dict[str, Any]) -> Capacity:
    """Returns the part of a node's capacity that no job holds now."""
    granted = set()
    for verdict in report.get("verdicts", {}).values():
        for node_id, gpu_id, _ in verdict["cards"]:
            if node_id == node.id:
                granted.add(gpu_id)

    models = report.get("models", {}).get(node.id, {})
    free_gpus = list(whole.known_gpus)
    for gpu_id in granted & models.keys():
        taken = next((gpu for gpu in free_gpus if gpu.model == models[gpu_id]["name"]), None)
        if taken:
            free_gpus.remove(taken)
    return replace(_capacity(node, held, None), known_gpus=tuple(free_gpus))


def _disk(store: Store, resume: Run | None) -> int:
    """The free bytes for run folders. A resumed run's checkpoints count as free, since it replaces them."""
    held = store.remote(file_io.tree)(f"{resume.id}/{protocol.CHECKPOINTS}") if resume else {}
    return store.remote(file_io.free_bytes)("") + sum(size for size, _ in held.values())


def _installed(api: RayApi, package: str) -> str | None:
    """The package's version in the head's runtime: "" if it does not say, None if it is not there."""
    return RayStore(api, "").ask(f"{versions.__name__} {package}", versions.REPLY, f"look for {package}")


def _capacity(node: RayNode, held: Mapping[str, float], gpu_memory: int | None) -> Capacity:
    """Converts Ray's record of a node to a `Capacity`, less the resources in `held`."""
    left = {name: max(0, amount - held.get(name, 0)) for name, amount in node.resources.items()}
    memory = int(left.get("memory", 0) + left.get("object_store_memory", 0)) or None
    cpus = left.pop("CPU", 0)
    gpus = left.pop("GPU", 0)
    address = "" if NODE_LABEL in node.labels else node.ip
    return Capacity(node.name, cpus, gpus, left, node.labels, gpu_memory, memory, node.head, address=address)


def _held(api: RayApi, report: dict[str, Any]) -> dict[str, Counter[str]]:
    """Returns the resources that jobs hold, by node ID.

    An actor in a placement group is not counted twice, since Ray gives its resources names of the group's
    own.
    """
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for group in api.state("placement_groups"):
        in_use = group["state"] == "CREATED" and not group["name"].startswith(protocol.WITHHELD)
        for bundle in group["bundles"] if in_use else ():
            held[bundle["node_id"]].update(bundle["unit_resources"])

    for verdict in report.get("verdicts", {}).values():
        for seat in verdict.get("seats", ()):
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
