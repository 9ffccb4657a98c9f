"""Gives each bundle of a job with `[placement.on]` a node, and a model of GPU there. No I/O.

The planner, the queue and the GPU broker all use it, so they agree on whether a job fits. Ray cannot do it:
it chooses a node's cards itself, and never goes back on a bundle that it has placed.

A site is a node's name, for all its cards, or NAME:MODEL, for those of one model.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clusterctl.common.runfolder.spec import SeatRequest

LEARNS, DRIVES = "policy", "driver"  # among the roles of a request


class Room(NamedTuple):
    """What a node has for the job."""

    name: str
    amounts: dict[str, float]  # its GPUs are not read here
    models: list[str]  # of each whole GPU; "" if it is not known


class Spot(NamedTuple):
    room: int  # an index of the rooms
    model: str


Counts = tuple[int, ...]  # of each request's bundles
Load = list[tuple[int, str, int]]  # on one node: a request's index, a model, and how many bundles


def site(node: str, model: str) -> str:
    return f"{node}:{model}"


def allows(sites: Sequence[str], node: str, model: str) -> bool:
    """No sites allow everything."""
    return not sites or node in sites or site(node, model) in sites


def width(request: SeatRequest) -> int:
    """The cards of one bundle, which are of one model."""
    return math.ceil(request["bundle"].get("GPU", 0))


def assign(requests: Sequence[SeatRequest], rooms: Sequence[Room]) -> list[list[Spot]] | None:
    """Returns a spot for each bundle of each request, or None if there is no way.

    On GPUs the learners lie on few nodes. On CPUs the bundles are spread.
    """
    counts = tuple(request["count"] for request in requests)
    tries = [(counts, math.inf)]
    if not any(map(width, requests)):
        homes = [[room.name for room in rooms if _fit(request, room)] for request in requests]
        even = tuple(math.ceil(count / max(len(own), 1)) for count, own in zip(counts, homes, strict=True))
        in_all = math.ceil(sum(counts) / max(len({*itertools.chain(*homes)}), 1))
        tries = [(even, in_all), (even, math.inf), *tries]
    return next(filter(None, (_Search(requests, rooms, *limits).run() for limits in tries)), None)


def _models(request: SeatRequest, room: Room) -> list[str]:
    present = dict.fromkeys(room.models if width(request) else [""])
    return [model for model in present if allows(request["sites"], room.name, model)]


def _times(request: SeatRequest, amounts: dict[str, float]) -> int:
    """How many of its bundles the amounts hold, apart from GPUs."""
    needs = {name: need for name, need in request["bundle"].items() if name != "GPU" and need}
    return min([request["count"], *(int(amounts.get(name, 0) / need + 1e-6) for name, need in needs.items())])


def _fit(request: SeatRequest, room: Room) -> int:
    """How many of its bundles the node holds, if it holds no others."""
    cards = width(request)
    each = [
        room.models.count(model) // cards if cards else request["count"] for model in _models(request, room)
    ]
    return min(_times(request, room.amounts), sum(each))


class _Search:
    """Tries the loads of each node in turn, the fullest first, and leaves out those that cannot lead on."""

    def __init__(
        self, requests: Sequence[SeatRequest], rooms: Sequence[Room], most: Counts, most_in_all: float
    ) -> None:
        """A node gets at most `most` bundles of each request, and `most_in_all` of them together."""
        self._requests = requests
        self._rooms = rooms
        self._most = most
        self._most_in_all = most_in_all
        indices = range(len(requests))
        self._by_priority = sorted(indices, key=lambda index: LEARNS not in requests[index]["roles"])
        self._order = sorted(range(len(rooms)), key=lambda index: self._preference(rooms[index]))
        subsets = (some for size in indices for some in itertools.combinations(indices, size + 1))
        alike = [some for some in subsets if len({width(requests[index]) > 0 for index in some}) == 1]
        self._supply = {some: self._supply_for(some) for some in alike}

    def run(self) -> list[list[Spot]] | None:
        wanted = tuple(request["count"] for request in self._requests)
        if not self._may_fit(0, wanted):
            return None
        stack = [self._next(0, wanted)]
        loads = list[Load]()
        seen = set[tuple[int, Counts]]()
        while stack:
            step = next(stack[-1], None)
            if not step:
                stack.pop()
                continue
            load, left = step
            place = len(stack)
            loads[place - 1 :] = [load]
            if not any(left):
                return self._spots(loads)
            if (place, left) not in seen and self._may_fit(place, left):
                seen.add((place, left))
                stack.append(self._next(place, left))
        return None

    def _preference(self, room: Room) -> tuple[int, int, int]:
        """First the smallest node that holds all learners; then those that hold most of them."""
        learning = tuple(index for index, one in enumerate(self._requests) if LEARNS in one["roles"])
        needed = sum(self._requests[index]["count"] * width(self._requests[index]) for index in learning)
        held = min(self._units(learning, room), needed) if needed else 0
        return -held, len(room.models) * (0 < held == needed), -len(room.models)

    def _supply_for(self, some: tuple[int, ...]) -> list[int]:
        """The sum of `_units` over the nodes, from each place in their order on."""
        backwards = (self._units(some, self._rooms[index]) for index in reversed(self._order))
        return [*itertools.accumulate(backwards, initial=0)][::-1]

    def _units(self, some: tuple[int, ...], room: Room) -> int:
        """A bound on the cards, or on CPUs the bundles, that the node can give to these requests together."""
        requests = [self._requests[index] for index in some]
        sizes = [width(request) or 1 for request in requests]
        fits = [min(_fit(self._requests[index], room), self._most[index]) for index in some]
        bounds = [sum(size * fit for size, fit in zip(sizes, fits, strict=True)), self._most_in_all]
        least = min(one["bundle"].get("CPU", 0) / size for one, size in zip(requests, sizes, strict=True))
        if least:
            bounds.append(room.amounts.get("CPU", 0) / least + 1e-6)
        if width(requests[0]):
            allowed = {model for request in requests for model in _models(request, room)}
            bounds.append(sum(model in allowed for model in room.models))
        return int(min(bounds))

    def _may_fit(self, place: int, left: Counts) -> bool:
        units = [count * (width(request) or 1) for count, request in zip(left, self._requests, strict=True)]
        return all(sum(units[index] for index in some) <= rest[place] for some, rest in self._supply.items())

    def _next(self, place: int, left: Counts) -> Iterator[tuple[Load, Counts]]:
        """Yields each load of a node, and the bundles that it leaves to the later ones."""
        room = self._rooms[self._order[place]]
        pairs = [
            (index, model) for index in self._by_priority for model in _models(self._requests[index], room)
        ]
        return self._fill(pairs, room.amounts, Counter(room.models), [], left)

    def _fill(
        self,
        pairs: list[tuple[int, str]],
        amounts: dict[str, float],
        cards: Counter[str],
        load: Load,
        left: Counts,
    ) -> Iterator[tuple[Load, Counts]]:
        if not pairs:
            yield load, left
            return
        (index, model), *later = pairs
        request = self._requests[index]
        size = width(self._requests[index])
        bounds = [left[index], _times(request, amounts), self._most[index]]
        bounds += [cards[model] // size] if size else []
        most = int(min(*bounds, self._most_in_all - sum(count for *_, count in load)))
        for count in range(most, -1, -1) if later else [most]:
            rest = {name: has - count * request["bundle"].get(name, 0) for name, has in amounts.items()}
            fewer = (*left[:index], left[index] - count, *left[index + 1 :])
            free = cards - Counter({model: count * size})
            yield from self._fill(later, rest, free, [*load, (index, model, count)], fewer)

    def _spots(self, loads: list[Load]) -> list[list[Spot]]:
        spots: list[list[Spot]] = [[] for _ in self._requests]
        for room, load in zip(self._order, loads, strict=False):
            for index, model, count in load:
                spots[index] += [Spot(room, model)] * count
        return spots
