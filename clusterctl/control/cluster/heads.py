"""Which nodes run as a head now, and whom the workers follow. The inventory may have changed since."""

from clusterctl.control.cluster.access import head_api
from clusterctl.control.cluster.network import DIAL_SECONDS
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runs.store import SshStore
from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.fleet import failed
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import service
from clusterctl.node.host import net
from clusterctl.node.records import NodeSpec


def running(nodes: Nodes) -> dict[str, NodeSpec]:
    """There are two once a lost head has returned beside its successor."""
    return {name: spec for name, spec in _specs(nodes).items() if spec["head"]}


def target(nodes: Nodes, name: str) -> Target:
    """Returns the jobs and the run folders of a node that runs as a head."""
    host = nodes.hosts[name]
    state = host.remote(service.access)(nodes.cluster)
    api = head_api(host, state) if state["running"] else None
    return Target(SshStore(host, str(running(nodes)[name]["runs"])), api, nodes.cluster)


def followers_of_others(nodes: Nodes, heads: list[str]) -> dict[str, NodeSpec]:
    """Returns the running workers whose head is none of these nodes."""
    ips = {found["ip"] for name in heads if name in nodes.facts for found in nodes.facts[name]["interfaces"]}
    ips |= {ip for name in heads if (ip := nodes.inventory.declared_ip(name))}
    ips |= {spec["head_ip"] for name, spec in running(nodes).items() if name in heads}
    return {
        name: spec for name, spec in _specs(nodes).items() if not spec["head"] and spec["head_ip"] not in ips
    }


def foreign(nodes: Nodes) -> list[str]:
    """Returns the workers of a cluster with the same name, whose head is alive and not in this inventory."""
    if nodes.inventory.cluster.address or nodes.inventory.head not in nodes.facts:
        return []
    return _served(nodes, followers_of_others(nodes, [*nodes.inventory.nodes]))


def foreign_advice(nodes: Nodes, name: str) -> str:
    return (
        f'it serves another cluster named "{nodes.cluster}", '
        f"whose head is {nodes.facts[name]['service']['spec']['head_ip']}. "
        "Give yours another cluster.name, or stop that one with `clusterctl down --force`"
    )


def require_known_jobs(nodes: Nodes, cause: Error | None = None) -> None:
    """Refuses if a worker's head is alive but cannot be asked for its jobs, for `cause` or as SSH failed."""
    workers = followers_of_others(nodes, [*nodes.hosts])
    served = _served(nodes, workers)
    if served:
        raise Error(
            f"{', '.join(served)} may be running jobs: the head at {workers[served[0]]['head_ip']} is alive, "
            f"but cannot be asked. Nothing was stopped. Mend this, or add --force:\n"
            f"{cause or failed(nodes.failures)}"
        )


def _specs(nodes: Nodes) -> dict[str, NodeSpec]:
    return {name: spec for name in nodes.hosts if (spec := nodes.running(name))}


def _served(nodes: Nodes, workers: dict[str, NodeSpec]) -> list[str]:
    """Returns those of the workers that reach their head's Ray. The others run no jobs."""

    def reaches_head(host: Host) -> bool:
        head = {"ip": workers[host.name]["head_ip"], "port": workers[host.name]["port"], "greeting": None}
        return "error" not in host.remote(net.dial)([head], DIAL_SECONDS)[0]

    return [name for name, reaches in nodes.each(reaches_head, workers).items() if reaches]
