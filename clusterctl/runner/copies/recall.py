"""Brings the files that a job wrote in its working copies on other nodes back to the run folder.

mirror.py makes those working copies. A caller that is not connected to Ray runs `python -m
clusterctl.runner.copies.recall FOLDER WHEN`; see recall_process.py.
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
from clusterctl.node.files import copier, copy_target, endpoints
from clusterctl.node.runs import run_storage, working_copy
from clusterctl.node.runs.working_copy import Changes, Entries
from clusterctl.runner import life_signs, nodes
from clusterctl.runner.copies.recall_process import BEFORE, ENDED, REPLY

AWAY_SECONDS = 60  # how long a try waits for an offline node that holds the previous try's work
LOOKS = 3  # how often a working copy that keeps changing is fetched
FAILURES = (OSError, Refusal, ray.exceptions.RayError)


class Reach(Protocol):
    """A function that gives access to a node by its name. Tests replace the one that uses Ray."""

    def __call__(self, name: str, size: int = 0) -> endpoints.Remote:
        """Returns a wrapper that runs functions on the node, with time to read up to `size` bytes.

        Raises Away if the node is offline.
        """


class Away(Refusal):
    """Raised when a node is not among the cluster's live nodes."""


class Unreceived(Refusal):
    """Raised when a working copy has changed files that could not be put in the run folder."""


def through_ray(name: str, size: int = 0) -> endpoints.Remote:
    """Returns a wrapper that runs functions on the named node: through Ray, or directly on this node."""
    live = nodes.names()
    if name == live.get(ray.get_runtime_context().get_node_id()):
        return endpoints.here
    for node_id, other in live.items():
        if other == name:
            return nodes.on(node_id, size)
    raise Away(f"{name} is offline")


