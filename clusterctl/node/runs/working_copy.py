"""Manages a worker's working copy of a run folder, in which a job works if it does not share the head's disk.

A marker file in the copy records each entry as it was sent. Whatever differs from that record is the job's
work, regardless of the nodes' clocks. runner/copies/mirror.py calls these functions, as do `fetch` and `rm`.

A try is one start of the job's command, and has a random token. The marker names the try that owns the copy.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Dict, List, TypedDict, cast

from .. import Refusal, paths
from ..files import copy_target, file_io, listing
from ..files.listing import Entry
from . import disk, history_order, run_state

FORMAT = 1
MARKER = ".working-copy.json"
LEDGER = ".working-copies.json"  # lists a folder's copies; see common/runfolder/working_copies.py
SPARE = ".working-copies"  # below the node's home, for a copy that cannot have the run folder's path

Stamp = List[Any]  # a small fingerprint of a file or folder, which changes when the entry changes
Entries = Dict[str, Entry]


class Sent(TypedDict):
    """The fingerprints that one file or folder had when it was sent to a working copy."""

    stamp: Stamp  # in the working copy
    origin: Stamp  # in the run folder


class Marker(TypedDict, total=False):
    """The contents of a working copy's marker file: which try of the job owns the copy, and what was sent."""

    format: int
    token: str  # of the try that the copy was made for
    whole: bool  # the copy holds all of the run folder, and nothing that is to stay on this node
    only: list[str] | None  # the entries whose changes the run folder is to get; None for all
    sent: dict[str, Sent]
    fetched: bool  # a laptop has a checked copy of the work


class CopyLocation(TypedDict):
    """Where a node keeps its working copy of a run folder, and what the marker already there says."""

    root: str
    token: str  # of its marker, or ""
    whole: bool


class Changes(TypedDict):
    """The files that a job has changed or deleted in a working copy, which must go back to the run folder."""

    changed: Entries  # an entry that cannot be copied is included, with the kind "omitted"
    deleted: list[str]
    sent: dict[str, Sent]  # the marker's records of the changed and the deleted entries
    ledger: dict[str, Any]  # the job may have made copies of this copy
    fetched: bool


def stamp(entry: Entry) -> Stamp:
    """Returns an entry's fingerprint: a file's size and modification time, or else its kind and link."""
    if entry["kind"] == "file":
        return [entry["size"], entry["mtime"]]
    return [entry["kind"], entry.get("link")]


def marker(path: str | Path) -> Marker:
    """Reads the marker file of the working copy at `path`. Returns {} if the folder has no marker."""
    found = file_io.read_json(Path(path, MARKER))
    if found.get("format", FORMAT) != FORMAT:
        raise Refusal(f"{path} was written by a newer clusterctl; upgrade this one")
    return cast(Marker, found)


def find_location(path: str, submission: str, token: str, elsewhere: bool) -> CopyLocation | None:
    """Finds or creates the folder for this node's working copy of the run folder `path`.

    Returns None if this node sees the original folder, and so needs no copy. `token` is the original's own
    token, if the original is itself a working copy. With `elsewhere`, the copy gets another path if `path` is
    unusable.
    """
    folder = Path(path)
    found_token = marker(folder).get("token")
    is_run = not found_token and history_order.is_run_folder(folder)
    if found_token == token or (is_run and run_state.read(folder).get("submission") == submission):
        return None

    try:
        if is_run:
            raise Refusal(f"{folder} is from a time when this node was the head; move that folder away")
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
    except (OSError, Refusal):
        if not elsewhere:
            raise
        folder = _spare_folder(folder.name)

    found = marker(folder)
    return CopyLocation(root=str(folder), token=found.get("token", ""), whole=found.get("whole", False))


def _spare_folder(run_id: str) -> Path:
    """Creates a private folder for a working copy that cannot have the same path as its run folder."""
    try:
        home = Path(paths.HOME).expanduser()
        home.mkdir(0o700, exist_ok=True)
        spare = paths.private(home / SPARE)
        return paths.private(spare / run_id)
    except (OSError, RuntimeError):  # a container may have no home
        temporary = paths.private(paths.user_tmp())
        spare = paths.private(temporary / SPARE)
        return paths.private(spare / run_id)


def entries(path: str) -> Entries:
    """Lists a working copy's entries, except its marker, its ledger and partly transferred files."""
    found = listing.entries(path).items()
    return {
        name: entry
        for name, entry in found
        if name not in (MARKER, LEDGER) and not copy_target.PART.fullmatch(Path(name).name)
    }


def take(path: str, token: str, whole: bool) -> None:
    """Assigns a working copy to the new try `token` of the job, and deletes its old ledger and stop request.

    The previous try's work must already have been copied back to the run folder.
    """
    _mark(path, Marker(token=token, whole=whole, only=[], sent={}))
    for name in (LEDGER, run_state.STOP):
        file_io.delete(Path(path, name))


def clear(path: str, kinds: dict[str, str]) -> None:
    """Deletes everything in a working copy except unreadable entries, and the entries that `kinds` lists.

    `kinds` maps an entry's name to its kind, such as "file" or "folder", and both must match.
    """
    for name, entry in reversed(list(entries(path).items())):
        if entry["kind"] != kinds.get(name) and not _is_unreadable(entry):
            with contextlib.suppress(PermissionError):  # the job has made its folder read-only
                file_io.delete(Path(path, name))


