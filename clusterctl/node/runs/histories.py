"""The histories of runs on this node's disk: run folders, folders that were set aside, and backups.

run_order.py says which of two is the later. control/runs/histories.py compares those of all nodes.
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
EARLIER = ".earlier"  # in a runs folder: ID@TOKEN for each folder that was set aside
RESTORING = ".restoring-"
_STEP = re.compile(r"(?:step-|global_step_?)(\d+)")  # ours, verl's and OpenRLHF's


class History(TypedDict):
    run: str
    node: str
    kind: str  # FOLDER, ASIDE or BACKUP
    path: str
    identity: str  # the same on all nodes that share the disk
    position: list[int]
    running: bool
    state: RunState  # as `jobs` shows it from another head
    progress: dict[str, Any]  # as progress.py gives it


# Looking


def identities(path: str) -> list[str]:
    """Returns the identity of each run folder below `path`."""
    return [*filter(None, map(_identity, Path(path).expanduser().glob("[!.]*")))]


def find(
    path: str, cluster: str, node: str, runs: list[str] | None = None, skip: Sequence[str] = ()
) -> list[History]:
    """Returns `cluster`'s histories below `path`, except the run folders whose identity is in `skip`.

    With `runs`, a run folder is left out unless it is named there, or has another history here.
    """
    root = Path(path).expanduser()
    skipped = set(skip)
    found = [*_backups(root, node), *(_folder(aside, ASIDE, node) for aside in root.glob(f"{EARLIER}/*@*"))]
    wanted = {*(runs or ()), *(history["run"] for history in found)}
    for folder in root.glob("[!.]*"):
        if (runs is None or folder.name in wanted) and _identity(folder) not in skipped:
            found += [_folder(folder, FOLDER, node)] if history_order.is_run_folder(folder) else []
    return [one for one in found if one["state"] and one["state"].get("cluster", cluster) == cluster]


def _folder(folder: Path, kind: str, node: str) -> History:
    state = run_state.read(folder)
    running = state.get("status") in run_state.LIVE and run_state.has_runner(folder, state)
    state = state if running else as_lost(state, node)
    made = _progress(folder)
    step = _checkpoint_step(folder) or max(made.get("step", 0), state.get("removed_step", 0))
    return History(
        run=folder.name.rpartition("@")[0] if kind == ASIDE else folder.name,
        node=node,
        kind=kind,
        path=str(folder),
        identity=_identity(folder),
        position=list(history_order.position(state, step, running)),
        running=running,
        state=state,
        progress=made,
    )


def _backups(root: Path, node: str) -> Iterator[History]:
    for run_id, folder, manifest in run_backups.find(str(root), ""):
        message = f"its head lost it; this is its backup of step {manifest['step']}, from {node}"
        state = {**manifest["state"], "status": run_state.FAILED, "message": message}
        yield History(
            run=run_id,
            node=node,
            kind=BACKUP,
            path=folder,
            identity=_identity(Path(folder), [run_backups.MANIFEST]),
            position=list(history_order.position(manifest["state"], manifest["step"])),
            running=False,
            state=run_state.parse(run_id, [json.dumps(state).encode()]),
            progress=_progress(Path(folder)),
        )


def as_lost(state: RunState, node: str) -> RunState:
    """Returns the state of a run that `node` will not go on with."""
    if state.get("status") not in run_state.LIVE:
        return state
    status, message = state.get("outcome") or (run_state.FAILED, f"its head, {node}, was lost under it")
    return {**state, "status": status, "message": message, "outcome": None}


def _identity(folder: Path, names: Sequence[str] = (run_storage.LOCK, run_state.COPY)) -> str:
    """Names a folder by a file that is not rewritten, or returns "" if it has none."""
    for name in names:
        with contextlib.suppress(OSError):
            facts = (folder / name).stat()
            return f"{facts.st_ino:x}-{facts.st_mtime_ns:x}"
    return ""


def _checkpoint_step(folder: Path) -> int:
    saved = [*folder.glob("checkpoints/*"), *folder.glob("checkpoints/_actor/*")]
    return max((int(found[1]) for found in (_STEP.fullmatch(at.name) for at in saved) if found), default=0)


def _progress(folder: Path) -> dict[str, Any]:
    return progress.latest(str(folder.parent), [folder.name])[folder.name]


# Changing


def supersede(history: History, later: History) -> None:
    """End a run folder's history, since the run has a later one. A runner is asked to save first.

    If a user resumes this folder after all, as when the later history is lost, it begins a new generation.
    """
    if not is_unchanged(history):
        return
    path = history["path"]
    seen = history["state"]
    message = f"the run has gone on at {later['node']}"
    run_state.abandon(path, seen["submission"], run_state.STOPPED, message)
    run_state.stop(path, seen.get("attempt", 1))
    generation = Position._make(later["position"]).generation + 1
    if seen.get("generation", 0) < generation:
        at = history_order.position(seen, Position._make(history["position"]).step)
        run_state.amend(path, seen["submission"], history_order.moved({}, at, generation))


def keep_position(folder: Path) -> None:
    """Comes before a run's checkpoints are deleted, which must not make it an earlier history."""
    step = _checkpoint_step(folder)
    if step and (state := run_state.read(folder)):
        with contextlib.suppress(OSError):  # an older clusterctl's state needs room on the disk
            run_state.amend(str(folder), state["submission"], {"removed_step": step})


