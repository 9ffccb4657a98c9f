import base64
import contextlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from clusterctl.config.ppo import Reward
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import load_scorer, service

BATCH = (["first", "second"], ["a", "bb"], ["1", None])


class Handler(BaseHTTPRequestHandler):
    """Follows the server's script, and after that rewards a response by its length."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers["Authorization"], body))
        lengths = json.dumps({"rewards": [len(response) for response in body["responses"]]})
        status, text = self.server.script.pop(0) if self.server.script else (200, lengths)
        if status == "drop":
            return
        self.send_response(200 if status == "drip" else status)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while status == "drip":
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(service, "FIRST_PAUSE", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.script, made.seen, made.place = [], [], f"127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


def score(place, batch=BATCH, **keys):
    return load_scorer(Reward(url=f"http://ada:hunter2@{place}/score?key=sesame", **keys)).score(*batch)


def test_sends_the_samples_and_the_login(server):
    assert score(server.place) == [1.0, 2.0]
    body = {"prompts": BATCH[0], "responses": BATCH[1], "answers": BATCH[2]}
    assert server.seen == [("Basic " + base64.b64encode(b"ada:hunter2").decode(), body)]


def test_sends_a_token_from_the_environment(server, monkeypatch):
    monkeypatch.setenv(service.TOKEN, "sesame")
    load_scorer(Reward(url=f"http://{server.place}")).score(*BATCH)
    assert server.seen[0][0] == "Bearer sesame"


def test_rewards_keep_their_order_across_requests(server):
    server.script = [(503, "")]
    batch = ([""] * 100, ["x" * n for n in range(100)], [None] * 100)
    assert score(server.place, batch, workers=3) == list(range(100))


def test_passing_faults_are_retried_with_a_warning(server, capsys):
    server.script = [(503, "busy"), (429, ""), ("drop", "")]
    assert score(server.place, retries=3) == [1.0, 2.0]
    assert capsys.readouterr().out.count("warning: the reward service at") == 3


@pytest.mark.parametrize(
    ("reply", "tries", "expected"),
    [
        (("drip", ""), 2, "did not answer within 0.5 s, on try 2 of 2"),
        ((500, "no /score?key=sesame for hunter2"), 2, "status 500: 'no /score?*** for ***'"),
        ((401, "who?"), 1, "status 401: 'who?'; check reward.url"),
        ((200, "<html>"), 1, "answered '<html>'; it must answer"),
        ((200, '{"rewards": [1]}'), 1, "a number for each of the 2 samples"),
        (
            (200, '{"rewards": [1, NaN]}'),
            1,
            "returned 'NaN'; a reward is one finite number\n  prompt: 'second'",
        ),
        (
            (200, '{"rewards": [null, 1]}'),
            1,
            "returned 'null'; a reward is one finite number\n  prompt: 'first'",
        ),
    ],
)
def test_a_failure_is_named_without_credentials(server, capsys, reply, tries, expected):
    server.script = [reply] * 2
    with pytest.raises(Error) as caught:
        score(server.place, retries=1, timeout=0.5 if reply[0] == "drip" else 60)
    assert expected in str(caught.value)
    assert len(server.seen) == tries
    said = str(caught.value) + capsys.readouterr().out
    assert server.place in said and "hunter2" not in said and "sesame" not in said


def test_a_service_that_is_down_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(Error, match=f"the reward service at {place} cannot be reached"):
            score(place, retries=0)


@pytest.mark.parametrize("place", ["", "scorer:port", "[::1"])
def test_a_url_without_a_host_is_refused(place):
    with pytest.raises(BadInput, match="has no valid host and port"):
        score(place)
