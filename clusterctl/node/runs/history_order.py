"""The order of a run's histories. It uses no clock, since the nodes' clocks may disagree.

A history is a run folder or a backup. A run has several once it has gone on at another head. Each such move
begins a generation, and work saved in a later generation is later than all work of an earlier one. Within a
generation, the attempt decides, then whether it finished, then the step.

A history that has saved nothing since it was moved ranks as the work that it inherited. So a resume that
fails at once never hides the further steps of a head that comes back.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from . import run_state, run_storage
from .run_state import RunState

KEYS = ("attempt", "generation", "inherited")  # of a state, which a backup must keep


class Position(NamedTuple):
    """The greater is the later. The first four fields describe the newest saved work."""

    generation: int
    saved_in: int  # the attempt
    finished: bool  # or still running, and so ahead of its own backups
    step: int
    attempt: int  # the latest, which may have saved nothing


def position(state: RunState, step: int, running: bool = False) -> Position:
    """Returns the place of a history with this state, whose latest checkpoint is of `step`."""
    attempt = state.get("attempt", 1)
    finished = running or state.get("status") == run_state.SUCCEEDED
    own = Position(state.get("generation", 0), attempt, finished, step, attempt)
    if "inherited" not in state:
        return own
    inherited = Position._make(state["inherited"])
    advanced = step > inherited.step or (finished and not state.get("undone"))
    if attempt > inherited.attempt and advanced:
        return own
    has_results = inherited.finished and "status" in state  # a backup has neither a status nor a final model
    return inherited._replace(finished=has_results, step=step, attempt=attempt)


def moved(state: RunState, at: Position, generation: int) -> RunState:
    """Returns the state of a history that is `at` that place, and whose next attempt begins `generation`."""
    return {**state, "generation": generation, "inherited": list(at)}


def is_run_folder(folder: Path) -> bool:
    """Whether a head has kept a run here. The copy that a command on a worker writes to has no state."""
    if any(os.access(folder / name, os.F_OK) for name in (run_storage.LOCK, *run_storage.SLOTS)):
        return True
    state = run_state.read(folder)  # restored by an older clusterctl, which left no lock
    return state.get("status") in run_state.ENDED and state["submission"].startswith(folder.name)
