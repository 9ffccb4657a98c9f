"""Forwards a loopback port of the laptop to a socket on a node. The node's end is node/agent/tunnel.py."""

import contextlib
import itertools
import socket
import threading
from typing import Self

from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node.agent import tunnel


class Forward:
    """Forwards a local port to a socket on a node, through an SSH session.

    It pings the node to show that the laptop is still connected, and reopens a session that was lost.
    """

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
        self._destination: tuple[Host, str] | None = None
        self._tunnel: tunnel.Tunnel | None = None

    def __enter__(self) -> Self:
        for work in (self._accept, self._connect, self._ping):
            threading.Thread(target=work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._listener.close()
        if self._destination:
            self._destination[0].close()

    def point(self, node: Host, folder: str) -> None:
        """Forwards new connections to the socket in `folder` on `node`, and closes any earlier session."""
        earlier = self._destination
        self._destination = (Host(node.name, node.connection), folder)
        if earlier:
            earlier[0].close()

    def _accept(self) -> None:
        """Accepts local connections and passes each into the tunnel, or closes it if no tunnel is open."""
        numbers = itertools.count(1)
        while not self._closed.is_set():
            try:
                link, _ = self._listener.accept()
            except OSError:  # the wait timed out, or too many files are open
                self._closed.wait(0.01)
                continue
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            current = self._tunnel
            if current:
                current.carry(next(numbers), link, announce=True)
            else:
                link.close()

    def _connect(self) -> None:
        """Keeps a tunnel to the node open until the forward is closed, and reconnects after a failure."""
        while not self._closed.wait(tunnel.PING_SECONDS if self.problem else 0.1):
            if not self._destination:
                continue
            session, folder = self._destination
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
        """Pings the node at regular intervals, to show that the laptop is still connected."""
        while not self._closed.wait(tunnel.PING_SECONDS):
            current = self._tunnel
            if current:
                current.send(tunnel.PING)
