"""Checks that the nodes can reach each other, and how fast."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from clusterctl.control.cluster import network
from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.control.cluster.spec import DEFAULT_PORT
from clusterctl.node.host import net

OPEN_UP = "let the nodes reach each other on all TCP ports (see `clusterctl play firewall`), or use other IPs"
FLOOD_SECONDS = 0.2
SLOW_RATE, SLOW_FLOOD_SECONDS = 0.5e9, 2  # on such a link, TCP's start takes much of a short flood
_SAME_MTU = "give the cards and the switch the same MTU"


def quick(nodes: Nodes) -> Iterator[Finding]:
    """Checks a few links of each node. It fails only the node that is cut off, so the rest can start."""
    with network.listening(nodes, [0]) as listeners:
        answers = network.dial(nodes, network.targets(nodes.ips, listeners, network.few_pairs(nodes)))
    broken = {link[:2]: answer["error"] for link, answer in answers.items() if "error" in answer}
    head = nodes.inventory.head
    cut_off = {name for pair in broken if head in pair for name in pair if name != head}
    for (source, target), error in broken.items():
        if head in (source, target) or not cut_off & {source, target}:
            detail = f"{source} cannot reach {target} at {nodes.ips[target]} on a high port ({error})"
            yield Finding("link", source if target == head else target, "fail", detail, OPEN_UP)


def thorough(nodes: Nodes, matrix: dict[str, dict[str, str]]) -> Iterator[Finding]:
    """Checks every pair in both directions, on a high port and on Ray's own. Fills in `matrix`."""
    names = [name for name in nodes.hosts if nodes.interface(name)]
    pairs = list(itertools.permutations(names, 2))
    with network.listening(nodes, [0]) as listeners:
        high = network.targets(nodes.ips, listeners, pairs)
        ports: dict[str, dict[str, Any]] = {}
        yield from _ray_ports(nodes, names, ports)
        own = {(source, name, found["port"]): found for source, name in pairs if (found := ports.get(name))}
        answers = network.dial(nodes, high | own)
        ring = set(zip(names, names[1:] + names[:1], strict=True))
        timed = [link for link in high if link[:2] in ring and "delay" in answers.get(link, {})]
        rates = _rates(nodes, {link: high[link] for link in timed})
    for source in names:
        mine = {key: answer for key, answer in answers.items() if key[0] == source}
        broken = {key: answer["error"] for key, answer in mine.items() if "error" in answer}
        delays = {key[1]: 1000 * answer["delay"] for key, answer in mine.items() if "delay" in answer}
        matrix[source] = {target: f"{delay:.1f} ms" for target, delay in delays.items()}
        matrix[source] |= {target: "BLOCKED" for _, target, _ in broken}
        for key, error in broken.items():
            port = "a high port" if key in high else f"Ray's port {key[2]}"
            detail = f"{source} cannot reach {key[1]} at {nodes.ips[key[1]]} on {port} ({error})"
            yield Finding("link", source, "fail", detail, OPEN_UP)
        if mine and not broken:
            slowest = 1000 * max(answer["delay"] for answer in mine.values())
            yield Finding("link", source, "ok", f"reaches every node within {slowest:.1f} ms")
    network.record_speeds(nodes, {source: rate / 1e9 for (source, _, _), rate in rates.items()})
    for (source, target, _), rate in rates.items():
        yield _bandwidth(source, target, rate)


def _rates(nodes: Nodes, targets: dict[network.Link, dict[str, Any]]) -> dict[network.Link, float]:
    """Returns each link's bits a second, or 0 if large packets do not pass."""

    def flood(links: list[network.Link], seconds: float) -> dict[network.Link, float]:
        answers = network.dial(nodes, {link: targets[link] | {"flood": seconds} for link in links})
        return {link: answer.get("rate", 0) for link, answer in answers.items()}

    rates = flood([*targets], FLOOD_SECONDS)
    again = flood([link for link, rate in rates.items() if 0 < rate < SLOW_RATE], SLOW_FLOOD_SECONDS)
    return {link: max(rate, again.get(link, 0)) for link, rate in rates.items()}


def _ray_ports(nodes: Nodes, names: list[str], ports: dict[str, dict[str, Any]]) -> Iterator[Finding]:
    """Finds a port of Ray's to dial on each node. On a head that is down, the agent listens on it."""
    wanted = nodes.inventory.cluster.port
    for name in names:
        service = nodes.facts[name]["service"]
        target = {"ip": nodes.ips[name], "greeting": None}
        if service["phase"] == "healthy":
            port = service["spec"]["port"] if service["spec"]["head"] else service["agent_port"]
            ports[name] = target | {"port": port}
        elif name == nodes.inventory.head and name in nodes.hosts and not service["running"]:
            port = wanted or DEFAULT_PORT
            if nodes.hosts[name].remote(net.listen)([port])["ports"][0]:
                ports[name] = target | {"port": port}
                yield Finding("port", name, "ok", f"{port} is free")
            elif wanted:
                fix = "change cluster.port, or leave it out"
                yield Finding("port", name, "fail", f"port {port} is in use", fix)
            else:
                yield Finding("port", name, "ok", f"{port} is in use, so `up` will take another")


def _bandwidth(source: str, target: str, rate: float) -> Finding:
    if not rate:
        detail = f"small packets reach {target} and large ones do not: the path has a smaller MTU"
        return Finding("bandwidth", source, "fail", detail, _SAME_MTU)
    if rate < SLOW_RATE:
        detail = f"{rate / 1e6:.0f} Mbit/s to {target} will slow training"
        fix = "use the IPs of a faster network, if there is one"
        return Finding("bandwidth", source, "warn", detail, fix)
    return Finding("bandwidth", source, "ok", f"{rate / 1e9:.1f} Gbit/s to {target}, in one TCP stream")


def mtu(nodes: Nodes) -> Iterator[Finding]:
    sizes = {name: found["mtu"] for name in nodes.hosts if (found := nodes.interface(name))}
    for name, size in sizes.items():
        if size == (usual := Counter(sizes.values()).most_common(1)[0][0]):
            yield Finding("mtu", name, "ok", str(size))
        else:
            detail = f"its MTU is {size} and the others' is {usual}, which can hang large transfers"
            yield Finding("mtu", name, "warn", detail, _SAME_MTU)
