"""Gives each bundle of a job with `[placement.on]` a node, and a GPU model on that node. No I/O.

The planner, the queue and the GPU broker all use this module, so they agree on whether a job fits. Ray cannot
do this work: it chooses a node's GPUs itself, and never moves a bundle that it has placed.

A request's `sites` list where its bundles may go. Each is a node's name, which stands for all GPUs of that
node, or NAME:MODEL, which stands for the node's GPUs of one model.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clusterctl.common.runfolder.spec import SeatRequest

# Two of the roles that a request can have.
LEARNS = "policy"
DRIVES = "driver"


class Room(NamedTuple):
    """The resources that one node can give to the job."""

    name: str
    amounts: dict[str, float]  # its count of GPUs is ignored, in favour of `models`
    models: list[str]  # of each whole GPU; "" if it is not known


class Spot(NamedTuple):
    """The place of one bundle: a node, and the model of the bundle's GPUs there."""

    room: int  # the node's index in the list of rooms
    model: str


Counts = tuple[int, ...]  # a number of bundles for each request
Load = list[tuple[int, str, int]]  # on one node: a request's index, a model, and how many bundles


def model_on_node(node: str, model: str) -> str:
    """Returns the entry of a request's `sites` that stands for one GPU model on one node."""
    return f"{node}:{model}"


def allows(allowed: Sequence[str], node: str, model: str) -> bool:
    """Returns whether `allowed`, a request's `sites`, includes this model on this node. [] allows all."""
    return not allowed or node in allowed or model_on_node(node, model) in allowed


def width(request: SeatRequest) -> int:
    """Returns how many GPUs one bundle of the request needs. They must all be of one model."""
    return math.ceil(request["bundle"].get("GPU", 0))


def assign(requests: Sequence[SeatRequest], rooms: Sequence[Room]) -> list[list[Spot]] | None:
    """Returns a spot for each bundle of each request, or None if the bundles do not fit.

    A job with GPUs gets its learners on few nodes. A job on CPUs has its bundles spread over the nodes.
    """
    counts = tuple(request["count"] for request in requests)
    limits = [(counts, math.inf)]
    if not any(map(width, requests)):
        limits = _spreading_limits(requests, rooms) + limits

    for most, most_in_all in limits:
        spots = _Search(requests, rooms, most, most_in_all).run()
        if spots:
            return spots
    return None


def _spreading_limits(requests: Sequence[SeatRequest], rooms: Sequence[Room]) -> list[tuple[Counts, float]]:
    """Returns limits on the bundles per node that spread a job evenly, the strictest first.

    Each is a limit for every request, and a limit for all requests together.
    """
    even_shares = []
    all_usable: set[str] = set()
    for request in requests:
        usable = [room.name for room in rooms if _count_alone(request, room)]
        even_shares.append(math.ceil(request["count"] / max(len(usable), 1)))
        all_usable.update(usable)

    bundle_count = sum(request["count"] for request in requests)
    even_total = math.ceil(bundle_count / max(len(all_usable), 1))
    return [(tuple(even_shares), even_total), (tuple(even_shares), math.inf)]


def _models(request: SeatRequest, room: Room) -> list[str]:
    """Returns the node's GPU models that the request may use. For a request with no GPUs, the model is ""."""
    present = dict.fromkeys(room.models if width(request) else [""])
    return [model for model in present if allows(request["sites"], room.name, model)]


def _count_without_gpus(request: SeatRequest, amounts: dict[str, float]) -> int:
    """Returns how many of the request's bundles fit in these resources, if GPUs are ignored."""
    count = request["count"]
    for name, need in request["bundle"].items():
        if name != "GPU" and need:
            count = min(count, int(amounts.get(name, 0) / need + 1e-6))
    return count


def _count_alone(request: SeatRequest, room: Room) -> int:
    """Returns how many of the request's bundles fit on the node, if it holds no other bundles."""
    gpus = width(request)
    each = [
        room.models.count(model) // gpus if gpus else request["count"] for model in _models(request, room)
    ]
    return min(_count_without_gpus(request, room.amounts), sum(each))


