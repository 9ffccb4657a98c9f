"""Finds the jobs that compute on a card that is not theirs. No I/O."""

from collections.abc import Callable, Iterator

from clusterctl.runner.gpus.allocation import CardId, PoolCard, PoolNode, Shares

DOUBT_SECONDS = 3  # a process must still be on the card so long after it was first seen there without right
MEMORY_SECONDS = 60  # for the job's runner to read the finding


class Patrol:
    def __init__(self) -> None:
        self.guilty: dict[str, str] = {}  # the message, by submission
        self._found_at: dict[str, float] = {}
        self._suspected_at: dict[tuple[str, CardId], float] = {}

    def look(
        self, nodes: list[PoolNode], shares: dict[str, Shares], uses_ray: Callable[[str], bool], now: float
    ) -> None:
        """`shares` are the cards that were granted to each submission."""
        before = self._suspected_at
        self._suspected_at = {}
        for job, node, name, pid in _suspects(nodes, shares, uses_ray):
            since = self._suspected_at[job, (node.id, name)] = before.get((job, (node.id, name)), now)
            if now - node.age > since + DOUBT_SECONDS:
                holder = card.holder if (card := _card(node, name)) else ""
                whose = f" ({holder} has)" if holder else ""
                where = f"{node.name}'s GPU {name}, which it has not leased{whose}"
                self.guilty.setdefault(job, f"its process {pid} was computing on {where}")
                self._found_at[job] = now
        self._found_at = {job: at for job, at in self._found_at.items() if now - at < MEMORY_SECONDS}
        self.guilty = {job: self.guilty[job] for job in self._found_at}


def _card(node: PoolNode, name: str) -> PoolCard | None:
    return next((card for card in node.cards if card.id == name), None)


def _suspects(
    nodes: list[PoolNode], shares: dict[str, Shares], uses_ray: Callable[[str], bool]
) -> Iterator[tuple[str, PoolNode, str, int]]:
    """Ray may give a job any open card. There, only one that crowds a job in its right is suspect."""
    used: dict[str, set[CardId]] = {}
    for node in nodes:
        for job, name, _ in node.computing:
            used.setdefault(job, set()).add((node.id, name))
    modest = {job for job, cards in used.items() if len(cards) <= len(shares.get(job, ()))}
    whole = {job for job in modest if min(shares[job].values()) >= 1}
    for node in nodes:
        for job, name, pid in node.computing:
            at = (node.id, name)
            card = _card(node, name)
            if at in shares.get(job, ()):
                continue
            crowds = job not in modest and any(at in used[other] for other in whole)
            if not (card and card.open and card.leased) or crowds or not uses_ray(job):
                yield job, node, name, pid
