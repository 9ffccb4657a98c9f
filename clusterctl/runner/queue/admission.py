"""The job queue, which Ray lacks. Without one, two jobs can each hold half of the GPUs for ever.

A runner's ticket is a locked file in the folder of Ray's session on the head. So the queue needs no server,
and a ticket lapses when its runner ends in any way. Tickets are admitted by priority, then in order.
"""

import contextlib
import fcntl
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from clusterctl.common.runfolder.spec import Seat, SeatRequest
from clusterctl.node import Refusal, paths
from clusterctl.node.files import file_io
from clusterctl.node.gpus import gpu_broker
from clusterctl.node.host import procs
from clusterctl.node.jobs import boot
from clusterctl.runner.queue import node_seats, tickets
from clusterctl.runner.queue.fitting import fits, has_room, shortage, waits_for
from clusterctl.runner.queue.tickets import Amounts, GpuRequest, TicketRecord, Verdict

POLL_SECONDS = 0.5
FROZEN_POLLS = 120  # an admitted runner is killed after so many polls without a heartbeat
FRONT = 1e6  # the priority of a job that starts again after a failure
BROKER_STARTS = 4  # how often the broker may be started without answering, before the job fails


class WaitReason(Enum):
    """What keeps a job in the queue."""

    EARLIER_JOB = auto()  # a job that is ahead in the queue has not been admitted
    BROKER = auto()  # the GPU broker has not answered yet
    RESOURCES = auto()  # the job is first in line, but what it needs is not free


@dataclass(frozen=True)
class Obstacle:
    """Why a job cannot start yet. Code decides by `reason`, and `message` is only shown to the user."""

    reason: WaitReason
    message: str


