"""Whether Ray can place a job's claims: always, never, or depending on the nodes that it happens to choose.

Ray places claims one after another and never moves one. So they always fit if, however the earlier ones lie,
there is room for the next; and they never fit if no way of laying the earlier ones leaves room for the last.
Claims with locations are not left to Ray: the queue seats them, so they always fit if there is a way.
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
Counts = tuple[int, ...]  # bundles of each claim


@dataclass(frozen=True)
class PlacementResult:
    verdict: str
    homes: list[Counts] = field(default_factory=list)  # for each node, in one layout that works
    blocked: Claim | None = None  # the first claim that may find no room


def place(claims: list[Claim], nodes: list[Capacity]) -> PlacementResult:
    if any(claim.locations for claim in claims):
        return _seat(claims, nodes)
    for name in {name for claim in claims for name in claim.bundle}:
        needed = sum(claim.count * claim.bundle.get(name, 0) for claim in claims)
        if needed > sum(node.offer.get(name, 0) for node in nodes) + 1e-6:
            return PlacementResult(NEVER)
    for claim in claims:
        if room(claim, nodes) < claim.count:
            return PlacementResult(NEVER, blocked=claim)
    doubt = next((claim for end, claim in enumerate(claims) if not _sure(claims[:end], claim, nodes)), None)
    if doubt is None:
        return PlacementResult(ALWAYS, _fill(claims, nodes))
    most, homes = _extreme(claims[:-1], claims[-1], nodes, +1)
    if most < claims[-1].count:
        return PlacementResult(NEVER, blocked=doubt)
    return PlacementResult(MAYBE, homes, doubt)


def _seat(claims: list[Claim], nodes: list[Capacity]) -> PlacementResult:
    requests = locations.requests(claims, nodes)
    spots = locations.assign(requests, nodes)
    if spots:
        rooms = [[spot.room for spot in own] for own in spots]
        return PlacementResult(ALWAYS, [tuple(own.count(at) for own in rooms) for at in range(len(nodes))])
    alone = [(claim, [request]) for claim, request in zip(claims, requests, strict=True)]
    in_turn = [(claim, requests[: end + 1]) for end, claim in enumerate(claims)]
    blocked = next(claim for claim, some in alone + in_turn if not locations.assign(some, nodes))
    return PlacementResult(NEVER, blocked=blocked)


def room(claim: Claim, nodes: list[Capacity]) -> int:
    """How many of the claim's bundles the empty nodes can hold."""
    return sum(_room(claim, node, node.offer) for node in nodes)


def without(claim: Claim, nodes: list[Capacity], each: bool = False) -> Iterator[list[Capacity]]:
    """Yields the capacity left after placing one bundle, for each kind of node that fits, smallest first.

    With `each`, every node is a kind of its own.
    """
    kinds = {(node.devices, node.cpus, node.name * each): node for node in nodes if room(claim, [node])}
    for _, home in sorted(kinds.items()):
        free = _less(home.offer, claim, 1)
        left = replace(home, cpus=free.pop("CPU"), gpus=free.pop("GPU"), resources=free)
        yield [left if node is home else node for node in nodes]


def _sure(earlier: list[Claim], claim: Claim, nodes: list[Capacity]) -> bool:
    needed = len(nodes) if claim.strategy == PINNED else claim.count
    if room(claim, nodes) - sum(other.count * _harm(other, claim) for other in earlier) >= needed:
        return True
    return _extreme(earlier, claim, nodes, -1)[0] >= needed


def _harm(other: Claim, claim: Claim) -> int:
    """The most bundles of `claim` that one of `other` can displace."""
    most = max((math.ceil(_need(other, name) / _need(claim, name)) for name in claim.bundle), default=0)
    return min(most, 1) if claim.strategy in (STRICT_SPREAD, PINNED) else most


def _extreme(
    earlier: list[Claim], claim: Claim, nodes: list[Capacity], sign: int
) -> tuple[int, list[Counts]]:
    """The most (+1) or least (-1) room that the earlier claims can leave for `claim`, and how they lie then.

    Node by node, it keeps the best way to have placed each number of bundles so far.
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
    total, trail = best.get(goal, (-1, None))
    homes = []
    wanted = claim.count
    while trail:
        trail, load, left = trail
        homes.append((*load, min(left, wanted)))
        wanted -= min(left, wanted)
    return total, homes[::-1]


def _loads(claims: list[Claim], node: Capacity, free: Bundle) -> Iterator[tuple[Counts, Bundle]]:
    """Every mix of bundles that one node can hold, and what it then has left."""
    if not claims:
        yield (), free
        return
    for count in range(_room(claims[0], node, free) + 1):
        for rest, left in _loads(claims[1:], node, _less(free, claims[0], count)):
            yield (count, *rest), left


def _fill(claims: list[Claim], nodes: list[Capacity]) -> list[Counts]:
    """Places each claim on as few nodes as possible."""
    free = [node.offer for node in nodes]
    homes = [[0] * len(claims) for _ in nodes]
    for number, claim in enumerate(claims):
        wanted = claim.count
        rooms = [_room(claim, node, left) for node, left in zip(nodes, free, strict=True)]
        for index in sorted(range(len(nodes)), key=lambda index: -rooms[index]):
            homes[index][number] = count = min(rooms[index], wanted)
            free[index] = _less(free[index], claim, count)
            wanted = wanted - count
    return [tuple(counts) for counts in homes]


def _room(claim: Claim, node: Capacity, free: Bundle) -> int:
    if not selects(claim.labels, node.labels):
        return 0
    most = 1 if claim.strategy in (STRICT_SPREAD, PINNED) else claim.count
    return max(0, min([most, *(int(free.get(name, 0) / _need(claim, name) + 1e-6) for name in claim.bundle)]))


def _need(claim: Claim, name: str) -> float:
    """A share of a device cannot span two, so 0.4 of one counts as half."""
    amount = claim.bundle.get(name, 0)
    return 1 / int(1 / amount + 1e-6) if name in ("GPU", "NPU") and 0 < amount < 1 else amount


def _less(free: Bundle, claim: Claim, count: int) -> Bundle:
    return {name: amount - count * _need(claim, name) for name, amount in free.items()}
