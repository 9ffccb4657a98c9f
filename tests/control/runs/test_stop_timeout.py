"""When `stop` hurries a run and when it kills it, by the signs of progress that a runner gives."""

from types import SimpleNamespace

import pytest

from clusterctl.control.runs import stopping
from clusterctl.node.runs.run_state import NOW


@pytest.mark.parametrize(
    ("seconds", "last_sign", "hurried", "killed"),
    [
        (0, 500, None, 0),
        (10, None, None, 10),
        (100, 500, 100, 600),
        (900, 1, 900, 1800),
        (2, 500, 2, 500 + stopping.SIGN_SECONDS),
    ],
)
def test_a_trainer_is_hurried_at_the_time_out_and_killed_only_without_progress(
    monkeypatch, seconds, last_sign, hurried, killed
):
    clock, requests = SimpleNamespace(now=0), []
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=lambda: clock.now))
    store = SimpleNamespace(
        read=lambda _: [b"%d" % min(clock.now, last_sign)] if last_sign else [],
        remote=lambda _: lambda *request: requests.append((clock.now, *request)),
    )
    timeout = stopping.StopTimeout(store, "run", 3, seconds, asked=0)
    while not timeout.has_passed():
        clock.now += 1
    assert clock.now == killed
    assert requests == ([(hurried, "run", 3, NOW)] if hurried else [])
