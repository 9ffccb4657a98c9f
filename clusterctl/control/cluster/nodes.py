"""Tracks the nodes that one command works on: their SSH sessions, their facts, and which have failed."""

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
    """A node that an earlier `up` started, as recorded on the head."""

    login: Login
    owner: str | None  # who added it; release 0.1 does not record that


@dataclass
class Nodes:
    """The nodes that one command works on, with what the command has learned about them so far.

    A node that fails moves from `hosts` to `failures`, and the command goes on with the others.
    """

    inventory: Inventory
    fleet: Fleet
    hosts: dict[str, Host]  # the nodes that have not failed
    failures: Failures
    runtimes: dict[str, RuntimeSpec] = field(default_factory=dict)
    facts: dict[str, NodeFacts] = field(default_factory=dict)
    ips: dict[str, str] = field(default_factory=dict)

    @classmethod
    def connect(cls, inventory: Inventory, fleet: Fleet) -> Self:
        """Logs in to every node of the inventory that clusterctl manages."""
        hosts, failures = fleet.open_nodes(inventory, inventory.managed)
        return cls(inventory, fleet, hosts, failures)

    @property
    def cluster(self) -> str:
        return self.inventory.cluster.name

    def each(self, step: Callable[[Host], T], names: Iterable[str] | None = None) -> dict[str, T]:
        """Runs `step` in parallel on all nodes, or on the named nodes, and returns the results by name.

        A node that fails is left out of all later steps.
        """
        chosen = self.hosts if names is None else [name for name in names if name in self.hosts]
        results, failures = each([self.hosts[name] for name in chosen], step)
        for name, error in failures.items():
            self.drop(name, error)
        return results

    def drop(self, name: str, error: Error) -> None:
        """Records a node's failure, and leaves the node out of all later steps."""
        self.hosts.pop(name, None)
        self.failures.setdefault(name, error)

    @cached_property
    def members(self) -> dict[str, StartedNode]:
        """The nodes that earlier `up` commands started, according to the record on the current head.

        The record is read only once, so that the check for removed nodes and their removal see the same list.
        """
        known = self.hosts.keys() & self.facts.keys()
        heads = []
        for name in sorted(known):
            spec = self.running(name)
            if spec and spec["head"]:
                heads.append(name)

        head = self.inventory.head
        if heads and head not in heads:
            head = heads[0]
        if head not in self.hosts or self.inventory.head not in self.hosts:
            return {}

        members = {}
        for name, entry in self.hosts[head].remote(service.members_in_full)(self.cluster).items():
            if not Path(entry.get("key") or "").is_file():  # such as a key of another laptop
                entry["key"] = self.inventory.login_at("any").key
            login_keys = entry.keys() & Login.model_fields.keys()
            login = Login(**{key: entry[key] for key in login_keys})
            members[name] = StartedNode(login, entry.get("owner"))
        return members

    def gather_brief(self) -> None:
        """Collects the facts that are quick to get from each node, such as its IPs and whether
        Ray runs there.
        """
        self.facts = self.each(lambda host: host.remote(facts.brief)(self.cluster))

    def gather_facts(self, runtimes: dict[str, RuntimeSpec]) -> None:
        """Collects the full facts of each node, including the package versions in the node's runtime."""

        def gather(host: Host) -> NodeFacts:
            with_gpus = gpu_choice.should_probe(self.inventory, host.name)
            return host.remote(facts.gather)(self.cluster, runtimes.get(host.name), with_gpus)

        self.facts = self.each(gather)
        self.runtimes = runtimes

    def gpus(self, name: str) -> gpu_choice.GpuChoice:
        """Returns which of the node's GPUs the cluster uses, with any problems that were found."""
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

    def running_specs(self) -> dict[str, NodeSpec]:
        """Returns the spec of each reachable node on which Ray runs."""
        specs = {}
        for name in self.hosts:
            spec = self.running(name)
            if spec:
                specs[name] = spec
        return specs

    def interface(self, name: str) -> Interface | None:
        """Returns the network interface that has the node's IP, or None if no interface has it."""
        ip = self.ips.get(name, "")
        wanted = "127.0.0.1" if ip.startswith("127.") else ip
        for interface in self.facts[name]["interfaces"]:
            if interface["ip"] == wanted:
                return interface
        return None

    def interfaces(self) -> dict[str, Interface]:
        """Returns the network interface that has each node's IP. A node that lacks its IP is left out."""
        interfaces = {}
        for name in self.hosts:
            interface = self.interface(name)
            if interface:
                interfaces[name] = interface
        return interfaces

    def interface_name(self, name: str) -> str | None:
        interface = self.interface(name)
        return interface["name"] if interface else None

    def reference(self, names: Iterable[str]) -> str:
        """Returns the node of `names` with which the others are compared: the head, or else the first."""
        return min(names, key=lambda name: name != self.inventory.head, default="")


def locate_runtimes(nodes: Nodes) -> dict[str, RuntimeSpec]:
    """Returns each node's existing runtime (Python environment).

    A node whose runtime is not built yet is left out.
    """
    return _drop_failed(nodes, environment.locate(nodes.inventory, list(nodes.hosts.values())))


def provide_runtimes(nodes: Nodes) -> dict[str, RuntimeSpec]:
    """Returns each node's runtime (Python environment), and first builds those that are missing."""
    return _drop_failed(nodes, provision.ensure_runtimes(nodes.inventory, list(nodes.hosts.values())))


def _drop_failed(nodes: Nodes, found: environment.FoundRuntimes) -> dict[str, RuntimeSpec]:
    for name, error in found.failures.items():
        nodes.drop(name, error)
    return found.runtimes
