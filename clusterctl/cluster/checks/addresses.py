"""Is each IP on its node, and do the nodes share its network?"""

from collections.abc import Iterator

from clusterctl.cluster.checks import Finding
from clusterctl.cluster.site import Site


def identity(site: Site) -> Iterator[Finding]:
    machines: dict[str, str] = {}
    for name in site.hosts:
        facts, interface = site.facts[name], site.interface(name)
        twin = machines.setdefault(facts["machine"], name)
        if twin != name:
            yield Finding("ip", name, "fail", f"it is the same machine as {twin}", "list each machine once")
        elif not interface:
            has = ", ".join(f"{f['ip']} ({f['name']})" for f in facts["interfaces"] if f["name"] != "lo")
            detail = f"ip {site.ips[name]} is not on this node, which has {has or 'no address'}"
            yield Finding("ip", name, "fail", detail, f"mend nodes.{name}.ip, or leave it out")
        elif not interface["up"]:
            detail = f"ip {site.ips[name]} is on {interface['name']}, which has no link"
            yield Finding("ip", name, "fail", detail, "check its cable, or use another ip")
        else:
            yield Finding("ip", name, "ok", f"{site.ips[name]} on {interface['name']}")
