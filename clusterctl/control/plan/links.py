"""Works out the network speed between nodes, and records where each figure came from."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.placement import ASSUMED_GBPS
from clusterctl.node.checks.link_speeds import LinkSpeed

ONE_STREAM_GBPS = 8  # above this, `doctor`'s one TCP stream is limited by a CPU, and not by the link
SLOW_GBPS = 50


class Link(NamedTuple):
    """The speed of a node's network link, with a phrase that tells the user where the figure came from."""

    gbps: float
    source: str

    def __str__(self) -> str:
        speed = f"{self.gbps:.3g} Gbit/s" if self.gbps >= 1 else f"{1000 * self.gbps:.3g} Mbit/s"
        return f"{speed} ({self.source})"

    @property
    def is_slow(self) -> bool:
        """Whether the link is known to be slower than `SLOW_GBPS`. An assumed speed is never slow."""
        return self != ASSUMED and self.gbps < SLOW_GBPS


ASSUMED = Link(ASSUMED_GBPS, "assumed; run `clusterctl doctor`, or give link_gbps in the inventory")


def of_nodes(inventory: Inventory, recorded: Mapping[str, LinkSpeed]) -> dict[str, Link]:
    """Returns the link speed of each node for which it is known.

    The inventory's `link_gbps` comes first, then `doctor`'s measurement, then what the network interface
    reports.
    """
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
    """Returns the slowest link among `nodes`.

    If a node's speed is unknown, the result is the assumed speed, unless another node's link is known to be
    slow.
    """
    known = min((links[name] for name in nodes if name in links), default=ASSUMED)
    unknown = sorted(set(nodes) - links.keys())
    if not unknown:
        return known
    if known.is_slow:
        return known._replace(source=f"{known.source}; not known for {unknown[0]}")
    return ASSUMED
