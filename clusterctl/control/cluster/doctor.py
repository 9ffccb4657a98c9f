"""`doctor`: checks every node and link. It starts no Ray, and leaves only the links' speeds behind."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from clusterctl.control.cluster import network
from clusterctl.control.cluster.checks import Finding, accelerators, addresses, host, links, software, storage
from clusterctl.control.cluster.checks.collective import all_reduce
from clusterctl.control.cluster.nodes import Nodes, locate_runtimes
from clusterctl.control.cluster.status import ALIVE, status
from clusterctl.control.runtimes.environment import variables
from clusterctl.control.ssh.fleet import grouped
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error, problem_and_fix
from clusterctl.node.checks import health
from clusterctl.node.records import NodeFacts

Check = Callable[[Nodes], Iterable[Finding]]

# `up` starts no node that fails one of these, since Ray would hang or refuse it.
BLOCKING: list[Check] = [addresses.identity, software.ray, accelerators.usable]
_NETWORK: list[Check] = [addresses.shared_network, addresses.proxies, links.mtu]
_SOFTWARE: list[Check] = [software.packages, software.driver, software.compiler]
_ACCELERATORS: list[Check] = [
    accelerators.left_out,
    accelerators.unlike,
    accelerators.declared,
    accelerators.in_use,
]
# `up` only warns of these.
QUICK: list[Check] = [*_NETWORK, *_SOFTWARE, *_ACCELERATORS, host.room, host.limits, host.logout]
SLOWER: list[Check] = [addresses.hostname, software.clocks, storage.shared]


@dataclass
class Report:
    checks: list[Finding] = field(default_factory=list)
    links: dict[str, dict[str, str]] = field(default_factory=dict)  # from, to: the delay, or BLOCKED

    @property
    def failed(self) -> bool:
        return any(finding.level == "fail" for finding in self.checks)


def doctor(nodes: Nodes, collective_seconds: float | None = None) -> Report:
    nodes.gather_facts(locate_runtimes(nodes))
    network.choose_ips(nodes)
    report = Report()
    for check in [*BLOCKING, quick, *SLOWER]:
        report.checks += check(nodes)
    report.checks += links.thorough(nodes, report.links)
    if collective_seconds:
        report.checks += all_reduce(nodes, collective_seconds)
    report.checks += _ray(nodes)
    lost = [_lost(name, error) for name, error in nodes.failures.items()]
    report.checks[:0] = lost + [Finding("ssh", name, "ok", "logged in") for name in nodes.hosts]
    return report


def quick(nodes: Nodes) -> Iterator[Finding]:
    def gather(node: Host) -> NodeFacts:
        name = node.name
        inventory = nodes.inventory
        runtime = nodes.runtimes.get(name)
        env = variables(inventory, name)
        return node.remote(health.gather)(nodes.cluster, runtime, inventory.data_dir(name), env, False)

    for name, facts in nodes.each(gather).items():
        nodes.facts[name] |= facts
    for check in QUICK:
        yield from check(nodes)


def _ray(nodes: Nodes) -> Iterator[Finding]:
    """Reports each node's state in a running Ray. Nothing else can be known of prestarted nodes."""
    inventory = nodes.inventory
    head_runs = inventory.head in nodes.hosts and nodes.running(inventory.head)
    if not head_runs and not inventory.cluster.address:
        return
    found = status(inventory, nodes.fleet, gpus=False)
    if found.problem:
        fix = "see that the head runs, and its logs"
        yield Finding("ray", inventory.head or "head", "fail", found.problem, fix)
    for node in [] if found.problem else found.nodes:
        if node.state == ALIVE:
            note = "" if node.name in inventory.managed else "; nothing else is checked without SSH"
            yield Finding("ray", node.name, "ok", f"alive{note}")
        else:
            yield Finding("ray", node.name, "fail", f"Ray lists it as {node.state}", "run `clusterctl up`")


def _lost(name: str, error: Error) -> Finding:
    """Returns the finding for a node that failed before its checks were done."""
    default_fix = "see that `ssh` reaches it, and that the inventory describes it"
    problem, fix = problem_and_fix(error, default_fix)
    return Finding("ssh", name, "fail", problem, fix)


def fold(findings: Iterable[Finding]) -> list[tuple[str, Finding]]:
    """Returns each different finding once, with the nodes that have it."""
    nodes = grouped((replace(finding, node=""), finding.node) for finding in findings)
    return [(", ".join(names), finding) for finding, names in nodes.items()]
