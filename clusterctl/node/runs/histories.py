"""Finds and changes the histories of runs on this node's disk.

A history is one version of a run: a run folder, a run folder that was set aside, or a backup.
history_order.py decides which of two histories is the later, and control/runs/histories.py compares the
histories of all nodes.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

from .. import Refusal
from ..files import copy_target, file_io, listing
from . import history_order, progress, run_backups, run_state, run_storage
from .history_order import Position
from .run_state import RunState

FOLDER = "folder"
ASIDE = "aside"
BACKUP = "backup"
EARLIER = ".earlier"  # in a folder of runs; it holds each run folder that was set aside, as ID@TOKEN
RESTORING = ".restoring-"  # the prefix of a staging folder, in which a run is being restored
_STEP = re.compile(r"(?:step-|global_step_?)(\d+)")  # ours, verl's and OpenRLHF's


class History(TypedDict):
    """One version of a run on one node: its run folder, a run folder that was set aside, or a backup."""

    run: str
    node: str
    kind: str  # FOLDER, ASIDE or BACKUP
    path: str
    identity: str  # identifies the folder, and is the same on all nodes that share the disk
    position: list[int]  # a history_order.Position
    running: bool
    state: RunState  # as `jobs` shows it from another head
    progress: dict[str, Any]  # as progress.py gives it


# Looking


def identities(path: str) -> list[str]:
    """Returns an ID for each run folder below `path`, by which nodes that share a disk recognize it."""
    found = [_identity(folder) for folder in Path(path).expanduser().glob("[!.]*")]
    return [identity for identity in found if identity]


def find(
    path: str, cluster: str, node: str, runs: list[str] | None = None, skip: Sequence[str] = ()
) -> list[History]:
    """Returns the cluster's run folders, set-aside folders and backups in the folder of runs `path`.

    A run folder is left out if its identity is in `skip`. If `runs` is given, a run folder is also left out
    unless its ID is listed there, or the run has a backup or a set-aside folder on this node.
    """
    root = Path(path).expanduser()
    found = list(_backups(root, node))
    for aside in root.glob(f"{EARLIER}/*@*"):
        found.append(_folder(aside, ASIDE, node))

    wanted = set(runs or ()) | {history["run"] for history in found}
    skipped = set(skip)
    for folder in root.glob("[!.]*"):
        is_wanted = runs is None or folder.name in wanted
        if is_wanted and _identity(folder) not in skipped and history_order.is_run_folder(folder):
            found.append(_folder(folder, FOLDER, node))

    with_state = [history for history in found if history["state"]]
    return [history for history in with_state if history["state"].get("cluster", cluster) == cluster]


def _folder(folder: Path, kind: str, node: str) -> History:
    """Describes a run folder, or a run folder that was set aside, as a History."""
    state = run_state.read(folder)
    running = state.get("status") in run_state.LIVE and run_state.has_runner(folder, state)
    if not running:
        state = as_lost(state, node)

    latest = _progress(folder)
    step = _checkpoint_step(folder)
    if not step:
        step = max(latest.get("step", 0), state.get("removed_step", 0))
    return History(
        run=folder.name.rpartition("@")[0] if kind == ASIDE else folder.name,
        node=node,
        kind=kind,
        path=str(folder),
        identity=_identity(folder),
        position=list(history_order.position(state, step, running)),
        running=running,
        state=state,
        progress=latest,
    )


def _backups(root: Path, node: str) -> Iterator[History]:
    """Yields a History for each complete backup in a folder of runs. A backup is shown as a FAILED run."""
    for run_id, folder, manifest in run_backups.find(str(root), ""):
        step = manifest["step"]
        message = f"the head has lost the run's folder; this is its backup of step {step}, from {node}"
        state = {**manifest["state"], "status": run_state.FAILED, "message": message}
        yield History(
            run=run_id,
            node=node,
            kind=BACKUP,
            path=folder,
            identity=_identity(Path(folder), [run_backups.MANIFEST]),
            position=list(history_order.position(manifest["state"], step)),
            running=False,
            state=run_state.parse(run_id, [json.dumps(state).encode()]),
            progress=_progress(Path(folder)),
        )


def as_lost(state: RunState, node: str) -> RunState:
    """Returns the state to show for a run on `node`, a former head that will not continue the run.

    An unfinished run is shown with its recorded outcome, or else as FAILED.
    """
    if state.get("status") not in run_state.LIVE:
        return state
    lost = (run_state.FAILED, f"the head, {node}, was lost before the run ended")
    status, message = state.get("outcome") or lost
    return {**state, "status": status, "message": message, "outcome": None}


def _identity(folder: Path, names: Sequence[str] = (run_storage.LOCK, run_state.COPY)) -> str:
    """Returns an ID for a folder, made from the inode and modification time of the first of `names` that it
    has.

    Those files are not rewritten, so the ID is stable. Returns "" if the folder has none of them.
    """
    for name in names:
        with contextlib.suppress(OSError):
            facts = (folder / name).stat()
            return f"{facts.st_ino:x}-{facts.st_mtime_ns:x}"
    return ""


def _checkpoint_step(folder: Path) -> int:
    """Returns the step of the latest checkpoint in a run folder, or 0 if it has no checkpoint."""
    latest = 0
    for checkpoint in [*folder.glob("checkpoints/*"), *folder.glob("checkpoints/_actor/*")]:
        match = _STEP.fullmatch(checkpoint.name)
        if match:
            latest = max(latest, int(match[1]))
    return latest


def _progress(folder: Path) -> dict[str, Any]:
    return progress.latest(str(folder.parent), [folder.name])[folder.name]


# Changing


def supersede(history: History, later: History) -> None:
    """Stops the run in an outdated run folder, because the run has a `later` history on another head.

    A live runner is asked to save first. If a user resumes the outdated folder after all, for example because
    the later history is lost, that resume begins a new generation, and so ranks above the later history.
    """
    if not is_unchanged(history):
        return

    path = history["path"]
    seen = history["state"]
    message = f"the run has continued on {later['node']}"
    run_state.abandon(path, seen["submission"], run_state.STOPPED, message)
    run_state.stop(path, seen.get("attempt", 1))

    generation = Position._make(later["position"]).generation + 1
    if seen.get("generation", 0) < generation:
        step = Position._make(history["position"]).step
        position = history_order.position(seen, step)
        run_state.amend(path, seen["submission"], history_order.moved({}, position, generation))


def keep_position(folder: Path) -> None:
    """Records the step of a run's latest checkpoint in its state. Call this before deleting the checkpoints.

    Otherwise the run folder would then rank as older than the run's backups and other folders.
    """
    step = _checkpoint_step(folder)
    if not step:
        return
    state = run_state.read(folder)
    if state:
        with contextlib.suppress(OSError):  # an older clusterctl's state cannot be written on a full disk
            run_state.amend(str(folder), state["submission"], {"removed_step": step})


def remove(history: History) -> int:
    """Deletes one run folder, but not the run's backups or other folders. Returns the bytes freed."""
    if not is_unchanged(history):
        raise Refusal(f"{history['run']} was changed by another command meanwhile")

    path = history["path"]
    if history["kind"] != ASIDE:
        path = set_aside(path, history["identity"])
    return run_state.remove(path)


