"""Chooses the nodes' IPs, and probes the links between them."""

import contextlib
import ipaddress
from collections.abc import Iterator
from typing import Any

from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.ssh.fleet import grouped
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.checks import link_speeds
from clusterctl.node.host import net
from clusterctl.node.records import Interface, NodeFacts

DIAL_SECONDS = 3
ALONE = "127.0.0.2"  # for one node with no network. Ray would swap 127.0.0.1 for another address
_VIRTUAL = ("docker", "virbr", "br-", "cni", "podman", "lxdbr", "lxcbr", "flannel")

Pair = tuple[str, str]
Link = tuple[str, str, int]  # from, to, port


def choose_ips(nodes: Nodes) -> dict[str, str]:
    """Fills in the nodes' IPs, and returns those that were found by probing. Running nodes keep theirs."""
    inventory = nodes.inventory
    for name in inventory.nodes:
        running = nodes.running(name) if name in nodes.facts else None
        held = running and any(found["ip"] == running["ip"] for found in nodes.facts[name]["interfaces"])
        ip = inventory.declared_ip(name) or (running["ip"] if running and held else None)
        if ip:
            nodes.ips[name] = ip
    missing = [name for name in nodes.hosts if name not in nodes.ips]
    if not missing:
        return {}
    options = candidates({name: nodes.facts[name] for name in missing}, nodes.ips)
    if len(inventory.nodes) == 1:
        options.append({missing[0]: ALONE})
    chosen = next((ips for ips in options if len(options) == 1 or _connected(nodes, nodes.ips | ips)), None)
    if not options:
        for name in missing:
            has = ", ".join(f"{f['ip']}/{f['prefix']}" for f in _usable(nodes.facts[name])) or "no address"
            nodes.drop(name, Error(f"it shares no network with all other nodes (it has {has}); set its `ip`"))
        return {}
    nodes.ips |= chosen or options[0]  # if none works, the link check says what is wrong with the best
    return chosen or options[0]


def record_speeds(nodes: Nodes, measured: dict[str, float]) -> None:
    """Leaves the speed of each node's link on the head, for plans. `measured` is in Gbit/s."""
    speeds = {
        name: link_speeds.LinkSpeed(
            ip=found["ip"], reported=found["speed"] / 1000, measured=measured.get(name, 0)
        )
        for name in nodes.hosts
        if (found := nodes.interface(name))
    }
    if len(speeds) > 1:
        nodes.each(
            lambda host: host.remote(link_speeds.store)(nodes.cluster, host.name, speeds),
            [nodes.inventory.head],
        )


def _usable(facts: NodeFacts) -> list[Interface]:
    physical = [found for found in facts["interfaces"] if not found["name"].startswith(_VIRTUAL)]
    return [found for found in physical if found["up"] and not found["ip"].startswith(("127.", "169.254."))]


def network_of(interface: Interface) -> ipaddress.IPv4Network:
    return ipaddress.IPv4Network((interface["ip"], interface["prefix"]), strict=False)


def candidates(facts: dict[str, NodeFacts], fixed: dict[str, str]) -> list[dict[str, str]]:
    """Returns an IP for each node, for each network that they and the `fixed` IPs share, fastest first.

    Where speed and MTU are equal, the network that SSH does not use is likelier to be meant for data.
    The addresses that SSH connected to come last. They serve nodes on different subnets.
    """
    networks: dict[ipaddress.IPv4Network, dict[str, Interface]] = {}
    for name, known in facts.items():
        for interface in _usable(known):
            networks.setdefault(network_of(interface), {}).setdefault(name, interface)

    def rank(members: dict[str, Interface]) -> tuple[int, int, bool]:
        apart = all(found["ip"] != facts[name]["ssh_ip"] for name, found in members.items())
        return min(f["speed"] for f in members.values()), min(f["mtu"] for f in members.values()), apart

    given = set(map(ipaddress.IPv4Address, fixed.values()))
    shared = [members for network, members in networks.items() if all(ip in network for ip in given)]
    shared.sort(key=rank, reverse=True)
    options = [{name: found["ip"] for name, found in members.items()} for members in shared]
    by_ssh = {
        name: f["ip"] for name, known in facts.items() for f in _usable(known) if f["ip"] == known["ssh_ip"]
    }
    options += [] if by_ssh in options else [by_ssh]
    # Only the options that give every node an address of its own.
    return [ips for ips in options if len(set(ips.values()) - set(fixed.values())) == len(facts)]


def _connected(nodes: Nodes, ips: dict[str, str]) -> bool:
    with listening(nodes, [0]) as listeners:
        answers = dial(nodes, targets(ips, listeners, few_pairs(nodes)))
    return not any("error" in answer for answer in answers.values())


def few_pairs(nodes: Nodes) -> list[Pair]:
    """Pairs each node with the head in both directions, and with its neighbour: three pairs a node."""
    names = sorted(nodes.hosts, key=lambda name: name != nodes.inventory.head)
    star = [pair for name in names[1:] for pair in ((name, names[0]), (names[0], name))]
    ring = zip(names[1:], names[2:] + names[1:2], strict=True)
    return star + [(one, other) for one, other in ring if one != other]


@contextlib.contextmanager
def listening(nodes: Nodes, ports: list[int]) -> Iterator[dict[str, dict[str, Any]]]:
    yield nodes.each(lambda host: host.remote(net.listen)(ports))
    nodes.each(lambda host: host.remote(net.hang_up)())


def targets(ips: dict[str, str], listeners: dict[str, Any], pairs: list[Pair]) -> dict[Link, dict[str, Any]]:
    """Returns what the first node of each pair must dial to reach the second's listener."""
    return {
        (source, name, port): {"ip": ips[name], "port": port, "greeting": listeners[name]["greeting"]}
        for source, name in pairs
        if name in listeners
        for port in listeners[name]["ports"][:1]
    }


def dial(nodes: Nodes, wanted: dict[Link, dict[str, Any]]) -> dict[Link, dict[str, Any]]:
    """Dials all at once, so that dropped packets cost only one time-out. `net.dial` describes the answers."""
    outgoing = grouped((link[0], link) for link in wanted)

    def dial_from(host: Host) -> dict[Link, dict[str, Any]]:
        links = outgoing[host.name]
        answers = host.remote(net.dial)([wanted[link] for link in links], DIAL_SECONDS)
        return dict(zip(links, answers, strict=True))

    return dict(pair for found in nodes.each(dial_from, outgoing).values() for pair in found.items())
