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
FLOOD_SECONDS = 0.2  # for which data is sent to measure a link's bandwidth
SLOW_RATE = 0.5e9  # bits a second
SLOW_FLOOD_SECONDS = 2  # on a slow link, TCP's slow start would take up much of a short measurement
_SAME_MTU = "give the network interfaces and the switch the same MTU"


Answers = dict[network.Link, dict[str, Any]]  # the result of `net.dial` for each link


def quick(nodes: Nodes) -> Iterator[Finding]:
    """Checks a few network links of each node, for `up`.

    Only a node that is cut off fails the check, so that the other nodes can still start.
    """
    with network.listening(nodes, [0]) as listeners:
        targets = network.targets(nodes.ips, listeners, network.few_pairs(nodes))
        answers = network.dial(nodes, targets)
    broken = {link[:2]: answer["error"] for link, answer in answers.items() if "error" in answer}

    head = nodes.inventory.head
    cut_off = set()  # the workers whose link to or from the head is broken
    for pair in broken:
        if head in pair:
            cut_off |= set(pair) - {head}

    for (source, target), error in broken.items():
        if head in (source, target) or not cut_off & {source, target}:
            detail = f"{source} cannot reach {target} at {nodes.ips[target]} on a high port ({error})"
            blamed = source if target == head else target
            yield Finding("link", blamed, "fail", detail, OPEN_UP)


def thorough(nodes: Nodes, matrix: dict[str, dict[str, str]]) -> Iterator[Finding]:
    """Checks the link between every two nodes in both directions, on a high port and on a port of Ray's.

    It also measures each node's bandwidth to the next node, and fills `matrix` with the delay of each link.
    """
    names = list(nodes.interfaces())
    pairs = list(itertools.permutations(names, 2))
    with network.listening(nodes, [0]) as listeners:
        high_ports = network.targets(nodes.ips, listeners, pairs)

        ports: dict[str, dict[str, Any]] = {}
        yield from _ray_ports(nodes, names, ports)
        ray_ports = {}
        for source, target in pairs:
            if target in ports:
                ray_ports[source, target, ports[target]["port"]] = ports[target]
        answers = network.dial(nodes, high_ports | ray_ports)

        ring = set(zip(names, names[1:] + names[:1], strict=True))
        timed = [link for link in high_ports if link[:2] in ring and "delay" in answers.get(link, {})]
        rates = _rates(nodes, {link: high_ports[link] for link in timed})

    for source in names:
        outgoing = {link: answer for link, answer in answers.items() if link[0] == source}
        matrix[source] = _matrix_row(outgoing)
        yield from _reachability(nodes, source, outgoing, set(high_ports))

    network.record_speeds(nodes, {source: rate / 1e9 for (source, _, _), rate in rates.items()})
    for (source, target, _), rate in rates.items():
        yield _bandwidth(source, target, rate)


def _matrix_row(outgoing: Answers) -> dict[str, str]:
    """Returns the delay from one node to each other node, or "BLOCKED" if any port could not be reached."""
    row = {}
    for (_, target, _), answer in outgoing.items():
        if "delay" in answer:
            row[target] = f"{1000 * answer['delay']:.1f} ms"
    for (_, target, _), answer in outgoing.items():
        if "error" in answer:
            row[target] = "BLOCKED"
    return row


def _reachability(
    nodes: Nodes, source: str, outgoing: Answers, high_ports: set[network.Link]
) -> Iterator[Finding]:
    """Yields a failure for each broken link from the node `source`, or one finding that all links work."""
    broken = {link: answer["error"] for link, answer in outgoing.items() if "error" in answer}
    for link, error in broken.items():
        _, target, number = link
        port = "a high port" if link in high_ports else f"Ray's port {number}"
        detail = f"{source} cannot reach {target} at {nodes.ips[target]} on {port} ({error})"
        yield Finding("link", source, "fail", detail, OPEN_UP)

    if outgoing and not broken:
        slowest = 1000 * max(answer["delay"] for answer in outgoing.values())
        yield Finding("link", source, "ok", f"reaches every node within {slowest:.1f} ms")


def _rates(nodes: Nodes, targets: dict[network.Link, dict[str, Any]]) -> dict[network.Link, float]:
    """Measures each link's bandwidth in bits a second.

    The result is 0 if large packets do not get through.
    """

    def flood(links: list[network.Link], seconds: float) -> dict[network.Link, float]:
        answers = network.dial(nodes, {link: targets[link] | {"flood": seconds} for link in links})
        return {link: answer.get("rate", 0) for link, answer in answers.items()}

    rates = flood([*targets], FLOOD_SECONDS)
    slow = [link for link, rate in rates.items() if 0 < rate < SLOW_RATE]
    again = flood(slow, SLOW_FLOOD_SECONDS)
    return {link: max(rate, again.get(link, 0)) for link, rate in rates.items()}


def _ray_ports(nodes: Nodes, names: list[str], ports: dict[str, dict[str, Any]]) -> Iterator[Finding]:
    """Fills `ports` with one Ray port to test on each node, and yields whether the head's port is free.

    If Ray is not running on the head, clusterctl's agent listens on that port in its place.
    """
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
    """Returns the finding for the bandwidth, in bits a second, that was measured on one link."""
    if not rate:
        detail = f"small packets reach {target} and large ones do not: the path has a smaller MTU"
        return Finding("bandwidth", source, "fail", detail, _SAME_MTU)
    if rate < SLOW_RATE:
        detail = f"{rate / 1e6:.0f} Mbit/s to {target} will slow training"
        fix = "use the IPs of a faster network, if there is one"
        return Finding("bandwidth", source, "warn", detail, fix)
    return Finding("bandwidth", source, "ok", f"{rate / 1e9:.1f} Gbit/s to {target}, in one TCP stream")


def mtu(nodes: Nodes) -> Iterator[Finding]:
    """Warns of each node whose network interface has another MTU than most nodes have."""
    sizes = {name: interface["mtu"] for name, interface in nodes.interfaces().items()}
    if not sizes:
        return

    usual, _ = Counter(sizes.values()).most_common(1)[0]
    for name, size in sizes.items():
        if size == usual:
            yield Finding("mtu", name, "ok", str(size))
        else:
            detail = f"its MTU is {size} and the others' is {usual}, which can hang large transfers"
            yield Finding("mtu", name, "warn", detail, _SAME_MTU)