def set_aside(path: str, identity: str) -> str:
    """Moves a run folder into `.earlier`, to make way for a later version of the run. Returns its new path.

    Raises Refusal if the folder no longer has this `identity`, or a runner has taken the run.
    """
    folder = Path(path).expanduser()
    with run_storage.mutex(folder):
        state = run_state.read(folder)
        if _identity(folder) != identity or run_storage.is_locked(folder):
            raise Refusal(f"{folder.name} was started by another command meanwhile")

        if not history_order.is_run_folder(folder):
            file_io.write_json(folder / run_state.COPY, _left_by_a_command(folder.name))
        if not os.access(folder / run_storage.LOCK, os.F_OK):
            (folder / run_storage.LOCK).touch(0o600)

        aside = folder.parent / EARLIER / f"{folder.name}@{os.urandom(4).hex()}"
        aside.parent.mkdir(0o700, exist_ok=True)
        folder.rename(aside)

    if state.get("status") in run_state.LIVE:
        message = "the run has continued on another head"
        run_state.abandon(str(aside), state["submission"], run_state.STOPPED, message)
    return str(aside)


def _left_by_a_command(run_id: str) -> RunState:
    """Returns a placeholder state for a folder that holds only what a job wrote on a worker node."""
    message = "this folder holds only the files that the run's command wrote on a worker"
    return RunState(
        status=run_state.FAILED, message=message, name="", started=0, submission=run_id, attempt=0
    )


