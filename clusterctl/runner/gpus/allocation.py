"""Chooses the cards for a job, or says who has them. No I/O."""

import math
from dataclasses import dataclass, field

from clusterctl.common.runfolder.spec import Seat, SeatRequest
from clusterctl.node.gpus.gpu_health import CardModel
from clusterctl.runner.queue import seating
from clusterctl.runner.queue.fitting import difficulty, holds, selects, size
from clusterctl.runner.queue.tickets import Amounts, GpuRequest, TicketRecord

CardId = tuple[str, str]  # Ray's names of the node, and of the card on it
Shares = dict[CardId, float]


@dataclass
class PoolCard:
    id: str
    leased: bool = False  # by this cluster
    holder: str = ""  # the other cluster that has leased it
    claim: tuple[int, str] | None = None  # the oldest of other clusters: since when, and whose
    fault: str = ""
    stranger: str = ""  # the processes on it
    open: bool = True  # Ray may give it to a process
    exclusive: bool = False  # it admits one process at a time
    model: CardModel | None = None  # None if the driver does not list it

    @property
    def name(self) -> str:
        return self.model["name"] if self.model else ""


@dataclass
class PoolNode:
    id: str
    name: str
    head: bool
    labels: dict[str, str]
    total: Amounts
    free: Amounts
    cards: list[PoolCard] = field(default_factory=list)
    silent: bool = False  # its cards' state is not known now
    exposed: bool = False  # Ray may give out a card of it that we have not leased
    alive: dict[str, bool] = field(default_factory=dict)  # whether each ended job has a process here
    computing: list[tuple[str, str, int]] = field(default_factory=list)  # a submission, a card and a PID
    age: float = 0  # of the driver's report, in seconds


def candidates(bundles: list[Amounts], request: GpuRequest, nodes: list[PoolNode]) -> list[PoolNode]:
    """A command with one worker that the head can hold is taken to compute there, and not to ask Ray."""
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
    """Returns shares of cards for all bundles, on few nodes, or None. `room` is what is left of each card."""

    def cards_on(node: PoolNode) -> float:
        return sum(room.get((node.id, card.id), 0) for card in node.cards)

    tightest = sorted(nodes, key=lambda node: (not (head_first and node.head), cards_on(node)))
    largest = sorted(nodes, key=lambda node: (not (head_first and node.head), -cards_on(node)))
    wanted = sum(bundle.get("GPU", 0) for bundle in bundles)
    alone = [[node] for node in tightest if cards_on(node) >= wanted - 1e-6]
    for order, best_fit in [*((one, False) for one in alone), (largest, False), (nodes, True)]:
        found = _place(bundles, labels, order, dict(room), best_fit)
        if found is not None:
            return found
    return None


def _place(
    bundles: list[Amounts], labels: dict[str, str], nodes: list[PoolNode], room: Shares, best_fit: bool
) -> Shares | None:
    left = {node.id: dict(node.free) for node in nodes}
    found = Shares()
    numbered = [(bundle, labels if number == 0 else {}) for number, bundle in enumerate(bundles)]
    for bundle, selectors in sorted(
        numbered, key=lambda pair: (bool(pair[1]), difficulty(pair[0])), reverse=True
    ):
        count = math.ceil(bundle.get("GPU", 0))
        share = min(bundle.get("GPU", 0), 1)
        options = []
        for node in nodes:
            cards = [(node.id, card.id) for card in node.cards]
            left[node.id]["GPU"] = sum(room.get(card, 0) for card in cards)
            cards = sorted(
                (card for card in cards if room.get(card, 0) >= share - 1e-6),
                key=lambda one: room.get(one, 0),
            )
            if len(cards) >= count and holds(left[node.id], bundle) and selects(selectors, node.labels):
                options.append((left[node.id], cards[:count]))
        if not options:
            return None
        home, cards = min(options, key=lambda option: size(option[0])) if best_fit else options[0]
        home.update({name: home.get(name, 0) - need for name, need in bundle.items()})
        for card in cards:
            room[card] -= share
            found[card] = found.get(card, 0) + share
    return found


def seat(
    requests: list[SeatRequest], nodes: list[PoolNode], room: Shares
) -> tuple[Shares, list[Seat]] | None:
    """Returns whole cards for a job with `[placement.on]`, and the seat of each bundle; or None.

    Ray places a driver, so that one's seat names no card.
    """
    free = [[card for card in node.cards if room.get((node.id, card.id), 0) >= 1 - 1e-6] for node in nodes]
    rooms = [
        seating.Room(node.name, node.free, [card.name for card in cards])
        for node, cards in zip(nodes, free, strict=True)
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
                card.id
                for card in free[spot.room]
                if card.name == spot.model and (node, card.id) not in shares
            ]
            cards = left[: seating.width(request)]
            shares |= {(node, card): 1 for card in cards}
            seats.append(Seat(node=node, cards=[] if seating.DRIVES in request["roles"] else cards))
    return shares, seats


def usable(ticket: TicketRecord, nodes: list[PoolNode]) -> set[CardId]:
    """Returns the cards that the job could be given."""
    requests = [one for one in ticket.get("seating", ()) if seating.width(one)]
    if requests:
        return {
            (node.id, card.id)
            for node in nodes
            for card in node.cards
            if any(seating.allows(one["sites"], node.name, card.name) for one in requests)
        }
    bundles = [bundle for bundle in ticket["bundles"] if "GPU" in bundle]
    useful = [node for node in nodes if any(holds(node.total, bundle) for bundle in bundles)]
    return {(node.id, card.id) for node in useful for card in node.cards}


def describe(causes: dict[CardId, str], nodes: list[PoolNode]) -> str:
    """Groups the cards by cause, as in "leased to bob's cluster lab (n1: GPU 0, 1; n2: GPU 0)"."""
    groups: dict[str, dict[str, list[str]]] = {}
    for node in nodes:
        for card in node.cards:
            cause = causes.get((node.id, card.id))
            if cause:
                groups.setdefault(cause, {}).setdefault(node.name, []).append(card.id)
    return "; ".join(
        f"{cause} ({'; '.join(f'{name}: GPU ' + ', '.join(ids) for name, ids in places.items())})"
        for cause, places in groups.items()
    )
