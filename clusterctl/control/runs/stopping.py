"""The time-out of `stop`. At it, a trainer abandons its step and saves; any other run is killed."""

import time

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.runs.store import Store
from clusterctl.node.runs import run_state

LOOK_SECONDS = 0.5
FIRST_SIGN_SECONDS = 3  # for the runner to see the request, and to answer it
SIGN_SECONDS = 60  # the least wait for another sign, since the runner has to sample all nodes for one


class StopTimeout:
    """Reads the signs of progress that runner/stalls/save_watch.py gives. A time-out of 0 waits for none."""

    def __init__(self, store: Store, run_id: str, attempt: int, seconds: float, asked: float) -> None:
        """`asked` is when the run was asked to stop, by `time.monotonic`."""
        self._store = store
        self._run_id = run_id
        self._attempt = attempt
        self._seconds = seconds
        self._asked = asked
        self._deadline = asked + max(seconds, FIRST_SIGN_SECONDS)
        self._sign = b""

    def has_passed(self) -> bool:
        """Returns whether the run is to be killed."""
        if not self._seconds:
            return True
        now = time.monotonic()
        if now < self._asked + self._seconds:
            return False
        sign = b"".join(self._store.read(f"{self._run_id}/{protocol.STOPPING}"))
        if sign and sign != self._sign:
            if not self._sign:
                self._hurry()
            self._sign, self._deadline = sign, now + max(self._seconds, SIGN_SECONDS)
        return now >= self._deadline

    def _hurry(self) -> None:
        self._store.remote(run_state.stop)(self._run_id, self._attempt, run_state.NOW)
        console.say(
            f"{self._run_id} has not ended in {self._seconds:g} s; waiting for it to save its finished "
            "steps, as long as it makes progress. --timeout 0 kills it"
        )
