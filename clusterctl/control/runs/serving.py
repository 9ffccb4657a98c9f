"""Follows the run of `serve`, and keeps the laptop's port pointed at its server."""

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
    run: Run
    model: str  # its name in requests
    key: str = field(repr=False)
    _target: Target = field(repr=False)
    _forward: Forward = field(repr=False)
    _login: Callable[[str], Host] = field(repr=False)  # to a node, by its name
    _folder: str = ""  # of its socket
    _queue: Queue = field(default_factory=Queue, repr=False)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._forward.port}/v1"

    def await_ready(self) -> None:
        follow_until(self._target, self.run, self._look)
        if not self._forward.connected.wait(tunnel.SILENT_SECONDS):
            raise Error(f"cannot reach the server of {self.run.id}: {self._forward.problem}")

    def wait(self) -> Run:
        """Returns when the run has ended. After a restart of the head, it finds the new server."""
        return follow(self._target, self.run, self._look)

    def stop(self) -> None:
        if self.run.live:
            self.run = stopping.stop(self._target, self.run, STOP_SECONDS)
            console.say(f"{self.run.id} is {self.run.status}")

    def ending(self) -> str:
        return ending(self._target, self.run)

    def _look(self, run: Run) -> bool:
        """Returns whether the server answers."""
        self.run = run
        self._queue.show(run)
        running = run.status == protocol.RUNNING
        place = read_json(self._target.store, f"{run.id}/{protocol.SERVER}") if running else {}
        if place and place["folder"] != self._folder:
            for node in self._target.live_api.nodes():
                if node.id == place["node"]:
                    self._forward.point(self._login(node.name), place["folder"])
                    self._folder = place["folder"]
                    console.say(f"Loading {self.model} on {node.name}")
        return bool(place and place["ready"] and place["folder"] == self._folder)
