"""How fast the links between nodes are, and how that is known."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.placement import ASSUMED_GBPS
from clusterctl.node.checks.link_speeds import LinkSpeed

ONE_STREAM_GBPS = 8  # above this, `doctor`'s one TCP stream is limited by a CPU, and not by the link
SLOW_GBPS = 50


class Link(NamedTuple):
    gbps: float
    source: str

    def __str__(self) -> str:
        speed = f"{self.gbps:.3g} Gbit/s" if self.gbps >= 1 else f"{1000 * self.gbps:.3g} Mbit/s"
        return f"{speed} ({self.source})"

    @property
    def is_slow(self) -> bool:
        """Only a link whose speed is known counts as slow."""
        return self != ASSUMED and self.gbps < SLOW_GBPS


ASSUMED = Link(ASSUMED_GBPS, "assumed; run `clusterctl doctor`, or give link_gbps in the inventory")


def of_nodes(inventory: Inventory, recorded: Mapping[str, LinkSpeed]) -> dict[str, Link]:
    """The inventory's word counts first, then `doctor`'s measurement, then what the interface reports."""
    links = {}
    for name, speed in recorded.items():
        measured = speed["measured"]
        reported = speed["reported"]
        if measured and (not reported or measured < min(reported, ONE_STREAM_GBPS)):
            links[name] = Link(measured, f"measured from {name} by `doctor`")
        elif reported:
            links[name] = Link(reported, f"reported by {name}'s interface")
    for name, node in inventory.nodes.items():
        if node.link_gbps:
            links[name] = Link(node.link_gbps, f"nodes.{name}.link_gbps")
    return links


def slowest(links: Mapping[str, Link], nodes: Collection[str]) -> Link:
    """A link that is known to be slow counts, whatever those of unknown speed are."""
    known = min((links[name] for name in nodes if name in links), default=ASSUMED)
    unknown = sorted(set(nodes) - links.keys())
    if not unknown:
        return known
    return known._replace(source=f"{known.source}; not known for {unknown[0]}") if known.is_slow else ASSUMED
