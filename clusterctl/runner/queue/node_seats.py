"""Seats a job with `[placement.on]` where no GPU broker does: on CPUs, or on somebody else's cluster."""

from collections.abc import Sequence

from clusterctl.common.runfolder.spec import Seat, SeatRequest
from clusterctl.runner.queue import seating
from clusterctl.runner.queue.seating import Room
from clusterctl.runner.queue.tickets import Amounts, TicketRecord

Nodes = dict[str, tuple[str, Amounts]]  # the name and the resources of each, by Ray's ID


def choose(requests: Sequence[SeatRequest], nodes: Nodes) -> list[Seat] | None:
    """Returns a node for each bundle, or None. Ray chooses the cards there."""
    ids = sorted(nodes, key=lambda node: (len(nodes[node][0]), nodes[node][0]))
    rooms = [Room(*nodes[node], [""] * int(nodes[node][1].get("GPU", 0))) for node in ids]
    spots = seating.assign(requests, rooms)
    return [Seat(node=ids[spot.room], cards=[]) for own in spots for spot in own] if spots else None


def unpromised(total: Nodes, free: dict[str, Amounts], running: list[TicketRecord]) -> Nodes:
    """What is free in Ray, and is no seat of a job that was admitted and may hold nothing yet."""
    left = {node: dict(amounts) for node, (_, amounts) in total.items()}
    for ticket in running:
        for bundle, seat in zip(ticket["bundles"], ticket.get("seats", ()), strict=False):
            amounts = left.get(seat["node"])
            if amounts:
                amounts.update({name: amounts.get(name, 0) - need for name, need in bundle.items()})
    return {
        node: (
            name,
            {key: max(0, min(has, free.get(node, {}).get(key, 0))) for key, has in left[node].items()},
        )
        for node, (name, _) in total.items()
    }


def where(requests: Sequence[SeatRequest]) -> str:
    """The sites of a job that waits, as in " on n1, n2"."""
    sites = dict.fromkeys(site for request in requests for site in request["sites"])
    return f" on {', '.join(sites)}" * bool(sites)
