"""Predicts whether Ray can place a job's resource claims: always, never, or only if it picks the right nodes.

Ray places claims one after another, and never moves a placed bundle. So the claims always fit if every
arrangement of the earlier claims leaves room for the next one. They never fit if no arrangement of the
earlier claims leaves room for the last one.

Claims that `[placement.on]` restricts to locations are placed by our queue and not by Ray, so they always fit
if any arrangement does.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from clusterctl.control.engines import locations
from clusterctl.control.engines.base import PINNED, STRICT_SPREAD, Bundle, Capacity, Claim
from clusterctl.runner.queue.fitting import selects

ALWAYS = "always"
MAYBE = "maybe"
NEVER = "never"
Counts = tuple[int, ...]  # a number of bundles for each claim


@dataclass(frozen=True)
class PlacementResult:
    """Whether a job's claims fit the nodes (ALWAYS, MAYBE or NEVER), and one way in which they do."""

    verdict: str
    homes: list[Counts] = field(default_factory=list)  # the bundles on each node, in one layout that works
    blocked: Claim | None = None  # the first claim that may find no room


def place(claims: list[Claim], nodes: list[Capacity]) -> PlacementResult:
    """Predicts whether the claims, made in this order, fit on the nodes when those are idle."""
    if any(claim.locations for claim in claims):
        return _seat(claims, nodes)

    for name in {name for claim in claims for name in claim.bundle}:
        needed = sum(claim.count * claim.bundle.get(name, 0) for claim in claims)
        if needed > sum(node.offer.get(name, 0) for node in nodes) + 1e-6:
            return PlacementResult(NEVER)
    for claim in claims:
        if room(claim, nodes) < claim.count:
            return PlacementResult(NEVER, blocked=claim)

    # The first claim for which an unlucky placement of the earlier claims leaves no room.
    doubt = next((claim for end, claim in enumerate(claims) if not _sure(claims[:end], claim, nodes)), None)
    if doubt is None:
        return PlacementResult(ALWAYS, _fill(claims, nodes))
    most, homes = _extreme(claims[:-1], claims[-1], nodes, +1)
    if most < claims[-1].count:
        return PlacementResult(NEVER, blocked=doubt)
    return PlacementResult(MAYBE, homes, doubt)


def _seat(claims: list[Claim], nodes: list[Capacity]) -> PlacementResult:
    """Places claims that are restricted by `[placement.on]`, using the queue's own assignment."""
    requests = locations.requests(claims, nodes)
    spots = locations.assign(requests, nodes)
    if spots:
        homes = [[0] * len(claims) for _ in nodes]
        for claim_index, claim_spots in enumerate(spots):
            for spot in claim_spots:
                homes[spot.room][claim_index] += 1
        return PlacementResult(ALWAYS, [tuple(counts) for counts in homes])

    # Blame a claim that does not fit even alone, or else the first that does not fit after the earlier ones.
    alone = [(claim, [request]) for claim, request in zip(claims, requests, strict=True)]
    in_turn = [(claim, requests[: end + 1]) for end, claim in enumerate(claims)]
    blocked = next(claim for claim, tried in alone + in_turn if not locations.assign(tried, nodes))
    return PlacementResult(NEVER, blocked=blocked)


def room(claim: Claim, nodes: list[Capacity]) -> int:
    """Returns how many of the claim's bundles the nodes can hold when they are idle."""
    return sum(_room(claim, node, node.offer) for node in nodes)


def without(claim: Claim, nodes: list[Capacity], each: bool = False) -> Iterator[list[Capacity]]:
    """Yields the cluster's remaining capacity for each way to place one bundle of the claim.

    Only one node of each size is tried, smallest first. With `each`, every node is tried.
    """
    kinds = {}
    for node in nodes:
        if room(claim, [node]):
            name = node.name if each else ""
            kinds[node.devices, node.cpus, name] = node

    for _, home in sorted(kinds.items()):
        free = _less(home.offer, claim, 1)
        left = replace(home, cpus=free.pop("CPU"), gpus=free.pop("GPU"), resources=free)
        yield [left if node is home else node for node in nodes]


