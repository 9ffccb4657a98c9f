"""Ends the driver on `stop`, wherever the loop is waiting, without losing a finished step.

The loop saves after the step under way. But a rollout, a reward or an evaluation can take hours, in calls
that nothing interrupts. So at the time-out a thread of its own saves the last finished step and exits the
process, while the loop is kept from changing any weight.
"""

import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from clusterctl.common.runfolder import protocol
from clusterctl.node.runs import run_state

POLL_SECONDS = 0.2

Save = Callable[[], None]


class Stopped(Exception):
    """The user asked the run to stop, and its state is saved."""


def _save_nothing() -> None:
    """The `Save` for moments when the run folder already has every finished step."""


class StopRequest:
    """Watches for the run's stop file. The loop tells it what a stop must do at each point of the run.

    Until the loop says otherwise, a stop ends the process at once.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / protocol.STOP
        self._save: Save | None = _save_nothing  # None while a stop has to wait
        self._is_at_once = True  # false if the process ends only at the stop's time-out
        self._lock = threading.Lock()  # a stop that has begun holds it until the process exits

    def watch(self, status_of: Callable[[Callable[[], None]], int]) -> None:
        """Starts the thread. `status_of` calls a function, and turns what it raises into an exit status."""
        threading.Thread(target=self._watch, args=(status_of,), name="stop", daemon=True).start()

    def defer(self) -> None:
        """Makes a stop wait from now on, for `check` or for an `abandonable` block."""
        self._set(None)

    def allow(self) -> None:
        """Lets a stop end the process at once from now on. Nothing may be unsaved."""
        self._set(_save_nothing, is_at_once=True)

    def postpone(self) -> None:
        """Makes a stop wait for the loop from now on, but end the process at its time-out."""
        self._set(_save_nothing)

    @contextmanager
    def abandonable(self, save: Save) -> Iterator[None]:
        """Marks a block that a stop may abandon at its time-out.

        The stop then calls `save` from another thread and exits the process, so the block is never left.
        """
        self._set(save)
        try:
            yield
        finally:
            self.defer()

    def check(self, save: Save) -> None:
        """Saves and raises Stopped, if a stop has been asked for."""
        if self._file.exists():
            save()
            self.allow()  # closing a source may wait for its reward
            raise Stopped

    def _set(self, save: Save | None, is_at_once: bool = False) -> None:
        with self._lock:
            self._save = save
            self._is_at_once = is_at_once

    def _watch(self, status_of: Callable[[Callable[[], None]], int]) -> None:
        while True:
            with self._lock:
                if self._is_due():
                    try:
                        os._exit(status_of(self._save_and_stop))  # the runner ends the job's other processes
                    except Exception:
                        traceback.print_exc()
                        os._exit(1)
            time.sleep(POLL_SECONDS)

    def _is_due(self) -> bool:
        """True if a stop has been asked for, and must end the process now."""
        if not self._save or not self._file.exists():
            return False
        if self._is_at_once:
            return True
        return run_state.read(self._file.parent).get("stop") == run_state.NOW

    def _save_and_stop(self) -> None:
        assert self._save
        self._save()
        raise Stopped
