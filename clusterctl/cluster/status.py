"""What Ray says of the inventory's nodes."""

from dataclasses import dataclass, field

from clusterctl.cluster.access import reach
from clusterctl.config.inventory import Inventory
from clusterctl.errors import BadInput, Error
from clusterctl.jobs import runs
from clusterctl.jobs.api import RayApi, RayNode
from clusterctl.remote.fleet import Fleet

ALIVE = "alive"
_HIDDEN = ("node:", "accelerator_type:")  # Ray's own resources that say nothing here


@dataclass(frozen=True)
class NodeStatus:
    name: str
    ip: str | None
    state: str  # alive; dead; absent: never joined; down: the cluster is; unknown: the head cannot be asked
    head: bool
    resources: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Status:
    cluster: str
    nodes: list[NodeStatus]
    jobs: list[dict[str, str]] = field(default_factory=list)  # those that run or wait
    problem: str = ""

    @property
    def whole(self) -> bool:
        return not self.problem and all(node.state == ALIVE for node in self.nodes)


def status(inventory: Inventory, fleet: Fleet) -> Status:
    try:
        api = reach(inventory, fleet).api
        return (
            ask(inventory, api)
            if api
            else blank(inventory, "down", "the cluster is not up; run `clusterctl up`")
        )
    except BadInput:
        raise
    except Error as error:
        return blank(inventory, "unknown", str(error))


def blank(inventory: Inventory, state: str, problem: str) -> Status:
    nodes = [
        NodeStatus(name, inventory.declared_ip(name), state, name == inventory.head)
        for name in inventory.nodes
    ]
    return Status(inventory.cluster.name, nodes, problem=problem)


def ask(inventory: Inventory, api: RayApi) -> Status:
    listed = api.nodes()
    nodes, known = [], set()
    for name in inventory.nodes:
        entries = entries_of(inventory, name, listed)
        known |= {entry.id for entry in entries}
        absent = NodeStatus(name, inventory.declared_ip(name), "absent", name == inventory.head)
        nodes.append(_describe(name, entries[-1]) if entries else absent)
    nodes += [_describe(entry.name, entry) for entry in listed if entry.alive and entry.id not in known]
    jobs = [{"id": run_id, "status": state} for run_id, state in runs.busy(api).items()]
    return Status(inventory.cluster.name, nodes, jobs)


def entries_of(inventory: Inventory, name: str, listed: list[RayNode]) -> list[RayNode]:
    """Ray's entries for one node of the inventory, with the one that counts last."""
    ips = {inventory.declared_ip(name), inventory.nodes[name].host or name}
    entries = [
        entry for entry in listed if entry.name == name or (entry.name == entry.ip and entry.ip in ips)
    ]
    return sorted(entries, key=lambda entry: entry.alive)


def _describe(name: str, entry: RayNode) -> NodeStatus:
    resources = {key: amount for key, amount in entry.resources.items() if not key.startswith(_HIDDEN)}
    return NodeStatus(name, entry.ip, ALIVE if entry.alive else "dead", entry.head, resources)


def node_logs(inventory: Inventory, fleet: Fleet, name: str, lines: int) -> dict[str, str]:
    """The end of the supervisor's log and of Ray's own, by path."""
    if name not in inventory.managed:
        raise BadInput(
            f"--node {name}: not a node that clusterctl starts; "
            f"those are {', '.join(inventory.managed) or 'none'}"
        )
    host = fleet.one(name, inventory.login(name))
    return host.call("service.logs", cluster=inventory.cluster.name, node=name, lines=lines)
