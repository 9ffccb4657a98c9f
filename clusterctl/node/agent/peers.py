"""Transfers files directly from one node to another, over a TLS connection that lasts for one transfer.

The laptop gives both nodes a `key` over SSH: a new certificate with its private key. Each side of the
connection must present that certificate. The client sends a JSON line of byte ranges, and receives each range
as a length followed by the bytes.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import threading
from collections.abc import Generator, Iterator
from typing import IO, TYPE_CHECKING, TypedDict

from .. import Refusal, service
from ..files import copier, copy_source, endpoints
from ..files.copy_source import Range
from ..files.copy_target import FileRequest

if TYPE_CHECKING:
    import ssl

DIAL_SECONDS = 5
SILENT_SECONDS = 120  # how long the node that has the files may send nothing
BUSY_SECONDS = 1800  # for the other node to checksum a file, and for a listener to be called
_LENGTH = struct.Struct("!I")

_listeners: list[socket.socket] = []


class Key(TypedDict):
    """The TLS certificate and private key with which two nodes authenticate each other for one transfer."""

    certificate: str  # this and the next are PEM
    private: str


class PeerAddress(TypedDict):
    """The address at which a node serves files to other nodes."""

    ip: str
    port: int


def offer(path: str, names: list[str], key: Key, cluster: str, ip: str | None) -> PeerAddress:
    """Starts serving the named files below `path` to other nodes, and returns the address to connect to.

    The server runs until `withdraw` is called or the SSH session ends. It listens on `ip`, or else on the
    address of the cluster's running Ray.
    """
    address = ip
    if not address:
        state = service.state(cluster)
        if state["running"]:
            address = state["spec"].get("ip")
    if not address:
        raise Refusal("this node's address in the cluster is not known yet")
    context = _context(key, is_server=True)
    listener = socket.create_server((address, 0))
    listener.settimeout(BUSY_SECONDS)
    _listeners.append(listener)
    threading.Thread(target=_accept, args=(listener, context, path, set(names)), daemon=True).start()
    return PeerAddress(ip=address, port=listener.getsockname()[1])


def withdraw() -> None:
    """Stops all the file servers that `offer` has started."""
    while _listeners:
        with _listeners.pop() as listener, contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket, context: ssl.SSLContext, path: str, names: set[str]) -> None:
    """Accepts connections until the listener closes or times out, and serves each in its own thread."""
    with listener, contextlib.suppress(OSError):
        while True:
            link = listener.accept()[0]
            threading.Thread(target=_serve, args=(link, context, path, names), daemon=True).start()


def _serve(link: socket.socket, context: ssl.SSLContext, path: str, names: set[str]) -> None:
    """Answers one request for byte ranges. Sends nothing if a file was not offered or a range is too long."""
    link.settimeout(DIAL_SECONDS)
    with link, contextlib.suppress(OSError, ValueError), context.wrap_socket(
        link, server_side=True
    ) as secure:
        secure.settimeout(BUSY_SECONDS)
        with secure.makefile("rb") as request:
            ranges = json.loads(request.readline())
        if all(name in names and length <= copier.BATCH_BYTES for name, _, length in ranges):
            for data in copy_source.read(path, ranges):
                secure.sendall(_LENGTH.pack(len(data)) + data)


def pull(path: str, batches: list[list[FileRequest]], peer: PeerAddress, key: Key) -> Iterator[bytes]:
    """Copies files from another node's `offer` into `path`. Yields each batch's progress as JSON."""
    for progress in endpoints.CopyTarget(path).receive(_Peer(peer, key), batches):
        yield json.dumps(progress).encode()


class _Peer(endpoints.CopySource):
    """A copy source that reads byte ranges from another node over TLS."""

    def __init__(self, address: PeerAddress, key: Key) -> None:
        super().__init__("")
        self._address = (address["ip"], address["port"])
        self._context = _context(key, is_server=False)

    def read(self, batches: list[list[Range]]) -> Generator[bytes, None, None]:
        ranges = [byte_range for batch in batches for byte_range in batch]
        link = socket.create_connection(self._address, DIAL_SECONDS)
        with link, self._context.wrap_socket(link) as secure, secure.makefile("rb") as answer:
            secure.settimeout(SILENT_SECONDS)
            secure.sendall(json.dumps(ranges).encode() + b"\n")
            for _ in ranges:
                (length,) = _LENGTH.unpack(_read_exactly(answer, _LENGTH.size))
                yield _read_exactly(answer, length)


def _read_exactly(answer: IO[bytes], size: int) -> bytes:
    data = answer.read(size)
    if len(data) < size:
        raise Refusal("the other node closed the connection")
    return data


def _context(key: Key, is_server: bool) -> ssl.SSLContext:
    """Returns a TLS context that presents the key's certificate, and trusts no other certificate."""
    try:
        import ssl
    except ImportError:
        raise Refusal("this node's Python lacks the module ssl") from None

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.load_verify_locations(cadata=key["certificate"])
    with _pipe(key["certificate"]) as certificate, _pipe(key["private"]) as private:
        context.load_cert_chain(certificate, private)
    return context


@contextlib.contextmanager
def _pipe(text: str) -> Iterator[str]:
    """Yields a path from which `text` can be read once, since the ssl module loads keys only from paths."""
    readable, writable = os.pipe()
    with os.fdopen(readable, "rb"):
        with os.fdopen(writable, "w") as file:
            file.write(text)
        yield f"/dev/fd/{readable}"
