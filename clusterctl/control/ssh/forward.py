"""A port on this machine's loopback that leads to a socket on a node; see node/agent/tunnel.py."""

import contextlib
import itertools
import socket
import threading
from typing import Self

from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.agent import tunnel


class Forward:
    """It tells the node that this machine is there, and opens a lost session again."""

    def __init__(self, port: int) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        except (OSError, OverflowError) as error:
            cause = str(error).partition(" (while")[0]
            raise Error(f"cannot listen on port {port}: {cause}; give another --port") from None
        self._listener.settimeout(0.5)
        self.port: int = self._listener.getsockname()[1]
        self.connected = threading.Event()
        self._closed = threading.Event()
        self.problem = ""  # why the last session ended
        self._goal: tuple[Host, str] | None = None
        self._tunnel: tunnel.Tunnel | None = None

    def __enter__(self) -> Self:
        for work in (self._accept, self._connect, self._ping):
            threading.Thread(target=work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._listener.close()
        if self._goal:
            self._goal[0].close()

    def point(self, node: Host, folder: str) -> None:
        """Lead to the socket in that folder from now on."""
        earlier = self._goal
        self._goal = (Host(node.name, node.connection), folder)
        if earlier:
            earlier[0].close()

    def _accept(self) -> None:
        numbers = itertools.count(1)
        while not self._closed.is_set():
            try:
                link, _ = self._listener.accept()
            except OSError:  # no caller, or too many
                self._closed.wait(0.01)
                continue
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            through = self._tunnel
            if through:
                through.carry(next(numbers), link, announce=True)
            else:
                link.close()

    def _connect(self) -> None:
        while not self._closed.wait(tunnel.PING_SECONDS if self.problem else 0.1):
            if not self._goal:
                continue
            session, folder = self._goal
            try:
                with contextlib.closing(session):
                    self._tunnel = tunnel.Tunnel(*session.open_tunnel(folder))
                    self._tunnel.send(tunnel.PING)
                    self._tunnel.run(lambda *_: self.connected.set())
            except (Error, OSError, EOFError, ValueError) as error:
                self.problem = f"{session.name}: {str(error) or 'the session has ended'}"
            self._tunnel = None
            self.connected.clear()

    def _ping(self) -> None:
        while not self._closed.wait(tunnel.PING_SECONDS):
            through = self._tunnel
            if through:
                through.send(tunnel.PING)
