"""Chooses the IP that each node uses within the cluster, and probes the network links between nodes."""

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
    """Sets `nodes.ips`, and returns the IPs that had to be chosen here.

    A node keeps the IP that the inventory declares, or else the IP with which its Ray already runs.
    """
    for name in nodes.inventory.nodes:
        ip = nodes.inventory.declared_ip(name) or _running_ip(nodes, name)
        if ip:
            nodes.ips[name] = ip

    missing = [name for name in nodes.hosts if name not in nodes.ips]
    if not missing:
        return {}

    options = candidates({name: nodes.facts[name] for name in missing}, nodes.ips)
    if len(nodes.inventory.nodes) == 1:
        options.append({missing[0]: ALONE})
    if not options:
        for name in missing:
            addresses = [f"{found['ip']}/{found['prefix']}" for found in _usable(nodes.facts[name])]
            has = ", ".join(addresses) or "no address"
            nodes.drop(name, Error(f"it shares no network with all other nodes (it has {has}); set its `ip`"))
        return {}

    chosen = _first_connected(nodes, options)
    nodes.ips |= chosen
    return chosen


def _running_ip(nodes: Nodes, name: str) -> str | None:
    """Returns the IP with which the node's Ray runs, if Ray runs and the node still has that IP."""
    spec = nodes.running(name) if name in nodes.facts else None
    if spec and any(interface["ip"] == spec["ip"] for interface in nodes.facts[name]["interfaces"]):
        return spec["ip"]
    return None


def _first_connected(nodes: Nodes, options: list[dict[str, str]]) -> dict[str, str]:
    """Returns the first set of IPs at which the nodes can reach each other.

    If no set works, the first is returned, and the later check of the links reports what is wrong with it.
    """
    if len(options) > 1:
        for ips in options:
            if _connected(nodes, nodes.ips | ips):
                return ips
    return options[0]


def record_speeds(nodes: Nodes, measured: dict[str, float]) -> None:
    """Stores the speed of each node's network link on the head, where `plan` reads it.

    `measured` holds the speeds that were measured, in Gbit/s.
    """
    speeds = {}
    for name, interface in nodes.interfaces().items():
        speeds[name] = link_speeds.LinkSpeed(
            ip=interface["ip"], reported=interface["speed"] / 1000, measured=measured.get(name, 0)
        )

    def store(host: Host) -> None:
        host.remote(link_speeds.store)(nodes.cluster, host.name, speeds)

    if len(speeds) > 1:
        nodes.each(store, [nodes.inventory.head])


def _usable(facts: NodeFacts) -> list[Interface]:
    """Returns a node's network interfaces that are up and are not virtual, loopback or link-local."""
    physical = [found for found in facts["interfaces"] if not found["name"].startswith(_VIRTUAL)]
    return [found for found in physical if found["up"] and not found["ip"].startswith(("127.", "169.254."))]


def network_of(interface: Interface) -> ipaddress.IPv4Network:
    return ipaddress.IPv4Network((interface["ip"], interface["prefix"]), strict=False)


def candidates(facts: dict[str, NodeFacts], fixed: dict[str, str]) -> list[dict[str, str]]:
    """Returns the possible ways to give each node an IP, with the fastest network first.

    There is one way for each network that contains all these nodes and the already `fixed` IPs.
    Where speed and MTU are equal, the network that SSH does not use is likelier to be meant for data.
    The addresses that SSH connected to come last. They serve nodes on different subnets.
    """
    networks: dict[ipaddress.IPv4Network, dict[str, Interface]] = {}
    for name, known in facts.items():
        for interface in _usable(known):
            networks.setdefault(network_of(interface), {}).setdefault(name, interface)

    def rank(members: dict[str, Interface]) -> tuple[int, int, bool]:
        speed = min(interface["speed"] for interface in members.values())
        mtu = min(interface["mtu"] for interface in members.values())
        unused_by_ssh = all(interface["ip"] != facts[name]["ssh_ip"] for name, interface in members.items())
        return speed, mtu, unused_by_ssh

    given = set(map(ipaddress.IPv4Address, fixed.values()))
    shared = [members for network, members in networks.items() if all(ip in network for ip in given)]
    shared.sort(key=rank, reverse=True)
    options = []
    for members in shared:
        options.append({name: interface["ip"] for name, interface in members.items()})

    by_ssh = {}
    for name, known in facts.items():
        for interface in _usable(known):
            if interface["ip"] == known["ssh_ip"]:
                by_ssh[name] = interface["ip"]
    if by_ssh not in options:
        options.append(by_ssh)

    # Keep only the options that give every node an address of its own.
    return [ips for ips in options if len(set(ips.values()) - set(fixed.values())) == len(facts)]


def _connected(nodes: Nodes, ips: dict[str, str]) -> bool:
    """True if a sample of the node pairs can connect to each other at these IPs."""
    with listening(nodes, [0]) as listeners:
        answers = dial(nodes, targets(ips, listeners, few_pairs(nodes)))
    return not any("error" in answer for answer in answers.values())


def few_pairs(nodes: Nodes) -> list[Pair]:
    """Returns a sample of (from, to) node pairs whose links are worth testing, about three for each node.

    Each worker is paired with the head in both directions, and with the next worker.
    """
    names = sorted(nodes.hosts, key=lambda name: name != nodes.inventory.head)
    workers = names[1:]

    pairs = []
    for worker in workers:
        pairs += [(worker, names[0]), (names[0], worker)]
    for worker, neighbour in zip(workers, workers[1:] + workers[:1], strict=True):
        if worker != neighbour:
            pairs.append((worker, neighbour))
    return pairs


@contextlib.contextmanager
def listening(nodes: Nodes, ports: list[int]) -> Iterator[dict[str, dict[str, Any]]]:
    """Makes every node listen on the TCP ports during the block, and yields each node's listener.

    Port 0 stands for any free port.
    """
    yield nodes.each(lambda host: host.remote(net.listen)(ports))
    nodes.each(lambda host: host.remote(net.hang_up)())


def targets(ips: dict[str, str], listeners: dict[str, Any], pairs: list[Pair]) -> dict[Link, dict[str, Any]]:
    """Returns, for each (from, to) pair of nodes, the address at which the first can reach the
    second's listener.
    """
    addresses = {}
    for source, name in pairs:
        if name in listeners and listeners[name]["ports"]:
            port = listeners[name]["ports"][0]
            greeting = listeners[name]["greeting"]
            addresses[source, name, port] = {"ip": ips[name], "port": port, "greeting": greeting}
    return addresses


def dial(nodes: Nodes, wanted: dict[Link, dict[str, Any]]) -> dict[Link, dict[str, Any]]:
    """Opens a test connection over each link, and returns the answers of `net.dial` by link.

    All links are tried in parallel, so that dropped packets cost only one timeout.
    """
    outgoing = grouped((link[0], link) for link in wanted)

    def dial_from(host: Host) -> dict[Link, dict[str, Any]]:
        links = outgoing[host.name]
        answers = host.remote(net.dial)([wanted[link] for link in links], DIAL_SECONDS)
        return dict(zip(links, answers, strict=True))

    all_answers: dict[Link, dict[str, Any]] = {}
    for answers in nodes.each(dial_from, outgoing).values():
        all_answers |= answers
    return all_answers
