"""Decides after which steps a checkpoint is saved.

Time affects only that choice. Evaluations and the ranking of policies depend on the step's number alone, so a
run's metrics and its best policies are the same on a fast machine and on a slow one.
"""

import time
from collections.abc import Callable

from clusterctl.common.config.checkpoint import Checkpoint
from clusterctl.common.runfolder.records import note

MOST_UNSAVED_SECONDS = 1800
MOST_HELD_SHARE = 0.05  # the largest share of the time that training may spend waiting for saves
BRIEF_SECONDS = 1  # a save that blocks training for less than this is never too costly


class SaveSchedule:
    """Applies `checkpoint.every`. With "auto", it saves more if steps are slow, and less if saves are."""

    def __init__(self, wanted: Checkpoint, clock: Callable[[], float] = time.monotonic) -> None:
        self.wanted = wanted
        self.clock = clock
        self.since = clock()  # when the last save let training go on
        self.held = 0.0  # for how many seconds that save had blocked training
        self.noted: set[str] = set()

    def is_regular(self, step: int, is_last: bool) -> bool:
        """True for a step that `checkpoint.every` names, at which policies are ranked."""
        return self.wanted.steps > 0 and (is_last or step % self.wanted.steps == 0)

    def is_due(self, step: int, is_last: bool, step_seconds: float, is_writing: bool) -> bool:
        """True if a checkpoint should be saved after this step.

        `is_writing` says that the last checkpoint is still being written, so another would wait for it.
        """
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
        """Records that a save has just blocked training for `held` seconds."""
        self.since = self.clock()
        self.held = held

    def _note_once(self, choice: str) -> None:
        if choice not in self.noted:
            self.noted.add(choice)
            note(f'checkpoint.every is "auto": {choice}')
