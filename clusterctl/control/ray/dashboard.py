"""Serves Ray's dashboard on a loopback port of the laptop, for `clusterctl dashboard`.

Requests go through the SSH sessions of clusterctl's agent, so sshd need not forward ports. Ray's token is
added here and never reaches the browser. Every user of the laptop can reach the port, so all pages are
served below a random path that is valid only while the server runs. A cookie would not protect them, since
browsers send a cookie to every port of a host.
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
# The browser's own headers are forwarded, so that Ray still refuses what a browser may not do (submit a job).
_FORWARDED_HEADERS = re.compile(
    r"accept.*|content-type|if-.*|origin|range|sec-fetch-.*|user-agent", re.IGNORECASE
)
# Ray's cookie holds its token, so the browser must not see the cookie.
_REMOVED_HEADERS = re.compile(rb"\r\n(set-cookie|referrer-policy):[^\r]*", re.IGNORECASE)


class Dashboard(ThreadingHTTPServer):
    """A local HTTP server that relays a browser's requests to Ray's dashboard."""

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
        """Sends a raw HTTP request to Ray, through an idle SSH session if need be, and yields the reply."""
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
    """Handles one request of the browser: checks the secret path prefix, and relays the request to Ray."""

    server: Dashboard
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the browser has left
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, since every request's path contains the secret prefix."""

    def do_GET(self) -> None:
        """Relays one request to Ray's dashboard, if its path begins with the secret prefix."""
        prefix = self.server.prefix
        length = self.headers.get("Content-Length", "0")
        if not hmac.compare_digest(self.path[: len(prefix)].encode(), prefix.encode()):
            return self.send_error(403, explain="Open the whole address that `clusterctl dashboard` printed")
        if not length.isdecimal() or int(length) > MAX_BODY:
            return self.send_error(413)

        body = self.rfile.read(int(length))
        request = self._request(self.path[len(prefix) :], body)
        with contextlib.closing(self.server.exchange(request)) as pieces:
            try:
                self.wfile.write(_read_headers(pieces))
            except (Error, Refusal) as error:
                return self.send_error(502, explain=str(error))
            with contextlib.suppress(Error, Refusal):
                for piece in pieces:
                    self.wfile.write(piece)

    do_HEAD = do_POST = do_GET

    def _request(self, path: str, body: bytes) -> bytes:
        """Builds the raw HTTP request for Ray, with the allowed headers of the browser and Ray's token."""
        api = self.server.api
        address = urlsplit(api.address.url)
        lines = [f"{self.command} {address.path}/{path} HTTP/1.1", f"Host: {address.netloc}"]
        for name, text in self.headers.items():
            if _FORWARDED_HEADERS.fullmatch(name):
                on_one_line = " ".join(text.split())
                lines.append(f"{name}: {on_one_line}")
        if api.token:
            lines.append(f"Authorization: Bearer {api.token}")

        lines += [f"Content-Length: {len(body)}", "Connection: close", "", ""]
        return "\r\n".join(lines).encode("latin-1") + body


def _read_headers(pieces: Iterator[bytes]) -> bytes:
    """Reads Ray's reply at least to the end of its headers, and returns the bytes read.

    Headers that the browser must not see are removed.
    """
    reply = b""
    for piece in pieces:
        reply += piece
        head, end, body = reply.partition(b"\r\n\r\n")
        if end:
            return _REMOVED_HEADERS.sub(b"", head) + b"\r\nReferrer-Policy: no-referrer" + end + body
    raise Error("Ray's dashboard closed the connection without an answer")
