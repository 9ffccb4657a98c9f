import base64
import contextlib
import json
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from clusterctl.common.config.reward import Reward
from clusterctl.errors import BadInput, Error
from clusterctl.rewards import load_scorer, service, service_client, service_urls
from clusterctl.rewards.base import Completion

BATCH = (["first", "second"], ["a", "bb"], ["1", None])


class Handler(BaseHTTPRequestHandler):
    """Follows the server's script, then its rule, and else rewards a response by its length."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers["Authorization"], body))
        lengths = json.dumps({"rewards": [len(response) for response in body["responses"]]})
        self.server.requests.append((time.monotonic(), self.path, self.headers))
        reply = self.server.script.pop(0) if self.server.script else self.server.rule(body["responses"])
        status, text, *headers = reply or (200, lengths)
        if status == "drop":
            return
        self.send_response(200 if status == "drip" else status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while status == "drip":
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(text.encode())

    def do_CONNECT(self):
        self.server.requests.append((time.monotonic(), self.path, self.headers))
        self.send_error(407)

    def date_time_string(self, timestamp=None):
        return "Mon, 01 Jan 2001 00:00:00 GMT"  # its clock is wrong

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(service, "FIRST_PAUSE", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.script, made.seen, made.place = [], [], f"127.0.0.1:{made.server_port}"
        made.requests = []
        made.rule = lambda responses: None
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


def score(place, batch=BATCH, **keys):
    return [one.total for one in grade(f"http://ada:hunter2@{place}/score?key=sesame", batch, **keys)]


def grade(url, batch=BATCH, **keys):
    return load_scorer(Reward(url=url, **keys)).grade([*map(Completion, *batch)])


def batch_of(count, bad=()):
    responses = ["bad" if number in bad else "x" * number for number in range(count)]
    return [f"prompt {number}" for number in range(count)], responses, [None] * count


def test_sends_the_samples_and_the_login(server):
    assert score(server.place) == [1.0, 2.0]
    body = {"prompts": BATCH[0], "responses": BATCH[1], "answers": BATCH[2]}
    assert server.seen == [("Basic " + base64.b64encode(b"ada:hunter2").decode(), body)]


def test_sends_a_token_from_the_environment(server, monkeypatch):
    monkeypatch.setenv(service_client.TOKEN, "sesame")
    grade(f"http://{server.place}")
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
        (("drip", ""), 4, "did not answer within 0.5 s, on try 2 of 2"),
        ((500, "no /score?key=sesame for hunter2"), 4, "status 500: 'no /score?*** for ***'"),
        ((401, "who?"), 1, "status 401: 'who?'; check reward.url"),
        ((200, "<html>"), 3, "answered '<html>'; it must answer"),
        ((200, '{"rewards": [1]}'), 4, "a number for each of the 2 samples"),
        (
            (200, '{"rewards": [1, NaN]}'),
            1,
            "returned 'NaN'; a reward is one finite number\n  prompt: 'second'",
        ),
        (
            (200, '{"rewards": ["1", 1]}'),
            1,
            "returned '\"1\"'; a reward is one finite number\n  prompt: 'first'",
        ),
    ],
)
def test_a_failure_is_named_without_credentials(server, capsys, reply, tries, expected):
    server.rule = lambda _: reply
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


@pytest.mark.parametrize(
    ("status", "value"),
    [
        (429, "1"),
        (503, "1"),
        (429, "Mon, 01 Jan 2001 00:00:01 GMT"),
        (503, "Mon Jan  1 00:00:01 2001"),
    ],
)
@pytest.mark.long
def test_retry_after_is_honoured_with_signs_of_life(server, monkeypatch, status, value):
    signs = []
    monkeypatch.setattr(service, "TICK", 0.05)
    monkeypatch.setattr(service, "progress", lambda: signs.append(1))
    server.script = [(status, "", ("Retry-After", value))]
    assert score(server.place, retries=1) == [1.0, 2.0]
    first, second = (request[0] for request in server.requests)
    assert second - first >= 1 and len(signs) > 4


@pytest.mark.parametrize("value", ["", "soon", "-5", "nan", "0", "Mon, 01 Jan 99999 00:00:00 GMT"])
def test_a_retry_after_that_means_nothing_gets_the_usual_pause(server, capsys, value):
    server.script = [(429, "", ("Retry-After", value))]
    assert score(server.place) == [1.0, 2.0]
    assert "trying again in 0.01 s" in capsys.readouterr().out


def test_retry_after_holds_back_the_next_batch_too(server):
    server.script = [(429, "", ("Retry-After", "0.5"))]
    score(server.place, batch_of(33), retries=0, on_error=0)
    first, second = (request[0] for request in server.requests)
    assert second - first >= 0.5


@pytest.mark.parametrize("value", ["601", "inf", "Tue, 02 Jan 2001 00:00:00 GMT"])
def test_too_long_a_wait_is_refused_at_once(server, value):
    server.script = [(429, "", ("Retry-After", value))]
    with pytest.raises(Error, match=r"Retry-After asks for a wait of .* the longest wait is 600 s"):
        score(server.place)
    assert len(server.seen) == 1


def test_the_waits_of_all_batches_share_one_bound(server, monkeypatch):
    monkeypatch.setattr(service, "LONGEST_WAIT", 0.5)
    server.rule = lambda _: (503, "", ("Retry-After", "0.2"))
    assert score(server.place, batch_of(320), on_error=-1) == [-1] * 320
    assert len(server.seen) <= 10 + 2


FAULTS = [(400, "no"), (403, "no"), (422, "no"), (500, "no"), (502, ""), ("drop", ""), (200, '{"error": 1}')]


@pytest.mark.parametrize("fault", [*FAULTS, (200, '{"rewards": []}')])
@pytest.mark.parametrize("bad", [{0}, {13}, {0, 31}, {3, 16, 17, 40}])
def test_only_the_bad_sample_fails(server, fault, bad):
    server.rule = lambda responses: fault if "bad" in responses else None
    grades = grade(f"http://{server.place}", batch_of(64, bad), on_error=-1, retries=1)
    assert [one.total for one in grades] == [-1 if number in bad else number for number in range(64)]
    assert all(f"The one sample sent:\n  prompt: 'prompt {number}'" in grades[number].error for number in bad)
    assert len(server.seen) <= 3 + 19 * len(bad)


def test_the_bad_sample_is_named_when_it_ends_the_run(server):
    server.rule = lambda responses: (500, "no") if "bad" in responses else None
    with pytest.raises(Error, match=r"status 500: 'no'.*\n  prompt: 'prompt 13'"):
        score(server.place, batch_of(32, {13}))


def test_a_whole_batch_of_bad_samples_does_not_pass_for_a_service_that_is_down(server):
    server.rule = lambda responses: (500, "no") if "bad" in responses else None
    bad = {*range(32, 64), 70}
    totals = score(server.place, batch_of(96, bad), on_error=-1, retries=0)
    assert totals == [-1 if number in bad else number for number in range(96)]


def test_a_batch_that_is_too_large_is_scored_in_parts(server):
    server.rule = lambda responses: (413, "") if len(responses) > 8 else None
    assert score(server.place, batch_of(32)) == list(range(32))


def test_a_passing_fault_is_not_blamed_on_a_sample(server):
    server.script = [(400, ""), None, (500, "")]  # the batch, the check of the service, the first half
    assert score(server.place) == [1.0, 2.0]


@pytest.mark.parametrize("fault", [*FAULTS, (401, ""), (429, ""), (503, "")])
def test_a_service_that_fails_everything_gets_at_most_three_more_requests(server, fault):
    server.rule = lambda _: fault
    assert score(server.place, batch_of(128), on_error=-1, retries=1) == [-1] * 128
    assert len(server.seen) <= 4 * 2 + 3


def test_a_service_that_goes_down_during_the_search_ends_it(server):
    server.script = [(400, ""), None]
    server.rule = lambda _: (500, "")
    assert score(server.place, batch_of(32), on_error=-1) == [-1] * 32
    assert len(server.seen) == 5


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/score/?key=sesame", "http://{place}, with a / added to the path"),
        ("https://{place}/score", "https://{place}, with the same path"),
        ("http://bob:private@{place}/private?sign=private#private", "http://{place}, with another path"),
        ("http://[private", "no valid address"),
        ("", "no valid address"),
    ],
)
def test_a_redirect_is_named_without_its_secrets(server, location, expected):
    location = location.format(place=server.place)
    server.script = [(307, f"Go to {location}", ("Location", location))]
    with pytest.raises(Error) as caught:
        score(server.place)
    said = str(caught.value)
    assert f"status 307, a redirect to {expected.format(place=server.place)}" in said
    assert not any(word in said for word in ("credentials", "private", "sesame", "hunter2"))
    assert len(server.seen) == 1


def test_the_proxy_is_used_with_its_login_and_netrc_is_not(server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login eve password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://bob:private@{server.place}")
    monkeypatch.setenv(service_client.TOKEN, "sesame")
    assert [one.total for one in grade("http://scorer.invalid/score")] == [1.0, 2.0]
    [(_, path, headers)] = server.requests
    assert (path, headers["Authorization"]) == ("http://scorer.invalid/score", "Bearer sesame")
    assert headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"bob:private").decode()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_refuses_is_named_without_its_login(server, monkeypatch, scheme):
    monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"bob:private@{server.place}")
    server.script = [(407, "private is wrong")]
    with pytest.raises(Error, match=rf"through the proxy {server.place}\).* 407.* to no_proxy") as caught:
        grade(f"{scheme}://scorer.invalid/score")
    assert "private" not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("localhost:5000", "", True),
        ("127.0.0.2", "", True),
        ("[::1]:5000", "", True),
        ("scorer.invalid", "", False),
        ("scorer.invalid", "*", True),
        ("ada:pw@scorer.invalid:5000", "localhost, .invalid", True),
        ("scorer.invalid:5000", "scorer.invalid:5001", False),
        ("192.0.2.7:5000", "localhost,127.0.0.1,192.0.2.7", True),
        ("192.0.2.7:5000", "localhost,192.0.2.0/24", True),
        ("192.0.2.7:5000", "192.0.2.8", False),
    ],
)
def test_no_proxy_and_loopback_are_direct(monkeypatch, host, no_proxy, is_direct):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (service_urls.proxy_for(urlsplit(f"http://{host}/score")) is None) == is_direct


@pytest.mark.parametrize(
    "proxy", ["socks5://bob:private@proxy.invalid", "http://bob:private@proxy.invalid:x"]
)
def test_a_proxy_that_cannot_be_used_is_refused(monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy)
    with pytest.raises(BadInput, match="http_proxy is not the address of an HTTP proxy") as caught:
        grade("http://scorer.invalid/score")
    assert "private" not in str(caught.value)


def test_null_is_no_verdict(server):
    server.script = [(200, '{"rewards": [null, 1]}')]
    assert score(server.place) == [None, 1]
