"""Makes HTTP requests with no proxy and no redirect, so that a token goes only to the address given."""

from __future__ import annotations

import http.client
from collections.abc import Iterator
from urllib.parse import urlsplit

from .. import Refusal, describe
from ..files.file_io import PIECE


def request(
    method: str, url: str, headers: dict[str, str], seconds: float, data: bytes = b""
) -> Iterator[bytes]:
    """Sends one HTTP request from this node. Yields the status code as digits, then the body in pieces."""
    parts = urlsplit(url)
    connection_class = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = connection_class(parts.netloc, timeout=seconds)
    target = parts.path + (f"?{parts.query}" if parts.query else "")
    try:
        connection.request(method, target, data or None, headers)
        response = connection.getresponse()
        yield str(response.status).encode()
        yield from iter(lambda: response.read(PIECE), b"")
    except (OSError, http.client.HTTPException) as error:
        raise Refusal(f"no answer from {parts.scheme}://{parts.netloc}: {describe(error).strip()}") from error
    finally:
        connection.close()
