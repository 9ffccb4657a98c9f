"""Measures what clusterctl keeps on a node's disk, and deletes checkpoints and second copies."""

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
    kinds: dict[str, int]  # bytes
    runs: dict[str, dict[str, int]]  # the same of RUNS, CHECKPOINTS and BACKUP_KIND, for each run


def claim(folders: list[str], ticket: str, node: str) -> dict[str, str]:
    """Returns, for each folder, the first of the nodes that share it to have asked with this ticket."""
    return {folder: inbox.claim(folder, ticket, node) for folder in folders}


def release(folders: list[str], ticket: str) -> None:
    for folder in folders:
        inbox.release(folder, ticket)


def ray_folder(cluster: str) -> str:
    return str(paths.live_dir(cluster))


def stats(path: Path) -> Iterator[os.stat_result]:
    """Yields the facts of `path` and of all below it. Links are not followed."""
    with contextlib.suppress(OSError):  # it has just been deleted, or is private to another user
        yield path.lstat()
        for child in [] if path.is_symlink() or not path.is_dir() else path.iterdir():
            yield from stats(child)


def size(tops: Iterable[Path], seen: set[tuple[int, int]] | None = None) -> int:
    """Returns the bytes that they take on the disk. A file with several names counts once in `seen`."""
    total = 0
    seen = set() if seen is None else seen
    for facts in (facts for path in tops for facts in stats(path)):
        if (facts.st_dev, facts.st_ino) not in seen:
            seen.add((facts.st_dev, facts.st_ino))
            total += facts.st_blocks * 512
    return total


def usage(path: str | None, others: dict[str, str] | None = None) -> Usage:
    """Measures the runs folder `path`, and `others`, which gives each further folder's kind."""
    found = Usage(kinds={}, runs={})
    seen: set[tuple[int, int]] = set()

    def count(kind: str, folder: Path, run: str = "") -> None:
        amount = size([folder], seen)
        for sizes in [found["kinds"], *([found["runs"].setdefault(run, {})] if run else [])]:
            sizes[kind] = sizes.get(kind, 0) + amount

    for name, kind in {**({path: RUNS} if path else {}), **(others or {})}.items():
        folder = Path(name).expanduser().resolve()
        for run in folder.glob("[!.]*") if kind == RUNS else ():
            count(CHECKPOINTS, run / CHECKPOINTS, run.name)
            count(RUNS, run, run.name)
        for copy in folder.glob(f"{BACKUPS}/[!.]*") if kind == RUNS else ():
            count(BACKUP_KIND, copy, copy.name)
        for aside in folder.glob(f"{histories.EARLIER}/*@*") if kind == RUNS else ():
            count(RUNS, aside, aside.name.rpartition("@")[0])
        count(kind, folder)
    return found


def discard(path: Path) -> int:
    """Delete a file or folder, which readers never see half deleted. Returns the bytes that it took."""
    freed = size([path])
    with contextlib.suppress(FileNotFoundError):
        path.rename(path.with_name(DELETED + os.urandom(4).hex()))
    for hidden in path.parent.glob(f"{DELETED}*"):  # also those of a call that was interrupted
        for folder, _, _ in [] if hidden.is_symlink() else os.walk(hidden):
            with contextlib.suppress(OSError):
                Path(folder).chmod(0o700)  # a job may have made it read-only
        with contextlib.suppress(FileNotFoundError):  # a node with the same disk is at it too
            file_io.delete(hidden)
    return freed


def remove_checkpoints(path: str) -> int:
    """Delete the checkpoints of a run that has ended. No resume can begin meanwhile."""
    run = Path(path).expanduser()
    histories.keep_position(run)
    with run_storage.mutex(run):
        state = run_state.read(run)
        if state.get("status") not in run_state.ENDED:
            raise Refusal(f"{run.name} is {state.get('status')}, so its checkpoints stay; stop it first")
        return discard(run / CHECKPOINTS)


def remove_backups(folders: list[str], run_id: str) -> int:
    """Delete the second copy of a run, and the checkpoints that its driver has left on this node."""
    freed = 0
    for runs in (Path(folder).expanduser() for folder in folders):
        freed += discard(runs / BACKUPS / run_id)
        histories.delete_staged(runs / run_id)
        if not history_order.is_run_folder(runs / run_id):
            freed += discard(runs / run_id / CHECKPOINTS)
    return freed


def backup_owners(folders: list[str], cluster: str) -> dict[str, str | None]:
    """Clusters may share a folder of runs, so the copies of another are left out."""
    found = {}
    for copy in (copy for folder in folders for copy in Path(folder).expanduser().glob(f"{BACKUPS}/[!.]*")):
        manifest = file_io.read_json(copy / MANIFEST) or file_io.read_json(copy / NEXT / MANIFEST)
        state = manifest.get("state", {})
        if state.get("cluster", cluster) == cluster:
            found[copy.name] = state.get("owner")
    return found
