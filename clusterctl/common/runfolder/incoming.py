"""Applies a working copy's changes to the run folder atomically, so that no try starts from half of them.

The files are first copied to a staging folder. A journal then lists the changes, and any process that finds
the journal applies them.
"""

import contextlib
import os
from pathlib import Path

from clusterctl.common.runfolder.working_copies import INCOMING, Merge
from clusterctl.node import Refusal
from clusterctl.node.files import copier, copy_target, endpoints, file_io
from clusterctl.node.runs.working_copy import Entries

STAGED = f"{INCOMING}/files"
JOURNAL = f"{INCOMING}/journal.json"
FULL = "its disk is full"


def receive(folder: Path, source: endpoints.CopySource, entries: Entries, merged: Merge) -> None:
    """Copies a working copy's changed files to the staging folder, and then applies them to the run folder.

    If the copy fails with an OSError or a Refusal, the run folder stays as it was. After any other error, the
    next call goes on with the files that have arrived.
    """
    wanted = {name: entries[name] for name in merged.moves}
    try:
        _check_room(folder, wanted, merged)
        (folder / STAGED).mkdir(parents=True, exist_ok=True)
        for name in copier.of_kind(wanted, "file"):
            _seed(folder / merged.moves[name], folder / STAGED / name)
        copier.copy(source, endpoints.CopyTarget(folder / STAGED), wanted, verify=True).require()
        file_io.write_json(folder / JOURNAL, {"moves": merged.moves, "deleted": merged.deleted})
    except (OSError, Refusal):
        file_io.delete(folder / INCOMING)
        raise
    copy_target.sync([folder / INCOMING])
    finish(folder)


def _check_room(folder: Path, wanted: Entries, merged: Merge) -> None:
    """Raises a Refusal if the files will not fit on the disk.

    A copy that cannot succeed would only fill the disk for every other run.
    """
    already_staged = sum(size for size, _ in file_io.tree(folder / STAGED).values())
    needed = -already_staged
    for name, entry in copier.of_kind(wanted, "file").items():
        held = folder / merged.moves[name]
        has_same_size = held.is_file() and held.stat().st_size == entry["size"]
        if not has_same_size:
            needed += entry["size"]

    free = file_io.free_bytes(str(folder))
    if needed > free:
        raise Refusal(f"{FULL}: the files take {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")


def _seed(held: Path, staged: Path) -> None:
    """Hard-links the run folder's version of a file into the staging folder.

    If the file has only grown, the copy then needs just the new bytes.
    """
    if held.is_file() and not held.is_symlink():
        with contextlib.suppress(OSError):  # it is there already, or the file system has no links
            staged.parent.mkdir(parents=True, exist_ok=True)
            os.link(held, staged)


def finish(folder: Path) -> None:
    """Applies the changes that the journal lists, if there is one. It is safe to interrupt and repeat."""
    journal = file_io.read_json(folder / JOURNAL)
    if not journal:
        return

    for name, target in sorted(journal["moves"].items()):
        _move(folder / STAGED / name, folder / target)
    for name in sorted(journal["deleted"], reverse=True):  # a folder's contents come first
        _delete(folder, name)

    copy_target.sync({(folder / target).parent for target in journal["moves"].values()} | {folder})
    file_io.delete(folder / JOURNAL)
    file_io.delete(folder / INCOMING)
    copy_target.sync([folder])


def _move(staged: Path, target: Path) -> None:
    """Moves a staged file or folder to its place in the run folder, and replaces what is there."""
    if not os.path.lexists(staged):  # it was moved before an interruption
        return
    is_folder = _is_folder(staged)
    if is_folder != _is_folder(target):
        file_io.delete(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_folder:
        target.mkdir(staged.stat().st_mode & 0o777, exist_ok=True)
    else:
        staged.replace(target)


def _delete(folder: Path, name: str) -> None:
    """Deletes a file or an empty folder from the run folder.

    A folder stays if another rank has written in it. Nothing is deleted through a symbolic link.
    """
    path = folder / name
    if not all(_is_folder(folder / up) for up in Path(name).parents[:-1]):
        return
    if not _is_folder(path):
        path.unlink(missing_ok=True)
    elif not any(path.iterdir()):
        path.rmdir()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