def remove(history: History) -> int:
    """Delete one run folder, and nothing else of its run. Returns the bytes freed."""
    if not is_unchanged(history):
        raise Refusal(f"{history['run']} was changed by another command meanwhile")
    is_aside = history["kind"] == ASIDE
    return run_state.remove(history["path"] if is_aside else set_aside(history["path"], history["identity"]))


def set_aside(path: str, identity: str) -> str:
    """Move a run folder out of the way of a later history, and return its new path."""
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
        run_state.abandon(str(aside), state["submission"], run_state.STOPPED, "the run has gone on elsewhere")
    return str(aside)


def _left_by_a_command(run_id: str) -> RunState:
    message = "this is what its command wrote on a worker"
    return RunState(
        status=run_state.FAILED, message=message, name="", started=0, submission=run_id, attempt=0
    )


def staging(path: str, identity: str = "") -> str:
    """Returns a private folder in which to put `path` together. A second try goes on in the same one."""
    folder = Path(path).expanduser()
    staged = folder.with_name(f"{RESTORING}{folder.name}@{identity}")
    staged.mkdir(0o700, parents=True, exist_ok=True)
    return str(staged)


def adopt(staged: str, path: str, state: RunState, replaces: str | None) -> None:
    """Make `staged` the run folder `path`, with this state. `replaces` is the identity of the one there."""
    source = Path(staged)
    folder = Path(path).expanduser()
    for name in run_storage.SLOTS:
        file_io.delete(source / name)
    file_io.write_json(source / run_state.COPY, state)
    (source / run_storage.LOCK).touch(0o600)
    if folder.exists():
        set_aside(str(folder), (replaces or "") if history_order.is_run_folder(folder) else _identity(folder))
    install(staged, path)


def install(staged: str, path: str) -> None:
    folder = Path(staged).rename(Path(path).expanduser())
    copy_target.sync([folder, folder.parent])  # its source may be deleted next
    delete_staged(folder)


def delete_staged(folder: Path) -> None:
    """Delete what interrupted restores of `folder` have left."""
    for staged in folder.parent.glob(f"{RESTORING}{glob.escape(folder.name)}@*"):
        file_io.delete(staged)


def backup_entries(path: str, below: str = "", only: Sequence[str] = ()) -> dict[str, listing.Entry]:
    """Lists a backup, or its folder `below`, with the checksums that its files must have."""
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
    return file_io.read_json(Path(path, run_backups.MANIFEST)).get("files", {})


def link_backup(history: History, path: str) -> str:
    """Returns a new staging folder for `path` that holds a backup from the same disk, and needs no room."""
    copied = _backup_files(history["path"])
    staged = staging(path, os.urandom(4).hex())
    run_backups.link_all(history["path"], [*copied], staged)
    damaged = run_backups.damaged(staged, copied)
    if damaged:
        raise Refusal(f"its {damaged[0]} is damaged")
    if not is_unchanged(history):
        raise Refusal("it was changed meanwhile; try again")
    return staged


def is_unchanged(history: History) -> bool:
    folder = Path(history["path"])
    if history["kind"] == BACKUP:
        return _identity(folder, [run_backups.MANIFEST]) == history["identity"]
    return run_state.read(folder).get("submission") == history["state"]["submission"]


def discredit(history: History) -> bool:
    """Make a damaged backup count as no history, and keep its files. Returns False if it is sound."""
    folder = Path(history["path"])
    damaged = run_backups.damaged(history["path"], _backup_files(history["path"]))
    if not damaged or not is_unchanged(history):
        return False
    (folder / run_backups.MANIFEST).rename(folder / f"{run_backups.MANIFEST}.damaged")
    return True
