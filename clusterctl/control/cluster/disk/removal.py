"""`rm`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.cluster.disk import earlier
from clusterctl.control.cluster.disk.nodes import DISK_SECONDS, Disks
from clusterctl.control.runs import runs, worker_results
from clusterctl.control.runs.histories import Survey
from clusterctl.control.runs.runs import Run, Target
from clusterctl.errors import BadInput
from clusterctl.node.runs import disk, histories
from clusterctl.node.runs.histories import History


def remove(
    disks: Disks, target: Target, texts: Sequence[str], checkpoints: bool, force: bool
) -> Iterator[tuple[Run, int]]:
    """Yields each run once it is deleted, with the bytes freed. Deletes none if one of them must stay."""
    survey = _survey(disks, target)
    found = [*{run.id: run for text in texts for run in _find(disks, target, text, checkpoints)}.values()]
    runs.check_owner(found, "delete the checkpoints of" if checkpoints else "delete", force)
    resuming = {one.id.rpartition("-")[0] for one in runs.starting(target)}
    busy = [run.id for run in found if run.id in resuming]
    if busy:
        raise BadInput(f"{busy[0]} is being resumed; wait until it has started, and stop it first")
    if checkpoints:
        runs.check_ended(found)
    else:
        runs.check_removable(target, found)
    folders = earlier.doomed(survey, [run.id for run in found], checkpoints, force)
    if target.courier:  # a node that is down is then tried once, and not for each run
        reachable = {host.name: host for host in disks.hosts}
        target = replace(target, courier=replace(target.courier, reachable=lambda: (reachable, {})))
    for run in () if force else found:
        worker_results.check_removable(target, run, checkpoints)
    for run in found:
        lent = 0 if checkpoints else worker_results.remove(target, run)
        size = _remove_folders(survey, folders[run.id])
        named = survey.names().get(run.id)
        is_whole_run = not named or named["run"] == run.id
        if checkpoints and run.has_folder:
            size += target.store.remote(disk.remove_checkpoints, DISK_SECONDS)(run.id)
        size += _remove_copies(disks, run) if is_whole_run else 0
        if not checkpoints and is_whole_run:
            if named:  # what is left of it lies at the head's own paths
                _survey(disks, target)
            size += runs.remove(target, replace(run, has_folder=run.has_folder and not named))
        yield run, size + lent
    if survey.names():
        _survey(disks, target)
    left = "copies" if checkpoints else "copies, and until `down` any secrets,"
    for name, error in disks.errors().items():
        ids = " ".join(run.id for run in found)
        console.warn(f"{name} keeps any {left} of {ids}; `du` shows copies once it is back: {error}")


def _survey(disks: Disks, target: Target) -> Survey:
    """A node whose histories cannot be read keeps its copies too."""
    if not target.histories:
        return Survey(disks.inventory.head, {}, {}, {})
    survey = target.histories.survey(disks.failures)
    disks.failures |= survey.silent
    return survey


def _remove_folders(survey: Survey, folders: list[History]) -> int:
    """The latest goes last, so that no earlier one takes its place if this is cut short."""
    return sum(survey.hosts[one["node"]].remote(histories.remove, DISK_SECONDS)(one) for one in folders[::-1])


def _find(disks: Disks, target: Target, text: str, checkpoints: bool) -> list[Run]:
    """A run of which only part of a second copy is left must be named by its whole ID."""
    try:
        return runs.find_all(target, text)
    except runs.NoSuchRun:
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
