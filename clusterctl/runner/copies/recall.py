"""Brings the work in a run folder's working copies back to it. mirror.py makes those copies.

`python -m clusterctl.runner.copies.recall FOLDER WHEN` does that for a caller without Ray; see
recall_process.py.
"""

import contextlib
import errno
import json
import sys
import time
from pathlib import Path
from typing import Protocol

import ray

from clusterctl.common.runfolder import incoming, protocol, records, working_copies
from clusterctl.common.runfolder.working_copies import (
    AHEAD,
    RETURNED,
    STANDBY,
    SUPERSEDED,
    Merge,
    WorkingCopy,
    key,
)
from clusterctl.node import Refusal
from clusterctl.node.files import copier, copy_target
from clusterctl.node.runs import run_storage, working_copy
from clusterctl.node.runs.working_copy import Changes, Entries
from clusterctl.runner import life_signs, nodes
from clusterctl.runner.copies.recall_process import BEFORE, ENDED, REPLY

AWAY_SECONDS = 60  # that a try waits for a node with the work of the try before it
LOOKS = 3  # at a copy that keeps changing
FAILURES = (OSError, Refusal, ray.exceptions.RayError)


class Reach(Protocol):
    def __call__(self, name: str, size: int = 0) -> copier.Remote:
        """Returns the way to a node, for calls that read up to `size` bytes. Raises Away if there is none."""


class Away(Refusal):
    pass


class Unreceived(Refusal):
    """A copy has work that the run folder could not take."""


def through_ray(name: str, size: int = 0) -> copier.Remote:
    live = nodes.names()
    if name == live.get(ray.get_runtime_context().get_node_id()):
        return copier.here
    for node_id, other in live.items():
        if other == name:
            return nodes.on(node_id, size)
    raise Away(f"{name} is away")


