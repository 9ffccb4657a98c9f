"""Polls a run until it ends, and retries if the connection to the cluster is lost."""

import time
from collections.abc import Callable

from clusterctl.control import console
from clusterctl.control.runs import runs
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.errors import Error

PATIENCE_SECONDS = 300  # following is given up after this long without an answer from the cluster
RETRY_SECONDS = 2


def follow(target: Target, run: Run, on_poll: Callable[[Run], object]) -> Run:
    """Polls a run until it ends, calls `on_poll` with the run after each poll, and returns the ended run.

    The last call of `on_poll` comes after the last write to the run's folder.
    """
    began = time.monotonic()
    failing_since = None
    while True:
        asked = time.monotonic()
        try:
            latest = runs.refresh(target, run)
            on_poll(latest)
            run = latest
            failing_since = None
        except runs.Gone:
            raise
        except Error as error:
            if failing_since is None:
                failing_since = asked
                console.warn(f"lost touch with the cluster, and trying again: {error}")
            if asked - failing_since > PATIENCE_SECONDS:
                raise Error(f"{error}\n{run.id} may still be running; see `clusterctl jobs`") from None

        if not run.live:
            return run
        now = time.monotonic()
        time.sleep(RETRY_SECONDS if failing_since else _poll_interval(now - began, now - asked))


def _poll_interval(followed_seconds: float, poll_seconds: float) -> float:
    """Returns the seconds to sleep before the next poll, from 0.05 to 10.

    Polls are frequent at first, so that the end of a short job is seen at once, and rarer if they are slow.
    """
    by_age = min(followed_seconds / 30, 1)
    by_cost = 2 * poll_seconds
    return min(10, max(0.05, by_age, by_cost))