class Ticket:
    """A job's entry in the queue: a file that this process keeps locked for as long as it lives."""

    def __init__(
        self,
        run_id: str,
        queued: float,
        bundles: list[Amounts],
        priority: int = 0,
        gpus: GpuRequest | None = None,
        seating: list[SeatRequest] | None = None,
    ) -> None:
        self._folder = _folder()
        self._folder.mkdir(exist_ok=True)
        self._path = self._folder / f"{queued:020.6f}-{run_id}.ticket"
        self._record = TicketRecord(
            id=run_id,
            bundles=bundles,
            admitted=False,
            queued=queued,
            priority=priority,
            runner=procs.identity(os.getpid()),
        )
        if gpus:
            self._record["gpus"] = gpus
        if seating:
            self._record["seating"] = seating

        self._saved = ""
        self._polls = Counter[tuple[Path, int]]()
        self._broker = gpu_broker.Watch(self._folder, gpus["cluster"] if gpus else "", _broker_launch)
        self.head_gpus: list[str] = []  # the GPUs that were leased for the job on the head
        with self._locked():
            self._file = self._path.open("w")
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                self._save()
            except OSError:
                self._path.unlink()
                raise
        threading.Thread(target=self._stay_alive, daemon=True).start()

    def obstacle(self) -> Obstacle | None:
        """Returns what the job waits for, or admits the job and returns None."""
        queue = tickets.live(self._folder)
        self._kill_frozen_runners(queue)
        behind = self._behind(queue)
        if behind:
            self._record.pop("key", None)
            self._save()
            return Obstacle(WaitReason.EARLIER_JOB, behind)

        needs_leases = "gpus" in self._record
        obstacle = self._admit_with_leases() if needs_leases else self._admit_by_rays_count()
        if obstacle:
            return obstacle

        ray = sys.modules.get("ray")
        if ray:
            ray.shutdown()
        return None

    def _admit_with_leases(self) -> Obstacle | None:
        """Admits the job if the GPU broker has leased its GPUs. Otherwise returns what the job waits for."""
        answer = self._verdict()
        if answer is None:
            cause = "the nodes are being asked which GPUs are free"
            return Obstacle(WaitReason.BROKER, waits_for(self._record["bundles"], cause))

        verdict, total = answer
        if verdict["obstacle"]:
            return Obstacle(WaitReason.RESOURCES, verdict["obstacle"])
        if "seating" in self._record and "seats" not in verdict:
            raise Refusal("the GPU broker is too old for placement.on; run `clusterctl up`, and submit again")
        self.head_gpus = verdict["head_cards"]
        with self._locked():
            return self._admit(total, total, verdict.get("seats", []))

    def _admit_by_rays_count(self) -> Obstacle | None:
        """Admits a job that needs no leases if Ray has enough free resources, or returns the obstacle."""
        nodes, free = capacity()
        seating = self._record.get("seating")
        with self._locked():
            running = self._running()
            seats: list[Seat] = []
            if seating:
                seats = node_seats.choose(seating, node_seats.unpromised(nodes, free, running)) or []
                if not seats:
                    can_fit = bool(node_seats.choose(seating, nodes))
                    message = shortage(self._record["bundles"], running, can_fit, node_seats.where(seating))
                    return Obstacle(WaitReason.RESOURCES, message)

            total = [amounts for _, amounts in nodes.values()]
            return self._admit(total, list(free.values()), seats)

    def _admit(self, total: list[Amounts], free: list[Amounts], seats: list[Seat]) -> Obstacle | None:
        """Marks the ticket as admitted if the job's bundles fit, and otherwise returns the obstacle."""
        bundles = self._record["bundles"]
        running = self._running()

        # Both checks are needed: a job that was just admitted holds nothing in Ray yet, and a job from
        # another client of Ray has no ticket.
        if not has_room(bundles, bool(seats), running, total) or not (seats or fits(bundles, free)):
            can_fit = bool(seats) or fits(bundles, total)
            return Obstacle(WaitReason.RESOURCES, shortage(bundles, running, can_fit))
        self._record |= {"admitted": True, "seats": seats}
        self._save()
        return None

    def _running(self) -> list[TicketRecord]:
        """Returns the tickets of all admitted jobs."""
        return [ticket for _, ticket in tickets.live(self._folder) if ticket["admitted"]]

    @property
    def seats(self) -> list[Seat]:
        """The seat of each bundle of an admitted job with `[placement.on]`. Empty for any other job."""
        return self._record.get("seats", [])

    def requeue(self, bundles: list[Amounts] | None = None, seating: list[SeatRequest] | None = None) -> None:
        """Releases the job's resources and moves the ticket to the front, with any new bundles given."""
        if seating:
            self._record["seating"] = seating
        self._record |= {"bundles": bundles or self._record["bundles"], "admitted": False, "priority": FRONT}
        if "key" in self._record:
            # The new key is set at once, so that the broker claims the GPUs in the round that releases them.
            self._record["key"] = os.urandom(8).hex()
            self._broker.starts = 0
        self._save()

    @property
    def key(self) -> str:
        """The name under which the GPU broker knows the job's current try, or "" if the job has not asked
        yet.
        """
        return self._record.get("key", "")

    def _behind(self, queue: list[tuple[Path, TicketRecord]]) -> str | None:
        """Returns a message that names the waiting job just ahead of this job, or None if there is none."""
        ahead = None
        for path, ticket in queue:
            if path == self._path:
                break
            if not ticket["admitted"] and not ticket.get("passable"):
                ahead = f"waits behind {ticket['id']}"
        return ahead

    def _verdict(self) -> tuple[Verdict, list[Amounts]] | None:
        """Asks the GPU broker. Returns its verdict and each node's resources, or None until it answers."""
        key = self._record.setdefault("key", os.urandom(8).hex())
        self._save()

        report = file_io.read_json(self._folder / gpu_broker.REPORT)
        if key not in report.get("verdicts", {}):
            if self._broker.starts > BROKER_STARTS:
                raise Refusal(f"the GPU broker keeps failing: {file_io.tail(self._folder / gpu_broker.LOG)}")
            return None

        verdict = report["verdicts"][key]
        self._record["passable"] = verdict["passable"]
        self._broker.starts = 0
        return verdict, report["total"]

    def _stay_alive(self) -> None:
        """Touches the ticket file regularly as a heartbeat, and restarts the GPU broker if it has failed."""
        while True:
            time.sleep(gpu_broker.LOOK_SECONDS)
            with contextlib.suppress(OSError):
                os.utime(self._path)
                if "key" in self._record:
                    self._broker.look()

    def _kill_frozen_runners(self, queue: list[tuple[Path, TicketRecord]]) -> None:
        """Kills each admitted runner whose heartbeat has stopped, so that its resources become free.

        It counts polls and not seconds, so that a suspended machine does not trigger it.
        """
        awaited = {path: ticket["runner"] for path, ticket in queue if ticket["admitted"]}
        before = self._polls
        self._polls = Counter()
        for path, process in awaited.items():
            with contextlib.suppress(OSError):
                heartbeat = path, path.stat().st_mtime_ns
                self._polls[heartbeat] = before[heartbeat] + 1
                if self._polls[heartbeat] <= FROZEN_POLLS:
                    continue
                pid = procs.living(process)
                if pid:
                    os.kill(pid, signal.SIGKILL)

    def _save(self) -> None:
        """Writes the ticket if it has changed. It overwrites the file in place, which works on a full disk
        too.
        """
        text = json.dumps(self._record).ljust(len(self._saved))
        if text != self._saved:
            self._file.seek(0)
            print(text, file=self._file, end="", flush=True)
            self._saved = text

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the queue's lock, so that two tickets cannot get the same resources.

        It also deletes the tickets of runners that have ended. If the lock's holder is frozen, the block goes
        on without the lock.
        """
        with (self._folder / "lock").open("w") as lock:
            with contextlib.suppress(Refusal):
                paths.await_lock(lock.fileno(), tickets.FROZEN_SECONDS, "")
            for path in set(self._folder.glob("*.ticket")) - {self._path}:
                if not gpu_broker.is_locked(path):
                    path.unlink(missing_ok=True)
            yield


def prepare(bundles: list[Amounts]) -> None:
    """Connects to Ray early, to shorten the later wait in the queue of a job that needs no GPU.

    It does nothing if other jobs are waiting, since each connection takes memory on the head.
    """
    nobody_waits = all(ticket["admitted"] for _, ticket in tickets.live(_folder()))
    if bundles and nobody_waits and not any("GPU" in bundle for bundle in bundles):
        with contextlib.suppress(Exception):  # the ticket tries again, once the run can record the error
            capacity()


def broker_report() -> Path:
    """Returns the path of the file in which the GPU broker publishes its verdicts."""
    return _folder() / gpu_broker.REPORT


def _folder() -> Path:
    """Returns the queue's folder, which is in the folder of Ray's session on the head."""
    return Path(boot.raylet_flag("log_dir")).parent / gpu_broker.QUEUE


def _broker_launch() -> tuple[str, dict[str, str], Path]:
    """Returns the Python, the environment and the code folder with which to start the GPU broker.

    The broker outlives this job, so it gets none of the job's variables.
    """
    env = procs.environment(boot.raylet()) | {"RAY_ADDRESS": os.environ["RAY_ADDRESS"]}
    return sys.executable, env, Path(__file__).absolute().parents[3]


def capacity() -> tuple[node_seats.Nodes, dict[str, Amounts]]:
    """Returns the live nodes, and the resources that are free on each, by Ray's IDs."""
    import ray

    if not ray.is_initialized():
        ray.init(log_to_driver=False, logging_level="error")
    from clusterctl.runner.nodes import name_of

    total = {node["NodeID"]: (name_of(node), node["Resources"]) for node in ray.nodes() if node["Alive"]}
    try:
        return total, ray._private.state.available_resources_per_node()
    except AttributeError:  # without this private part of Ray, only the tickets count
        return total, {node: amounts for node, (_, amounts) in total.items()}