class Recall:
    def __init__(self, folder: Path, reach: Reach = through_ray) -> None:
        self._folder = folder
        self._reach = reach

    def take_over(self) -> None:
        """Ready the folder for a try. The work on a node that stays away is superseded, and kept."""
        deadline = time.monotonic() + AWAY_SECONDS
        while self._absent(AHEAD) and time.monotonic() < deadline:
            if (self._folder / protocol.STOP).exists():
                raise Refusal(f"it was stopped while it waited for {self._absent(AHEAD)[0]['node']}")
            time.sleep(0.5)
        for copy in self._absent(AHEAD, STANDBY):
            self._record(copy, SUPERSEDED)
            if copy["state"] == AHEAD:
                records.warn(
                    f"{copy['node']} is away, so the run goes on without what it last saved there. That "
                    f"stays in {copy['root']}, and `clusterctl fetch` gets it once the node is back"
                )
        stranded = self.all()
        if stranded:
            raise Refusal(stranded)

    def all(self, release: bool = False) -> str:
        """Bring back the work of all copies. Returns a message if some has to stay where it is.

        With `release`, the copies whose work is back are deleted.
        """
        incoming.finish(self._folder)
        waiting = working_copies.read(self._folder)
        messages = []
        absent = [copy for copy in waiting if copy["state"] == SUPERSEDED] + self._absent(AHEAD)
        unreturned: set[str] = set()  # tokens. A rank waits for the lower ones, which have first choice
        while waiting:
            copy = waiting.pop(0)
            try:
                if copy["whole"] and copy["state"] == AHEAD and copy["token"] in unreturned:
                    raise Unreceived("those of a lower rank must come first")
                waiting += self._return(copy, working_copies.may_delete(copy, absent))
            except FAILURES as error:
                if copy["state"] == AHEAD or (copy["state"] == STANDBY and isinstance(error, Unreceived)):
                    unreturned.add(copy["token"])
                    messages.append(self._stranded(copy, error))
        for copy in working_copies.read(self._folder) if release else ():
            self._release(copy)
        return "\n".join(messages)

    def _return(self, copy: WorkingCopy, deletes: bool) -> list[WorkingCopy]:
        """Returns the copies that the job has made of this one."""
        if copy["state"] == RETURNED:
            return []
        there = self._reach(copy["node"])
        work = self.bring_back(copy, deletes)
        inner = working_copies.parse(work["ledger"])
        for one in inner:
            self._record(one, one["state"])
        with contextlib.suppress(OSError):  # on a full disk, the copy's own marker has to do
            self._record(copy, RETURNED)
        with contextlib.suppress(*FAILURES):
            there(working_copy.settle)(copy["root"], copy["token"], copy["whole"])
            if not copy["whole"]:  # its checkpoints stay, for a resume
                there(copy_target.discard)(copy["root"], _model_files(work))
        return inner

    def _release(self, copy: WorkingCopy) -> None:
        with contextlib.suppress(*FAILURES):  # `rm` deletes what is left
            there = self._reach(copy["node"])
            work = there(working_copy.work)(copy["root"], copy["token"], copy["whole"])
            if copy["state"] == RETURNED or not (work["changed"] or work["deleted"]):
                there(working_copy.release)(copy["root"], copy["token"], [protocol.CONVERTED])
                others = [one for one in working_copies.read(self._folder) if key(one) != key(copy)]
                working_copies.write(self._folder, others)

    def bring_back(self, copy: WorkingCopy, deletes: bool) -> Changes:
        """The copy is listed again afterwards, since a process that is being ended may still write."""
        look = self._reach(copy["node"])(working_copy.work)
        work: Changes = look(copy["root"], copy["token"], copy["whole"])
        for _ in range(LOOKS):
            if not self.receive(copy, work, deletes):
                return work
            work, before = look(copy["root"], copy["token"], copy["whole"]), work
            if work == before:
                return work
        raise Unreceived("a process keeps changing them")

    def receive(self, copy: WorkingCopy, work: Changes, deletes: bool) -> Merge:
        merged = working_copies.merge(copy, work, entries_of(self._folder), deletes)
        if merged:
            there = self._reach(copy["node"], nodes.size_of(work["changed"]))
            source = copier.CopySource(copy["root"], there, nodes.READS_AHEAD)
            try:
                incoming.receive(self._folder, source, work["changed"], merged)
            except (OSError, Refusal) as error:
                is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                raise Unreceived(incoming.FULL if is_full else str(error)) from None
        _announce(copy, work, merged)
        return merged

    def claimed(self, copy: WorkingCopy) -> None:
        """Record that a partial copy has work."""
        with contextlib.suppress(OSError):  # on a full disk, the copy's own marker has to do
            self._record(copy, AHEAD)

    def is_away(self, copy: WorkingCopy) -> bool:
        try:
            self._reach(copy["node"])
        except Away:
            return True
        return False

    def _absent(self, *states: str) -> list[WorkingCopy]:
        return [
            one for one in working_copies.read(self._folder) if one["state"] in states and self.is_away(one)
        ]

    def _record(self, copy: WorkingCopy, state: str) -> None:
        copies = {key(one): one for one in working_copies.read(self._folder)}
        copies[key(copy)] = copy | {"state": state}
        working_copies.write(self._folder, [*copies.values()])

    def _stranded(self, copy: WorkingCopy, error: Exception) -> str:
        where = working_copies.whereabouts(copy)
        fetch = f"`clusterctl fetch {self._folder.name}`"
        if isinstance(error, Away | ray.exceptions.RayError):
            return f"whatever the run last saved is {where}; {fetch} gets it once that node answers"
        return f"the run's newest files are {where}; {fetch} gets them. The head cannot take them: {error}"


def entries_of(folder: Path, only: tuple[str, ...] = ()) -> Entries:
    found = copier.CopySource(folder).entries(only)
    return {name: entry for name, entry in found.items() if not working_copies.is_private(name)}


def _model_files(work: Changes) -> dict[str, list[int]]:
    found = copier.of_kind(work["changed"], "file").items()
    return {name: copier.version(entry) for name, entry in found if name.startswith(f"{protocol.MODEL}/")}


def _announce(copy: WorkingCopy, work: Changes, merged: Merge) -> None:
    for name, reason in merged.omitted.items():
        records.warn(f"{name} on {copy['node']} is not copied to the head: {reason}")
    whose = f"{copy['node']}'s superseded" if copy["state"] == SUPERSEDED else f"rank {copy['rank']}'s own"
    for subfolder, names in merged.by_subfolder().items():
        own = sorted(name for name in names if work["changed"][name]["kind"] != "folder")
        if subfolder and own:
            records.note(f"{whose} {', '.join(own[:3])}{' and more' * (len(own) > 3)}: in {subfolder}")


def main(folder: Path, when: str) -> str:
    life_signs.show()
    nodes.connect()
    try:
        if when == BEFORE:
            Recall(folder).take_over()
            return ""
        if when == ENDED:  # no resume can begin meanwhile
            run_storage.lock(folder)
        return Recall(folder).all(release=True)
    except FAILURES as error:
        return nodes.cause(error)


if __name__ == "__main__":
    stranded = main(Path(sys.argv[1]).expanduser(), sys.argv[2])
    print(f"{REPLY}{json.dumps(stranded)}", flush=True)
