"""Implements `status`, which reports the state of the inventory's nodes in Ray, and the unfinished jobs."""

from dataclasses import dataclass, field, replace

from clusterctl.common.config.inventory import Inventory
from clusterctl.control.cluster.access import reach, target_of
from clusterctl.control.cluster.gpu_status import GpuPoller
from clusterctl.control.ray.ray_api import RayApi, RayNode
from clusterctl.control.runs import runs
from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.fleet import Fleet
from clusterctl.errors import BadInput, Error
from clusterctl.node import service
from clusterctl.node.gpus.gpu_use import GpuUse

ALIVE = "alive"
_HIDDEN = ("node:", "accelerator_type:")  # Ray's own resources, which are not shown


@dataclass(frozen=True)
class NodeStatus:
    """One node's state in Ray, with its resources and the state of its GPUs."""

    name: str
    ip: str | None
    state: str  # alive, dead, absent (never joined), down (the whole cluster) or unknown (no head answers)
    head: bool
    resources: dict[str, float] = field(default_factory=dict)
    gpus: list[GpuUse] = field(default_factory=list)
    gpu_problem: str = ""  # why `gpus` is empty, though Ray has some there


@dataclass(frozen=True)
class Status:
    """The state of a cluster: its nodes, its unfinished jobs, and any problem in reaching it."""

    cluster: str
    nodes: list[NodeStatus]
    jobs: list[dict[str, str]] = field(default_factory=list)  # the jobs that are running or waiting
    problem: str = ""

    @property
    def whole(self) -> bool:
        """True if the cluster is up and every node is alive."""
        return not self.problem and all(node.state == ALIVE for node in self.nodes)


def status(inventory: Inventory, fleet: Fleet, gpus: bool = True) -> Status:
    """Returns the cluster's status.

    If the head cannot be reached, the status says so and no error is raised.
    """
    try:
        found = of(inventory, reach(inventory, fleet))
        return with_gpus(found, GpuPoller(inventory)) if gpus else found
    except BadInput:
        raise
    except Error as error:
        return blank(inventory, "unknown", str(error))


def of(inventory: Inventory, target: Target) -> Status:
    """Returns the status of a cluster that is already connected to, without the state of its GPUs."""
    if target.api:
        return ask(inventory, target.api)

    down = blank(inventory, "down", "the cluster is not up; run `clusterctl up`")
    return replace(down, jobs=_jobs(target))


def with_gpus(found: Status, poller: GpuPoller) -> Status:
    """Returns a copy of the status in which each live node also has the state of its GPUs."""
    counts = {}
    for node in found.nodes:
        count = int(node.resources.get("GPU", 0))
        if node.state == ALIVE and count:
            counts[node.name] = count
    answers = poller.poll(counts)

    nodes = []
    for node in found.nodes:
        gpus, problem = answers.get(node.name, ([], ""))
        nodes.append(replace(node, gpus=gpus, gpu_problem=problem))
    return replace(found, nodes=nodes)


def _jobs(target: Target) -> list[dict[str, str]]:
    return [{"id": run_id, "status": state} for run_id, state in runs.unended(target).items()]


def blank(inventory: Inventory, state: str, problem: str) -> Status:
    """Returns a status in which every node of the inventory has the same state, without asking Ray."""
    head = inventory.head
    nodes = [NodeStatus(name, inventory.declared_ip(name), state, name == head) for name in inventory.nodes]
    return Status(inventory.cluster.name, nodes, problem=problem)


def ask(inventory: Inventory, api: RayApi) -> Status:
    """Asks Ray for the status of the inventory's nodes.

    Live nodes that the inventory lacks are listed last.
    """
    listed = api.nodes()
    nodes = []
    known = set()
    for node in blank(inventory, "absent", "").nodes:
        entries = entries_of(inventory, node.name, listed)
        known |= {entry.id for entry in entries}
        nodes.append(_describe(node.name, entries[-1]) if entries else node)
    nodes += [_describe(entry.name, entry) for entry in listed if entry.alive and entry.id not in known]
    return Status(inventory.cluster.name, nodes, _jobs(target_of(inventory, api)))


def entries_of(inventory: Inventory, name: str, listed: list[RayNode]) -> list[RayNode]:
    """Returns the entries in Ray's list of nodes that belong to one node of the inventory, the
    live one last.
    """
    ips = {inventory.declared_ip(name), inventory.nodes[name].host or name}
    entries = []
    for entry in listed:
        is_unnamed = entry.name == entry.ip  # it was started without clusterctl's label
        if entry.name == name or (is_unnamed and entry.ip in ips):
            entries.append(entry)
    return sorted(entries, key=lambda entry: entry.alive)


def _describe(name: str, entry: RayNode) -> NodeStatus:
    resources = {key: amount for key, amount in entry.resources.items() if not key.startswith(_HIDDEN)}
    return NodeStatus(name, entry.ip, ALIVE if entry.alive else "dead", entry.head, resources)


def node_logs(inventory: Inventory, fleet: Fleet, name: str, lines: int) -> dict[str, str]:
    """Returns the last lines of a node's supervisor log and of its Ray logs, by file path."""
    if name not in inventory.managed:
        managed = ", ".join(inventory.managed) or "none"
        raise BadInput(f"--node {name}: not a node that clusterctl starts; those are {managed}")
    host = fleet.one(name, inventory.login(name))
    return host.remote(service.logs)(inventory.cluster.name, name, lines)
