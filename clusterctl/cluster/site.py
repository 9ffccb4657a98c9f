"""The nodes that one command works on, what is known of them, and which have dropped out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from clusterctl.config.inventory import Inventory
from clusterctl.errors import Error
from clusterctl.remote.fleet import Failures, Fleet, each
from clusterctl.remote.host import Host

T = TypeVar("T")


@dataclass
class Site:
    inventory: Inventory
    fleet: Fleet
    hosts: dict[str, Host]  # those that have not failed
    failures: Failures
    runtimes: dict[str, dict[str, Any]] = field(default_factory=dict)  # see node/runtime.py
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)  # see node/facts.py
    ips: dict[str, str] = field(default_factory=dict)

    @classmethod
    def connect(cls, inventory: Inventory, fleet: Fleet) -> Self:
        hosts, failures = fleet.open({name: inventory.login(name) for name in inventory.managed})
        return cls(inventory, fleet, hosts, failures)

    @property
    def cluster(self) -> str:
        return self.inventory.cluster.name

    def each(self, step: Callable[[Host], T], names: Iterable[str] | None = None) -> dict[str, T]:
        """Run `step` on the nodes at once. One that fails takes no part in later steps."""
        chosen = self.hosts if names is None else [name for name in names if name in self.hosts]
        results, failures = each([self.hosts[name] for name in chosen], step)
        for name, error in failures.items():
            self.drop(name, error)
        return results

    def drop(self, name: str, error: Error) -> None:
        self.hosts.pop(name, None)
        self.failures.setdefault(name, error)

    def survey(self, runtimes: dict[str, dict[str, Any]]) -> None:
        self.runtimes = runtimes
        self.facts = self.each(
            lambda host: host.call("facts.gather", cluster=self.cluster, runtime=runtimes.get(host.name))
        )

    def running(self, name: str) -> dict[str, Any] | None:
        """The spec with which the node's Ray runs, if it does."""
        service = self.facts[name]["service"]
        return service["spec"] if service["running"] else None

    def interface(self, name: str) -> dict[str, Any] | None:
        """The one that holds the node's IP."""
        ip = self.ips.get(name, "")
        wanted = "127.0.0.1" if ip.startswith("127.") else ip
        return next((found for found in self.facts[name]["interfaces"] if found["ip"] == wanted), None)
