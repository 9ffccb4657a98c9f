"""Chooses the GPUs for a job, or describes who has them. This module does no I/O."""

import math
from dataclasses import dataclass, field

from clusterctl.common.runfolder.spec import Seat, SeatRequest
from clusterctl.node.gpus.gpu_health import GpuProduct
from clusterctl.runner.queue import seating
from clusterctl.runner.queue.fitting import difficulty, holds, selects, size
from clusterctl.runner.queue.tickets import Amounts, GpuRequest, TicketRecord

GpuId = tuple[str, str]  # Ray's ID of the node, and Ray's ID of the GPU on that node
Shares = dict[GpuId, float]  # a fraction of each GPU, from 0 to 1


@dataclass
class PoolGpu:
    """The state of one GPU, as the broker knows it. The fields are the keys of a lease holder's reply."""

    id: str
    leased: bool = False  # by this cluster
    holder: str = ""  # the other cluster that has leased it
    claim: tuple[int, str] | None = None  # the oldest claim by another cluster: its time and its owner
    fault: str = ""
    stranger: str = ""  # describes the foreign processes on the GPU
    open: bool = True  # Ray may give it to a process
    exclusive: bool = False  # it admits one process at a time
    model: GpuProduct | None = None  # None if the driver does not list it

    @property
    def name(self) -> str:
        """The name of the GPU's model, or "" if the model is not known."""
        return self.model["name"] if self.model else ""


@dataclass
class PoolNode:
    """The state of one Ray node and its GPUs, as the broker knows it."""

    id: str
    name: str
    head: bool
    labels: dict[str, str]
    total: Amounts
    free: Amounts
    gpus: list[PoolGpu] = field(default_factory=list)
    silent: bool = False  # the state of its GPUs is not known now
    exposed: bool = False  # Ray may give out one of its GPUs that this cluster has not leased
    alive: dict[str, bool] = field(default_factory=dict)  # whether each ended job has a process here
    computing: list[tuple[str, str, int]] = field(default_factory=list)  # a submission, a GPU and a PID
    age: float = 0  # of the driver's report, in seconds


def candidates(bundles: list[Amounts], request: GpuRequest, nodes: list[PoolNode]) -> list[PoolNode]:
    """Returns the nodes on which the job's bundles may be placed.

    A command with one worker that fits on the head is assumed to compute there, without asking Ray.
    """
    if len(bundles) > 1:
        return nodes
    heads = [node for node in nodes if request["on_head"] and node.head and holds(node.total, bundles[0])]
    return heads or [node for node in nodes if selects(request["labels"], node.labels)]


def choose(
    bundles: list[Amounts],
    labels: dict[str, str],
    nodes: list[PoolNode],
    room: Shares,
    head_first: bool = False,
) -> Shares | None:
    """Returns shares of GPUs for all bundles, on as few nodes as possible, or None if they do not fit.

    `room` holds the free share of each GPU.
    """

    def free_gpus(node: PoolNode) -> float:
        return sum(room.get((node.id, gpu.id), 0) for gpu in node.gpus)

    def comes_later(node: PoolNode) -> bool:
        return not (head_first and node.head)

    smallest_first = sorted(nodes, key=lambda node: (comes_later(node), free_gpus(node)))
    largest_first = sorted(nodes, key=lambda node: (comes_later(node), -free_gpus(node)))
    wanted = sum(bundle.get("GPU", 0) for bundle in bundles)

    # Try each single node, then first fit on the largest nodes, then best fit on all.
    strategies = [([node], False) for node in smallest_first if free_gpus(node) >= wanted - 1e-6]
    strategies.append((largest_first, False))
    strategies.append((nodes, True))
    for some_nodes, best_fit in strategies:
        found = _place(bundles, labels, some_nodes, dict(room), best_fit)
        if found is not None:
            return found
    return None


