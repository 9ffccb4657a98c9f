"""Ray's dashboard on this machine's loopback.

Requests go through agent sessions, so sshd need not forward ports. The token is added here and never reaches
the browser. Every user of this machine can reach the port, so all is served below a random path, which ends
with the server. A cookie would not do, since browsers send it to every port of a host.
"""

import contextlib
import hmac
import queue
import re
import secrets
from collections.abc import Generator, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from clusterctl.control.ray.ray_api import RayApi
from clusterctl.control.ssh.host import Host
from clusterctl.errors import Error
from clusterctl.node import Refusal
from clusterctl.node.agent import relay

SESSIONS = 4  # of the ten that sshd allows on one login
SECONDS = 300  # of silence from Ray, whose profiles take a while
MAX_BODY = 1 << 20
# With the browser's own headers Ray goes on refusing what it refuses to browsers, such as a new job.
_PASSED = re.compile(r"accept.*|content-type|if-.*|origin|range|sec-fetch-.*|user-agent", re.IGNORECASE)
_DROPPED = re.compile(rb"\r\n(set-cookie|referrer-policy):[^\r]*", re.IGNORECASE)  # Ray's cookie is the token


class Dashboard(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, api: RayApi, port: int) -> None:
        self.api = api
        self.prefix = f"/{secrets.token_urlsafe(18)}/"
        via = api.address.via
        self._sessions = [Host(via.name, via.connection) for _ in range(SESSIONS)] if via else []
        self._idle: queue.LifoQueue[Host] = queue.LifoQueue()
        for session in self._sessions:
            self._idle.put(session)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise Error(f"cannot listen on port {port}: {error.strerror}; give another --port") from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}{self.prefix}"

    def server_close(self) -> None:
        super().server_close()
        for session in self._sessions:
            session.close()

    def exchange(self, request: bytes) -> Generator[bytes, None, None]:
        url = self.api.address.url
        if not self._sessions:
            yield from relay.exchange(url, SECONDS, request)
            return
        try:
            session = self._idle.get(timeout=SECONDS)
        except queue.Empty:
            raise Error("earlier requests have not been answered; close other tabs and try again") from None
        try:
            yield from session.remote(relay.exchange, SECONDS + 15)(url, SECONDS, request)
        finally:
            self._idle.put(session)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the browser has left
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Paths hold the random prefix, so none is logged."""

    def do_GET(self) -> None:
        prefix = self.server.prefix
        length = self.headers.get("Content-Length", "0")
        if not hmac.compare_digest(self.path[: len(prefix)].encode(), prefix.encode()):
            return self.send_error(403, explain="Open the whole address that `clusterctl dashboard` printed")
        if not length.isdecimal() or int(length) > MAX_BODY:
            return self.send_error(413)
        request = self._request(self.path[len(prefix) :], self.rfile.read(int(length)))
        with contextlib.closing(self.server.exchange(request)) as pieces:
            try:
                self.wfile.write(_head(pieces))
            except (Error, Refusal) as error:
                return self.send_error(502, explain=str(error))
            with contextlib.suppress(Error, Refusal):
                for piece in pieces:
                    self.wfile.write(piece)

    do_HEAD = do_POST = do_GET

    def _request(self, path: str, body: bytes) -> bytes:
        api = self.server.api
        address = urlsplit(api.address.url)
        lines = [f"{self.command} {address.path}/{path} HTTP/1.1", f"Host: {address.netloc}"]
        passed = [(name, text) for name, text in self.headers.items() if _PASSED.fullmatch(name)]
        lines += [f"{name}: {' '.join(text.split())}" for name, text in passed]
        lines += [f"Authorization: Bearer {api.token}"] if api.token else []
        lines += [f"Content-Length: {len(body)}", "Connection: close", "", ""]
        return "\r\n".join(lines).encode("latin-1") + body


def _head(pieces: Iterator[bytes]) -> bytes:
    """Read the reply through its headers, and remove those that the browser must not see."""
    reply = b""
    for piece in pieces:
        reply += piece
        head, end, body = reply.partition(b"\r\n\r\n")
        if end:
            return _DROPPED.sub(b"", head) + b"\r\nReferrer-Policy: no-referrer" + end + body
    raise Error("Ray's dashboard closed the connection without an answer")
