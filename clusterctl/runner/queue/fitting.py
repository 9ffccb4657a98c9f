"""Whether a job's bundles of Ray resources fit on the nodes. No I/O."""

import re
from collections import Counter

from clusterctl.runner.queue.tickets import Amounts, TicketRecord


def fits(bundles: list[Amounts], nodes: list[Amounts]) -> bool:
    """Returns whether all bundles fit, by best fit."""
    left = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=difficulty, reverse=True):
        room = [node for node in left if holds(node, bundle)]
        if not room:
            return False
        node = min(room, key=size)
        node.update({key: node.get(key, 0) - need for key, need in bundle.items()})
    return True


def holds(node: Amounts, bundle: Amounts) -> bool:
    return all(node.get(key, 0) >= need - 1e-6 for key, need in bundle.items())


def size(resources: Amounts) -> tuple[float, float]:
    return resources.get("GPU", 0) + resources.get("NPU", 0), resources.get("CPU", 0)


def difficulty(bundle: Amounts) -> tuple[bool, tuple[float, float]]:
    """Bundles with custom resources are placed first, then the largest."""
    return bool(bundle.keys() - {"CPU", "GPU"}), size(bundle)


def selects(selectors: dict[str, str], labels: dict[str, str]) -> bool:
    """Ray's label selectors: v, !v, in(a,b) and !in(a,b)."""
    for key, selector in selectors.items():
        wanted = selector.removeprefix("!")
        listed = re.fullmatch(r"in\((.*)\)", wanted)
        values = [text.strip() for text in listed[1].split(",")] if listed else [wanted]
        if (labels.get(key) in values) == selector.startswith("!"):
            return False
    return True


def held_by(tickets: list[TicketRecord]) -> list[Amounts]:
    return [bundle for ticket in tickets for bundle in ticket["bundles"]]


def has_room(bundles: list[Amounts], seated: bool, running: list[TicketRecord], total: list[Amounts]) -> bool:
    """Whether the bundles fit beside those of the running jobs. Seats may show a way that `fits` misses."""
    return (seated and not running) or fits(held_by(running) + bundles, total)


def waits_for(bundles: list[Amounts], cause: str, where: str = "") -> str:
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(bundle)
    amounts = " and ".join(f"{amount:g} {name}" for name, amount in sorted(total.items(), reverse=True))
    return f"waits for {amounts}{where}: {cause}"


def shortage(bundles: list[Amounts], running: list[TicketRecord], can_fit: bool, where: str = "") -> str:
    """Says why bundles that do not fit now have to wait. They `can_fit` if the idle nodes would hold them."""
    holders = ", ".join(ticket["id"] for ticket in running) or "other clients of Ray"
    return waits_for(bundles, f"in use by {holders}" if can_fit else "more than the live nodes have", where)
