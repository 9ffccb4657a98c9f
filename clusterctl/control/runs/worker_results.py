"""Finds and deletes the results of an ended run that are still on a worker.

A job on a worker writes to a working copy of the run folder, which the runner copies back to the head. The
results stay on the worker if the runner was killed, or if the head's disk is full.
"""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from clusterctl.common.runfolder import protocol, working_copies
from clusterctl.common.runfolder.working_copies import AHEAD, RETURNED, SUPERSEDED, Merge, WorkingCopy
from clusterctl.control import console
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import RayStore, SshStore, read_json
from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.host import Host
from clusterctl.errors import BadInput, Error
from clusterctl.node import Refusal
from clusterctl.node.files import listing
from clusterctl.node.runs import working_copy
from clusterctl.node.runs.working_copy import LEDGER, Changes, Entries
from clusterctl.runner.copies import recall_process

DISK_SECONDS = 3600


@dataclass(frozen=True)
class WorkerResult:
    """The changes in a worker's working copy that have not reached the run folder on the head."""

    copy: WorkingCopy
    host: Host
    work: Changes
    merge: Merge

    @property
    def location(self) -> tuple[SshStore, str]:
        """A store that reads from the worker, and the working copy's path in that store."""
        root = PurePosixPath(self.copy["root"])
        return SshStore(self.host, str(root.parent)), root.name

    def note_fetched(self) -> None:
        """Records on the worker that the user has fetched these results, so that `rm` may delete them."""
        with contextlib.suppress(Error):  # the worker's disk may be full, and `rm` then needs --force
            self.host.remote(working_copy.note_fetched)(self.copy["root"], self.copy["token"])


def find(target: Target, run: Run) -> list[WorkerResult]:
    """Returns a run's results on workers, in the order in which they apply on top of the run folder.

    Warns of workers that cannot be reached. Without SSH, it moves the results to the head and returns none.
    """
    waiting = [copy for copy in _ledger(target, run) if copy["state"] != RETURNED]
    if not waiting:
        return []

    hosts = _hosts(target)
    if not hosts and isinstance(target.store, RayStore):
        _bring_to_head(target.store, run)
        return []

    absent = [copy for copy in waiting if copy["node"] not in hosts or copy["state"] == SUPERSEDED]
    present = target.store.remote(listing.entries)(run.id)
    found = []
    while waiting:
        copy = waiting.pop(0)
        host = hosts.get(copy["node"])
        if host:
            work = host.remote(working_copy.work, DISK_SECONDS)(copy["root"], copy["token"], copy["whole"])
            merge = working_copies.merge(copy, work, present, working_copies.may_delete(copy, absent))
            result = WorkerResult(copy, host, work, merge)
            if merge:
                found.append(result)
            present = overlaid(present, [result])

            # A working copy may have lent out working copies of its own.
            nested = working_copies.parse(work["ledger"])
            waiting += [inner for inner in nested if inner["state"] != RETURNED]
        elif copy["whole"] or copy["state"] == AHEAD:
            where = working_copies.whereabouts(copy)
            console.warn(f"{run.id} may have more files {where}, and that node cannot be reached")
    return found


def overlaid(entries: Entries, results: Sequence[WorkerResult]) -> Entries:
    """Returns the entries that a run folder would have once these results of workers were merged into it."""
    for result in results:
        deleted = set(result.merge.deleted)
        entries = {name: entry for name, entry in entries.items() if name not in deleted}
        entries |= {target: result.work["changed"][name] for name, target in result.merge.moves.items()}

        parents: set[str] = set()
        for target in result.merge.moves.values():
            parents.update(str(parent) for parent in PurePosixPath(target).parents[:-1])
        entries = {name: {"kind": "folder", "mode": 0o755} for name in sorted(parents)} | entries
    return entries


def check_removable(target: Target, run: Run, checkpoints: bool) -> None:
    """Raises an error if a run has results that exist only on a worker, and have not been fetched.

    With `checkpoints`, only the run's checkpoints are about to be deleted, so only they count.
    """
    for result in find(target, run):
        names = list(result.merge.moves)
        if checkpoints:
            names = [name for name in names if name.startswith(protocol.CHECKPOINTS)]
        if names and not result.work["fetched"] and result.copy["state"] != SUPERSEDED:
            raise BadInput(
                f"the newest files of {run.id} are only {working_copies.whereabouts(result.copy)}; get them "
                f"with `clusterctl fetch {run.id}` first, or add --force to delete them too"
            )


def remove(target: Target, run: Run) -> int:
    """Deletes a run's working copies on the workers that can be reached, and returns the bytes freed."""
    freed = 0
    copies = _ledger(target, run)
    hosts = _hosts(target) if copies else {}
    for copy in copies:
        host = hosts.get(copy["node"])
        if not host:
            continue
        with contextlib.suppress(Error):  # `rm` names the nodes that fail
            freed += host.remote(working_copy.remove, DISK_SECONDS)(copy["root"], copy["token"])
    return freed


def _ledger(target: Target, run: Run) -> list[WorkingCopy]:
    """Returns the working copies that an ended run has recorded. A live run's are left to its runner."""
    if run.live or not run.has_folder:
        return []
    try:
        return working_copies.parse(read_json(target.store, f"{run.id}/{LEDGER}"))
    except Refusal as error:
        raise Error(f"{run.id}: {error}") from None


def _hosts(target: Target) -> dict[str, Host]:
    """Returns the nodes that can be reached by SSH, by name."""
    if not target.uploader or not target.uploader.reachable:
        return {}
    hosts, _ = target.uploader.reachable()
    return hosts


def _bring_to_head(store: RayStore, run: Run) -> None:
    """Moves a run's results from the workers to the head, the only node that can be read without SSH."""
    program = f"{recall_process.MODULE} {shlex.quote(store.path(run.id))} {recall_process.ENDED}"
    stranded = store.ask(program, recall_process.REPLY, f"gather the files of {run.id}", DISK_SECONDS)
    if stranded:
        console.warn(f"{stranded}\nWithout SSH to the nodes, fetching these files needs room on the head")
