"""HTTP from this machine, or from a host through its agent, which needs no port forwarding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from clusterctl.errors import Error
from clusterctl.node import Refusal, web
from clusterctl.remote.host import Host


@dataclass(frozen=True)
class Address:
    url: str
    via: Host | None = None

    def request(
        self, method: str, path: str, headers: dict[str, str], data: bytes = b"", seconds: float = 60
    ) -> tuple[int, Iterator[bytes]]:
        """The status, and the body in pieces, which must be read before the next request."""
        pieces = self._pieces(
            {"method": method, "url": self.url + path, "headers": headers, "seconds": seconds}, data
        )
        return int(next(pieces)), pieces

    def _pieces(self, request: dict[str, Any], data: bytes) -> Iterator[bytes]:
        try:
            if self.via:
                yield from self.via.stream("web.request", data, request["seconds"] + 15, **request)
            else:
                yield from web.request(data=data, **request)
        except Refusal as error:
            raise Error(str(error)) from None
