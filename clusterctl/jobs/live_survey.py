"""The survey of a cluster that is up, from Ray."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from clusterctl.engines.base import Capacity
from clusterctl.jobs.api import RayApi, RayNode
from clusterctl.jobs.runs import Run, Target
from clusterctl.jobs.store import RayStore, Store
from clusterctl.jobs.survey import Survey, some
from clusterctl.runner import protocol, versions


def live(target: Target, resume: Run | None = None) -> Survey:
    inventory, api = target.inventory, target.live_api
    assert inventory
    latest = {
        (node.name, node.id if node.name == node.ip else ""): node for node in api.nodes() if node.alive
    }
    names = {inventory.declared_ip(name): name for name in inventory.nodes}
    alive = [replace(node, name=names.get(node.name, node.name)) for node in latest.values()]
    alive.sort(key=lambda node: (not node.head, len(node.name), node.name))
    sizes = {name: node.gpu_memory for name, node in inventory.nodes.items()}
    unsized = any(node.resources.get("GPU") and not sizes.get(node.name) for node in alive)
    seen = _gpu_memory(api) if unsized else {}
    held = _held(api)
    nodes = [_capacity(node, {}, sizes.get(node.name) or seen.get(node.id)) for node in alive]
    free = [_capacity(node, held[node.id], None) for node in alive]
    absent = [name for name in inventory.nodes if name not in {node.name for node in alive}]
    warnings = [f"not alive, so not counted: {some(absent)}"] if absent and inventory.managed else []
    return Survey(
        inventory, nodes, free, partial(_installed, api), warnings, partial(_disk, target.store, resume)
    )


def _disk(store: Store, resume: Run | None) -> int:
    """A run that goes on replaces the checkpoints that it has."""
    held = store.call("tree", f"{resume.id}/{protocol.CHECKPOINTS}") if resume else {}
    return int(store.call("free_bytes", "") + sum(size for size, _ in held.values()))


def _installed(api: RayApi, package: str) -> str | None:
    """The package's version in the head's runtime: "" if it does not say, None if it is not there."""
    return RayStore(api, "").ask(f"{versions.__name__} {package}", versions.REPLY, f"look for {package}")


def _capacity(node: RayNode, held: Mapping[str, float], gpu_memory: int | None) -> Capacity:
    left = {name: max(0, amount - held.get(name, 0)) for name, amount in node.resources.items()}
    memory = int(left.get("memory", 0) + left.get("object_store_memory", 0)) or None
    cpus, gpus = left.pop("CPU", 0), left.pop("GPU", 0)
    return Capacity(node.name, cpus, gpus, left, node.labels, gpu_memory, memory, node.head)


def _held(api: RayApi) -> dict[str, Counter[str]]:
    """By node. An actor in a placement group holds the group's resources, which have other names."""
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for group in api.state("placement_groups"):
        for bundle in group["bundles"] if group["state"] == "CREATED" else ():
            held[bundle["node_id"]].update(bundle["unit_resources"])
    for actor in api.state("actors"):
        if actor["state"] == "ALIVE":
            held[actor["node_id"]].update(actor["required_resources"] or {})
    return held


def _gpu_memory(api: RayApi) -> dict[str, int]:
    """Of the smallest GPU of each node, as its agent reads it from the driver."""
    return {
        node["raylet"]["nodeId"]: min(int(gpu.get("memoryTotal") or 0) for gpu in node["gpus"]) << 20
        for node in api.node_summaries()
        if node.get("gpus") and "raylet" in node
    }
