"""Measures what clusterctl keeps on a node's disk, and deletes checkpoints and backups."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypedDict

from .. import Refusal, paths
from ..files import file_io, inbox
from . import histories, history_order, run_state, run_storage
from .run_backups import BACKUPS, MANIFEST, NEXT

RUNS = "runs"
CHECKPOINTS = "checkpoints"
BACKUP_KIND = "copies"
DELETED = ".clusterctl-deleted-"


class Usage(TypedDict):
    """The bytes that clusterctl's files take on one node's disk, by kind of file and by run."""

    kinds: dict[str, int]  # bytes
    runs: dict[str, dict[str, int]]  # for each run, the bytes of the kinds RUNS, CHECKPOINTS and BACKUP_KIND


def claim(folders: list[str], ticket: str, node: str) -> dict[str, str]:
    """Chooses one node to handle each folder, so that a folder on a shared disk is measured or pruned only
    once.

    Returns, for each folder, the name of the first node that called this function with the same `ticket`.
    """
    return {folder: inbox.claim(folder, ticket, node) for folder in folders}


def release(folders: list[str], ticket: str) -> None:
    """Removes the marks that `claim` has left in these folders for `ticket`."""
    for folder in folders:
        inbox.release(folder, ticket)


def ray_folder(cluster: str) -> str:
    """Returns the folder in which the cluster's Ray keeps its sessions and logs on this node."""
    return str(paths.live_dir(cluster))


def stats(path: Path) -> Iterator[os.stat_result]:
    """Yields the `lstat` result of `path` and of everything below it. Symbolic links are not followed."""
    with contextlib.suppress(OSError):  # the path has just been deleted, or is private to another user
        yield path.lstat()
        if not path.is_symlink() and path.is_dir():
            for child in path.iterdir():
                yield from stats(child)


def size(tops: Iterable[Path], seen: set[tuple[int, int]] | None = None) -> int:
    """Returns the bytes that these files and folders take on the disk.

    A file with several hard links counts once. Pass the same set `seen` to extend that over several calls.
    """
    if seen is None:
        seen = set()

    total = 0
    for path in tops:
        for facts in stats(path):
            inode = (facts.st_dev, facts.st_ino)
            if inode not in seen:
                seen.add(inode)
                total += facts.st_blocks * 512
    return total


def usage(path: str | None, others: dict[str, str] | None = None) -> Usage:
    """Measures the folder of runs `path`, and the folders in `others`, which maps each to its kind."""
    found = Usage(kinds={}, runs={})
    seen: set[tuple[int, int]] = set()  # a file counts only under the first kind that reaches it

    def count(kind: str, folder: Path, run_id: str = "") -> None:
        amount = size([folder], seen)
        found["kinds"][kind] = found["kinds"].get(kind, 0) + amount
        if run_id:
            of_run = found["runs"].setdefault(run_id, {})
            of_run[kind] = of_run.get(kind, 0) + amount

    kinds = {path: RUNS} if path else {}
    kinds.update(others or {})
    for name, kind in kinds.items():
        folder = Path(name).expanduser().resolve()
        if kind == RUNS:
            for run in folder.glob("[!.]*"):
                count(CHECKPOINTS, run / CHECKPOINTS, run.name)
                count(RUNS, run, run.name)
            for backup in folder.glob(f"{BACKUPS}/[!.]*"):
                count(BACKUP_KIND, backup, backup.name)
            for aside in folder.glob(f"{histories.EARLIER}/*@*"):
                count(RUNS, aside, aside.name.rpartition("@")[0])
        count(kind, folder)
    return found


def discard(path: Path) -> int:
    """Deletes a file or folder, and returns the bytes freed.

    The path is first renamed to a hidden name, so that readers never see it half deleted.
    """
    freed = size([path])
    with contextlib.suppress(FileNotFoundError):
        path.rename(path.with_name(DELETED + os.urandom(4).hex()))

    for hidden in path.parent.glob(f"{DELETED}*"):  # this includes what an interrupted call has left
        if not hidden.is_symlink():
            for folder, _, _ in os.walk(hidden):
                with contextlib.suppress(OSError):
                    Path(folder).chmod(0o700)  # a job may have made the folder read-only
        with contextlib.suppress(FileNotFoundError):  # another node with the same disk is deleting it too
            file_io.delete(hidden)
    return freed


def remove_checkpoints(path: str) -> int:
    """Deletes the checkpoints of a run that has ended, and returns the bytes freed.

    No resume can begin meanwhile.
    """
    run = Path(path).expanduser()
    histories.keep_position(run)
    with run_storage.mutex(run):
        state = run_state.read(run)
        if state.get("status") not in run_state.ENDED:
            raise Refusal(f"{run.name} is {state.get('status')}, so its checkpoints stay; stop it first")
        return discard(run / CHECKPOINTS)


def remove_backups(folders: list[str], run_id: str) -> int:
    """Deletes a run's backup on this node, and any checkpoints that the run's command wrote here as a worker.

    Returns the bytes freed.
    """
    freed = 0
    for folder in folders:
        runs = Path(folder).expanduser()
        freed += discard(runs / BACKUPS / run_id)
        histories.delete_staged(runs / run_id)
        if not history_order.is_run_folder(runs / run_id):
            freed += discard(runs / run_id / CHECKPOINTS)
    return freed


def backup_owners(folders: list[str], cluster: str) -> dict[str, str | None]:
    """Returns the owner of each run that has a backup in these folders of runs, keyed by the run's ID.

    Several clusters may share a folder of runs, so other clusters' backups are left out.
    """
    owners = {}
    for folder in folders:
        for backup in Path(folder).expanduser().glob(f"{BACKUPS}/[!.]*"):
            manifest = file_io.read_json(backup / MANIFEST) or file_io.read_json(backup / NEXT / MANIFEST)
            state = manifest.get("state", {})
            if state.get("cluster", cluster) == cluster:
                owners[backup.name] = state.get("owner")
    return owners
