"""Which nodes run as a head now, and whom the workers follow. The inventory may have changed since."""

from clusterctl.control.cluster.access import head_api
from clusterctl.control.cluster.network import DIAL_SECONDS
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.runs.runs import Target
from clusterctl.control.runs.store import SshStore
from clusterctl.control.ssh.fleet import failed
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import service
from clusterctl.node.host import net
from clusterctl.node.records import NodeSpec


def running(site: Nodes) -> dict[str, NodeSpec]:
    """There are two once a lost head has returned beside its successor."""
    return {name: spec for name, spec in _specs(site).items() if spec["head"]}


def target(site: Nodes, name: str) -> Target:
    """Returns the jobs and the run folders of a node that runs as a head."""
    host = site.hosts[name]
    state = host.remote(service.access)(site.cluster)
    api = head_api(host, state) if state["running"] else None
    return Target(SshStore(host, str(running(site)[name]["runs"])), api, site.cluster)


def followers_of_others(site: Nodes, heads: list[str]) -> dict[str, NodeSpec]:
    """Returns the running workers whose head is none of these nodes."""
    ips = {found["ip"] for name in heads if name in site.facts for found in site.facts[name]["interfaces"]}
    ips |= {ip for name in heads if (ip := site.inventory.declared_ip(name))}
    ips |= {spec["head_ip"] for name, spec in running(site).items() if name in heads}
    return {
        name: spec for name, spec in _specs(site).items() if not spec["head"] and spec["head_ip"] not in ips
    }


def foreign(site: Nodes) -> list[str]:
    """Returns the workers of a cluster with the same name, whose head is alive and not in this inventory."""
    if site.inventory.cluster.address or site.inventory.head not in site.facts:
        return []
    return _served(site, followers_of_others(site, [*site.inventory.nodes]))


def foreign_advice(site: Nodes, name: str) -> str:
    return (
        f'it serves another cluster named "{site.cluster}", '
        f"whose head is {site.facts[name]['service']['spec']['head_ip']}. "
        "Give yours another cluster.name, or stop that one with `clusterctl down --force`"
    )


def require_known_jobs(site: Nodes, cause: Error | None = None) -> None:
    """Refuses if a worker's head is alive but cannot be asked for its jobs, for `cause` or as SSH failed."""
    workers = followers_of_others(site, [*site.hosts])
    served = _served(site, workers)
    if served:
        raise Error(
            f"{', '.join(served)} may be running jobs: the head at {workers[served[0]]['head_ip']} is alive, "
            f"but cannot be asked. Nothing was stopped. Mend this, or add --force:\n"
            f"{cause or failed(site.failures)}"
        )


def _specs(site: Nodes) -> dict[str, NodeSpec]:
    return {name: spec for name in site.hosts if (spec := site.running(name))}


def _served(site: Nodes, workers: dict[str, NodeSpec]) -> list[str]:
    """Returns those of the workers that reach their head's Ray. The others run no jobs."""

    def reaches_head(host: Host) -> bool:
        head = {"ip": workers[host.name]["head_ip"], "port": workers[host.name]["port"], "greeting": None}
        return "error" not in host.remote(net.dial)([head], DIAL_SECONDS)[0]

    return [name for name, reaches in site.each(reaches_head, workers).items() if reaches]
