"""Stops runs, first by asking and then by force.

A run is first asked to save and end. At the time-out, a trainer abandons its current step and saves, and any
other run is killed.
"""

import time

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.runs import runs
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import Store
from clusterctl.control.runs.target import Target
from clusterctl.errors import Error
from clusterctl.node.runs import run_state

POLL_SECONDS = 0.5
FOLDER_SECONDS = 30  # for the runner of a run that was just submitted to make the run folder
FIRST_SIGN_SECONDS = 3  # for the runner to see the request to stop, and to give a first sign of progress
SIGN_SECONDS = 60  # the shortest wait for each later sign, since the runner samples all nodes to give one
KILL_SECONDS = 180  # for a runner to end its processes, even on a node that has just stopped answering
RAY_STOP_SECONDS = 60  # for Ray to end a job that its runner did not end


def stop(target: Target, run: Run, seconds: float, asked: float | None = None) -> Run:
    """Asks a run to save and end, and returns the run with its final status.

    After the time-out of `seconds` (see `StopTimeout`), the runner is told to kill the run. If that fails
    too, Ray stops the job. `asked` is the time of an earlier request, from which the time-out then counts.
    """
    run = _wait_for_folder(target, run)
    attempt = run.attempt

    if run.live and run.has_folder:
        if target.store.remote(run_state.stop)(run.id, attempt, run_state.ASK):
            timeout = StopTimeout(target.store, run.id, attempt, seconds, asked or time.monotonic())
            while run.live and run.attempt == attempt and not timeout.has_passed():
                run = runs.wait(target, run, POLL_SECONDS)
        run = runs.refresh(target, run)

    if run.live and run.has_folder and run.attempt == attempt:
        if target.store.remote(run_state.stop)(run.id, attempt, run_state.KILL):
            if seconds:
                console.warn(f"{run.id} has not ended in time, and is killed; what it has not saved is lost")
            run = runs.wait(target, run, KILL_SECONDS)
        run = runs.refresh(target, run)

    if run.live and run.attempt == attempt:
        target.live_api.stop(run.submission)
        run = runs.wait(target, run, RAY_STOP_SECONDS)
        if run.live:
            raise Error(
                f"Ray has not ended {run.id} after {RAY_STOP_SECONDS} s; `clusterctl down --force` will"
            )
    return run


def stop_all(target: Target, chosen: list[Run], seconds: float) -> list[Run]:
    """Stops several runs, which all save at the same time, and returns them with their final status.

    The last run is asked first, so that no queued run starts on the GPUs that an earlier run frees.
    """
    for run in reversed(chosen):
        run = _wait_for_folder(target, run)
        if run.live and run.has_folder:
            target.store.remote(run_state.stop)(run.id, run.attempt, run_state.ASK)

    asked = time.monotonic()
    return [stop(target, run, seconds, asked) for run in chosen]


def _wait_for_folder(target: Target, run: Run) -> Run:
    """Waits briefly for a new run to get its folder, since a request to stop is written there."""
    if run.has_folder:
        return run
    return runs.wait(target, run, FOLDER_SECONDS, during=(protocol.PENDING,))


class StopTimeout:
    """Decides when to kill a run that was asked to stop.

    The time-out is extended for as long as the run's save makes progress, which runner/stalls/save_watch.py
    signals through a file in the run folder. A time-out of 0 is never extended.
    """

    def __init__(self, store: Store, run_id: str, attempt: int, seconds: float, asked: float) -> None:
        """Starts a time-out of `seconds` at `asked`, the `time.monotonic()` of the request to stop."""
        self._store = store
        self._run_id = run_id
        self._attempt = attempt
        self._seconds = seconds
        self._asked = asked
        self._deadline = asked + max(seconds, FIRST_SIGN_SECONDS)
        self._last_sign = b""

    def has_passed(self) -> bool:
        """True if the run should now be killed. A new sign of progress moves the deadline back."""
        if not self._seconds:
            return True
        now = time.monotonic()
        if now < self._asked + self._seconds:
            return False

        sign = b"".join(self._store.read(f"{self._run_id}/{protocol.STOPPING}"))
        if sign and sign != self._last_sign:
            if not self._last_sign:
                self._ask_to_save_now()
            self._last_sign = sign
            self._deadline = now + max(self._seconds, SIGN_SECONDS)
        return now >= self._deadline

    def _ask_to_save_now(self) -> None:
        """Tells the trainer to abandon its current step, and to save the steps that it has finished."""
        self._store.remote(run_state.stop)(self._run_id, self._attempt, run_state.NOW)
        console.say(
            f"{self._run_id} has not ended in {self._seconds:g} s; waiting for it to save its finished "
            "steps, as long as it makes progress. --timeout 0 kills it"
        )
