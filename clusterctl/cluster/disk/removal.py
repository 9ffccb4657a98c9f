"""`rm`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from clusterctl import console
from clusterctl.cluster.disk.nodes import DISK_SECONDS, Disks
from clusterctl.errors import BadInput
from clusterctl.node import disk
from clusterctl.runfolder import protocol
from clusterctl.runs import runs
from clusterctl.runs.runs import Run, Target


def remove(
    disks: Disks, target: Target, texts: Sequence[str], checkpoints: bool, force: bool
) -> Iterator[tuple[Run, int]]:
    """Yields each run once it is deleted, with the bytes freed. Deletes none if one of them must stay."""
    found = [*{run.id: run for text in texts for run in _find(disks, target, text, checkpoints)}.values()]
    runs.check_owner(found, "delete the checkpoints of" if checkpoints else "delete", force)
    resuming = {one.id.rpartition("-")[0] for one in runs.starting(target)}
    if busy := [run.id for run in found if run.id in resuming]:
        raise BadInput(f"{busy[0]} is being resumed; wait until it has started, and stop it first")
    if checkpoints:
        runs.check_ended(found)
    else:
        runs.check_removable(target, found)
    if target.courier:  # a node that is down is then tried once, and not for each run
        reachable = {host.name: host for host in disks.hosts}
        target = replace(target, courier=replace(target.courier, reachable=lambda: (reachable, {})))
    for run in found:
        if checkpoints:
            size = target.store.remote(disk.remove_checkpoints, DISK_SECONDS)(run.id) if run.has_folder else 0
        else:
            size = runs.remove(target, run)
        yield run, size + _remove_copies(disks, run)
    left = "copies" if checkpoints else "copies, and until `down` any secrets,"
    for name, error in disks.errors().items():
        ids = " ".join(run.id for run in found)
        console.warn(f"{name} keeps any {left} of {ids}; `du` shows copies once it is back: {error}")


def _find(disks: Disks, target: Target, text: str, checkpoints: bool) -> list[Run]:
    """A run of which only a second copy is left must be named by its whole ID."""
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
        lambda host: host.remote(disk.remove_copies, DISK_SECONDS)(disks.runs_dirs(host), run.id)
    )
    return sum(freed.values())