def _place(
    bundles: list[Amounts], labels: dict[str, str], nodes: list[PoolNode], room: Shares, best_fit: bool
) -> Shares | None:
    """Places the bundles one by one, the hardest first, and subtracts their shares from `room`.

    Returns the shares, or None if a bundle does not fit. `labels` apply to the first bundle only.
    """
    left = {node.id: dict(node.free) for node in nodes}
    found = Shares()
    labelled = [(bundle, labels if number == 0 else {}) for number, bundle in enumerate(bundles)]
    labelled.sort(key=lambda pair: (bool(pair[1]), difficulty(pair[0])), reverse=True)

    for bundle, selectors in labelled:
        count = math.ceil(bundle.get("GPU", 0))
        share = min(bundle.get("GPU", 0), 1)

        options = []
        for node in nodes:
            gpus = [(node.id, gpu.id) for gpu in node.gpus]
            left[node.id]["GPU"] = sum(room.get(gpu, 0) for gpu in gpus)
            gpus = [gpu for gpu in gpus if room.get(gpu, 0) >= share - 1e-6]
            gpus.sort(key=lambda gpu: room.get(gpu, 0))
            if len(gpus) >= count and holds(left[node.id], bundle) and selects(selectors, node.labels):
                options.append((left[node.id], gpus[:count]))
        if not options:
            return None

        home, gpus = min(options, key=lambda option: size(option[0])) if best_fit else options[0]
        home.update({name: home.get(name, 0) - need for name, need in bundle.items()})
        for gpu in gpus:
            room[gpu] -= share
            found[gpu] = found.get(gpu, 0) + share
    return found


def seat(
    requests: list[SeatRequest], nodes: list[PoolNode], room: Shares
) -> tuple[Shares, list[Seat]] | None:
    """Places a job with `[placement.on]`. Returns its whole GPUs and each bundle's seat, or None.

    Ray chooses the GPUs of a driver, so the driver's seat names no GPU.
    """
    free = [[gpu for gpu in node.gpus if room.get((node.id, gpu.id), 0) >= 1 - 1e-6] for node in nodes]
    rooms = [
        seating.Room(node.name, node.free, [gpu.name for gpu in gpus])
        for node, gpus in zip(nodes, free, strict=True)
    ]
    spots = seating.assign(requests, rooms)
    if not spots:
        return None

    shares = Shares()
    seats = []
    for request, own in zip(requests, spots, strict=True):
        for spot in own:
            node = nodes[spot.room].id
            left = [
                gpu.id for gpu in free[spot.room] if gpu.name == spot.model and (node, gpu.id) not in shares
            ]
            gpus = left[: seating.width(request)]
            shares |= {(node, gpu): 1 for gpu in gpus}
            is_driver = seating.DRIVES in request["roles"]
            seats.append(Seat(node=node, cards=[] if is_driver else gpus))
    return shares, seats


def usable(ticket: TicketRecord, nodes: list[PoolNode]) -> set[GpuId]:
    """Returns the GPUs that the job could be given if all GPUs were free."""
    requests = [request for request in ticket.get("seating", ()) if seating.width(request)]
    if requests:
        return {
            (node.id, gpu.id)
            for node in nodes
            for gpu in node.gpus
            if any(seating.allows(request["sites"], node.name, gpu.name) for request in requests)
        }

    bundles = [bundle for bundle in ticket["bundles"] if "GPU" in bundle]
    useful = [node for node in nodes if any(holds(node.total, bundle) for bundle in bundles)]
    return {(node.id, gpu.id) for node in useful for gpu in node.gpus}


def describe(causes: dict[GpuId, str], nodes: list[PoolNode]) -> str:
    """Describes why GPUs are unavailable, grouped by cause and node.

    An example is "leased to bob's cluster lab (n1: GPU 0, 1; n2: GPU 0)".
    """
    groups: dict[str, dict[str, list[str]]] = {}
    for node in nodes:
        for gpu in node.gpus:
            cause = causes.get((node.id, gpu.id))
            if cause:
                groups.setdefault(cause, {}).setdefault(node.name, []).append(gpu.id)

    parts = []
    for cause, by_node in groups.items():
        places = [f"{name}: GPU {', '.join(ids)}" for name, ids in by_node.items()]
        parts.append(f"{cause} ({'; '.join(places)})")
    return "; ".join(parts)
