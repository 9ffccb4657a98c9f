"""`doctor`: check every node and link. It starts no Ray, and leaves nothing behind."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from clusterctl.cluster import network, runtimes
from clusterctl.cluster.checks import (
    Finding,
    accelerators,
    addresses,
    collective,
    host,
    links,
    software,
    storage,
)
from clusterctl.cluster.site import Site
from clusterctl.cluster.status import ALIVE, status

Check = Callable[[Site], Iterable[Finding]]

# `up` starts no node that fails one of these, since Ray would hang or refuse it.
BLOCKING: list[Check] = [addresses.identity, software.ray]
# `up` only warns of these.
QUICK: list[Check] = [
    addresses.shared_network,
    addresses.proxies,
    links.mtu,
    software.packages,
    software.driver,
    software.compiler,
    accelerators.declared,
    accelerators.in_use,
    host.room,
    host.limits,
    host.logout,
]
SLOWER: list[Check] = [addresses.hostname, software.clocks, storage.shared]


@dataclass
class Report:
    checks: list[Finding] = field(default_factory=list)
    links: dict[str, dict[str, str]] = field(default_factory=dict)  # from, to: the delay, or BLOCKED

    @property
    def failed(self) -> bool:
        return any(finding.level == "fail" for finding in self.checks)


def doctor(site: Site, collective_seconds: float | None = None) -> Report:
    site.survey(runtimes.locate(site))
    network.choose_ips(site)
    report = Report()
    for check in [*BLOCKING, quick, *SLOWER]:
        report.checks += check(site)
    report.checks += links.thorough(site, report.links)
    if collective_seconds:
        report.checks += collective.all_reduce(site, collective_seconds)
    report.checks += _ray(site)
    report.checks[:0] = [Finding("ssh", name, "ok", "logged in") for name in site.hosts]
    report.checks[:0] = [
        Finding("ssh", name, "fail", *_split(str(error))) for name, error in site.failures.items()
    ]
    return report


def quick(site: Site) -> Iterator[Finding]:
    more = site.each(
        lambda node: node.call(
            "health.gather",
            cluster=site.cluster,
            runtime=site.runtimes.get(node.name),
            data_dir=site.inventory.data_dir(node.name),
        )
    )
    for name, facts in more.items():
        site.facts[name] |= facts
    for check in QUICK:
        yield from check(site)


def _ray(site: Site) -> Iterator[Finding]:
    """What a running cluster says of its nodes. It is all that can be known of pre-started ones."""
    inventory = site.inventory
    if not inventory.cluster.address and not (inventory.head in site.hosts and site.running(inventory.head)):
        return
    found = status(inventory, site.fleet)
    if found.problem:
        yield Finding(
            "ray", inventory.head or "head", "fail", found.problem, "see that the head runs, and its logs"
        )
    for node in [] if found.problem else found.nodes:
        if node.state == ALIVE:
            note = "" if node.name in inventory.managed else "; nothing else is checked without SSH"
            yield Finding("ray", node.name, "ok", f"alive{note}")
        else:
            yield Finding("ray", node.name, "fail", f"Ray lists it as {node.state}", "run `clusterctl up`")


def _split(message: str) -> tuple[str, str]:
    cause, _, fix = message.partition(". ")
    return cause, fix or "see that `ssh` reaches it, and that the inventory describes it"


def fold(findings: Iterable[Finding]) -> list[tuple[str, Finding]]:
    """Each different finding once, with the nodes that have it."""
    nodes: dict[Finding, list[str]] = {}
    for finding in findings:
        nodes.setdefault(replace(finding, node=""), []).append(finding.node)
    return [(", ".join(names), finding) for finding, names in nodes.items()]
