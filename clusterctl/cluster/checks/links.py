"""Can the nodes reach each other?"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from clusterctl.cluster import network
from clusterctl.cluster.checks import Finding
from clusterctl.cluster.site import Site
from clusterctl.cluster.spec import DEFAULT_PORT

OPEN_UP = "let the nodes reach each other on all TCP ports (see `clusterctl play firewall`), or use other IPs"
FLOOD_SECONDS = 0.2


def quick(site: Site) -> Iterator[Finding]:
    """A few links for each node. Blames the node that is cut off, so that the rest can start."""
    with network.listening(site, [0]) as listeners:
        answers = network.dial(site, network.targets(site.ips, listeners, network.few_pairs(site)))
    broken = {
        (source, target): answer["error"]
        for (source, target, _), answer in answers.items()
        if "error" in answer
    }
    head = site.inventory.head
    cut_off = {name for pair in broken if head in pair for name in pair if name != head}
    for (source, target), error in broken.items():
        if head in (source, target) or not cut_off & {source, target}:
            detail = f"{source} cannot reach {target} at {site.ips[target]} on a high port ({error})"
            yield Finding("link", source if target == head else target, "fail", detail, OPEN_UP)


def thorough(site: Site, matrix: dict[str, dict[str, str]]) -> Iterator[Finding]:
    """Every pair in both directions, on a high port and on Ray's own. Fills in `matrix`."""
    names = [name for name in site.hosts if site.interface(name)]
    pairs = list(itertools.permutations(names, 2))
    with network.listening(site, [0]) as listeners:
        high = network.targets(site.ips, listeners, pairs)
        ports: dict[str, dict[str, Any]] = {}
        yield from _ray_ports(site, names, ports)
        own = {(source, name, found["port"]): found for source, name in pairs if (found := ports.get(name))}
        answers = network.dial(site, high | own)
        ring = set(zip(names, names[1:] + names[:1], strict=True))
        floods = {key: found | {"flood": FLOOD_SECONDS} for key, found in high.items() if key[:2] in ring}
        rates = network.dial(
            site, {key: found for key, found in floods.items() if "delay" in answers.get(key, {})}
        )
    for source in names:
        mine = {key: answer for key, answer in answers.items() if key[0] == source}
        broken = {key: answer["error"] for key, answer in mine.items() if "error" in answer}
        matrix[source] = {
            key[1]: f"{1000 * found['delay']:.1f} ms" for key, found in mine.items() if "delay" in found
        }
        matrix[source] |= {target: "BLOCKED" for _, target, _ in broken}
        for key, error in broken.items():
            port = "a high port" if key in high else f"Ray's port {key[2]}"
            detail = f"{source} cannot reach {key[1]} at {site.ips[key[1]]} on {port} ({error})"
            yield Finding("link", source, "fail", detail, OPEN_UP)
        if mine and not broken:
            slowest = 1000 * max(answer["delay"] for answer in mine.values())
            yield Finding("link", source, "ok", f"reaches every node within {slowest:.1f} ms")
    for (source, target, _), answer in rates.items():
        yield _bandwidth(source, target, answer.get("rate", 0))


def _ray_ports(site: Site, names: list[str], ports: dict[str, dict[str, Any]]) -> Iterator[Finding]:
    """Find a port of Ray's to dial on each node. On a head that is down, we listen in its place."""
    wanted = site.inventory.cluster.port
    for name in names:
        service, target = site.facts[name]["service"], {"ip": site.ips[name], "greeting": None}
        if service["phase"] == "healthy":
            ports[name] = target | {
                "port": service["spec"]["port"] if service["spec"]["head"] else service["agent_port"]
            }
        elif name == site.inventory.head and name in site.hosts and not service["running"]:
            port = wanted or DEFAULT_PORT
            if site.hosts[name].call("net.listen", ports=[port])["ports"][0]:
                ports[name] = target | {"port": port}
                yield Finding("port", name, "ok", f"{port} is free")
            elif wanted:
                yield Finding(
                    "port", name, "fail", f"port {port} is in use", "change cluster.port, or leave it out"
                )
            else:
                yield Finding("port", name, "ok", f"{port} is in use, so `up` will take another")


def _bandwidth(source: str, target: str, rate: float) -> Finding:
    if not rate:
        detail = (
            f"small packets reach {target} and large ones do not: something between them has a smaller MTU"
        )
        return Finding("bandwidth", source, "fail", detail, "give the cards and the switch the same MTU")
    if rate < 0.5e9:
        detail = f"{rate / 1e6:.0f} Mbit/s to {target} will slow training"
        return Finding(
            "bandwidth", source, "warn", detail, "use the IPs of a faster network, if there is one"
        )
    return Finding("bandwidth", source, "ok", f"{rate / 1e9:.1f} Gbit/s to {target}, in one TCP stream")


def mtu(site: Site) -> Iterator[Finding]:
    sizes = {name: found["mtu"] for name in site.hosts if (found := site.interface(name))}
    usual = Counter(sizes.values()).most_common(1)
    for name, size in sizes.items():
        if size == usual[0][0]:
            yield Finding("mtu", name, "ok", str(size))
        else:
            detail = f"its MTU is {size} and the others' is {usual[0][0]}, which can hang large transfers"
            yield Finding("mtu", name, "warn", detail, "give the cards and the switch the same MTU")
