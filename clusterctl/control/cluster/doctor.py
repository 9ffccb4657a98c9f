"""Implements `doctor`, which checks every node and every network link between nodes.

It does not start Ray, and stores nothing but the measured link speeds.
"""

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

# `up` does not start a node that fails one of these checks, since Ray would hang or refuse the node.
BLOCKING: list[Check] = [addresses.identity, software.ray, accelerators.usable]
_NETWORK: list[Check] = [addresses.shared_network, addresses.proxies, links.mtu]
_SOFTWARE: list[Check] = [software.packages, software.driver, software.compiler]
_ACCELERATORS: list[Check] = [
    accelerators.left_out,
    accelerators.unlike,
    accelerators.declared,
    accelerators.in_use,
]
# `up` runs these checks too, but only warns of their findings.
QUICK: list[Check] = [*_NETWORK, *_SOFTWARE, *_ACCELERATORS, host.free_space, host.limits, host.logout]
SLOWER: list[Check] = [addresses.hostname, software.clocks, storage.shared]


@dataclass
class Report:
    """The results of `doctor`: the finding of each check, and the delay between each pair of nodes."""

    checks: list[Finding] = field(default_factory=list)
    links: dict[str, dict[str, str]] = field(default_factory=dict)  # [from][to]: a delay, or BLOCKED

    @property
    def failed(self) -> bool:
        return any(finding.level == "fail" for finding in self.checks)


def doctor(nodes: Nodes, collective_seconds: float | None = None) -> Report:
    """Runs all checks on the nodes, and returns the report.

    If `collective_seconds` is given, a real all-reduce is run too, with that time limit.
    """
    nodes.gather_facts(locate_runtimes(nodes))
    network.choose_ips(nodes)

    report = Report()
    for check in [*BLOCKING, quick, *SLOWER]:
        report.checks += check(nodes)
    report.checks += links.thorough(nodes, report.links)
    if collective_seconds:
        report.checks += all_reduce(nodes, collective_seconds)
    report.checks += _ray(nodes)

    # The SSH findings are shown first, but are known only now, since a node can fail during any check.
    lost = [_lost(name, error) for name, error in nodes.failures.items()]
    logged_in = [Finding("ssh", name, "ok", "logged in") for name in nodes.hosts]
    report.checks = lost + logged_in + report.checks
    return report


def quick(nodes: Nodes) -> Iterator[Finding]:
    """Gathers each node's health facts, and yields the findings of the fast checks that `up` also runs."""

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
    """Yields a finding for each node's state in Ray, if Ray runs.

    This is the only check that covers prestarted nodes, to which clusterctl does not log in.
    """
    inventory = nodes.inventory
    head_runs = inventory.head in nodes.hosts and nodes.running(inventory.head)
    if not head_runs and not inventory.cluster.address:
        return

    found = status(inventory, nodes.fleet, gpus=False)
    if found.problem:
        fix = "check that the head is running, and read its logs"
        yield Finding("ray", inventory.head or "head", "fail", found.problem, fix)
        return

    for node in found.nodes:
        if node.state == ALIVE:
            note = "" if node.name in inventory.managed else "; nothing else is checked without SSH"
            yield Finding("ray", node.name, "ok", f"alive{note}")
        else:
            yield Finding("ray", node.name, "fail", f"Ray lists it as {node.state}", "run `clusterctl up`")


def _lost(name: str, error: Error) -> Finding:
    """Returns the finding for a node that failed before its checks were done."""
    default_fix = "check that `ssh` reaches the node, and that its entry in the inventory is correct"
    problem, fix = problem_and_fix(error, default_fix)
    return Finding("ssh", name, "fail", problem, fix)


def fold(findings: Iterable[Finding]) -> list[tuple[str, Finding]]:
    """Merges findings that are the same on several nodes.

    Returns pairs of the nodes' names, joined with commas, and their common finding.
    """
    nodes = grouped((replace(finding, node=""), finding.node) for finding in findings)
    return [(", ".join(names), finding) for finding, names in nodes.items()]
