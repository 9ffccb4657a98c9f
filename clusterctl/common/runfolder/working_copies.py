"""Tracks a run folder's working copies on other nodes, and decides where their changes go in the folder.

A node that does not share the head's disk gets a working copy of the run folder. The ledger is the file in
the run folder that lists these copies.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from clusterctl.common.runfolder import protocol
from clusterctl.node import Refusal
from clusterctl.node.files import copy_target, file_io
from clusterctl.node.runs import run_storage
from clusterctl.node.runs.working_copy import FORMAT, LEDGER, MARKER, Changes, Entries, Stamp, stamp

INCOMING = ".incoming"  # the staging folder for files that are fetched from a working copy
HOSTFILE = ".hostfile"  # DeepSpeed's
PRIVATE = (*protocol.PRIVATE, LEDGER, MARKER, INCOMING)
SUPERSEDED_FOLDER = "superseded"
RUNNERS_OWN = (protocol.CODE, protocol.LOG, protocol.JOB, protocol.ATTEMPTS, protocol.STATE)
_MADE_ANEW = (protocol.JOB, protocol.ERROR, protocol.CONVERTED, HOSTFILE)  # each try writes these afresh

# The states of a working copy.
AHEAD = "ahead"  # it may have work that the run folder lacks, and that a next try needs
STANDBY = "standby"  # it has such work only if its own marker says so
RETURNED = "returned"  # the run folder has its work
SUPERSEDED = "superseded"  # the run has gone on without it


class WorkingCopy(TypedDict):
    """The ledger's entry for one working copy of a run folder on another node."""

    node: str  # its name, which unlike Ray's ID outlasts a restart
    root: str  # the copy's path on the node
    token: str  # identifies the try that made the copy
    rank: int  # the lowest rank on the node
    whole: bool  # False for a partial copy, from which only claimed files come back
    state: str


def parse(document: Mapping[str, Any]) -> list[WorkingCopy]:
    """Returns the working copies in a ledger's JSON. Refuses a ledger of another format."""
    if document.get("format", FORMAT) != FORMAT:
        raise Refusal(f"its {LEDGER} was written by a newer clusterctl; upgrade this one")
    return document.get("copies", [])


def read(folder: Path) -> list[WorkingCopy]:
    """Returns a run folder's working copies, in the order in which their work must be fetched."""
    return parse(file_io.read_json(folder / LEDGER))


def write(folder: Path, copies: list[WorkingCopy]) -> None:
    """Stores the ledger durably, or deletes it if there are no working copies."""
    if copies:
        run_storage.write_shared(folder, folder / LEDGER, {"format": FORMAT, "copies": copies})
    else:
        file_io.delete(folder / LEDGER)
    copy_target.sync([folder])


def key(copy: WorkingCopy) -> tuple[str, str]:
    """Returns what identifies a working copy: its node and the token of its try."""
    return copy["node"], copy["token"]


def is_private(name: str) -> bool:
    """Returns whether a file is the runner's bookkeeping or a partial download, and so is never copied."""
    return name.partition("/")[0] in PRIVATE or bool(copy_target.PART.fullmatch(Path(name).name))


def own_folder(copy: WorkingCopy) -> str:
    """Returns the subfolder for a rank's files whose names are taken by a lower rank or by the runner."""
    return f"{protocol.RANKS}/{copy['rank']}"


def own_entries(copy: WorkingCopy, present: Entries) -> Entries:
    """Returns the entries of a rank's `own_folder` that are sent back to it, by their original names."""
    prefix = f"{own_folder(copy)}/"
    own = {name.removeprefix(prefix): entry for name, entry in present.items() if name.startswith(prefix)}
    return {name: entry for name, entry in own.items() if name.partition("/")[0] not in _MADE_ANEW}


def is_hidden_by(own: Entries, name: str) -> bool:
    """Returns whether one of a rank's own entries replaces the entry `name`, or a folder above that entry."""
    parents = [str(parent) for parent in Path(name).parents[:-1]]
    return name in own or any(parent in own and own[parent]["kind"] != "folder" for parent in parents)


