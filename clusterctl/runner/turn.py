"""A run's place in the queue, from its first wait to its end."""

import time

from clusterctl.runfolder import protocol
from clusterctl.runfolder.spec import RunSpec
from clusterctl.runner.folder import RunFolder
from clusterctl.runner.queue import Amounts, Ticket


class Turn:
    """Holds the job's resources from a `wait` that succeeds until the runner ends."""

    def __init__(self, spec: RunSpec, folder: RunFolder) -> None:
        self._folder = folder
        self._ticket = (
            Ticket(spec["id"], folder.state["queued"], spec["bundles"]) if spec["bundles"] else None
        )
        self.variables: dict[str, str] = {}  # for the engine

    def wait(self, seconds: float = float("inf")) -> str | None:
        """Returns None once the job may start or is asked to stop; after `seconds`, what it waits for."""
        folder, deadline = self._folder, time.monotonic() + seconds
        while self._ticket and not folder.stop_asked() and (obstacle := self._ticket.obstacle()):
            if folder.state["message"] != obstacle:
                folder.record(status=protocol.QUEUED, message=obstacle)
            if time.monotonic() > deadline:
                return obstacle
            time.sleep(0.5)
        return None

    def give_back(self, bundles: list[Amounts] | None = None) -> None:
        """Give up what the job holds, and go to the front of the queue, for `bundles` if they are given."""
        if self._ticket:
            self._ticket.requeue(bundles)


def await_turn(order: RunSpec, folder: RunFolder) -> Turn:
    turn = Turn(order, folder)
    turn.wait()
    return turn
