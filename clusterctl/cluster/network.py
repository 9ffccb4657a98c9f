"""Chooses the nodes' IPs, and probes the links between them."""

import contextlib
import ipaddress
from collections.abc import Iterator
from typing import Any

from clusterctl.cluster.site import Site
from clusterctl.errors import Error

DIAL_SECONDS = 3
ALONE = "127.0.0.2"  # for one node with no network. Ray would swap 127.0.0.1 for another address
_VIRTUAL = ("docker", "virbr", "br-", "cni", "podman", "lxdbr", "lxcbr", "flannel")

Pair = tuple[str, str]
Link = tuple[str, str, int]  # from, to, port


def choose_ips(site: Site) -> dict[str, str]:
    """Fill in `site.ips`, and return those that were found by probing. Running nodes keep theirs."""
    inventory = site.inventory
    for name in inventory.nodes:
        running = site.running(name) if name in site.facts else None
        held = running and any(found["ip"] == running["ip"] for found in site.facts[name]["interfaces"])
        if ip := inventory.declared_ip(name) or (running["ip"] if running and held else None):
            site.ips[name] = ip
    missing = [name for name in site.hosts if name not in site.ips]
    if not missing:
        return {}
    options = candidates({name: site.facts[name] for name in missing}, site.ips)
    if len(inventory.nodes) == 1:
        options.append({missing[0]: ALONE})
    chosen = next((ips for ips in options if len(options) == 1 or _connected(site, site.ips | ips)), None)
    if not options:
        for name in missing:
            has = (
                ", ".join(f"{found['ip']}/{found['prefix']}" for found in _usable(site.facts[name]))
                or "no address"
            )
            site.drop(name, Error(f"it shares no network with all other nodes (it has {has}); set its `ip`"))
        return {}
    site.ips |= chosen or options[0]  # if none works, the link check says what is wrong with the best
    return chosen or options[0]


def _usable(facts: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        found
        for found in facts["interfaces"]
        if found["up"]
        and not found["ip"].startswith(("127.", "169.254."))
        and not found["name"].startswith(_VIRTUAL)
    ]


def network_of(interface: dict[str, Any]) -> ipaddress.IPv4Network:
    return ipaddress.IPv4Network((interface["ip"], interface["prefix"]), strict=False)


def candidates(facts: dict[str, dict[str, Any]], fixed: dict[str, str]) -> list[dict[str, str]]:
    """An IP for each node of `facts`, for each network that they and the `fixed` IPs share. Fastest first.

    Where speed and MTU are equal, the network that SSH does not use is likelier to be meant for data.
    The addresses that SSH came to are the last resort: they serve nodes that a router joins.
    """
    networks: dict[ipaddress.IPv4Network, dict[str, dict[str, Any]]] = {}
    for name, known in facts.items():
        for interface in _usable(known):
            networks.setdefault(network_of(interface), {}).setdefault(name, interface)

    def merit(members: dict[str, dict[str, Any]]) -> tuple[int, int, bool]:
        apart = all(found["ip"] != facts[name]["ssh_ip"] for name, found in members.items())
        return min(f["speed"] for f in members.values()), min(f["mtu"] for f in members.values()), apart

    shared = [
        members
        for network, members in networks.items()
        if all(ipaddress.IPv4Address(ip) in network for ip in fixed.values())
    ]
    options = [
        {name: f["ip"] for name, f in members.items()} for members in sorted(shared, key=merit, reverse=True)
    ]
    dialled = {
        name: f["ip"] for name, known in facts.items() for f in _usable(known) if f["ip"] == known["ssh_ip"]
    }
    options += [] if dialled in options else [dialled]
    return [
        ips
        for ips in options
        if len({*ips.values(), *fixed.values()}) == len(facts) + len(set(fixed.values()))
    ]


def _connected(site: Site, ips: dict[str, str]) -> bool:
    with listening(site, [0]) as listeners:
        answers = dial(site, targets(ips, listeners, few_pairs(site)))
    return not any("error" in answer for answer in answers.values())


def few_pairs(site: Site) -> list[Pair]:
    """Each node to and from the first, and to its neighbour: as many as there are nodes, times three."""
    names = sorted(site.hosts, key=lambda name: name != site.inventory.head)
    star = [pair for name in names[1:] for pair in ((name, names[0]), (names[0], name))]
    ring = zip(names[1:], names[2:] + names[1:2], strict=True)
    return star + [(one, other) for one, other in ring if one != other]


@contextlib.contextmanager
def listening(site: Site, ports: list[int]) -> Iterator[dict[str, dict[str, Any]]]:
    yield site.each(lambda host: host.call("net.listen", ports=ports))
    site.each(lambda host: host.call("net.hang_up"))


def targets(ips: dict[str, str], listeners: dict[str, Any], pairs: list[Pair]) -> dict[Link, dict[str, Any]]:
    """For each pair, what its first node must dial to reach the second's listener."""
    return {
        (source, name, found["ports"][0]): {
            "ip": ips[name],
            "port": found["ports"][0],
            "greeting": found["greeting"],
        }
        for source, name in pairs
        if (found := listeners.get(name))
    }


def dial(site: Site, wanted: dict[Link, dict[str, Any]]) -> dict[Link, dict[str, Any]]:
    """All at once, so that dropped packets cost one time-out in all. See node/net.py for the answers."""
    links: dict[str, list[Link]] = {}
    for link in wanted:
        links.setdefault(link[0], []).append(link)
    answers = site.each(
        lambda host: host.call(
            "net.dial", targets=[wanted[link] for link in links[host.name]], seconds=DIAL_SECONDS
        ),
        links,
    )
    return {
        link: answer
        for source, found in answers.items()
        for link, answer in zip(links[source], found, strict=True)
    }
