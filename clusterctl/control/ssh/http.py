"""Sends HTTP requests from the laptop, or from a host through its agent, which needs no port forwarding."""

from collections.abc import Iterator
from dataclasses import dataclass

from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import Refusal
from clusterctl.node.host import web


@dataclass(frozen=True)
class Address:
    """The base URL of an HTTP server, and the SSH host, if any, from which requests are sent to it."""

    url: str
    via: Host | None = None

    def request(
        self, method: str, path: str, headers: dict[str, str], data: bytes = b"", seconds: float = 60
    ) -> tuple[int, Iterator[bytes]]:
        """Sends an HTTP request, and returns the status code and an iterator over the reply's body.

        The body must be read before the next request is sent.
        """
        url = self.url + path
        request = self.via.remote(web.request, seconds + 15) if self.via else web.request

        def reply() -> Iterator[bytes]:
            try:
                yield from request(method=method, url=url, headers=headers, seconds=seconds, data=data)
            except Refusal as error:
                raise Error(str(error)) from None

        pieces = reply()
        return int(next(pieces)), pieces
