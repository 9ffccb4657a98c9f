"""Downloads from a server that breaks off, lies, or lacks the file."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from clusterctl.node import Refusal
from clusterctl.node.files import downloads

DATA = bytes(range(250)) * 4


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        self.send_response(404 if self.path == "/absent" else 206 if start else 200)
        self.send_header("Content-Length", len(DATA) - start)
        self.end_headers()
        self.wfile.write({"/breaks": DATA[start : start + 600], "/lies": DATA[::-1]}.get(self.path, DATA))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "STREAMS", 1)
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, digest = f"http://127.0.0.1:{server.server_port}", hashlib.sha256(DATA).hexdigest()

        def fetch(*names):
            files = [{"name": name, "url": f"{address}/{name}", "sha256": digest} for name in names]
            list(downloads.fetch(str(tmp_path), files, {}))

        server.fetch, server.starts = fetch, []
        yield server
        server.shutdown()


def test_a_broken_download_goes_on_and_a_whole_one_is_not_repeated(server, tmp_path):
    server.fetch("breaks")
    server.fetch("breaks")
    assert (tmp_path / "breaks").read_bytes() == DATA
    assert server.starts == [0, 599]


@pytest.mark.parametrize(("name", "cause"), [("lies", "checksum"), ("absent", "404")])
def test_a_bad_file_is_dropped_and_the_others_arrive(server, tmp_path, name, cause):
    with pytest.raises(Refusal, match=cause):
        server.fetch(name, "good")
    assert [path.name for path in tmp_path.iterdir()] == ["good"]
