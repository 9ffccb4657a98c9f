"""Implements `rm`, which deletes runs, or only their checkpoints, along with their backups."""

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
    """Deletes the runs that `texts` name, and yields each deleted run with the number of bytes freed.

    With `checkpoints`, only checkpoints and backups are deleted. If any of the runs may not be deleted,
    nothing is.
    """
    scan = _scan(disks, target)
    by_id = {}
    for text in texts:
        for run in _find(disks, target, text, checkpoints):
            by_id[run.id] = run
    found = list(by_id.values())

    _check_removable(target, found, checkpoints, force)
    folders = earlier.folders_to_delete(scan, list(by_id), checkpoints, force)
    if target.uploader:  # a node that is down is then tried once, and not for each run
        reachable = {host.name: host for host in disks.hosts}
        target = replace(target, uploader=replace(target.uploader, reachable=lambda: (reachable, {})))
    if not force:
        for run in found:
            worker_results.check_removable(target, run, checkpoints)

    for run in found:
        yield run, _remove_run(disks, target, scan, run, folders[run.id], checkpoints)
    if scan.names():
        _scan(disks, target)  # updates the head's record of where the histories are

    secrets = "" if checkpoints else ", and keeps their secrets until `down`"
    ids = " ".join(by_id)
    for name, error in disks.errors().items():
        console.warn(
            f"{name} keeps any backups of {ids}{secrets}, since deleting there failed. "
            f"`du` shows the backups once the node is back: {error}"
        )


def _check_removable(target: Target, found: list[Run], checkpoints: bool, force: bool) -> None:
    """Raises an error if any of the runs belongs to another user, is being resumed or has not ended."""
    action = "delete the checkpoints of" if checkpoints else "delete"
    lookup.check_owner(found, action, force)

    resuming = {run.id.rpartition("-")[0] for run in runs.starting(target)}
    busy = [run.id for run in found if run.id in resuming]
    if busy:
        raise BadInput(f"{busy[0]} is being resumed; wait until it has started, and stop it first")

    if checkpoints:
        deletion.check_ended(found)
    else:
        deletion.check_removable(target, found)


def _remove_run(
    disks: Disks, target: Target, scan: HistoryScan, run: Run, folders: list[History], checkpoints: bool
) -> int:
    """Deletes one run, or only its checkpoints and backups, and returns the number of bytes freed."""
    freed = 0
    if not checkpoints:
        freed += worker_results.remove(target, run)
    freed += _remove_folders(scan, folders)

    named = scan.names().get(run.id)
    is_whole_run = not named or named["run"] == run.id
    if checkpoints and run.has_folder:
        freed += target.store.remote(disk.remove_checkpoints, DISK_SECONDS)(run.id)
    if is_whole_run:
        freed += _remove_backups(disks, run)

    if is_whole_run and not checkpoints:
        if named:  # scan again, since what is left of the run is now at the head's own paths
            _scan(disks, target)
        freed += deletion.remove(target, replace(run, has_folder=run.has_folder and not named))
    return freed


def _scan(disks: Disks, target: Target) -> HistoryScan:
    """Lists the runs' histories on all nodes.

    A node that cannot be asked counts as failed, so its backups are not deleted either.
    """
    if not target.histories:
        return HistoryScan(disks.inventory.head, {}, {}, {})
    scan = target.histories.scan(disks.failures)
    disks.failures |= scan.unreachable
    return scan


def _remove_folders(scan: HistoryScan, folders: list[History]) -> int:
    """Deletes these folders of one run, and returns the number of bytes freed.

    The latest is deleted last, so that no earlier folder becomes the latest if the deletion is interrupted.
    """
    freed = 0
    for history in reversed(folders):
        host = scan.hosts[history["node"]]
        freed += host.remote(histories.remove, DISK_SECONDS)(history)
    return freed


def _find(disks: Disks, target: Target, text: str, checkpoints: bool) -> list[Run]:
    """Returns the runs that one argument of `rm` names.

    A run of which only an incomplete backup is left is found only by its full ID.
    """
    try:
        return lookup.find_all(target, text)
    except lookup.NoSuchRun:
        if checkpoints:
            raise
        owners = disks.backup_owners()
        if text not in owners:
            raise
        return [Run(text, text, protocol.FAILED, "", 0, None, text, has_folder=False, owner=owners[text])]


def _remove_backups(disks: Disks, run: Run) -> int:
    """Deletes a run's backups on all nodes, and returns the number of bytes freed."""
    if "/" in run.id or run.id.startswith("."):  # another client of Ray may choose any ID
        return 0
    freed = disks.each(
        lambda host: host.remote(disk.remove_backups, DISK_SECONDS)(disks.runs_dirs(host), run.id)
    )
    return sum(freed.values())
