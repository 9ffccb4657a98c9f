"""HTTP from this machine, or from a host through its agent, which needs no port forwarding."""

from collections.abc import Iterator
from dataclasses import dataclass

from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import Refusal
from clusterctl.node.host import web


@dataclass(frozen=True)
class Address:
    url: str
    via: Host | None = None

    def request(
        self, method: str, path: str, headers: dict[str, str], data: bytes = b"", seconds: float = 60
    ) -> tuple[int, Iterator[bytes]]:
        """Returns the status, and the body in pieces, which must be read before the next request."""
        url = self.url + path
        request = self.via.remote(web.request, seconds + 15) if self.via else web.request

        def reply() -> Iterator[bytes]:
            try:
                yield from request(method=method, url=url, headers=headers, seconds=seconds, data=data)
            except Refusal as error:
                raise Error(str(error)) from None

        pieces = reply()
        return int(next(pieces)), pieces
