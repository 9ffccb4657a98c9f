"""Decides whether a job's bundles of Ray resources fit on the nodes. This module does no I/O."""

import re
from collections import Counter

from clusterctl.runner.queue.tickets import Amounts, TicketRecord


def fits(bundles: list[Amounts], nodes: list[Amounts]) -> bool:
    """Returns whether all bundles fit, when each is put on the smallest node that still has room for it."""
    left = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=difficulty, reverse=True):
        room = [node for node in left if holds(node, bundle)]
        if not room:
            return False
        node = min(room, key=size)
        node.update({key: node.get(key, 0) - need for key, need in bundle.items()})
    return True


def holds(node: Amounts, bundle: Amounts) -> bool:
    """Returns whether a node's resources are enough for one bundle."""
    return all(node.get(key, 0) >= need - 1e-6 for key, need in bundle.items())


def size(resources: Amounts) -> tuple[float, float]:
    """Returns a sort key for an amount of resources: first the accelerators, then the CPUs."""
    return resources.get("GPU", 0) + resources.get("NPU", 0), resources.get("CPU", 0)


def difficulty(bundle: Amounts) -> tuple[bool, tuple[float, float]]:
    """Returns a sort key for how hard a bundle is to place: custom resources count most, then its size."""
    return bool(bundle.keys() - {"CPU", "GPU"}), size(bundle)


def selects(selectors: dict[str, str], labels: dict[str, str]) -> bool:
    """Returns whether a node's labels match Ray's label selectors: v, !v, in(a,b) and !in(a,b)."""
    for key, selector in selectors.items():
        wanted = selector.removeprefix("!")
        listed = re.fullmatch(r"in\((.*)\)", wanted)
        values = [text.strip() for text in listed[1].split(",")] if listed else [wanted]
        if (labels.get(key) in values) == selector.startswith("!"):
            return False
    return True


def held_by(tickets: list[TicketRecord]) -> list[Amounts]:
    """Returns the bundles of all these tickets in one list."""
    return [bundle for ticket in tickets for bundle in ticket["bundles"]]


def has_room(bundles: list[Amounts], seated: bool, running: list[TicketRecord], total: list[Amounts]) -> bool:
    """Returns whether a job's bundles fit on the nodes beside the bundles of the running jobs.

    If the job is `seated` and runs alone, its seats prove that it fits, even if `fits` finds no way.
    """
    if seated and not running:
        return True
    return fits(held_by(running) + bundles, total)


def waits_for(bundles: list[Amounts], cause: str, where: str = "") -> str:
    """Returns the message of a queued job, such as "waits for 2 GPU and 4 CPU: in use by ..."."""
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(bundle)
    amounts = " and ".join(f"{amount:g} {name}" for name, amount in sorted(total.items(), reverse=True))
    return f"waits for {amounts}{where}: {cause}"


def shortage(bundles: list[Amounts], running: list[TicketRecord], can_fit: bool, where: str = "") -> str:
    """Returns the message of a job whose bundles do not fit now.

    `can_fit` says whether the bundles would fit if the nodes were idle.
    """
    if not can_fit:
        return waits_for(bundles, "more than the live nodes have", where)
    holders = ", ".join(ticket["id"] for ticket in running) or "other clients of Ray"
    return waits_for(bundles, f"in use by {holders}", where)
