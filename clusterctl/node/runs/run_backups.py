"""Second copies of runs, in `.copies/ID` of a node's runs folder.

A copy is laid out like its run folder, and is whole while it has a manifest. Each sender fills a staging
folder of its own, in which unchanged files are hard links. That becomes the subfolder `.next` and then the
copy, so that at every moment one of the two is whole. A copy is never replaced by one of earlier work.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Dict, TypedDict, cast

from .. import Refusal
from ..files import copier, copy_target
from ..files import file_io as files
from . import history_order, run_state, run_storage
from .run_state import RunState

FORMAT = 1
BACKUPS = ".copies"
NEXT = ".next"
MANIFEST = "copy.json"
SPARE_SHARE = 0.5  # of a copy's size, which must stay free beside it
_STAGING = re.compile(r"\.next-(\d+)-(\d+)-\w+")  # with its sender's generation and attempt


class CopiedFile(TypedDict):
    source: list[int]  # the size and the modification time of the original
    size: int
    sha256: str


CopiedFiles = Dict[str, CopiedFile]


class BackupManifest(TypedDict):
    format: int
    step: int  # of the checkpoint
    state: RunState
    files: CopiedFiles


class Staging(TypedDict):
    folder: str
    kept: CopiedFiles  # which need not be sent


def begin(path: str, run_id: str, wanted: dict[str, list[int]], state: RunState, step: int) -> Staging | None:
    """Start the next copy of the files `wanted`, or go on with one that was cut short.

    Returns None if the runs folder `path` is on the head's own disk.
    """
    runs = Path(path).expanduser()
    locked = os.access(runs / run_id / run_storage.LOCK, os.F_OK)  # never copied, but a former head has one
    if locked and state.get("submission") in (None, run_state.read(runs / run_id).get("submission")):
        return None
    copy = runs / BACKUPS / run_id
    copy.parent.mkdir(0o700, parents=True, exist_ok=True)
    copy.mkdir(0o700, exist_ok=True)
    with run_storage.mutex(copy):
        held = _held(copy, state, step)
        staging = _staging(copy, state, wanted)
        kept = {name: file for name, file in held.items() if file["source"] == wanted.get(name)}
        size = sum(size for name, (size, _) in wanted.items() if name not in kept)
        sent = sum(size for name, (size, _) in files.tree(staging).items() if name not in held)
        if size * (1 + SPARE_SHARE) > files.free_bytes(str(copy)) + sent:
            raise Refusal(f"{runs} has too little room for {size / 2**30:.1f} GiB")
        for name in held.keys() & wanted.keys():  # a file that has grown needs only its new bytes
            files.delete(staging / name)
            _link(copy / name, staging / name)
    return Staging(folder=str(staging), kept=kept)


def _held(copy: Path, state: RunState, step: int) -> CopiedFiles:
    """Returns the files of the copy. Refuses if that is of later work than `step` of this history."""
    _promote(copy)
    held = _whole(copy)
    if not held:
        return {}
    if history_order.position(held["state"], held["step"]) > history_order.position(state, step):
        attempt = held["state"].get("attempt", 1)
        raise Refusal(f"it keeps a later copy of the run, of step {held['step']} in attempt {attempt}")
    return held["files"]


def _staging(copy: Path, state: RunState, wanted: Iterable[str]) -> Path:
    """Returns this sender's folder, less what is no longer wanted. Those of earlier senders are deleted."""
    rank = state.get("generation", 0), state.get("attempt", 1)
    sender = hashlib.sha256(state.get("submission", "").encode()).hexdigest()[:8]
    staging = copy / f"{NEXT}-{rank[0]}-{rank[1]}-{sender}"
    for other in set(copy.iterdir()) - {staging}:
        found = _STAGING.fullmatch(other.name)
        if found and (int(found[1]), int(found[2])) <= rank:
            files.delete(other)
    staging.mkdir(exist_ok=True)
    names = set(map(Path, wanted))
    folders = {name.parent for name in names}
    spare = {}
    for name, version in files.tree(staging).items():
        partial = copy_target.PART.fullmatch(Path(name).name) and Path(name).parent in folders
        if not partial and Path(name) not in names:
            spare[name] = version
    copy_target.discard(str(staging), spare)
    return staging


