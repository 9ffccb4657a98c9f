"""The queue's files, which last for one Ray session: each job's ticket, and the GPU broker's verdicts."""

import json
import time
from pathlib import Path
from typing import NotRequired, TypedDict

from clusterctl.common.runfolder.spec import Seat, SeatRequest
from clusterctl.node.gpus.gpu_broker import is_locked
from clusterctl.node.gpus.gpu_health import GpuProduct

Amounts = dict[str, float]

FROZEN_SECONDS = 15  # a waiting ticket that its runner has not touched for so long is passed over
FORMAT = 1  # of a BrokerReport


class GpuRequest(TypedDict):
    """What a job asks of the GPU broker, apart from its bundles."""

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
    runner: str | None  # the `procs.identity` of the job's runner
    gpus: NotRequired[GpuRequest]  # for a job that needs leases
    key: NotRequired[str]  # names the job's verdict; set once the job is first in line
    # Later jobs may overtake this job: no job's end will free its GPUs, or its GPUs are kept for it.
    passable: NotRequired[bool]
    seating: NotRequired[list[SeatRequest]]  # the same bundles, with `[placement.on]`
    seats: NotRequired[list[Seat]]  # of each bundle, once it is admitted


class Verdict(TypedDict):
    """The GPU broker's answer to one ticket: the GPUs that the job has, or why the job must wait."""

    obstacle: str | None  # why the job waits; None once its GPUs are leased
    passable: bool
    cards: list[tuple[str, str, float]]  # the node, the GPU and the job's share of that GPU
    head_cards: list[str]  # the IDs of the job's GPUs on the head
    submission: NotRequired[str]  # whose processes keep the GPUs leased
    seats: NotRequired[list[Seat]]  # for a ticket with `seating`


class BrokerReport(TypedDict):
    """The file that the GPU broker publishes. Runners read it, and a new broker starts from it."""

    format: int
    verdicts: dict[str, Verdict]  # by the ticket's key
    total: list[Amounts]  # of each node
    stops: dict[str, str]  # why a job must stop: by its key if it may try again, else by its submission
    guarded: list[str]  # Ray's IDs of the nodes on which Ray can give out only leased GPUs
    exclusive: list[str]  # the IDs of the nodes with a GPU that admits one process at a time
    models: dict[str, dict[str, GpuProduct]]  # by node and GPU, for the GPUs that the driver lists


def refusal(obstacle: str, passable: bool = False) -> Verdict:
    """Returns a verdict that grants no GPUs, and gives `obstacle` as the reason."""
    return Verdict(obstacle=obstacle, passable=passable, cards=[], head_cards=[])


def live(folder: Path) -> list[tuple[Path, TicketRecord]]:
    """Returns the path and contents of each ticket whose runner is alive, in queue order.

    A waiting ticket whose runner is frozen is left out.
    """
    found = []
    for path in folder.glob("*.ticket"):
        ticket = _read(path)
        if ticket:
            found.append((path, ticket))
    return sorted(found, key=lambda pair: (-pair[1]["priority"], pair[0]))


def _read(path: Path) -> TicketRecord | None:
    """Returns a ticket's contents, or None if its runner has ended or is frozen while it waits."""
    for _ in range(20):  # the file is rewritten in place, so a read may catch it half written
        try:
            if not is_locked(path):
                return None
            ticket: TicketRecord = json.loads(path.read_text())
            frozen = time.time() - path.stat().st_mtime > FROZEN_SECONDS
            return None if frozen and not ticket["admitted"] else ticket
        except (ValueError, FileNotFoundError):
            time.sleep(0.01)
    return None