def start(path: str, origins: dict[str, Stamp]) -> None:
    """Records the present contents of a working copy in its marker, so that later changes count as the job's
    work.

    `origins` has the fingerprint that each entry has in the run folder.
    """
    held = marker(path)
    now = entries(path)
    sent = {name: Sent(stamp=stamp(entry), origin=origins.get(name, [])) for name, entry in now.items()}
    _mark(path, {**held, "only": None if held["whole"] else [], "sent": sent})


def written(path: str) -> dict[str, bool]:
    """Returns each file in a working copy, and whether the current try of the job has written it."""
    sent = marker(path).get("sent", {})
    files = {name: entry for name, entry in entries(path).items() if entry["kind"] == "file"}
    return {name: _has_changed(name, entry, sent) for name, entry in files.items()}


def _has_changed(name: str, entry: Entry, sent: dict[str, Sent]) -> bool:
    """True if an entry of a working copy is new, or differs from what was sent."""
    return name not in sent or sent[name]["stamp"] != stamp(entry)


def claim(path: str, names: list[str]) -> None:
    """Marks the named files of a partial working copy as the only files to copy back to the run folder."""
    _mark(path, {**marker(path), "only": names})


def work(path: str, token: str, whole: bool) -> Changes:
    """Returns the changes that the job's try `token` has made in a working copy, to be copied back."""
    held = marker(path)
    if not held and whole and not _is_run_folder(path):  # the job has emptied its folder
        return _work(path, Marker(only=None, sent={}))
    if held.get("token") != token:  # the copy belongs to another try
        return _work(path, Marker(only=[], sent={}))
    return _work(path, held)


def leftovers(path: str) -> Changes:
    """Returns the job's changes in a working copy that the run folder's ledger does not list.

    Unless the copy's marker describes a whole copy, every file counts as changed.
    """
    held = marker(path)
    return _work(path, held if held.get("whole") else Marker(only=None, sent={}))


def _work(path: str, held: Marker) -> Changes:
    """Compares a working copy with the marker `held`, and returns what was changed and deleted."""
    found = Changes(changed={}, deleted=[], sent={}, ledger={}, fetched=held.get("fetched", False))
    if held["only"] == []:
        return found

    now = entries(path)
    sent = held["sent"]
    if held["only"] is not None:
        return {**found, "changed": {name: now[name] for name in held["only"] if name in now}}

    changed = {name: entry for name, entry in now.items() if _has_changed(name, entry, sent)}
    unreadable = tuple(f"{name}/" for name, entry in now.items() if _is_unreadable(entry))
    deleted = [name for name in sent if name not in now and not name.startswith(unreadable)]
    known = {name: sent[name] for name in [*changed, *deleted] if name in sent}
    ledger = file_io.read_json(Path(path, LEDGER))
    return {**found, "changed": changed, "deleted": deleted, "sent": known, "ledger": ledger}


def note_fetched(path: str, token: str) -> None:
    """Records in a working copy's marker that `fetch` has downloaded the work of the job's try `token`."""
    held = marker(path)
    if held.get("token") == token:
        _mark(path, {**held, "fetched": True})


def settle(path: str, token: str, whole: bool) -> None:
    """Records in a working copy's marker that the work of the job's try `token` is now in the run folder."""
    held = marker(path)
    belongs_to_try = held.get("token", token) == token
    if belongs_to_try and (held or whole) and not _is_run_folder(path):
        with contextlib.suppress(OSError):  # the disk is full, and the head's ledger says the same
            _mark(path, Marker(token=token, whole=whole, only=[], sent={}))


def release(path: str, token: str, parts: list[str]) -> None:
    """Deletes a whole working copy, or only the `parts` of a partial copy, once its work has been copied
    back.

    Nothing is deleted if the copy no longer belongs to the job's try `token`.
    """
    held = marker(path)
    folder = Path(path)
    if held.get("token") != token:
        return

    if not held["whole"]:
        for name in [*parts, MARKER]:
            file_io.delete(folder / name)
    elif not any(map(_is_unreadable, entries(path).values())):  # an unreadable file was not copied back
        disk.discard(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()


def make_way(path: str, run_folder: str, node: str) -> None:
    """Moves this node's whole working copy away from `path`, where the real run folder is about to be
    restored.

    This is needed when a worker has become the head. The ledger in `run_folder` is updated with the copy's
    new path, so that the copy's work is still copied back. It is safe to call this again.
    """
    folder = Path(path).expanduser()
    file = Path(run_folder, LEDGER)
    ledger = file_io.read_json(file)
    for copy in ledger.get("copies", []):
        if copy["node"] != node or not copy["whole"]:
            continue
        moved = folder.parent / SPARE / f"{folder.name}@{copy['token']}"
        if marker(folder).get("token") == copy["token"]:
            moved.parent.mkdir(0o700, exist_ok=True)
            folder.rename(moved)
        if moved.is_dir():
            copy["root"] = str(moved)
            file_io.write_json(file, ledger)


def remove(path: str, token: str) -> int:
    """Deletes the working copy of the job's try `token`, even with unsaved work in it.

    Returns the bytes freed.
    """
    return disk.discard(Path(path)) if marker(path).get("token") == token else 0


def _is_run_folder(path: str) -> bool:
    """True if `path` is a real run folder, and not a working copy."""
    return not os.access(Path(path, MARKER), os.F_OK) and history_order.is_run_folder(Path(path))


def _is_unreadable(entry: Entry) -> bool:
    return bool(entry.get("unreadable"))


def _mark(path: str, content: Marker) -> None:
    """Writes a working copy's marker file, and flushes the folder to the disk."""
    file_io.write_json(Path(path, MARKER), {**content, "format": FORMAT})
    copy_target.sync([Path(path)])
