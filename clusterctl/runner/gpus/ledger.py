"""Which job has which card, and who goes next among the clusters that share the cards. No I/O.

A job gets all of its cards or none, and none that an older job of another cluster has claimed. So the oldest
job of all waits only for running ones: clusters cannot deadlock, and none starves.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from clusterctl.common.runfolder.spec import Seat
from clusterctl.runner.gpus.allocation import (
    CardId,
    PoolCard,
    PoolNode,
    Shares,
    candidates,
    choose,
    describe,
    seat,
    usable,
)
from clusterctl.runner.queue import node_seats
from clusterctl.runner.queue.fitting import fits, has_room, shortage, waits_for
from clusterctl.runner.queue.tickets import TicketRecord, Verdict, refusal

UNDECLARED = "other clients of Ray"  # the key of the cards that are leased for processes with no ticket
STRANGER_SECONDS = 15  # a process on a card for less than this may be the last of another cluster's job
SWAP_SECONDS = 5  # for an ended job's card to become free, before another job is taken to be on it


def each(nodes: list[PoolNode]) -> Iterator[tuple[CardId, PoolCard, PoolNode]]:
    return (((node.id, card.id), card, node) for node in nodes for card in node.cards)


def _nameless(key: str) -> str:
    return key if key == UNDECLARED else "a job that is ending"


def _pick(ticket: TicketRecord, nodes: list[PoolNode], room: Shares) -> tuple[Shares, list[Seat]] | None:
    if "seating" in ticket:
        return seat(ticket["seating"], nodes, room)
    shares = choose(ticket["bundles"], ticket["gpus"]["labels"], nodes, room, ticket["gpus"]["on_head"])
    return (shares, []) if shares else None


class Ledger:
    def __init__(self) -> None:
        self.grants: dict[str, Shares] = {}  # by the ticket's key
        self.seats: dict[str, list[Seat]] = {}  # of the grants of jobs with `[placement.on]`
        self.claimed: set[CardId] = set()
        self.kept: dict[CardId, str] = {}  # for a job that waits, while later ones may take other cards
        self.claimed_since = 0  # milliseconds
        self._granted_at: dict[str, float] = {}
        self._left_at: dict[CardId, float] = {}
        self._stranger_since: dict[CardId, float] = {}

    @property
    def owned(self) -> set[CardId]:
        return {card for shares in self.grants.values() for card in shares}

    @property
    def seated(self) -> set[CardId]:
        """The cards that their jobs use without asking Ray, which might give them any open one."""
        seats = (one for own in self.seats.values() for one in own)
        return {(one["node"], card) for one in seats for card in one["cards"]}

    def grant(self, key: str, shares: Shares, now: float, seats: list[Seat] | None = None) -> None:
        self.grants[key] = shares
        self._granted_at[key] = now
        if seats:
            self.seats[key] = seats

    def revoke(self, key: str, now: float) -> None:
        # No job was given other cards in place of those of UNDECLARED, so none is to be swapped with them.
        self._left_at |= dict.fromkeys(self.grants.pop(key, {}), -math.inf if key == UNDECLARED else now)
        self._granted_at.pop(key, None)
        self.seats.pop(key, None)

    def claim(self, cards: set[CardId], ticket: TicketRecord) -> None:
        self.claimed, self.claimed_since = cards, int(1000 * ticket["queued"])

    def lingering(self, nodes: list[PoolNode], now: float) -> list[CardId]:
        """Returns the cards that are still in use, some seconds after the end of the job that had them."""
        owned = self.owned
        self._left_at = {
            at: self._left_at[at] for at, card, _ in each(nodes) if at in self._left_at and card.open
        }
        return [at for at, left in self._left_at.items() if at not in owned and now - left > SWAP_SECONDS]

    def swap(self, nodes: list[PoolNode], fixed: set[str], now: float) -> None:
        """Ray may put two jobs on each other's cards. Once one has ended, the other owns those it is on.

        Call it when all idle cards are withheld. The grants of `fixed` stay as they are.
        """
        for busy in self.lingering(nodes, now):
            idle = [at for at, card, _ in each(nodes) if not card.open and at not in self.seated]
            for at in sorted(idle, key=lambda at: at[0] != busy[0]):
                keys = [key for key, shares in self.grants.items() if at in shares]
                if keys and all(
                    key not in fixed and self._granted_at[key] < self._left_at[busy] for key in keys
                ):
                    for key in keys:
                        self.grants[key][busy] = self.grants[key].pop(at)
                    break

    def decide(
        self, ticket: TicketRecord, running: list[TicketRecord], nodes: list[PoolNode], me: str, now: float
    ) -> Verdict | None:
        """Grants cards to the ticket and returns None, or else claims them and says what it waits for."""
        bundles = ticket["bundles"]
        request = ticket["gpus"]
        total = [node.total for node in nodes]
        names = {other["key"]: other["id"] for other in running if "key" in other}
        room, causes = self._room(nodes, (int(1000 * ticket["queued"]), me), names)
        causes = {at: f"kept for {job}" for at, job in self.kept.items()} | causes
        room = {at: left for at, left in room.items() if at not in self.kept}
        sound = self._sound(nodes, now)
        nodes = candidates(bundles, request, nodes)
        seated = "seating" in ticket
        where = node_seats.where(ticket.get("seating", ()))
        picked = _pick(ticket, nodes, room)
        if picked and has_room(bundles, seated, running, total):
            self.grant(ticket["key"], picked[0], now, picked[1])
            return None
        empty = [replace(node, free=node.total) for node in nodes]
        can_fit = seated or fits(bundles, total)
        if not can_fit or _pick(ticket, empty, room):  # not for lack of cards, so it claims none
            return refusal(shortage(bundles, running, can_fit, where))
        possible = _pick(ticket, empty, dict.fromkeys(sound, 1.0))
        wanted = usable(ticket, nodes)
        if possible and not self.kept:
            self.claim(sound & wanted, ticket)
        leaves_some = seated and bool(possible and sound - wanted)
        if leaves_some:
            self.kept = dict.fromkeys(wanted, ticket["id"]) | self.kept
        causes = {at: cause for at, cause in causes.items() if at in wanted or not seated}
        cause = describe(causes, nodes) or "no live node has what it needs"
        return refusal(waits_for(bundles, cause, where), passable=leaves_some or not possible)

    def spare(self, nodes: list[PoolNode], despite_claims: bool) -> CardId | None:
        """Returns a card that nobody has, on the node that has most cards idle in Ray or spare."""
        room, _ = self._room(nodes, (0 if despite_claims else math.inf, ""), {})
        spare = [at for at, left in room.items() if left == 1]
        idle = {node.id: node.free.get("GPU", 0) for node in nodes}
        return max(
            spare, key=lambda at: idle[at[0]] + sum(other[0] == at[0] for other in spare), default=None
        )

    def _room(
        self, nodes: list[PoolNode], claim: tuple[float, str], names: dict[str, str]
    ) -> tuple[Shares, dict[CardId, str]]:
        """Returns what a job with this claim may have of each card, and why it may not have all of it."""
        room = Shares()
        causes = {}
        for at, card, node in each(nodes):
            keys = [key for key, shares in self.grants.items() if at in shares]
            if card.fault or card.holder:
                causes[at] = f"failed: {card.fault}" if card.fault else f"leased to {card.holder}"
            elif keys:
                causes[at] = f"in use by {', '.join(names.get(key, _nameless(key)) for key in keys)}"
                if not (card.claim and card.claim < claim):
                    room[at] = 1 - sum(self.grants[key][at] for key in keys)
            elif node.silent:
                causes[at] = "not answering"
            elif card.open:
                causes[at] = f"in use by {UNDECLARED}, or by a job that is ending"
            elif card.stranger:
                causes[at] = f"in use by {card.stranger}"
            elif card.claim and card.claim < claim:
                causes[at] = f"kept for an older job of {card.claim[1]}"
            else:
                room[at] = 1
        return room, causes

    def _sound(self, nodes: list[PoolNode], now: float) -> set[CardId]:
        """Returns the cards that are free, or will be once the jobs of all clusters have ended."""
        taken = [at for at, card, _ in each(nodes) if card.stranger and not card.holder and not card.leased]
        self._stranger_since = {at: self._stranger_since.get(at, now) for at in taken}
        lasting = {at for at, since in self._stranger_since.items() if now - since > STRANGER_SECONDS}
        return {at for at, card, _ in each(nodes) if not card.fault} - lasting