def checked(result: copier.CopyResult) -> tuple[CopiedFiles, dict[str, list[int]]]:
    """Returns the files of a verified copy for the manifest, and their versions for `commit`."""
    copied = {
        name: CopiedFile(source=file["source"], size=file["source"][0], sha256=str(file["sha256"]))
        for name, file in result.files.items()
    }
    return copied, {name: file["target"] for name, file in result.files.items()}


def commit(path: str, manifest: BackupManifest, sent: dict[str, list[int]]) -> None:
    """Make the staging folder `path` the copy. `sent` has the versions that the copier has checked there."""
    staging = Path(path)
    copy = staging.parent
    with run_storage.mutex(copy):
        _held(copy, manifest["state"], manifest["step"])
        present = files.tree(staging)
        missing = manifest["files"].keys() - present.keys()
        if missing or any(present[name] != version for name, version in sent.items()):
            raise Refusal(f"{copy} was changed while it was written")
        files.write_json(staging / MANIFEST, manifest)
        _sync_folders(staging, manifest["files"])
        staging.rename(copy / NEXT)
        _sync_folders(copy, [])
        _promote(copy)


def abandon(path: str) -> None:
    """Delete a staging folder, and the copy's folder if it holds nothing else."""
    files.delete(path)
    with contextlib.suppress(OSError):
        Path(path).parent.rmdir()


def _promote(copy: Path) -> None:
    manifest = _whole(copy / NEXT)
    if manifest:
        files.delete(copy / MANIFEST)
        for entry in [entry for entry in copy.iterdir() if not entry.name.startswith(NEXT)]:
            files.delete(entry)
        for name in [*manifest["files"], MANIFEST]:
            _link(copy / NEXT / name, copy / name)
        _sync_folders(copy, manifest["files"])
    files.delete(copy / NEXT / MANIFEST)
    files.delete(copy / NEXT)


def _sync_folders(root: Path, names: Iterable[str]) -> None:
    copy_target.sync({root, *(root / parent for name in names for parent in Path(name).parents)})


def _whole(folder: Path) -> BackupManifest | None:
    manifest = files.read_json(folder / MANIFEST)
    present = files.tree(folder)
    if manifest.get("format") != FORMAT or not {"step", "state", "files"} <= manifest.keys():
        return None
    whole = all(present.get(name, [None])[0] == file["size"] for name, file in manifest["files"].items())
    return cast("BackupManifest", manifest) if whole else None


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # the file system has no links
        copier.copy_file(source, target)


def find(path: str, prefix: str) -> list[tuple[str, str, BackupManifest]]:
    """Returns the ID, the folder and the manifest of each whole copy of a run whose ID begins so."""
    found = []
    for copy in Path(path, BACKUPS).expanduser().glob("*"):
        for folder in (copy / NEXT, copy) if copy.name.startswith(prefix) else ():
            version: Any = files.read_json(folder / MANIFEST).get("format")
            if isinstance(version, int) and version > FORMAT:
                raise Refusal(f"{copy} was written by a newer clusterctl; upgrade this one")
            manifest = _whole(folder)
            if manifest:
                found.append((copy.name, str(folder), manifest))
    return found


def link_all(path: str, names: list[str], to: str) -> None:
    for name in names:
        _link(Path(path, name).expanduser(), Path(to, name).expanduser())


def damaged(path: str, copied: CopiedFiles) -> list[str]:
    sums = files.checksums(path, {name: file["size"] for name, file in copied.items()})
    return [name for name, file in copied.items() if sums[name] != file["sha256"]]


def exists(path: str) -> bool:
    return os.access(Path(path).expanduser(), os.F_OK)