def _sure(earlier: list[Claim], claim: Claim, nodes: list[Capacity]) -> bool:
    """Returns whether `claim` finds room however Ray has placed the `earlier` claims."""
    needed = len(nodes) if claim.strategy == PINNED else claim.count
    if room(claim, nodes) - sum(other.count * _harm(other, claim) for other in earlier) >= needed:
        return True
    return _extreme(earlier, claim, nodes, -1)[0] >= needed


def _harm(other: Claim, claim: Claim) -> int:
    """Returns the most bundles of `claim` that one bundle of `other` can displace."""
    most = max((math.ceil(_need(other, name) / _need(claim, name)) for name in claim.bundle), default=0)
    return min(most, 1) if claim.strategy in (STRICT_SPREAD, PINNED) else most


def _extreme(
    earlier: list[Claim], claim: Claim, nodes: list[Capacity], sign: int
) -> tuple[int, list[Counts]]:
    """Returns the most (`sign` +1) or least (-1) room that the earlier claims can leave for `claim`.

    Also returns the bundles on each node in that arrangement. This is dynamic programming over the nodes: for
    each count of bundles placed so far, only the best arrangement is kept.
    """
    goal = tuple(other.count for other in earlier)
    best: dict[Counts, tuple[int, Any]] = {(0,) * len(goal): (0, None)}
    for node in nodes:
        loads = [(load, _room(claim, node, free)) for load, free in _loads(earlier, node, node.offer)]
        before = best
        best = {}
        for placed, (total, trail) in before.items():
            for load, left in loads:
                after = tuple(map(int.__add__, placed, load))
                if after in best and sign * (total + left) <= sign * best[after][0]:
                    continue
                if all(map(int.__le__, after, goal)):
                    best[after] = (total + left, (trail, load, left))

    # A trail is a linked list of each node's load, from the last node back to the first.
    total, trail = best.get(goal, (-1, None))
    homes = []
    wanted = claim.count
    while trail:
        trail, load, left = trail
        homes.append((*load, min(left, wanted)))
        wanted -= min(left, wanted)
    return total, homes[::-1]


def _loads(claims: list[Claim], node: Capacity, free: Bundle) -> Iterator[tuple[Counts, Bundle]]:
    """Yields every mix of the claims' bundles that one node can hold, with the resources that stay free."""
    if not claims:
        yield (), free
        return
    for count in range(_room(claims[0], node, free) + 1):
        for rest, left in _loads(claims[1:], node, _less(free, claims[0], count)):
            yield (count, *rest), left


def _fill(claims: list[Claim], nodes: list[Capacity]) -> list[Counts]:
    """Returns the bundles of each claim on each node, when every claim uses as few nodes as possible."""
    free = [node.offer for node in nodes]
    homes = [[0] * len(claims) for _ in nodes]
    for number, claim in enumerate(claims):
        wanted = claim.count
        rooms = [_room(claim, node, left) for node, left in zip(nodes, free, strict=True)]
        for index in sorted(range(len(nodes)), key=lambda index: -rooms[index]):
            count = min(rooms[index], wanted)
            homes[index][number] = count
            free[index] = _less(free[index], claim, count)
            wanted = wanted - count
    return [tuple(counts) for counts in homes]


def _room(claim: Claim, node: Capacity, free: Bundle) -> int:
    """Returns how many of the claim's bundles fit in the `free` resources of one node."""
    if not selects(claim.labels, node.labels):
        return 0
    most = 1 if claim.strategy in (STRICT_SPREAD, PINNED) else claim.count
    for name in claim.bundle:
        fitting = int(free.get(name, 0) / _need(claim, name) + 1e-6)
        most = min(most, fitting)
    return max(0, most)


def _need(claim: Claim, name: str) -> float:
    """Returns how much of a resource one bundle uses up in practice.

    A fraction of a GPU cannot span two GPUs, so 0.4 of a GPU counts as 0.5.
    """
    amount = claim.bundle.get(name, 0)
    return 1 / int(1 / amount + 1e-6) if name in ("GPU", "NPU") and 0 < amount < 1 else amount


def _less(free: Bundle, claim: Claim, count: int) -> Bundle:
    """Returns the resources that remain of `free` after `count` bundles of the claim are placed."""
    return {name: amount - count * _need(claim, name) for name, amount in free.items()}
