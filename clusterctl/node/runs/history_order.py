"""Decides which of a run's histories is the latest. It uses no clock, since the nodes' clocks may disagree.

A history is one version of a run: a run folder or a backup. A run has several histories once it has continued
on another head. Each such move begins a new generation, and work saved in a later generation is later than
all work of an earlier generation. Within a generation, the higher attempt wins, then an attempt that
finished, and then the higher step.

A history that has saved nothing since it was moved ranks as the work that it inherited. So a resume that
fails at once never hides the further steps on a head that comes back.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from . import run_state, run_storage
from .run_state import RunState

KEYS = ("attempt", "generation", "inherited")  # the keys of a run's state that a backup must keep


class Position(NamedTuple):
    """The rank of one version of a run (a run folder or a backup) among its versions. The greater is the
    later.

    The first four fields describe the newest saved work.
    """

    generation: int
    saved_in: int  # the attempt that saved the work
    finished: bool  # or still running, and so ahead of its own backups
    step: int
    attempt: int  # the latest attempt, which may have saved nothing


def position(state: RunState, step: int, running: bool = False) -> Position:
    """Returns the rank of a run folder or backup with this state, whose latest checkpoint is of `step`."""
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
    """Returns a run's state after a move to another head.

    The state remembers the rank `at` of the work that it inherits, and its next attempt begins `generation`.
    """
    return {**state, "generation": generation, "inherited": list(at)}


def is_run_folder(folder: Path) -> bool:
    """True if the folder is a real run folder, which a head has kept here.

    A worker's working copy of a run folder does not count, and is recognized by having no state.
    """
    if any(os.access(folder / name, os.F_OK) for name in (run_storage.LOCK, *run_storage.SLOTS)):
        return True
    state = run_state.read(folder)  # restored by an older clusterctl, which left no lock
    return state.get("status") in run_state.ENDED and state["submission"].startswith(folder.name)
