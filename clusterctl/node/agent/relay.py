"""Relays one HTTP request and its response unchanged, for a browser on the laptop."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from .. import Refusal, describe
from ..files.file_io import PIECE


def exchange(url: str, seconds: float, data: bytes) -> Iterator[bytes]:
    """Sends `data` to the server of `url`, and yields its answer until it closes the connection."""
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    default_port = 443 if secure else 80
    try:
        link = socket.create_connection((parts.hostname, parts.port or default_port), seconds)
        if secure:
            import ssl  # imported late, since a node's Python may lack it

            link = ssl.create_default_context().wrap_socket(link, server_hostname=parts.hostname)
        with link:
            link.sendall(data)
            yield from iter(lambda: link.recv(PIECE), b"")
    except OSError as error:
        raise Refusal(f"no answer from {parts.scheme}://{parts.netloc}: {describe(error)}") from error
