"""Can the nodes reach each other?"""

from collections.abc import Iterator

from clusterctl.cluster import network
from clusterctl.cluster.checks import Finding
from clusterctl.cluster.site import Site

OPEN_UP = "let the nodes reach each other on all TCP ports (see `clusterctl play firewall`), or use other IPs"


def quick(site: Site) -> Iterator[Finding]:
    with network.listening(site, [0]) as listeners:
        answers = network.dial(site, site.ips, listeners, network.few_pairs(site))
    broken = {pair: answer["error"] for pair, answer in answers.items() if "error" in answer}
    head = site.inventory.head
    cut_off = {name for pair in broken if head in pair for name in pair if name != head}
    for (source, target), error in broken.items():
        if head in (source, target) or not cut_off & {source, target}:
            detail = f"{source} cannot reach {target} at {site.ips[target]} on a high port ({error})"
            yield Finding("link", source if target == head else target, "fail", detail, OPEN_UP)
