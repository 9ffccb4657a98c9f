"""`rm`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.cluster.disk import earlier
from clusterctl.control.cluster.disk.nodes import DISK_SECONDS, Disks
from clusterctl.control.runs import deletion, lookup, runs, worker_results
from clusterctl.control.runs.histories import HistoryScan
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.errors import BadInput
from clusterctl.node.runs import disk, histories
from clusterctl.node.runs.histories import History


def remove(
    disks: Disks, target: Target, texts: Sequence[str], checkpoints: bool, force: bool
) -> Iterator[tuple[Run, int]]:
    """Yields each run once it is deleted, with the bytes freed. Deletes none if one of them must stay."""
    scan = _scan(disks, target)
    found = [*{run.id: run for text in texts for run in _find(disks, target, text, checkpoints)}.values()]
    lookup.check_owner(found, "delete the checkpoints of" if checkpoints else "delete", force)
    resuming = {one.id.rpartition("-")[0] for one in runs.starting(target)}
    busy = [run.id for run in found if run.id in resuming]
    if busy:
        raise BadInput(f"{busy[0]} is being resumed; wait until it has started, and stop it first")
    if checkpoints:
        deletion.check_ended(found)
    else:
        deletion.check_removable(target, found)
    folders = earlier.doomed(scan, [run.id for run in found], checkpoints, force)
    if target.uploader:  # a node that is down is then tried once, and not for each run
        reachable = {host.name: host for host in disks.hosts}
        target = replace(target, uploader=replace(target.uploader, reachable=lambda: (reachable, {})))
    for run in () if force else found:
        worker_results.check_removable(target, run, checkpoints)
    for run in found:
        lent = 0 if checkpoints else worker_results.remove(target, run)
        size = _remove_folders(scan, folders[run.id])
        named = scan.names().get(run.id)
        is_whole_run = not named or named["run"] == run.id
        if checkpoints and run.has_folder:
            size += target.store.remote(disk.remove_checkpoints, DISK_SECONDS)(run.id)
        size += _remove_copies(disks, run) if is_whole_run else 0
        if not checkpoints and is_whole_run:
            if named:  # what is left of it lies at the head's own paths
                _scan(disks, target)
            size += deletion.remove(target, replace(run, has_folder=run.has_folder and not named))
        yield run, size + lent
    if scan.names():
        _scan(disks, target)
    left = "copies" if checkpoints else "copies, and until `down` any secrets,"
    for name, error in disks.errors().items():
        ids = " ".join(run.id for run in found)
        console.warn(f"{name} keeps any {left} of {ids}; `du` shows copies once it is back: {error}")


def _scan(disks: Disks, target: Target) -> HistoryScan:
    """A node whose histories cannot be read keeps its copies too."""
    if not target.histories:
        return HistoryScan(disks.inventory.head, {}, {}, {})
    scan = target.histories.scan(disks.failures)
    disks.failures |= scan.unreachable
    return scan


def _remove_folders(scan: HistoryScan, folders: list[History]) -> int:
    """The latest goes last, so that no earlier one takes its place if this is cut short."""
    return sum(scan.hosts[one["node"]].remote(histories.remove, DISK_SECONDS)(one) for one in folders[::-1])


def _find(disks: Disks, target: Target, text: str, checkpoints: bool) -> list[Run]:
    """A run of which only part of a second copy is left must be named by its whole ID."""
    try:
        return lookup.find_all(target, text)
    except lookup.NoSuchRun:
        if checkpoints or text not in (owners := disks.copy_owners()):
            raise
        return [Run(text, text, protocol.FAILED, "", 0, None, text, has_folder=False, owner=owners[text])]


def _remove_copies(disks: Disks, run: Run) -> int:
    if "/" in run.id or run.id.startswith("."):  # another client of Ray may choose any ID
        return 0
    freed = disks.each(
        lambda host: host.remote(disk.remove_backups, DISK_SECONDS)(disks.runs_dirs(host), run.id)
    )
    return sum(freed.values())
