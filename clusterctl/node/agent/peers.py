"""Passes files from node to node, for the length of one transfer.

The control side gives both nodes a `key` over SSH: a new certificate with its private key. Each side of the
TLS connection must show it. The client sends a line of ranges, and gets each as a length and the bytes.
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
from ..files import copier, copy_source
from ..files.copy_source import Range
from ..files.copy_target import Order

if TYPE_CHECKING:
    import ssl

DIAL_SECONDS = 5
SILENT_SECONDS = 120  # of the node that has the files
BUSY_SECONDS = 1800  # for the other node to checksum a file, and for a listener to be called
_LENGTH = struct.Struct("!I")

_listeners: list[socket.socket] = []


class Key(TypedDict):
    certificate: str  # this and the next are PEM
    private: str


class PeerAddress(TypedDict):
    ip: str
    port: int


def offer(path: str, names: list[str], key: Key, cluster: str, ip: str | None) -> PeerAddress:
    """Serves these files below `path`, until `withdraw` or the end of the session.

    It listens on `ip`, or else on the address of the cluster's running Ray.
    """
    state = {} if ip else service.state(cluster)
    address = ip or (state["spec"].get("ip") if state["running"] else None)
    if not address:
        raise Refusal("its address in the cluster is not known yet")
    context = _context(key, is_server=True)
    listener = socket.create_server((address, 0))
    listener.settimeout(BUSY_SECONDS)
    _listeners.append(listener)
    threading.Thread(target=_accept, args=(listener, context, path, set(names)), daemon=True).start()
    return PeerAddress(ip=address, port=listener.getsockname()[1])


def withdraw() -> None:
    while _listeners:
        with _listeners.pop() as listener, contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket, context: ssl.SSLContext, path: str, names: set[str]) -> None:
    with listener, contextlib.suppress(OSError):
        while True:
            link = listener.accept()[0]
            threading.Thread(target=_serve, args=(link, context, path, names), daemon=True).start()


def _serve(link: socket.socket, context: ssl.SSLContext, path: str, names: set[str]) -> None:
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


def pull(path: str, batches: list[list[Order]], peer: PeerAddress, key: Key) -> Iterator[bytes]:
    """Gets the pieces from another node's `offer`. Yields what `Target.receive` does, as JSON."""
    for progress in copier.CopyTarget(path).receive(_Peer(peer, key), batches):
        yield json.dumps(progress).encode()


class _Peer(copier.CopySource):
    def __init__(self, address: PeerAddress, key: Key) -> None:
        super().__init__("")
        self._address = (address["ip"], address["port"])
        self._context = _context(key, is_server=False)

    def read(self, batches: list[list[Range]]) -> Generator[bytes, None, None]:
        ranges = [one for batch in batches for one in batch]
        link = socket.create_connection(self._address, DIAL_SECONDS)
        with link, self._context.wrap_socket(link) as secure, secure.makefile("rb") as answer:
            secure.settimeout(SILENT_SECONDS)
            secure.sendall(json.dumps(ranges).encode() + b"\n")
            for _ in ranges:
                yield _take(answer, _LENGTH.unpack(_take(answer, _LENGTH.size))[0])


def _take(answer: IO[bytes], size: int) -> bytes:
    data = answer.read(size)
    if len(data) < size:
        raise Refusal("the other node closed the connection")
    return data


def _context(key: Key, is_server: bool) -> ssl.SSLContext:
    """Trusts the key's certificate and no other."""
    try:
        import ssl
    except ImportError:
        raise Refusal("its Python lacks the module ssl") from None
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
    """Yields a path from which `text` can be read once, since ssl takes a key only by its path."""
    readable, writable = os.pipe()
    with os.fdopen(readable, "rb"):
        with os.fdopen(writable, "w") as file:
            file.write(text)
        yield f"/dev/fd/{readable}"
