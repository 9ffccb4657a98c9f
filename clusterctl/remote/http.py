"""HTTP from this machine, or from a host through its agent, which needs no port forwarding."""

from collections.abc import Iterator
from dataclasses import dataclass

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
        pieces = self._pieces(data, method=method, url=self.url + path, headers=headers, seconds=seconds)
        return int(next(pieces)), pieces

    def _pieces(self, data: bytes, seconds: float, **request: object) -> Iterator[bytes]:
        if self.via:
            yield from self.via.stream("web.request", data, seconds + 15, seconds=seconds, **request)  # type: ignore[arg-type]
            return
        try:
            yield from web.request(data=data, seconds=seconds, **request)  # type: ignore[arg-type]
        except Refusal as error:
            raise Error(str(error)) from None
