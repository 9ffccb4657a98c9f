"""Carries any number of connections through one SSH session, from the laptop to a socket or port on a node.

A tunnel is needed because sshd allows only ten sessions on one login, and may forbid port forwarding.
Both ends run a `Tunnel`.
"""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import socket
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

SOCKET = "socket"
SEEN = "seen"  # a file beside the socket, which is touched at each ping from the laptop
PING_SECONDS = 2
SILENT_SECONDS = 60  # either end closes the session after this long without a ping
OPEN, DATA, END, PING, DELIVERED = range(5)
WINDOW = 32  # frames of a connection that may be undelivered, so that a slow reader slows its writer
HEAD = struct.Struct("!BQI")  # of a frame: its kind, its connection's number, and the size of its data


class _Link(NamedTuple):
    """One tunnelled connection: its local socket, the data that has arrived for it, and its send window."""

    socket: socket.socket
    arrived: queue.SimpleQueue[bytes]
    window: threading.Semaphore


class Tunnel:
    """One end of a tunnel, which multiplexes numbered connections over a single pair of byte streams."""

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self._read = read
        self._write = write
        self._writing = threading.Lock()
        self._links: dict[int, _Link] = {}
        self._ended = False

    def send(self, kind: int, number: int = 0, data: bytes = b"") -> None:
        """Sends one frame to the other end of the tunnel, for the connection with this `number`."""
        with self._writing, contextlib.suppress(OSError, ValueError):  # `run` notices a lost session
            self._write(HEAD.pack(kind, number, len(data)) + data)

    def carry(self, number: int, link: socket.socket, announce: bool = False, port: int = 0) -> None:
        """Starts forwarding between the local socket `link` and the other end's connection `number`.

        With `announce`, the other end is told to open that connection: to `port` on its loopback interface,
        or to its Unix socket if no port is given.
        """
        self._links[number] = _Link(link, queue.SimpleQueue(), threading.Semaphore(WINDOW))
        if announce:
            self.send(OPEN, number, b"%d" % port)
        threading.Thread(target=self._outward, args=(number,), daemon=True).start()

    def run(self, handle: Callable[[int, int, bytes], object]) -> None:
        """Delivers incoming frames to their connections until the session ends.

        `handle` is called with each frame that belongs to no open connection.
        """
        try:
            while len(head := self._read(HEAD.size)) == HEAD.size:
                kind, number, size = HEAD.unpack(head)
                data = self._read(size)
                found = self._links.get(number)
                if not found:
                    handle(kind, number, data)
                elif kind == DELIVERED:
                    found.window.release()
                else:
                    found.arrived.put(data)  # so that a slow reader does not block other connections
        finally:
            self._ended = True
            for link, arrived, window in list(self._links.values()):
                _shut(link, socket.SHUT_RDWR)
                arrived.put(b"")
                window.release()

    def _outward(self, number: int) -> None:
        """Sends what a local socket receives through the tunnel. Closes it once both directions end."""
        link, _, window = self._links[number]
        inward = threading.Thread(target=self._inward, args=(number,), daemon=True)
        inward.start()
        with contextlib.suppress(OSError):
            while True:
                window.acquire()
                if self._ended:
                    break
                data = link.recv(1 << 16)
                if not data:
                    break
                self.send(DATA, number, data)

        self.send(END, number)
        inward.join()
        del self._links[number]
        link.close()

    def _inward(self, number: int) -> None:
        """Writes the data that arrives for a connection to its local socket, and acknowledges each frame."""
        link, arrived, _ = self._links[number]
        for data in iter(arrived.get, b""):
            with contextlib.suppress(OSError):  # the local peer has disconnected
                link.sendall(data)
            self.send(DELIVERED, number)
        _shut(link, socket.SHUT_WR)


def _shut(link: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(how)


def _connect(folder: str, port: int) -> socket.socket:
    """Connects to `port` on localhost, or to the Unix socket in `folder` if the port is 0."""
    if port:
        link = socket.create_connection(("localhost", port), PING_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.settimeout(None)
    else:
        link = socket.socket(socket.AF_UNIX)
        link.connect(str(Path(folder, SOCKET)))
    return link


def serve(incoming: IO[bytes], outgoing: IO[bytes], folder: str) -> None:
    """Runs the node's end of a tunnel on the agent's SSH session. The process exits if the pings stop."""

    def write(data: bytes) -> None:
        outgoing.write(data)
        outgoing.flush()

    def handle(kind: int, number: int, data: bytes) -> None:
        if kind == PING:
            signal.alarm(SILENT_SECONDS)
            os.utime(Path(folder, SEEN))
            tunnel.send(PING)
        elif kind == DATA:  # for a connection that was refused
            tunnel.send(DELIVERED, number)
        elif kind == OPEN:
            try:
                tunnel.carry(number, _connect(folder, int(data)))
            except OSError:
                tunnel.send(END, number)

    signal.alarm(SILENT_SECONDS)  # the alarm ends this process unless a ping postpones it
    tunnel = Tunnel(incoming.read, write)
    with contextlib.suppress(FileNotFoundError):  # the server has ended
        tunnel.run(handle)
