"""Carries any number of connections through one SSH session, from the laptop to a socket on a node.

sshd allows ten sessions on one login, and may forbid port forwarding. Both ends run a `Tunnel`.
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
from typing import IO

SOCKET = "socket"
SEEN = "seen"  # a file beside it, which is touched at each sign of life from the laptop
PING_SECONDS = 2
SILENT_SECONDS = 60  # after which either end gives the session up
OPEN, DATA, END, PING = range(4)
HEAD = struct.Struct("!BQI")  # of a frame: its kind, its connection's number, and the size of its data


class Tunnel:
    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self._read, self._write, self._writing = read, write, threading.Lock()
        self._links: dict[int, tuple[socket.socket, queue.SimpleQueue[bytes]]] = {}

    def send(self, kind: int, number: int = 0, data: bytes = b"") -> None:
        with self._writing, contextlib.suppress(OSError, ValueError):  # `run` notices a lost session
            self._write(HEAD.pack(kind, number, len(data)) + data)

    def carry(self, number: int, link: socket.socket, announce: bool = False) -> None:
        """Join `link` to the other end's connection of that number. With `announce`, it opens one."""
        self._links[number] = link, queue.SimpleQueue()
        if announce:
            self.send(OPEN, number)
        threading.Thread(target=self._outward, args=(number,), daemon=True).start()

    def run(self, handle: Callable[[int, int], object]) -> None:
        """Deliver data until the session ends. `handle` gets the kind and number of each OPEN and PING."""
        try:
            while len(head := self._read(HEAD.size)) == HEAD.size:
                kind, number, size = HEAD.unpack(head)
                data = self._read(size)
                if kind in (OPEN, PING):
                    handle(kind, number)
                elif found := self._links.get(number):
                    found[1].put(data)  # so that a slow reader holds up no other
        finally:
            for link, arrived in list(self._links.values()):
                _shut(link, socket.SHUT_RDWR)
                arrived.put(b"")

    def _outward(self, number: int) -> None:
        link, arrived = self._links[number]
        inward = threading.Thread(target=_inward, args=(link, arrived), daemon=True)
        inward.start()
        with contextlib.suppress(OSError):
            while data := link.recv(1 << 16):
                self.send(DATA, number, data)
        self.send(END, number)
        inward.join()
        del self._links[number]
        link.close()


def _inward(link: socket.socket, arrived: queue.SimpleQueue[bytes]) -> None:
    with contextlib.suppress(OSError):
        for data in iter(arrived.get, b""):
            link.sendall(data)
    _shut(link, socket.SHUT_WR)


def _shut(link: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(how)


def serve(incoming: IO[bytes], outgoing: IO[bytes], folder: str) -> None:
    """The node's end, which takes over the agent's session."""

    def write(data: bytes) -> None:
        outgoing.write(data)
        outgoing.flush()

    def handle(kind: int, number: int) -> None:
        if kind == PING:
            signal.alarm(SILENT_SECONDS)
            os.utime(Path(folder, SEEN))
            return tunnel.send(PING)
        try:
            link = socket.socket(socket.AF_UNIX)
            link.connect(str(Path(folder, SOCKET)))
        except OSError:
            return tunnel.send(END, number)
        tunnel.carry(number, link)

    signal.alarm(SILENT_SECONDS)  # which ends this process
    tunnel = Tunnel(incoming.read, write)
    with contextlib.suppress(FileNotFoundError):  # the server has ended
        tunnel.run(handle)
