"""An ended run's results that are still on a worker: its runner was killed, or the head's disk is full."""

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
class Held:
    """A working copy's work that the run folder lacks."""

    copy: WorkingCopy
    host: Host
    work: Changes
    merge: Merge

    @property
    def place(self) -> tuple[SshStore, str]:
        """Returns a store, and the copy's name in it."""
        root = PurePosixPath(self.copy["root"])
        return SshStore(self.host, str(root.parent)), root.name

    def note_fetched(self) -> None:
        with contextlib.suppress(Error):  # its disk is full too, and `rm` then needs --force
            self.host.remote(working_copy.note_fetched)(self.copy["root"], self.copy["token"])


def find(target: Target, run: Run) -> list[Held]:
    """Returns the work in the order in which it goes on top of the run folder. Warns of any out of reach."""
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
            found += [Held(copy, host, work, merge)] if merge else []
            present = overlaid(present, [Held(copy, host, work, merge)])
            waiting += [one for one in working_copies.parse(work["ledger"]) if one["state"] != RETURNED]
        elif copy["whole"] or copy["state"] == AHEAD:
            where = working_copies.whereabouts(copy)
            console.warn(f"{run.id} may have more files {where}, and that node cannot be reached")
    return found


def overlaid(entries: Entries, held: Sequence[Held]) -> Entries:
    """Returns the entries that the run folder would have with this work."""
    for one in held:
        deleted = set(one.merge.deleted)
        entries = {name: entry for name, entry in entries.items() if name not in deleted}
        entries |= {target: one.work["changed"][name] for name, target in one.merge.moves.items()}
        parents = {
            str(up) for target in one.merge.moves.values() for up in PurePosixPath(target).parents[:-1]
        }
        entries = {name: {"kind": "folder", "mode": 0o755} for name in sorted(parents)} | entries
    return entries


def check_removable(target: Target, run: Run, checkpoints: bool) -> None:
    """Refuse to delete results of which neither the head nor a laptop has a copy."""
    for one in find(target, run):
        names = [name for name in one.merge.moves if name.startswith(protocol.CHECKPOINTS) or not checkpoints]
        if names and not one.work["fetched"] and one.copy["state"] != SUPERSEDED:
            raise BadInput(
                f"the newest files of {run.id} are only {working_copies.whereabouts(one.copy)}; get them "
                f"with `clusterctl fetch {run.id}` first, or add --force to delete them too"
            )


def remove(target: Target, run: Run) -> int:
    """Delete the run's working copies, and return the bytes freed."""
    freed = 0
    copies = _ledger(target, run)
    hosts = _hosts(target) if copies else {}
    for copy in (copy for copy in copies if copy["node"] in hosts):
        with contextlib.suppress(Error):  # `rm` names the nodes that fail
            freed += hosts[copy["node"]].remote(working_copy.remove, DISK_SECONDS)(
                copy["root"], copy["token"]
            )
    return freed


def _ledger(target: Target, run: Run) -> list[WorkingCopy]:
    """A live run's runner sees to its copies."""
    if run.live or not run.has_folder:
        return []
    try:
        return working_copies.parse(read_json(target.store, f"{run.id}/{LEDGER}"))
    except Refusal as error:
        raise Error(f"{run.id}: {error}") from None


def _hosts(target: Target) -> dict[str, Host]:
    return target.uploader.reachable()[0] if target.uploader and target.uploader.reachable else {}


def _bring_to_head(store: RayStore, run: Run) -> None:
    """Without SSH, files reach this machine only through the head."""
    program = f"{recall_process.MODULE} {shlex.quote(store.path(run.id))} {recall_process.ENDED}"
    stranded = store.ask(program, recall_process.REPLY, f"gather the files of {run.id}", DISK_SECONDS)
    if stranded:
        console.warn(f"{stranded}\nWithout SSH to the nodes, that needs room on the head")
