"""The ledger of a run folder's working copies on other nodes, and where their work belongs in the folder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from clusterctl.common.runfolder import protocol
from clusterctl.node import Refusal
from clusterctl.node.files import copy_target, file_io
from clusterctl.node.runs import run_storage
from clusterctl.node.runs.working_copy import FORMAT, LEDGER, MARKER, Changes, Entries, Stamp, stamp

INCOMING = ".incoming"  # work on its way back, until all of it is here
HOSTFILE = ".hostfile"  # DeepSpeed's
PRIVATE = (*protocol.PRIVATE, LEDGER, MARKER, INCOMING)
SUPERSEDED_FOLDER = "superseded"
RUNNERS_OWN = (protocol.CODE, protocol.LOG, protocol.JOB, protocol.ATTEMPTS, protocol.STATE)
_MADE_ANEW = (protocol.JOB, protocol.ERROR, protocol.CONVERTED, HOSTFILE)  # for each try

# The states of a working copy.
AHEAD = "ahead"  # it may have work that the run folder lacks, and that a next try needs
STANDBY = "standby"  # it has such work only if its own marker says so
RETURNED = "returned"  # the run folder has its work
SUPERSEDED = "superseded"  # the run has gone on without it


class WorkingCopy(TypedDict):
    node: str  # its name, which unlike Ray's ID outlasts a restart
    root: str
    token: str  # of the try
    rank: int  # the lowest on its node
    whole: bool
    state: str


def parse(document: Mapping[str, Any]) -> list[WorkingCopy]:
    if document.get("format", FORMAT) != FORMAT:
        raise Refusal(f"its {LEDGER} was written by a newer clusterctl; upgrade this one")
    return document.get("copies", [])


def read(folder: Path) -> list[WorkingCopy]:
    """Returns the copies in the order in which their work is to be taken."""
    return parse(file_io.read_json(folder / LEDGER))


def write(folder: Path, copies: list[WorkingCopy]) -> None:
    if copies:
        run_storage.write_shared(folder, folder / LEDGER, {"format": FORMAT, "copies": copies})
    else:
        file_io.delete(folder / LEDGER)
    copy_target.sync([folder])


def key(copy: WorkingCopy) -> tuple[str, str]:
    return copy["node"], copy["token"]


def is_private(name: str) -> bool:
    return name.partition("/")[0] in PRIVATE or bool(copy_target.PART.fullmatch(Path(name).name))


def own_folder(copy: WorkingCopy) -> str:
    """Returns the subfolder for the rank's files whose names are a lower rank's or the runner's."""
    return f"{protocol.RANKS}/{copy['rank']}"


def own_entries(copy: WorkingCopy, present: Entries) -> Entries:
    """Returns what the rank gets back from `own_folder`, under the names that it wrote."""
    prefix = f"{own_folder(copy)}/"
    own = {name.removeprefix(prefix): entry for name, entry in present.items() if name.startswith(prefix)}
    return {name: entry for name, entry in own.items() if name.partition("/")[0] not in _MADE_ANEW}


def is_hidden_by(own: Entries, name: str) -> bool:
    """Whether a rank's own entry takes the place of this one, or of one of its folders."""
    parents = [str(parent) for parent in Path(name).parents[:-1]]
    return name in own or any(parent in own and own[parent]["kind"] != "folder" for parent in parents)


def may_delete(copy: WorkingCopy, absent: Iterable[WorkingCopy]) -> bool:
    """A rank deletes its part of a checkpoint for a newer one, which is not whole without `absent` ranks."""
    return copy["state"] != SUPERSEDED and all(other["token"] != copy["token"] for other in absent)


@dataclass
class Merge:
    """What a copy's work does to the run folder."""

    moves: dict[str, str] = field(
        default_factory=dict
    )  # each entry's name in the folder, by that in the copy
    deleted: list[str] = field(default_factory=list)  # names in the folder
    omitted: dict[str, str] = field(default_factory=dict)  # the reason why an entry cannot be copied

    def __bool__(self) -> bool:
        return bool(self.moves or self.deleted)

    def by_subfolder(self) -> dict[str, list[str]]:
        """Returns the names in the copy, by the subfolder that they go to."""
        found: dict[str, list[str]] = {}
        for name, target in self.moves.items():
            found.setdefault(target.removesuffix(name).rstrip("/"), []).append(name)
        return found


def merge(copy: WorkingCopy, work: Changes, present: Entries, deletes: bool) -> Merge:
    """`present` lists the run folder. Of the files with one name, the lowest rank's keeps it."""
    found = Merge()
    for name, entry in work["changed"].items():
        if is_private(name) or name == protocol.STOP:
            continue
        if entry["kind"] == "omitted":
            found.omitted[name] = entry["reason"]
        elif (target := _target(copy, work, name, present)) and _stamp_in(present, target) != stamp(entry):
            found.moves[name] = target
    for name in work["deleted"] if deletes else ():
        for place in (name, f"{own_folder(copy)}/{name}"):
            if _stamp_in(present, place) == work["sent"][name]["origin"]:
                found.deleted.append(place)
    return found


def unrecorded(work: Changes, present: Entries) -> tuple[Changes, str]:
    """Returns the work of a copy that no ledger lists, and its state.

    It is superseded if the run folder has a later version of one of its files.
    """
    changed = {n: entry for n, entry in work["changed"].items() if n.partition("/")[0] not in _MADE_ANEW}

    def is_outdated(name: str) -> bool:
        if _stamp_in(present, name) in (None, stamp(changed[name])):
            return False
        if name in work["sent"]:
            return stamp(present[name]) != work["sent"][name]["origin"]
        return present[name].get("mtime", 0) >= changed[name].get("mtime", 0)

    return work | {"changed": changed}, SUPERSEDED if any(map(is_outdated, changed)) else AHEAD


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
    """Whether a lower rank has written under this name, or a file in the place of one of its folders."""
    for place in (name, *map(str, Path(name).parents[:-1])):
        now = _stamp_in(present, place)
        sent = work["sent"].get(place)
        is_folder = place != name and now and present[place]["kind"] == "folder"
        if now and not is_folder and now != (sent and sent["origin"]):
            return True
    return False


def _stamp_in(present: Entries, name: str) -> Stamp | None:
    return stamp(present[name]) if name in present else None


def whereabouts(copy: WorkingCopy) -> str:
    return f"on {copy['node']}, in {copy['root']}"
