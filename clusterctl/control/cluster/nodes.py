"""The nodes that one command works on, what is known of them, and which have dropped out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from clusterctl.common.config.inventory import Inventory, Login
from clusterctl.control.runtimes import environment, gpu_choice, provision
from clusterctl.control.ssh.fleet import Failures, Fleet, each
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import service
from clusterctl.node.checks import facts
from clusterctl.node.records import Interface, NodeFacts, NodeSpec, RuntimeSpec

T = TypeVar("T")


class StartedNode(NamedTuple):
    """A node that an earlier `up` started."""

    login: Login
    owner: str | None  # who added it; release 0.1 does not record that


@dataclass
class Nodes:
    inventory: Inventory
    fleet: Fleet
    hosts: dict[str, Host]  # those that have not failed
    failures: Failures
    runtimes: dict[str, RuntimeSpec] = field(default_factory=dict)
    facts: dict[str, NodeFacts] = field(default_factory=dict)
    ips: dict[str, str] = field(default_factory=dict)

    @classmethod
    def connect(cls, inventory: Inventory, fleet: Fleet) -> Self:
        return cls(inventory, fleet, *fleet.open_nodes(inventory, inventory.managed))

    @property
    def cluster(self) -> str:
        return self.inventory.cluster.name

    def each(self, step: Callable[[Host], T], names: Iterable[str] | None = None) -> dict[str, T]:
        """Runs `step` on the nodes at once. A node that fails takes no part in later steps."""
        chosen = self.hosts if names is None else [name for name in names if name in self.hosts]
        results, failures = each([self.hosts[name] for name in chosen], step)
        for name, error in failures.items():
            self.drop(name, error)
        return results

    def drop(self, name: str, error: Error) -> None:
        self.hosts.pop(name, None)
        self.failures.setdefault(name, error)

    @cached_property
    def members(self) -> dict[str, StartedNode]:
        """The record on the current head. It is read once, for both the check and the removal."""
        known = self.hosts.keys() & self.facts.keys()
        heads = sorted(name for name in known if (spec := self.running(name)) and spec["head"])
        head = self.inventory.head if self.inventory.head in heads or not heads else heads[0]
        if head not in self.hosts or self.inventory.head not in self.hosts:
            return {}
        found = {}
        for name, entry in self.hosts[head].remote(service.members_in_full)(self.cluster).items():
            if not Path(entry.get("key") or "").is_file():  # such as a key of another laptop
                entry["key"] = self.inventory.login_at("any").key
            login = Login(**{key: entry[key] for key in entry.keys() & Login.model_fields.keys()})
            found[name] = StartedNode(login, entry.get("owner"))
        return found

    def gather_brief(self) -> None:
        self.facts = self.each(lambda host: host.remote(facts.brief)(self.cluster))

    def gather_facts(self, runtimes: dict[str, RuntimeSpec]) -> None:
        def gather(host: Host) -> NodeFacts:
            with_gpus = gpu_choice.should_probe(self.inventory, host.name)
            return host.remote(facts.gather)(self.cluster, runtimes.get(host.name), with_gpus)

        self.runtimes, self.facts = runtimes, self.each(gather)

    def gpus(self, name: str) -> gpu_choice.GpuChoice:
        return environment.choose_gpus(self.inventory, name, self.facts[name]["gpu_facts"])

    def with_chosen_gpus(self) -> Inventory:
        """Returns the inventory with each node's `gpus` set to the choice that Ray is started with."""
        nodes = self.inventory.nodes
        exact = {name: nodes[name].model_copy(update={"gpus": self.gpus(name).gpus}) for name in self.hosts}
        return self.inventory.model_copy(update={"nodes": nodes | exact})

    def running(self, name: str) -> NodeSpec | None:
        """Returns the spec with which the node's Ray runs, or None if it does not run."""
        service = self.facts[name]["service"]
        return service["spec"] if service["running"] else None

    def interface(self, name: str) -> Interface | None:
        """Returns the interface that holds the node's IP."""
        ip = self.ips.get(name, "")
        wanted = "127.0.0.1" if ip.startswith("127.") else ip
        return next((found for found in self.facts[name]["interfaces"] if found["ip"] == wanted), None)

    def interface_name(self, name: str) -> str | None:
        return found["name"] if (found := self.interface(name)) else None

    def reference(self, names: Iterable[str]) -> str:
        """Returns the node of `names` with which the others are compared: the head, or else the first."""
        return min(names, key=lambda name: name != self.inventory.head, default="")


def locate_runtimes(nodes: Nodes) -> dict[str, RuntimeSpec]:
    """Returns the runtimes that exist. A node whose runtime `up` has yet to build is left out."""
    return _drop_failed(nodes, environment.locate(nodes.inventory, list(nodes.hosts.values())))


def provide_runtimes(nodes: Nodes) -> dict[str, RuntimeSpec]:
    """Returns each node's runtime, after building it if need be."""
    return _drop_failed(nodes, provision.ensure_runtimes(nodes.inventory, list(nodes.hosts.values())))


def _drop_failed(nodes: Nodes, found: environment.FoundRuntimes) -> dict[str, RuntimeSpec]:
    for name, error in found.failures.items():
        nodes.drop(name, error)
    return found.runtimes