def may_delete(copy: WorkingCopy, absent: Iterable[WorkingCopy]) -> bool:
    """Returns whether the files that were deleted in a working copy may be deleted in the run folder too.

    That is unsafe while another copy of the same try is `absent`. A rank deletes its part of an old
    checkpoint after it saves a new one, and the new checkpoint is incomplete without the absent ranks.
    """
    return copy["state"] != SUPERSEDED and all(other["token"] != copy["token"] for other in absent)


@dataclass
class Merge:
    """The changes that a working copy's work makes to the run folder."""

    # The name that each entry gets in the run folder, by its name in the working copy.
    moves: dict[str, str] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)  # names in the folder
    omitted: dict[str, str] = field(default_factory=dict)  # the reason why an entry cannot be copied

    def __bool__(self) -> bool:
        return bool(self.moves or self.deleted)

    def by_subfolder(self) -> dict[str, list[str]]:
        """Returns the names of the moved entries, grouped by their subfolder in the run folder."""
        found: dict[str, list[str]] = {}
        for name, target in self.moves.items():
            found.setdefault(target.removesuffix(name).rstrip("/"), []).append(name)
        return found


def merge(copy: WorkingCopy, work: Changes, present: Entries, deletes: bool) -> Merge:
    """Plans how a working copy's changes are applied to the run folder, whose entries `present` lists.

    If several ranks wrote a file of the same name, the lowest rank's file keeps that name.
    """
    found = Merge()
    for name, entry in work["changed"].items():
        if is_private(name) or name == protocol.STOP:
            continue
        if entry["kind"] == "omitted":
            found.omitted[name] = entry["reason"]
            continue
        target = _target(copy, work, name, present)
        if target and _stamp_in(present, target) != stamp(entry):
            found.moves[name] = target

    if not deletes:
        return found
    for name in work["deleted"]:
        for place in (name, f"{own_folder(copy)}/{name}"):
            if _stamp_in(present, place) == work["sent"][name]["origin"]:
                found.deleted.append(place)
    return found


def unrecorded(work: Changes, present: Entries) -> tuple[Changes, str]:
    """Returns the changes and the state of a working copy that is missing from the ledger.

    The state is SUPERSEDED if the run folder has a later version of any changed file, and otherwise AHEAD.
    """
    changed = {
        name: entry for name, entry in work["changed"].items() if name.partition("/")[0] not in _MADE_ANEW
    }

    def is_outdated(name: str) -> bool:
        if _stamp_in(present, name) in (None, stamp(changed[name])):
            return False
        if name in work["sent"]:
            return stamp(present[name]) != work["sent"][name]["origin"]
        return present[name].get("mtime", 0) >= changed[name].get("mtime", 0)

    state = SUPERSEDED if any(map(is_outdated, changed)) else AHEAD
    return work | {"changed": changed}, state


def _target(copy: WorkingCopy, work: Changes, name: str, present: Entries) -> str | None:
    """Returns the name that a changed entry gets in the run folder, or None if it is not needed there."""
    own = f"{own_folder(copy)}/{name}"
    if own in present and copy["state"] != SUPERSEDED:
        return own
    if _stamp_in(present, name) == stamp(work["changed"][name]):
        return None
    if copy["state"] == SUPERSEDED:
        return f"{SUPERSEDED_FOLDER}/{copy['node']}-{copy['token']}/{name}"
    if name.partition("/")[0] in RUNNERS_OWN or (copy["rank"] and _is_taken(name, work, present)):
        return own
    return name


def _is_taken(name: str, work: Changes, present: Entries) -> bool:
    """Returns whether a lower rank has written an entry of this name, or a file where it needs a folder."""
    for place in (name, *map(str, Path(name).parents[:-1])):
        now = _stamp_in(present, place)
        sent = work["sent"].get(place)
        if not now:
            continue
        is_parent_folder = place != name and present[place]["kind"] == "folder"
        is_unchanged = sent and now == sent["origin"]
        if not is_parent_folder and not is_unchanged:
            return True
    return False


def _stamp_in(present: Entries, name: str) -> Stamp | None:
    """Returns the stamp that identifies the version of a listed entry, or None if the entry is missing."""
    return stamp(present[name]) if name in present else None


def whereabouts(copy: WorkingCopy) -> str:
    """Returns a phrase for messages that says on which node, and in which folder, a working copy is."""
    return f"on {copy['node']}, in {copy['root']}"
