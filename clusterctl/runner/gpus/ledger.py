"""Records which job has which GPU, and decides who goes next among clusters that share GPUs. No I/O.

A waiting job "claims" the GPUs that it wants. A job gets all of its GPUs or none, and none that an older job
of another cluster has claimed. So the oldest job of all waits only for running jobs: clusters cannot
deadlock, and no cluster starves.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from clusterctl.common.runfolder.spec import Seat
from clusterctl.runner.gpus.allocation import (
    GpuId,
    PoolGpu,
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

UNDECLARED = "other clients of Ray"  # the key of the GPUs that are leased for processes with no ticket
STRANGER_SECONDS = 15  # a process on a GPU for less than this may be the last of another cluster's job
SWAP_SECONDS = 5  # for an ended job's GPU to become free, before another job is assumed to be on it


def each_gpu(nodes: list[PoolNode]) -> Iterator[tuple[GpuId, PoolGpu, PoolNode]]:
    """Yields the ID, the state and the node of every GPU."""
    for node in nodes:
        for gpu in node.gpus:
            yield (node.id, gpu.id), gpu, node


def _name_without_ticket(key: str) -> str:
    """Returns how messages name the owner of a grant that has no running ticket."""
    return key if key == UNDECLARED else "a job that is ending"


def _pick(ticket: TicketRecord, nodes: list[PoolNode], room: Shares) -> tuple[Shares, list[Seat]] | None:
    """Chooses GPUs for a ticket from the free shares in `room`. Returns the shares and seats, or None."""
    if "seating" in ticket:
        return seat(ticket["seating"], nodes, room)
    shares = choose(ticket["bundles"], ticket["gpus"]["labels"], nodes, room, ticket["gpus"]["on_head"])
    return (shares, []) if shares else None


class Ledger:
    """The broker's record of the GPUs that are granted to running jobs, or claimed for waiting jobs."""

    def __init__(self) -> None:
        self.grants: dict[str, Shares] = {}  # by the ticket's key
        self.seats: dict[str, list[Seat]] = {}  # of the grants of jobs with `[placement.on]`
        self.claimed: set[GpuId] = set()
        # The waiting job that each GPU is kept for. Later jobs may take the other GPUs meanwhile.
        self.kept: dict[GpuId, str] = {}
        self.claimed_since = 0  # milliseconds
        self._granted_at: dict[str, float] = {}
        self._left_at: dict[GpuId, float] = {}
        self._stranger_since: dict[GpuId, float] = {}

    @property
    def owned(self) -> set[GpuId]:
        """The GPUs of which any share is granted to a job."""
        return {gpu for shares in self.grants.values() for gpu in shares}

    @property
    def seated(self) -> set[GpuId]:
        """The GPUs of jobs with `[placement.on]`.

        These jobs use their GPUs without asking Ray, since Ray might give them any open GPU.
        """
        found: set[GpuId] = set()
        for job_seats in self.seats.values():
            for job_seat in job_seats:
                found.update((job_seat["node"], gpu) for gpu in job_seat["cards"])
        return found

    def grant(self, key: str, shares: Shares, now: float, seats: list[Seat] | None = None) -> None:
        """Records that the ticket with this key has these shares of GPUs."""
        self.grants[key] = shares
        self._granted_at[key] = now
        if seats:
            self.seats[key] = seats

    def revoke(self, key: str, now: float) -> None:
        """Takes back the GPUs that were granted under this key, and notes when they were left."""
        # No job was given other GPUs in place of those of UNDECLARED, so none is to be swapped with them.
        left_at = -math.inf if key == UNDECLARED else now
        self._left_at |= dict.fromkeys(self.grants.pop(key, {}), left_at)
        self._granted_at.pop(key, None)
        self.seats.pop(key, None)

    def claim(self, gpus: set[GpuId], ticket: TicketRecord) -> None:
        """Claims GPUs for a waiting job, so that younger jobs of other clusters do not take them."""
        self.claimed = gpus
        self.claimed_since = int(1000 * ticket["queued"])

    def lingering(self, nodes: list[PoolNode], now: float) -> list[GpuId]:
        """Returns the GPUs that are still in use some seconds after the job that had them has ended."""
        owned = self.owned
        self._left_at = {
            gpu_id: self._left_at[gpu_id]
            for gpu_id, gpu, _ in each_gpu(nodes)
            if gpu_id in self._left_at and gpu.open
        }
        return [
            gpu_id
            for gpu_id, left in self._left_at.items()
            if gpu_id not in owned and now - left > SWAP_SECONDS
        ]

    def swap(self, nodes: list[PoolNode], fixed: set[str], now: float) -> None:
        """Moves the grants of running jobs to the GPUs that those jobs really use.

        Ray may put two jobs on each other's GPUs. Once one job has ended, the other must own the GPUs that it
        is on. Call this method when all idle GPUs are withheld. The grants of the keys in `fixed` do not
        move.
        """
        for busy in self.lingering(nodes, now):
            idle = [
                gpu_id for gpu_id, gpu, _ in each_gpu(nodes) if not gpu.open and gpu_id not in self.seated
            ]
            for gpu_id in sorted(idle, key=lambda gpu_id: gpu_id[0] != busy[0]):
                keys = [key for key, shares in self.grants.items() if gpu_id in shares]
                movable = (key not in fixed and self._granted_at[key] < self._left_at[busy] for key in keys)
                if keys and all(movable):
                    for key in keys:
                        self.grants[key][busy] = self.grants[key].pop(gpu_id)
                    break

    def decide(
        self,
        ticket: TicketRecord,
        running: list[TicketRecord],
        nodes: list[PoolNode],
        cluster_name: str,
        now: float,
    ) -> Verdict | None:
        """Grants GPUs to the ticket and returns None, or returns a verdict that says what the job waits for.

        A job that waits only for busy GPUs also claims them.
        """
        bundles = ticket["bundles"]
        request = ticket["gpus"]
        total = [node.total for node in nodes]
        names = {other["key"]: other["id"] for other in running if "key" in other}

        room, causes = self._room(nodes, (int(1000 * ticket["queued"]), cluster_name), names)
        # GPUs that are kept for an earlier waiting job are not available to this job.
        causes = {gpu_id: f"kept for {job}" for gpu_id, job in self.kept.items()} | causes
        room = {gpu_id: left for gpu_id, left in room.items() if gpu_id not in self.kept}
        healthy = self._healthy(nodes, now)
        nodes = candidates(bundles, request, nodes)
        seated = "seating" in ticket
        where = node_seats.where(ticket.get("seating", ()))

        picked = _pick(ticket, nodes, room)
        if picked and has_room(bundles, seated, running, total):
            shares, seats = picked
            self.grant(ticket["key"], shares, now, seats)
            return None

        empty = [replace(node, free=node.total) for node in nodes]
        can_fit = seated or fits(bundles, total)
        if not can_fit or _pick(ticket, empty, room):  # GPUs are not what it lacks, so it claims none
            return refusal(shortage(bundles, running, can_fit, where))

        possible = _pick(ticket, empty, dict.fromkeys(healthy, 1.0))
        wanted = usable(ticket, nodes)
        if possible and not self.kept:
            self.claim(healthy & wanted, ticket)
        leaves_some = seated and bool(possible and healthy - wanted)
        if leaves_some:
            self.kept = dict.fromkeys(wanted, ticket["id"]) | self.kept

        causes = {gpu_id: cause for gpu_id, cause in causes.items() if gpu_id in wanted or not seated}
        cause = describe(causes, nodes) or "no live node has what it needs"
        return refusal(waits_for(bundles, cause, where), passable=leaves_some or not possible)

    def spare(self, nodes: list[PoolNode], despite_claims: bool) -> GpuId | None:
        """Returns a GPU that nobody has, or None. It prefers the node with most idle or spare GPUs."""
        room, _ = self._room(nodes, (0 if despite_claims else math.inf, ""), {})
        spare = [gpu_id for gpu_id, left in room.items() if left == 1]
        idle = {node.id: node.free.get("GPU", 0) for node in nodes}

        def available_beside(gpu_id: GpuId) -> float:
            node_id = gpu_id[0]
            return idle[node_id] + sum(other[0] == node_id for other in spare)

        return max(spare, key=available_beside, default=None)

    def _room(
        self, nodes: list[PoolNode], claim: tuple[float, str], names: dict[str, str]
    ) -> tuple[Shares, dict[GpuId, str]]:
        """Returns the share of each GPU that a job may have, and why the other GPUs are unavailable.

        `claim` is the job's time of queueing and its cluster's name. `names` holds the run ID of each key.
        """
        room = Shares()
        causes = {}
        for gpu_id, gpu, node in each_gpu(nodes):
            keys = [key for key, shares in self.grants.items() if gpu_id in shares]
            if gpu.fault:
                causes[gpu_id] = f"failed: {gpu.fault}"
            elif gpu.holder:
                causes[gpu_id] = f"leased to {gpu.holder}"
            elif keys:
                causes[gpu_id] = (
                    f"in use by {', '.join(names.get(key, _name_without_ticket(key)) for key in keys)}"
                )
                if not (gpu.claim and gpu.claim < claim):
                    room[gpu_id] = 1 - sum(self.grants[key][gpu_id] for key in keys)
            elif node.silent:
                causes[gpu_id] = "not answering"
            elif gpu.open:
                causes[gpu_id] = f"in use by {UNDECLARED}, or by a job that is ending"
            elif gpu.stranger:
                causes[gpu_id] = f"in use by {gpu.stranger}"
            elif gpu.claim and gpu.claim < claim:
                causes[gpu_id] = f"kept for an older job of {gpu.claim[1]}"
            else:
                room[gpu_id] = 1
        return room, causes

    def _healthy(self, nodes: list[PoolNode], now: float) -> set[GpuId]:
        """Returns the working GPUs that are free, or will be once all clusters' jobs have ended."""
        taken = [
            gpu_id for gpu_id, gpu, _ in each_gpu(nodes) if gpu.stranger and not gpu.holder and not gpu.leased
        ]
        self._stranger_since = {gpu_id: self._stranger_since.get(gpu_id, now) for gpu_id in taken}
        lasting = {gpu_id for gpu_id, since in self._stranger_since.items() if now - since > STRANGER_SECONDS}
        return {gpu_id for gpu_id, gpu, _ in each_gpu(nodes) if not gpu.fault} - lasting
