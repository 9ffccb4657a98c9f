"""Checks that each node has its configured IP, and that traffic between nodes needs no router or proxy."""

from collections import Counter
from collections.abc import Iterator

from clusterctl.control.cluster.checks import Finding
from clusterctl.control.cluster.network import network_of
from clusterctl.control.cluster.nodes import Nodes
from clusterctl.node.checks import health


def identity(nodes: Nodes) -> Iterator[Finding]:
    """Checks that each node is a separate machine, and has its IP on a network interface that is up."""
    machines: dict[str, str] = {}
    for name in nodes.hosts:
        facts = nodes.facts[name]
        interface = nodes.interface(name)
        first_name = machines.setdefault(facts["machine"], name)
        if first_name != name:
            detail = f"it is the same machine as {first_name}"
            yield Finding("ip", name, "fail", detail, "list each machine once")
        elif not interface:
            others = [other for other in facts["interfaces"] if other["name"] != "lo"]
            has = ", ".join(f"{other['ip']} ({other['name']})" for other in others)
            detail = f"ip {nodes.ips[name]} is not on this node, which has {has or 'no address'}"
            yield Finding("ip", name, "fail", detail, f"correct nodes.{name}.ip, or leave it out")
        elif not interface["up"]:
            detail = f"ip {nodes.ips[name]} is on {interface['name']}, which has no link"
            yield Finding("ip", name, "fail", detail, "check its cable, or use another ip")
        else:
            yield Finding("ip", name, "ok", f"{nodes.ips[name]} on {interface['name']}")


def shared_network(nodes: Nodes) -> Iterator[Finding]:
    """Warns of each node whose IP is in another subnet than the IPs of most nodes."""
    networks = {name: network_of(interface) for name, interface in nodes.interfaces().items()}
    if not networks:
        return

    usual, _ = Counter(networks.values()).most_common(1)[0]
    for name, network in networks.items():
        if network == usual:
            yield Finding("network", name, "ok", str(network))
        else:
            detail = f"its ip is in {network} and the others' in {usual}, so their traffic must be routed"
            yield Finding("network", name, "warn", detail, f"if it has an address in {usual}, use that")


def hostname(nodes: Nodes) -> Iterator[Finding]:
    """Warns of each node of a multi-node cluster whose hostname resolves to a loopback address."""
    for name, address in nodes.each(lambda host: host.remote(health.own_address)()).items():
        own = nodes.facts[name]["hostname"]
        if address and address.startswith("127.") and len(nodes.inventory.nodes) > 1:
            fix = "jobs are given the right interface; for programs that use the hostname, correct /etc/hosts"
            detail = f"its hostname resolves to {address}, which other nodes cannot reach"
            yield Finding("hostname", name, "warn", detail, fix)
        else:
            yield Finding("hostname", name, "ok", f"{own} resolves to {address or 'nothing'}")


def proxies(nodes: Nodes) -> Iterator[Finding]:
    """Warns of each node whose proxy variables would send HTTP between the nodes through a proxy."""
    for name in nodes.hosts:
        known = nodes.facts[name]
        direct = {entry.strip() for entry in known["no_proxy"].split(",")}
        proxied = [ip for ip in nodes.ips.values() if ip not in direct]
        if known["proxies"] and proxied and "*" not in direct:
            detail = f"{', '.join(known['proxies'])} would send HTTP between the nodes to a proxy"
            fix = f'add no_proxy = "localhost,127.0.0.1,{",".join(nodes.ips.values())}" under [env]'
            yield Finding("proxy", name, "warn", detail, fix)
        else:
            yield Finding("proxy", name, "ok", "traffic between the nodes does not go through a proxy")
