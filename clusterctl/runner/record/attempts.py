"""Keeps the history of a run's attempts. The first submit is one attempt, and so is each resume.

`job.json` and `code/` belong to the attempt whose results the folder holds. `attempts/N/` keeps the same
files for each earlier attempt, with its metrics and an `attempt.json` that says how the attempt ended and
which steps it made.
"""

import hashlib
import re
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import STACKS
from clusterctl.common.runfolder.tail import Tail, measures
from clusterctl.node.files import file_io
from clusterctl.node.jobs import job_variables
from clusterctl.node.runs.run_state import RunState
from clusterctl.node.runs.run_storage import write_shared
from clusterctl.runner.record import trackers

_STEP_FOLDER = re.compile(r"(?:_actor/)?(?:step-|global_step_?)(\d+)/")  # ours, verl's and OpenRLHF's
# Not results: the runner's files, and those that an engine rewrites even if it makes no step.
_NO_RESULTS = (
    protocol.JOB,
    protocol.CODE,
    protocol.ATTEMPTS,
    protocol.LOG,
    protocol.ERROR,
    protocol.STOP,
    protocol.STATE,
    protocol.SAMPLES,
    protocol.METRICS,
    protocol.CONVERTED,
    trackers.TENSORBOARD,
    *protocol.PRIVATE,
    STACKS,
    "wandb",
    ".hostfile",
)


def checkpoint_step(names: Iterable[str]) -> int | None:
    """Returns the step of the latest checkpoint, or None, given the file names below `checkpoints/`."""
    return max((int(found[1]) for found in map(_STEP_FOLDER.match, names) if found), default=None)


def last_step(folder: Path) -> int:
    """Returns the step of the last row in the run's metrics, or 0 if there is none."""
    rows = Tail(partial(file_io.read, folder / protocol.METRICS)).new()
    step = 0
    for count, row in enumerate(rows, 1):
        if row:
            step, _ = measures(row, count)
    return step


def first_step(folder: Path) -> int:
    """Returns the first step that an attempt would make if it started now."""
    saved = checkpoint_step(file_io.tree(folder / protocol.CHECKPOINTS))
    return (last_step(folder) if saved is None else saved) + 1


def keep(folder: Path, state: RunState) -> None:
    """Archives the attempt that ended with `state` in `attempts/`, unless it is there already."""
    number = state.get("attempt", 1)
    target = folder / protocol.ATTEMPTS / str(number)
    if target.exists():
        return

    first = state.get("first_step", 1)
    last = last_step(folder)
    steps = [first, last] if last >= first else None
    record: dict[str, object] = {"format": protocol.FORMAT, "attempt": number, "steps": steps}
    record |= {key: state.get(key) for key in ("status", "message", "queued", "ended", "settings")}

    partial_copy = target.with_name(f".{number}.partial")
    file_io.delete(partial_copy)
    partial_copy.mkdir(parents=True)
    for name in (protocol.JOB, protocol.CODE, protocol.METRICS):
        _copy(folder / name, partial_copy / name)
    write_shared(folder, partial_copy / protocol.ATTEMPT, record)
    partial_copy.rename(target)


def install(folder: Path, code: Path, job: dict[str, Any]) -> None:
    """Replaces the run's `code/` and `job.json`. If the disk has no room for them, nothing changes."""
    new = folder / ".code.new"
    old = folder / ".code.old"
    try:
        file_io.delete(new)
        _copy(code, new)
        write_shared(folder, folder / protocol.JOB, job)
        if (folder / protocol.CODE).exists():
            (folder / protocol.CODE).rename(old)
        new.rename(folder / protocol.CODE)
    finally:
        file_io.delete(new)
        file_io.delete(old)


def restore(folder: Path, number: int) -> None:
    """Puts the code and the job of an archived attempt back as the run's `code/` and `job.json`."""
    kept = folder / protocol.ATTEMPTS / str(number)
    install(folder, kept / protocol.CODE, file_io.read_json(kept / protocol.JOB))


def results_digest(folder: Path) -> str:
    """Returns a hash of the run's results: the metrics, and the names, sizes and times of the other files."""
    found = [item for item in file_io.tree(folder).items() if item[0].partition("/")[0] not in _NO_RESULTS]
    metrics = hashlib.sha256(file_io.contents(folder / protocol.METRICS)).hexdigest()
    return hashlib.sha256(ascii([sorted(found), metrics]).encode()).hexdigest()


def _copy(source: Path, target: Path) -> None:
    """Copies a file or a folder if it exists, without Python's caches and the job's variables."""
    if source.is_dir():
        left_out = shutil.ignore_patterns("__pycache__", job_variables.FOLDER)
        shutil.copytree(source, target, symlinks=True, ignore=left_out)
    elif source.is_file():
        shutil.copy2(source, target)
