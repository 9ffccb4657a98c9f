"""Follows a run of `clusterctl serve`, and keeps a local port forwarded to its model server."""

from collections.abc import Callable
from dataclasses import dataclass, field

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.runs import stopping
from clusterctl.control.runs.follow import follow
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import read_json
from clusterctl.control.runs.target import Target
from clusterctl.control.runs.waiting import Queue, ending, follow_until
from clusterctl.control.ssh.forward import Forward
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.agent import tunnel

STOP_SECONDS = 60


@dataclass
class Server:
    """A model that is being served on the cluster, and that this machine reaches at `url`."""

    run: Run
    model: str  # the model's name in requests
    key: str = field(repr=False)
    _target: Target = field(repr=False)
    _forward: Forward = field(repr=False)
    _login: Callable[[str], Host] = field(repr=False)  # logs in to a node, given its name
    _folder: str = ""  # the folder of the server's socket on its node
    _queue: Queue = field(default_factory=Queue, repr=False)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._forward.port}/v1"

    def await_ready(self) -> None:
        """Waits until the server has loaded the model, and the local port is connected to the server."""
        follow_until(self._target, self.run, self._on_poll)
        if not self._forward.connected.wait(tunnel.SILENT_SECONDS):
            raise Error(f"cannot reach the server of {self.run.id}: {self._forward.problem}")

    def wait(self) -> Run:
        """Waits for the run to end. If the head restarts, the local port is forwarded to the new server."""
        return follow(self._target, self.run, self._on_poll)

    def stop(self) -> None:
        """Stops the server's run, if it has not ended."""
        if self.run.live:
            self.run = stopping.stop(self._target, self.run, STOP_SECONDS)
            console.say(f"{self.run.id} is {self.run.status}")

    def ending(self) -> str:
        """Describes how the server's run has ended, with the first error in its log if it has failed."""
        return ending(self._target, self.run)

    def _on_poll(self, run: Run) -> bool:
        """Forwards the local port to the node on which the server now runs. True if the server is ready."""
        self.run = run
        self._queue.show(run)
        if run.status != protocol.RUNNING:
            return False
        server = read_json(self._target.store, f"{run.id}/{protocol.SERVER}")
        if not server:
            return False

        if server["folder"] != self._folder:
            for node in self._target.live_api.nodes():
                if node.id == server["node"]:
                    self._forward.point(self._login(node.name), server["folder"])
                    self._folder = server["folder"]
                    console.say(f"Loading {self.model} on {node.name}")
        return bool(server["ready"] and server["folder"] == self._folder)
