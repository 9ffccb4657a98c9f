"""Decides after which steps a checkpoint is saved.

The clock decides only that. Evaluations and the ranking of policies stay with the step's number, so a run's
metrics and its best policies are the same on a fast machine and on a slow one.
"""

import time
from collections.abc import Callable

from clusterctl.common.config.checkpoint import Checkpoint
from clusterctl.common.runfolder.records import note

MOST_UNSAVED_SECONDS = 1800
MOST_HELD_SHARE = 0.05  # of the time, in which training waits for saves
BRIEF_SECONDS = 1  # a save that holds training up for less is never left out for that


class SaveSchedule:
    def __init__(self, wanted: Checkpoint, clock: Callable[[], float] = time.monotonic) -> None:
        self.wanted = wanted
        self.clock = clock
        self.since, self.held = clock(), 0.0  # when the last save let training go on, and after how long
        self.noted: set[str] = set()

    def is_regular(self, step: int, is_last: bool) -> bool:
        """Tells whether this is a step that `checkpoint.every` names, at which policies are ranked."""
        return self.wanted.steps > 0 and (is_last or step % self.wanted.steps == 0)

    def is_due(self, step: int, is_last: bool, step_seconds: float, is_writing: bool) -> bool:
        """`is_writing` says that the last checkpoint is not whole yet, so another would wait for it."""
        is_regular = self.is_regular(step, is_last)
        unsaved = self.clock() - self.since
        if self.wanted.every != "auto" or is_last:
            return is_regular
        if unsaved + step_seconds > MOST_UNSAVED_SECONDS:
            if not is_regular:
                self._note_once(
                    f"steps are slow, so it also saves every {MOST_UNSAVED_SECONDS // 60} minutes"
                )
            return True
        is_costly = is_writing or self.held > max(BRIEF_SECONDS, MOST_HELD_SHARE * unsaved)
        if is_regular and is_costly:
            self._note_once(f"a save is slow beside {self.wanted.steps} steps, so it leaves some out")
        return is_regular and not is_costly

    def record(self, held: float) -> None:
        """Takes note of a save that has held training up for so many seconds, until now."""
        self.since = self.clock()
        self.held = held

    def _note_once(self, choice: str) -> None:
        if choice not in self.noted:
            self.noted.add(choice)
            note(f'checkpoint.every is "auto": {choice}')