def staging(path: str, identity: str = "") -> str:
    """Creates and returns a private staging folder in which to restore the run folder `path`.

    A retry with the same `identity` gets the same folder, so that an interrupted restore can continue.
    """
    folder = Path(path).expanduser()
    staged = folder.with_name(f"{RESTORING}{folder.name}@{identity}")
    staged.mkdir(0o700, parents=True, exist_ok=True)
    return str(staged)


def adopt(staged: str, path: str, state: RunState, replaces: str | None) -> None:
    """Writes `state` into the staging folder `staged`, and makes that the run folder `path`.

    A folder that is already at `path` is set aside. If it is a run folder, it must have the identity
    `replaces`.
    """
    source = Path(staged)
    folder = Path(path).expanduser()
    for name in run_storage.SLOTS:
        file_io.delete(source / name)
    file_io.write_json(source / run_state.COPY, state)
    (source / run_storage.LOCK).touch(0o600)

    if folder.exists():
        expected = replaces if history_order.is_run_folder(folder) else _identity(folder)
        set_aside(str(folder), expected or "")
    install(staged, path)


def install(staged: str, path: str) -> None:
    """Renames the staging folder `staged` to the run folder `path`, and flushes the rename to the disk."""
    folder = Path(staged).rename(Path(path).expanduser())
    copy_target.sync([folder, folder.parent])  # the backup that it came from may be deleted next
    delete_staged(folder)


def delete_staged(folder: Path) -> None:
    """Deletes the staging folders that interrupted restores of a run folder have left."""
    for staged in folder.parent.glob(f"{RESTORING}{glob.escape(folder.name)}@*"):
        file_io.delete(staged)


def backup_entries(path: str, below: str = "", only: Sequence[str] = ()) -> dict[str, listing.Entry]:
    """Lists the entries of a backup, or of its subfolder `below`, with each file's expected checksum."""
    copied = _backup_files(path)
    found = {}
    for name, entry in listing.entries(str(Path(path, below)), only).items():
        file = copied.get(str(Path(below, name)))
        if file:
            found[name] = {**entry, "size": file["size"], "sha256": file["sha256"]}
        elif entry["kind"] == "folder" and not name.startswith("."):
            found[name] = entry
    return found


def _backup_files(path: str) -> run_backups.CopiedFiles:
    """Returns the files that a backup's manifest lists."""
    return file_io.read_json(Path(path, run_backups.MANIFEST)).get("files", {})


def link_backup(history: History, path: str) -> str:
    """Hard-links a backup on the same disk into a new staging folder for the run folder `path`.

    Returns the staging folder, which takes no extra disk space. Raises Refusal if the backup is damaged or
    changed.
    """
    copied = _backup_files(history["path"])
    staged = staging(path, os.urandom(4).hex())
    run_backups.link_all(history["path"], [*copied], staged)

    damaged = run_backups.damaged(staged, copied)
    if damaged:
        raise Refusal(f"its {damaged[0]} is damaged")
    if not is_unchanged(history):
        raise Refusal("the backup changed while it was being restored; try again")
    return staged


def is_unchanged(history: History) -> bool:
    """True if a backup has not been replaced, or a run folder not resubmitted, since `history` was read."""
    folder = Path(history["path"])
    if history["kind"] == BACKUP:
        return _identity(folder, [run_backups.MANIFEST]) == history["identity"]
    return run_state.read(folder).get("submission") == history["state"]["submission"]


def discredit(history: History) -> bool:
    """Disables a damaged backup by renaming its manifest, and keeps its other files.

    Returns False, and changes nothing, if the backup's checksums are right or the backup has been replaced.
    """
    folder = Path(history["path"])
    damaged = run_backups.damaged(history["path"], _backup_files(history["path"]))
    if not damaged or not is_unchanged(history):
        return False
    (folder / run_backups.MANIFEST).rename(folder / f"{run_backups.MANIFEST}.damaged")
    return True
