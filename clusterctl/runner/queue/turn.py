"""A run's place in the queue, from its first wait to its end."""

import json
import os
import time

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import RunSpec, Seat, SeatRequest
from clusterctl.node.host import procs
from clusterctl.runner.queue import gpu_access
from clusterctl.runner.queue.admission import POLL_SECONDS, Obstacle, Ticket, WaitReason
from clusterctl.runner.queue.gpu_access import VISIBLE
from clusterctl.runner.queue.tickets import Amounts, GpuRequest
from clusterctl.runner.record.folder import RunFolder

QUIET_SECONDS = 10  # for the GPU broker's first answer, before the run is shown as QUEUED


class QueuePlace:
    """A run's place in the queue. After a successful `wait`, it holds the job's resources until the runner
    ends.
    """

    def __init__(self, spec: RunSpec, folder: RunFolder) -> None:
        self._folder = folder
        self._job = spec["job"]
        self._gpus = _gpu_request(spec)
        self._ticket: Ticket | None = None  # a job that asks for nothing does not queue
        if spec["bundles"]:
            queued = folder.state["queued"]
            priority = spec["job"].get("priority", 0)
            seating = spec.get("seating")
            self._ticket = Ticket(spec["id"], queued, spec["bundles"], priority, self._gpus, seating)
        self.variables: dict[str, str] = {}  # for the engine

    def wait(self, seconds: float = float("inf")) -> Obstacle | None:
        """Waits until the job may start or is asked to stop, and then returns None.

        If `seconds` pass first, it returns what the job still waits for.
        """
        folder = self._folder
        began = time.monotonic()
        while self._ticket and not folder.stop_asked():
            obstacle = self._ticket.obstacle()
            if not obstacle:
                self._expose_gpus(self._ticket.head_gpus)
                self._expose_seats(self._ticket.seats)
                break

            waited = time.monotonic() - began
            quiet = obstacle.reason is WaitReason.BROKER and waited < QUIET_SECONDS
            if folder.state["message"] != obstacle.message and not quiet:
                folder.record(status=protocol.QUEUED, message=obstacle.message)
            if waited > seconds and not quiet:
                return obstacle
            time.sleep(POLL_SECONDS)
        return None

    @property
    def key(self) -> str:
        """The name under which the GPU broker knows the job's current try, or "" if the job has no leases."""
        return self._ticket.key if self._ticket else ""

    def give_back(
        self, bundles: list[Amounts] | None = None, seating: list[SeatRequest] | None = None
    ) -> None:
        """Releases the job's resources, and moves the job to the front of the queue.

        If `bundles` are given, the job waits for them in place of its earlier bundles.
        """
        if self._ticket:
            self._ticket.requeue(bundles, seating)

    def _expose_seats(self, seats: list[Seat]) -> None:
        """Tells the engine on which node each of its bundles was placed."""
        if seats:
            self.variables[protocol.SEATS] = json.dumps(seats)

    def _expose_gpus(self, gpus: list[str]) -> None:
        """Limits a command that runs on the head to its leased GPUs. Otherwise it would see them all."""
        if not self._gpus or not self._gpus["on_head"]:
            return

        if VISIBLE in self._job["env"]:
            self._warn(
                f"env.{VISIBLE} may name GPUs that the job has not leased, which stops the job; "
                "remove the key"
            )
            return

        self.variables[VISIBLE] = ",".join(gpus)
        if not gpus:
            self._warn("the job's GPUs are on other nodes, so the command has to ask Ray for them")

    def _warn(self, text: str) -> None:
        self._folder.log(protocol.WARNING + text)


def _gpu_request(spec: RunSpec) -> GpuRequest | None:
    """Returns what the job asks of the GPU broker, or None if it needs no leases.

    A cluster that `up` did not start has no leases, since its owner decides how its GPUs are shared.
    """
    cluster = os.environ.get(procs.MARK)
    driver = spec["job"].get("driver", {})
    if not cluster or not gpu_access.needs_gpus(spec):
        return None
    on_head = gpu_access.runs_on_head(spec)
    labels = driver["labels"] if driver.get("gpus") else {}
    return GpuRequest(cluster=cluster, submission=spec["submission"], labels=labels, on_head=on_head)
