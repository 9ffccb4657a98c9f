"""Which job has which card, and who goes next among the clusters that share the cards. No I/O.

A job gets all of its cards or none, and none that an older job of another cluster has claimed. So the oldest
job of all waits only for running ones: clusters cannot deadlock, and none starves.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from clusterctl.runner.fitting import fits, held_by, holds, shortage, waits_for
from clusterctl.runner.gpus.cards import CardId, PoolCard, PoolNode, Shares, candidates, choose, describe
from clusterctl.runner.tickets import TicketRecord, Verdict, refusal

UNDECLARED = "other clients of Ray"  # the key of the cards that are leased for processes with no ticket
STRANGER_SECONDS = 15  # a process on a card for less than this may be the last of another cluster's job
SWAP_SECONDS = 5  # for an ended job's card to become free, before another job is taken to be on it


def each(nodes: list[PoolNode]) -> Iterator[tuple[CardId, PoolCard, PoolNode]]:
    return (((node.id, card.id), card, node) for node in nodes for card in node.cards)


def _nameless(key: str) -> str:
    return key if key == UNDECLARED else "a job that is ending"


class Ledger:
    def __init__(self) -> None:
        self.grants: dict[str, Shares] = {}  # by the ticket's key
        self.claimed: set[CardId] = set()
        self.claimed_since = 0  # milliseconds
        self._granted_at: dict[str, float] = {}
        self._left_at: dict[CardId, float] = {}
        self._stranger_since: dict[CardId, float] = {}

    @property
    def owned(self) -> set[CardId]:
        return {card for shares in self.grants.values() for card in shares}

    def grant(self, key: str, shares: Shares, now: float) -> None:
        self.grants[key], self._granted_at[key] = shares, now

    def revoke(self, key: str, now: float) -> None:
        # No job was given other cards in place of those of UNDECLARED, so none is to be swapped with them.
        self._left_at |= dict.fromkeys(self.grants.pop(key, {}), -math.inf if key == UNDECLARED else now)
        self._granted_at.pop(key, None)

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
            idle = [at for at, card, _ in each(nodes) if not card.open]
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
        bundles, request, total = ticket["bundles"], ticket["gpus"], [node.total for node in nodes]
        names = {other["key"]: other["id"] for other in running if "key" in other}
        room, causes = self._room(nodes, (int(1000 * ticket["queued"]), me), names)
        sound, nodes = self._sound(nodes, now), candidates(bundles, request, nodes)
        shares = choose(bundles, request["labels"], nodes, room, request["on_head"])
        if shares and fits(held_by(running) + bundles, total):
            self.grant(ticket["key"], shares, now)
            return None
        empty = [replace(node, free=node.total) for node in nodes]
        if not fits(bundles, total) or choose(bundles, request["labels"], empty, room):
            return refusal(shortage(bundles, running, total))  # not for lack of cards, so it claims none
        possible = choose(bundles, request["labels"], empty, dict.fromkeys(sound, 1.0))
        if possible:
            useful = [
                node for node in nodes if any(holds(node.total, one) for one in bundles if "GPU" in one)
            ]
            self.claim(sound & {at for at, _, _ in each(useful)}, ticket)
        cause = describe(causes, nodes) or "no live node has what it needs"
        return refusal(waits_for(bundles, cause), passable=not possible)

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
        room, causes = Shares(), {}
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
