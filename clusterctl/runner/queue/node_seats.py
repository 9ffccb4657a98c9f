"""Chooses the nodes of a job with `[placement.on]` when no GPU broker does so.

That is the case for a job on CPUs, and on a cluster that `up` did not start.
"""

import itertools
from collections.abc import Sequence

from clusterctl.common.runfolder.spec import Seat, SeatRequest
from clusterctl.runner.queue import seating
from clusterctl.runner.queue.seating import Room
from clusterctl.runner.queue.tickets import Amounts, TicketRecord

Nodes = dict[str, tuple[str, Amounts]]  # the name and the resources of each node, by Ray's ID


def choose(requests: Sequence[SeatRequest], nodes: Nodes) -> list[Seat] | None:
    """Returns a seat for each bundle, or None if they do not fit. A seat names a node; Ray picks its GPUs."""
    names = {node_id: name for node_id, (name, _) in nodes.items()}
    node_ids = sorted(nodes, key=lambda node_id: (len(names[node_id]), names[node_id]))

    rooms = []
    for node_id in node_ids:
        name, amounts = nodes[node_id]
        unknown_models = [""] * int(amounts.get("GPU", 0))
        rooms.append(Room(name, amounts, unknown_models))

    spots = seating.assign(requests, rooms)
    if not spots:
        return None
    return [Seat(node=node_ids[spot.room], cards=[]) for spot in itertools.chain(*spots)]


def unpromised(total: Nodes, free: dict[str, Amounts], running: list[TicketRecord]) -> Nodes:
    """Returns each node's resources that are free in Ray and not promised to a running job.

    A job that was just admitted has its seats, but may not yet hold anything in Ray.
    """
    left = {node: dict(amounts) for node, (_, amounts) in total.items()}
    for ticket in running:
        for bundle, seat in zip(ticket["bundles"], ticket.get("seats", ()), strict=False):
            amounts = left.get(seat["node"])
            if amounts:
                amounts.update({name: amounts.get(name, 0) - need for name, need in bundle.items()})

    available: Nodes = {}
    for node, (name, _) in total.items():
        free_in_ray = free.get(node, {})
        amounts = {key: max(0, min(amount, free_in_ray.get(key, 0))) for key, amount in left[node].items()}
        available[node] = (name, amounts)
    return available


def where(requests: Sequence[SeatRequest]) -> str:
    """Returns the nodes that a job is limited to, as a phrase such as " on n1, n2", or else ""."""
    places = dict.fromkeys(place for request in requests for place in request["sites"])
    if not places:
        return ""
    return f" on {', '.join(places)}"
