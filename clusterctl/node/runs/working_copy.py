"""A worker's copy of a run folder, in which a job works when its node does not share the head's disk.

A marker in the copy records each entry as it was sent. What differs from that is the job's work, whatever
the clocks say. runner/copies/mirror.py calls these functions, and so do `fetch` and `rm`.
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
LEDGER = ".working-copies.json"  # of the copies of a folder; see common/runfolder/working_copies.py
SPARE = ".working-copies"  # below the node's home, for a copy that cannot have the run folder's path

Stamp = List[Any]  # changes when its entry does
Entries = Dict[str, Entry]


class Sent(TypedDict):
    stamp: Stamp  # here
    origin: Stamp  # in the run folder


class Marker(TypedDict, total=False):
    format: int
    token: str  # of the try that the copy was made for
    whole: bool  # the copy holds all of the run folder, and nothing that is to stay on this node
    only: list[str] | None  # the entries whose changes the run folder is to get; None for all
    sent: dict[str, Sent]
    fetched: bool  # a laptop has a checked copy of the work


class CopyLocation(TypedDict):
    root: str
    token: str  # of its marker, or ""
    whole: bool


class Changes(TypedDict):
    changed: Entries  # also those that cannot be copied, which are of the kind "omitted"
    deleted: list[str]
    sent: dict[str, Sent]  # of both
    ledger: dict[str, Any]  # the job may have made copies of this copy
    fetched: bool


def stamp(entry: Entry) -> Stamp:
    if entry["kind"] == "file":
        return [entry["size"], entry["mtime"]]
    return [entry["kind"], entry.get("link")]


def marker(path: str | Path) -> Marker:
    found = file_io.read_json(Path(path, MARKER))
    if found.get("format", FORMAT) != FORMAT:
        raise Refusal(f"{path} was written by a newer clusterctl; upgrade this one")
    return cast(Marker, found)


def find_location(path: str, submission: str, token: str, elsewhere: bool) -> CopyLocation | None:
    """Returns where this node keeps its copy of the folder `path`, or None if it sees that very folder.

    `token` is the folder's own, if that is a copy too. With `elsewhere`, the copy may have another path.
    """
    folder = Path(path)
    held = marker(folder).get("token")
    is_run = not held and history_order.is_run_folder(folder)
    if held == token or (is_run and run_state.read(folder).get("submission") == submission):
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
    try:
        home = Path(paths.HOME).expanduser()
        home.mkdir(0o700, exist_ok=True)
        return paths.private(paths.private(home / SPARE) / run_id)
    except (OSError, RuntimeError):  # a container may have no home
        return paths.private(paths.private(paths.private(paths.user_tmp()) / SPARE) / run_id)


def entries(path: str) -> Entries:
    """Lists the copy, less our own files."""
    found = listing.entries(path).items()
    return {
        name: entry
        for name, entry in found
        if name not in (MARKER, LEDGER) and not copy_target.PART.fullmatch(Path(name).name)
    }


def take(path: str, token: str, whole: bool) -> None:
    """Give the copy to a new try. The work of the try before must have been brought back."""
    _mark(path, Marker(token=token, whole=whole, only=[], sent={}))
    for name in (LEDGER, run_state.STOP):
        file_io.delete(Path(path, name))


def clear(path: str, kinds: dict[str, str]) -> None:
    """Delete all but the entries that have these names and kinds."""
    for name, entry in reversed(list(entries(path).items())):
        if entry["kind"] != kinds.get(name) and not _is_unreadable(entry):
            with contextlib.suppress(PermissionError):  # the job has made its folder read-only
                file_io.delete(Path(path, name))


def start(path: str, origins: dict[str, Stamp]) -> None:
    """Record the copy as it is now. `origins` has the stamp of each entry in the run folder."""
    held = marker(path)
    now = entries(path)
    sent = {name: Sent(stamp=stamp(entry), origin=origins.get(name, [])) for name, entry in now.items()}
    _mark(path, {**held, "only": None if held["whole"] else [], "sent": sent})


def written(path: str) -> dict[str, bool]:
    """Returns each file of the copy, and whether this try has written it."""
    sent = marker(path).get("sent", {})
    found = {name: entry for name, entry in entries(path).items() if entry["kind"] == "file"}
    return {name: name not in sent or sent[name]["stamp"] != stamp(entry) for name, entry in found.items()}


def claim(path: str, names: list[str]) -> None:
    """Make these files of a partial copy the work that the run folder is to get."""
    _mark(path, {**marker(path), "only": names})


def work(path: str, token: str, whole: bool) -> Changes:
    """Returns what the try `token` has left for the run folder."""
    held = marker(path)
    if not held and whole and not _is_run_folder(path):  # the job has emptied its folder
        return _work(path, Marker(only=None, sent={}))
    return _work(path, held if held.get("token") == token else Marker(only=[], sent={}))


def leftovers(path: str) -> Changes:
    """Returns the work in a copy that no ledger lists. Without a record, every file may be work."""
    held = marker(path)
    return _work(path, held if held.get("whole") else Marker(only=None, sent={}))


def _work(path: str, held: Marker) -> Changes:
    found = Changes(changed={}, deleted=[], sent={}, ledger={}, fetched=held.get("fetched", False))
    if held["only"] == []:
        return found
    now = entries(path)
    sent = held["sent"]
    if held["only"] is not None:
        return {**found, "changed": {name: now[name] for name in held["only"] if name in now}}
    changed = {
        name: entry for name, entry in now.items() if name not in sent or sent[name]["stamp"] != stamp(entry)
    }
    unreadable = tuple(f"{name}/" for name, entry in now.items() if _is_unreadable(entry))
    deleted = [name for name in sent if name not in now and not name.startswith(unreadable)]
    known = {name: sent[name] for name in [*changed, *deleted] if name in sent}
    ledger = file_io.read_json(Path(path, LEDGER))
    return {**found, "changed": changed, "deleted": deleted, "sent": known, "ledger": ledger}


def note_fetched(path: str, token: str) -> None:
    held = marker(path)
    if held.get("token") == token:
        _mark(path, {**held, "fetched": True})


def settle(path: str, token: str, whole: bool) -> None:
    """Record that the run folder has the work of the try `token`."""
    held = marker(path)
    if held.get("token", token) == token and (held or whole) and not _is_run_folder(path):
        with contextlib.suppress(OSError):  # the disk is full, and the head's ledger says the same
            _mark(path, Marker(token=token, whole=whole, only=[], sent={}))


def release(path: str, token: str, parts: list[str]) -> None:
    """Delete a whole copy, or the `parts` of a partial one, unless a later try has taken it."""
    held = marker(path)
    folder = Path(path)
    if held.get("token") != token:
        return
    if not held["whole"]:
        for name in [*parts, MARKER]:
            file_io.delete(folder / name)
    elif not any(map(_is_unreadable, entries(path).values())):  # such a file has no copy
        disk.discard(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()


def make_way(path: str, run_folder: str, node: str) -> None:
    """This node has become the head, and `run_folder` is about to take the `path` of its whole copy here.

    The copy moves, and the ledger follows it, so that its work still comes back. This may be repeated.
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
    """Delete the copy with any work in it. Returns the bytes freed."""
    return disk.discard(Path(path)) if marker(path).get("token") == token else 0


def _is_run_folder(path: str) -> bool:
    return not os.access(Path(path, MARKER), os.F_OK) and history_order.is_run_folder(Path(path))


def _is_unreadable(entry: Entry) -> bool:
    return bool(entry.get("unreadable"))


def _mark(path: str, content: Marker) -> None:
    file_io.write_json(Path(path, MARKER), {**content, "format": FORMAT})
    copy_target.sync([Path(path)])