class Recall:
    """Fetches the changed files of a run's working copies on other nodes into the run folder."""

    def __init__(self, folder: Path, reach: Reach = through_ray) -> None:
        self._folder = folder
        self._reach = reach

    def take_over(self) -> None:
        """Prepares the run folder for a new try, by fetching the work of all working copies.

        If a node stays offline, its copy is marked as superseded: the run goes on without those files, but
        they are not deleted.
        """
        deadline = time.monotonic() + AWAY_SECONDS
        while self._absent(AHEAD) and time.monotonic() < deadline:
            if (self._folder / protocol.STOP).exists():
                raise Refusal(f"it was stopped while it waited for {self._absent(AHEAD)[0]['node']}")
            time.sleep(0.5)

        for copy in self._absent(AHEAD, STANDBY):
            self._record(copy, SUPERSEDED)
            if copy["state"] == AHEAD:
                records.warn(
                    f"{copy['node']} is offline, so the run goes on without what it last saved there. That "
                    f"stays in {copy['root']}, and `clusterctl fetch` gets it once the node is back"
                )

        stranded = self.all()
        if stranded:
            raise Refusal(stranded)

    def all(self, release: bool = False) -> str:
        """Fetches the work of all working copies. Returns a message if some has to stay on its node, or "".

        With `release`, the copies whose work has been fetched are deleted.
        """
        incoming.finish(self._folder)
        waiting = working_copies.read(self._folder)
        messages = []
        absent = [copy for copy in waiting if copy["state"] == SUPERSEDED] + self._absent(AHEAD)
        # The tokens of the tries that have a copy which could not be fetched. The later ranks of such a try
        # must wait, since the lower rank keeps the name when two ranks have written the same file.
        unreturned: set[str] = set()

        while waiting:
            copy = waiting.pop(0)
            try:
                if copy["whole"] and copy["state"] == AHEAD and copy["token"] in unreturned:
                    raise Unreceived("the files of a lower rank must be fetched first")
                waiting += self._return(copy, working_copies.may_delete(copy, absent))
            except FAILURES as error:
                if copy["state"] == AHEAD or (copy["state"] == STANDBY and isinstance(error, Unreceived)):
                    unreturned.add(copy["token"])
                    messages.append(self._stranded(copy, error))

        if release:
            for copy in working_copies.read(self._folder):
                self._release(copy)
        return "\n".join(messages)

    def _return(self, copy: WorkingCopy, deletes: bool) -> list[WorkingCopy]:
        """Fetches one working copy's work, and marks the copy as returned.

        Returns the further working copies that the job has made of this copy, which must be fetched too.
        """
        if copy["state"] == RETURNED:
            return []
        there = self._reach(copy["node"])
        work = self.bring_back(copy, deletes)

        inner = working_copies.parse(work["ledger"])
        for other in inner:
            self._record(other, other["state"])
        with contextlib.suppress(OSError):  # on a full disk, the copy's own marker has to do
            self._record(copy, RETURNED)
        with contextlib.suppress(*FAILURES):
            there(working_copy.settle)(copy["root"], copy["token"], copy["whole"])
            if not copy["whole"]:  # its checkpoints stay, for a resume
                there(copy_target.discard)(copy["root"], _model_files(work))
        return inner

    def _release(self, copy: WorkingCopy) -> None:
        """Deletes a working copy from its node and from the ledger, unless it has unfetched work."""
        with contextlib.suppress(*FAILURES):  # `rm` deletes what is left
            there = self._reach(copy["node"])
            work = there(working_copy.work)(copy["root"], copy["token"], copy["whole"])
            if copy["state"] == RETURNED or not (work["changed"] or work["deleted"]):
                there(working_copy.release)(copy["root"], copy["token"], [protocol.CONVERTED])
                others = [other for other in working_copies.read(self._folder) if key(other) != key(copy)]
                working_copies.write(self._folder, others)

    def bring_back(self, copy: WorkingCopy, deletes: bool) -> Changes:
        """Fetches a working copy's changes until they stop changing, and returns them.

        The copy is listed again after each fetch, since a process that is being ended may still write.
        """
        look = self._reach(copy["node"])(working_copy.work)
        work: Changes = look(copy["root"], copy["token"], copy["whole"])
        for _ in range(LOOKS):
            if not self.receive(copy, work, deletes):
                return work
            before = work
            work = look(copy["root"], copy["token"], copy["whole"])
            if work == before:
                return work
        raise Unreceived("a process on that node keeps changing the files")

    def receive(self, copy: WorkingCopy, work: Changes, deletes: bool) -> Merge:
        """Applies a working copy's changes to the run folder, and returns what was moved and deleted."""
        merged = working_copies.merge(copy, work, entries_of(self._folder), deletes)
        if merged:
            there = self._reach(copy["node"], nodes.size_of(work["changed"]))
            source = endpoints.CopySource(copy["root"], there, nodes.READS_AHEAD)
            try:
                incoming.receive(self._folder, source, work["changed"], merged)
            except (OSError, Refusal) as error:
                is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                raise Unreceived(incoming.FULL if is_full else str(error)) from None
        _announce(copy, work, merged)
        return merged

    def claimed(self, copy: WorkingCopy) -> None:
        """Records in the ledger that a partial working copy has work which must be fetched."""
        with contextlib.suppress(OSError):  # on a full disk, the copy's own marker has to do
            self._record(copy, AHEAD)

    def is_away(self, copy: WorkingCopy) -> bool:
        """Returns whether the node of a working copy is offline."""
        try:
            self._reach(copy["node"])
        except Away:
            return True
        return False

    def _absent(self, *states: str) -> list[WorkingCopy]:
        """Returns the working copies that are in one of these states, and whose nodes are offline."""
        return [
            other
            for other in working_copies.read(self._folder)
            if other["state"] in states and self.is_away(other)
        ]

    def _record(self, copy: WorkingCopy, state: str) -> None:
        """Stores a working copy's new state in the run folder's ledger."""
        copies = {key(other): other for other in working_copies.read(self._folder)}
        copies[key(copy)] = copy | {"state": state}
        working_copies.write(self._folder, [*copies.values()])

    def _stranded(self, copy: WorkingCopy, error: Exception) -> str:
        """Returns the message for work that could not be fetched: where it is, and how the user gets it."""
        where = working_copies.whereabouts(copy)
        fetch = f"`clusterctl fetch {self._folder.name}`"
        if isinstance(error, Away | ray.exceptions.RayError):
            return f"whatever the run last saved is {where}; {fetch} gets it once that node answers"
        return f"the run's newest files are {where}; {fetch} gets them. The head cannot take them: {error}"


def entries_of(folder: Path, only: tuple[str, ...] = ()) -> Entries:
    """Lists a run folder without the runner's private files. With `only`, it lists just those entries."""
    found = endpoints.CopySource(folder).entries(only)
    return {name: entry for name, entry in found.items() if not working_copies.is_private(name)}


def _model_files(work: Changes) -> dict[str, list[int]]:
    """Returns the version of each changed file in the `model` folder, by its name."""
    found = copier.of_kind(work["changed"], "file").items()
    return {name: copier.version(entry) for name, entry in found if name.startswith(f"{protocol.MODEL}/")}


def _announce(copy: WorkingCopy, work: Changes, merged: Merge) -> None:
    """Logs the files of a working copy that were left out, or were put in a subfolder of the run folder."""
    for name, reason in merged.omitted.items():
        records.warn(f"{name} on {copy['node']} is not copied to the head: {reason}")

    whose = f"{copy['node']}'s superseded" if copy["state"] == SUPERSEDED else f"rank {copy['rank']}'s own"
    for subfolder, names in merged.by_subfolder().items():
        own = sorted(name for name in names if work["changed"][name]["kind"] != "folder")
        if subfolder and own:
            more = " and more" if len(own) > 3 else ""
            records.note(f"{whose} {', '.join(own[:3])}{more}: in {subfolder}")


def main(folder: Path, when: str) -> str:
    """Fetches the working copies' work. Returns a message if some could not be fetched, and otherwise ""."""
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
