"""Finds which nodes currently run as a Ray head, and which head each worker is connected to.

The answer can differ from the inventory, which may have changed since the nodes were started.
"""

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
    """Returns the spec of each node that currently runs as a Ray head.

    There are two such nodes if a lost head has come back after another node replaced it.
    """
    return {name: spec for name, spec in nodes.running_specs().items() if spec["head"]}


def target(nodes: Nodes, name: str) -> Target:
    """Returns the target through which the jobs and run folders of a node that runs as a head are reached."""
    host = nodes.hosts[name]
    state = host.remote(service.access)(nodes.cluster)
    api = head_api(host, state) if state["running"] else None
    return Target(SshStore(host, str(running(nodes)[name]["runs"])), api, nodes.cluster)


def followers_of_others(nodes: Nodes, heads: list[str]) -> dict[str, NodeSpec]:
    """Returns the specs of the running workers whose head is not one of the nodes in `heads`."""
    head_ips: set[str] = set()
    for name in heads:
        if name in nodes.facts:
            head_ips.update(interface["ip"] for interface in nodes.facts[name]["interfaces"])
        declared_ip = nodes.inventory.declared_ip(name)
        if declared_ip:
            head_ips.add(declared_ip)
    for name, spec in running(nodes).items():
        if name in heads:
            head_ips.add(spec["head_ip"])

    workers = {name: spec for name, spec in nodes.running_specs().items() if not spec["head"]}
    return {name: spec for name, spec in workers.items() if spec["head_ip"] not in head_ips}


def foreign(nodes: Nodes) -> list[str]:
    """Returns the nodes that work for another cluster of the same name.

    That cluster's head is alive, and is not in this inventory.
    """
    if nodes.inventory.cluster.address or nodes.inventory.head not in nodes.facts:
        return []
    return _with_live_head(nodes, followers_of_others(nodes, [*nodes.inventory.nodes]))


def foreign_advice(nodes: Nodes, name: str) -> str:
    """Returns the message for a node that works for another cluster of the same name."""
    return (
        f'it serves another cluster named "{nodes.cluster}", '
        f"whose head is {nodes.facts[name]['service']['spec']['head_ip']}. "
        "Give your cluster another cluster.name, or stop the other with `clusterctl down --force`"
    )


def require_known_jobs(nodes: Nodes, cause: Error | None = None) -> None:
    """Raises an error if some workers may be running jobs that clusterctl cannot list.

    That is so when their head is alive but cannot be asked. `cause` says why it cannot; by default, the SSH
    failures do.
    """
    workers = followers_of_others(nodes, [*nodes.hosts])
    active = _with_live_head(nodes, workers)
    if active:
        head_ip = workers[active[0]]["head_ip"]
        raise Error(
            f"{', '.join(active)} may be running jobs: the head at {head_ip} is alive, "
            "but cannot be asked. Nothing was stopped. Fix the cause below, or add --force:\n"
            f"{cause or failed(nodes.failures)}"
        )


def _with_live_head(nodes: Nodes, workers: dict[str, NodeSpec]) -> list[str]:
    """Returns the names of the workers that can connect to their head's Ray. Other workers run no jobs."""

    def reaches_head(host: Host) -> bool:
        head = {"ip": workers[host.name]["head_ip"], "port": workers[host.name]["port"], "greeting": None}
        answer = host.remote(net.dial)([head], DIAL_SECONDS)[0]
        return "error" not in answer

    return [name for name, reaches in nodes.each(reaches_head, workers).items() if reaches]