class _Search:
    """A depth-first search for a placement of all bundles.

    It goes through the nodes in order of preference, and tries each load (set of bundles) for a node, the
    fullest first. It skips a branch if the remaining nodes cannot hold the remaining bundles.
    """

    def __init__(
        self, requests: Sequence[SeatRequest], rooms: Sequence[Room], most: Counts, most_in_all: float
    ) -> None:
        """Prepares a search in which a node gets at most `most` bundles of each request, and `most_in_all` in
        total.
        """
        self._requests = requests
        self._rooms = rooms
        self._most = most
        self._most_in_all = most_in_all
        indices = range(len(requests))
        self._by_priority = sorted(indices, key=lambda index: LEARNS not in requests[index]["roles"])
        self._room_order = sorted(range(len(rooms)), key=lambda index: self._preference(rooms[index]))

        # The supply is bounded for each set of requests that all need GPUs, or all need none.
        self._supply: dict[tuple[int, ...], list[int]] = {}
        for size in range(1, len(requests) + 1):
            for some in itertools.combinations(indices, size):
                if len({width(requests[index]) > 0 for index in some}) == 1:
                    self._supply[some] = self._supply_for(some)

    def run(self) -> list[list[Spot]] | None:
        """Returns the spots of the first placement that is found, or None."""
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
        """Returns the sort key of a node.

        The smallest node that holds all learners comes first, and then the nodes that hold most learners.
        """
        learning = tuple(index for index, request in enumerate(self._requests) if LEARNS in request["roles"])
        needed = sum(self._requests[index]["count"] * width(self._requests[index]) for index in learning)
        held = min(self._units(learning, room), needed) if needed else 0
        size_if_enough = len(room.models) if 0 < held == needed else 0
        return -held, size_if_enough, -len(room.models)

    def _supply_for(self, some: tuple[int, ...]) -> list[int]:
        """Returns, for each position in the order of nodes, the sum of `_units` from that node on."""
        backwards = (self._units(some, self._rooms[index]) for index in reversed(self._room_order))
        return [*itertools.accumulate(backwards, initial=0)][::-1]

    def _units(self, some: tuple[int, ...], room: Room) -> int:
        """Returns an upper bound on the GPUs that the node can give to the requests with the indices `some`.

        For requests that need no GPUs, the bound counts bundles.
        """
        requests = [self._requests[index] for index in some]
        sizes = [width(request) or 1 for request in requests]
        fits = [min(_count_alone(self._requests[index], room), self._most[index]) for index in some]
        bounds = [sum(size * fit for size, fit in zip(sizes, fits, strict=True)), self._most_in_all]

        least = min(
            request["bundle"].get("CPU", 0) / size for request, size in zip(requests, sizes, strict=True)
        )
        if least:
            bounds.append(room.amounts.get("CPU", 0) / least + 1e-6)

        if width(requests[0]):
            allowed = {model for request in requests for model in _models(request, room)}
            bounds.append(sum(model in allowed for model in room.models))
        return int(min(bounds))

    def _may_fit(self, place: int, left: Counts) -> bool:
        """Returns False if the nodes from position `place` on certainly cannot hold the bundles that are
        left.
        """
        units = [count * (width(request) or 1) for count, request in zip(left, self._requests, strict=True)]
        return all(sum(units[index] for index in some) <= rest[place] for some, rest in self._supply.items())

    def _next(self, place: int, left: Counts) -> Iterator[tuple[Load, Counts]]:
        """Yields each possible load of the node at position `place`, with the bundles that remain."""
        room = self._rooms[self._room_order[place]]
        pairs = []
        for index in self._by_priority:
            pairs += [(index, model) for model in _models(self._requests[index], room)]
        return self._fill(pairs, room.amounts, Counter(room.models), [], left)

    def _fill(
        self,
        pairs: list[tuple[int, str]],
        amounts: dict[str, float],
        gpus: Counter[str],
        load: Load,
        left: Counts,
    ) -> Iterator[tuple[Load, Counts]]:
        """Yields each way to extend a node's `load` with bundles for `pairs` of a request and a GPU model.

        `amounts` and `gpus` are what the node still has free, and `left` counts the bundles not yet placed.
        """
        if not pairs:
            yield load, left
            return

        (index, model), *later = pairs
        request = self._requests[index]
        size = width(request)

        bounds = [left[index], _count_without_gpus(request, amounts), self._most[index]]
        if size:
            bounds.append(gpus[model] // size)
        loaded = sum(count for *_, count in load)
        most = int(min(*bounds, self._most_in_all - loaded))

        # The last pair takes all that it can, since no other pair could use what it leaves.
        counts = range(most, -1, -1) if later else [most]
        for count in counts:
            rest = {name: has - count * request["bundle"].get(name, 0) for name, has in amounts.items()}
            fewer = (*left[:index], left[index] - count, *left[index + 1 :])
            free = gpus - Counter({model: count * size})
            yield from self._fill(later, rest, free, [*load, (index, model, count)], fewer)

    def _spots(self, loads: list[Load]) -> list[list[Spot]]:
        """Converts the nodes' loads to a list of spots for each request."""
        spots: list[list[Spot]] = [[] for _ in self._requests]
        for room, load in zip(self._room_order, loads, strict=False):
            for index, model, count in load:
                spots[index] += [Spot(room, model)] * count
        return spots
