"""Puts a working copy's work into the run folder all at once, so that no try starts from a part of it.

The work is first copied to a staging folder. A journal then lists the changes; whoever finds it makes them.
"""

import contextlib
import os
from pathlib import Path

from clusterctl.common.runfolder.working_copies import INCOMING, Merge
from clusterctl.node import Refusal
from clusterctl.node.files import copier, copy_target, file_io
from clusterctl.node.runs.working_copy import Entries

STAGED = f"{INCOMING}/files"
JOURNAL = f"{INCOMING}/journal.json"
FULL = "its disk is full"


def receive(folder: Path, source: copier.CopySource, entries: Entries, merged: Merge) -> None:
    """An OSError or a Refusal leaves the folder as it was. After any other error, the next call resumes."""
    wanted = {name: entries[name] for name in merged.moves}
    try:
        _check_room(folder, wanted, merged)
        (folder / STAGED).mkdir(parents=True, exist_ok=True)
        for name in copier.of_kind(wanted, "file"):
            _seed(folder / merged.moves[name], folder / STAGED / name)
        copier.copy(source, copier.CopyTarget(folder / STAGED), wanted, verify=True).require()
        file_io.write_json(folder / JOURNAL, {"moves": merged.moves, "deleted": merged.deleted})
    except (OSError, Refusal):
        file_io.delete(folder / INCOMING)
        raise
    copy_target.sync([folder / INCOMING])
    finish(folder)


def _check_room(folder: Path, wanted: Entries, merged: Merge) -> None:
    """A copy that cannot succeed would only fill the disk for every other run."""
    size = -sum(size for name, (size, _) in file_io.tree(folder / STAGED).items())
    for name, entry in copier.of_kind(wanted, "file").items():
        held = folder / merged.moves[name]
        size += 0 if held.is_file() and held.stat().st_size == entry["size"] else entry["size"]
    if size > (free := file_io.free_bytes(str(folder))):
        raise Refusal(f"{FULL}: they take {size / 1e6:,.0f} MB, and it has {free / 1e6:,.0f} MB free")


def _seed(held: Path, staged: Path) -> None:
    """With the folder's version in its place, a file that has grown needs only its new bytes."""
    if held.is_file() and not held.is_symlink():
        with contextlib.suppress(OSError):  # it is there already, or the file system has no links
            staged.parent.mkdir(parents=True, exist_ok=True)
            os.link(held, staged)


def finish(folder: Path) -> None:
    """Make the changes in the journal, if there is one. This may be cut short and repeated."""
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
    """A folder stays if another rank has written in it, and what has become a link is not followed."""
    path = folder / name
    if not all(_is_folder(folder / up) for up in Path(name).parents[:-1]):
        return
    if not _is_folder(path):
        path.unlink(missing_ok=True)
    elif not any(path.iterdir()):
        path.rmdir()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
