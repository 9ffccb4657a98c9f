"""Follows a run until it ends, through lost connections."""

import time
from collections.abc import Callable

from clusterctl.control import console
from clusterctl.control.runs import runs
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.errors import Error

PATIENCE_SECONDS = 300  # without any answer, after which we stop following


def follow(target: Target, run: Run, look: Callable[[Run], object]) -> Run:
    """Call `look` with each new status. Its last call comes after the run's last write."""
    began = time.monotonic()
    silent_since = None
    while True:
        asked = time.monotonic()
        try:
            latest = runs.refresh(target, run)
            look(latest)
            run = latest
            silent_since = None
        except runs.Gone:
            raise
        except Error as error:
            if silent_since is None:
                silent_since = asked
                console.warn(f"lost touch with the cluster, and trying again: {error}")
            if asked - silent_since > PATIENCE_SECONDS:
                raise Error(f"{error}\n{run.id} may still be running; see `clusterctl jobs`") from None
        if not run.live:
            return run
        now = time.monotonic()
        # Poll often at first, so that short jobs return at once, and less often when polls are slow.
        time.sleep(2 if silent_since else min(10, max(min((now - began) / 30, 1), 0.05, 2 * (now - asked))))
