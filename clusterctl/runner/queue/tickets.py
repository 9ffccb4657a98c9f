"""The queue's files, which last for one Ray session: each job's ticket, and the GPU broker's verdicts."""

import json
import time
from pathlib import Path
from typing import NotRequired, TypedDict

from clusterctl.common.runfolder.spec import Seat, SeatRequest
from clusterctl.node.gpus.gpu_broker import is_locked
from clusterctl.node.gpus.gpu_health import CardModel

Amounts = dict[str, float]

FROZEN_SECONDS = 15  # a waiting ticket that its runner has not touched for so long is passed over
FORMAT = 1  # of a BrokerReport


class GpuRequest(TypedDict):
    cluster: str
    submission: str
    labels: dict[str, str]  # that the node of the first bundle must have
    on_head: bool  # the command runs on the head, and may use its GPUs without asking Ray for them


class TicketRecord(TypedDict):
    """The contents of a job's ticket file."""

    id: str
    bundles: list[Amounts]
    admitted: bool
    queued: float
    priority: float
    runner: str | None  # its `procs.identity`
    gpus: NotRequired[GpuRequest]  # for a job that needs leases
    key: NotRequired[str]  # of its verdict, from when it is first in line
    passable: NotRequired[
        bool
    ]  # others may go first: no job's end will free its cards, or they are kept for it
    seating: NotRequired[list[SeatRequest]]  # the same bundles, with `[placement.on]`
    seats: NotRequired[list[Seat]]  # of each bundle, once it is admitted


class Verdict(TypedDict):
    obstacle: str | None  # None once the cards are leased
    passable: bool
    cards: list[tuple[str, str, float]]  # the node, the card and the share of it
    head_cards: list[str]
    submission: NotRequired[str]  # whose processes keep the cards leased
    seats: NotRequired[list[Seat]]  # for a ticket with `seating`


class BrokerReport(TypedDict):
    """What the broker publishes, and what the next broker starts from."""

    format: int
    verdicts: dict[str, Verdict]  # by the ticket's key
    total: list[Amounts]  # of each node
    stops: dict[str, str]  # why a job must stop: by its key if it may try again, else by its submission
    guarded: list[str]  # Ray's IDs of the nodes on which it can give out only leased cards
    exclusive: list[str]  # those of the nodes with a card that admits one process at a time
    models: dict[str, dict[str, CardModel]]  # by node and card, of those that the driver lists


def refusal(obstacle: str, passable: bool = False) -> Verdict:
    return Verdict(obstacle=obstacle, passable=passable, cards=[], head_cards=[])


def live(folder: Path) -> list[tuple[Path, TicketRecord]]:
    """Returns the tickets whose runners live, in the queue's order, less the waiting ones that are frozen."""
    found = [(path, ticket) for path in folder.glob("*.ticket") if (ticket := _read(path))]
    return sorted(found, key=lambda pair: (-pair[1]["priority"], pair[0]))


def _read(path: Path) -> TicketRecord | None:
    for _ in range(20):  # it is rewritten in place
        try:
            if not is_locked(path):
                return None
            ticket: TicketRecord = json.loads(path.read_text())
            frozen = time.time() - path.stat().st_mtime > FROZEN_SECONDS
            return None if frozen and not ticket["admitted"] else ticket
        except (ValueError, FileNotFoundError):
            time.sleep(0.01)
    return None
