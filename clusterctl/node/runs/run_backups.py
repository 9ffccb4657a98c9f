"""Stores the backups of runs, each in `.copies/ID` of a node's folder of runs.

A backup is laid out like its run folder, and is complete while it has a manifest. Each sender fills a staging
folder of its own, in which unchanged files are hard links. The staging folder is renamed to `.next`, and then
linked into place as the backup. So at every moment either the backup or its `.next` is complete. A backup is
never replaced by a backup of earlier work.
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
from ..files import copier, copy_target, file_io
from . import history_order, run_state, run_storage
from .run_state import RunState

FORMAT = 1
BACKUPS = ".copies"
NEXT = ".next"
MANIFEST = "copy.json"
SPARE_SHARE = 0.5  # this share of the bytes to be sent must stay free on the disk afterwards
_STAGING = re.compile(r"\.next-(\d+)-(\d+)-\w+")  # with its sender's generation and attempt


class CopiedFile(TypedDict):
    """The record of one file in a backup's manifest."""

    source: list[int]  # the size and the modification time of the original
    size: int
    sha256: str


CopiedFiles = Dict[str, CopiedFile]


class BackupManifest(TypedDict):
    """A backup's copy.json: the checkpoint's step, the run's state, and each file's checksum."""

    format: int
    step: int  # of the checkpoint
    state: RunState
    files: CopiedFiles


class Staging(TypedDict):
    """The folder in which the next backup is assembled, and the unchanged files that are already in it."""

    folder: str
    kept: CopiedFiles  # these files need not be sent


def begin(path: str, run_id: str, wanted: dict[str, list[int]], state: RunState, step: int) -> Staging | None:
    """Prepares a staging folder for a run's next backup, or reuses the folder of an interrupted backup.

    `wanted` has the size and the modification time of each file to back up. Returns None if the folder of
    runs `path` is on the head's own disk, where a backup would be useless.
    """
    runs = Path(path).expanduser()
    # A lock file is never copied, so this is the head's own run folder, or an older one of a former head.
    has_lock = os.access(runs / run_id / run_storage.LOCK, os.F_OK)
    if has_lock and state.get("submission") in (None, run_state.read(runs / run_id).get("submission")):
        return None

    backup = runs / BACKUPS / run_id
    backup.parent.mkdir(0o700, parents=True, exist_ok=True)
    backup.mkdir(0o700, exist_ok=True)
    with run_storage.mutex(backup):
        current = _current_files(backup, state, step)
        staging = _staging(backup, state, wanted)
        kept = {name: file for name, file in current.items() if file["source"] == wanted.get(name)}

        needed = sum(size for name, (size, _) in wanted.items() if name not in kept)
        already_sent = sum(size for name, (size, _) in file_io.tree(staging).items() if name not in current)
        if needed * (1 + SPARE_SHARE) > file_io.free_bytes(str(backup)) + already_sent:
            raise Refusal(f"{runs} has too little room for {needed / 2**30:.1f} GiB")

        for name in current.keys() & wanted.keys():  # a file that has grown needs only its new bytes
            file_io.delete(staging / name)
            _link(backup / name, staging / name)
    return Staging(folder=str(staging), kept=kept)


def _current_files(backup: Path, state: RunState, step: int) -> CopiedFiles:
    """Returns the files of the existing backup, after finishing any interrupted replacement of it.

    Raises Refusal if that backup holds later work than the sender's, which has this `state` and `step`.
    """
    _promote(backup)
    manifest = _complete_manifest(backup)
    if not manifest:
        return {}

    if history_order.position(manifest["state"], manifest["step"]) > history_order.position(state, step):
        attempt = manifest["state"].get("attempt", 1)
        raise Refusal(
            f"this node has a later backup of the run, of step {manifest['step']} in attempt {attempt}"
        )
    return manifest["files"]


def _staging(backup: Path, state: RunState, wanted: Iterable[str]) -> Path:
    """Creates or reuses this sender's staging folder, and deletes from it the files that are not `wanted`.

    The staging folders of earlier attempts are deleted too.
    """
    generation = state.get("generation", 0)
    attempt = state.get("attempt", 1)
    sender = hashlib.sha256(state.get("submission", "").encode()).hexdigest()[:8]
    staging = backup / f"{NEXT}-{generation}-{attempt}-{sender}"

    for other in set(backup.iterdir()) - {staging}:
        match = _STAGING.fullmatch(other.name)
        if match and (int(match[1]), int(match[2])) <= (generation, attempt):
            file_io.delete(other)
    staging.mkdir(exist_ok=True)

    names = set(map(Path, wanted))
    folders = {name.parent for name in names}
    unwanted = {}
    for name, version in file_io.tree(staging).items():
        is_partial = copy_target.PART.fullmatch(Path(name).name) and Path(name).parent in folders
        if not is_partial and Path(name) not in names:
            unwanted[name] = version
    copy_target.discard(str(staging), unwanted)
    return staging


def checked(result: copier.CopyResult) -> tuple[CopiedFiles, dict[str, list[int]]]:
    """Converts the copier's result into a manifest's file records, and the file versions for `commit`."""
    copied = {
        name: CopiedFile(source=file["source"], size=file["source"][0], sha256=str(file["sha256"]))
        for name, file in result.files.items()
    }
    return copied, {name: file["target"] for name, file in result.files.items()}


def commit(path: str, manifest: BackupManifest, sent: dict[str, list[int]]) -> None:
    """Makes the staging folder `path` the run's backup, in a way that survives a power cut.

    `sent` has the size and modification time of each file as the copier verified it. Raises Refusal if a file
    has changed since, or if the existing backup holds later work.
    """
    staging = Path(path)
    backup = staging.parent
    with run_storage.mutex(backup):
        _current_files(backup, manifest["state"], manifest["step"])
        present = file_io.tree(staging)
        missing = manifest["files"].keys() - present.keys()
        if missing or any(present[name] != version for name, version in sent.items()):
            raise Refusal(f"{backup} was changed while it was written")

        file_io.write_json(staging / MANIFEST, manifest)
        _sync_folders(staging, manifest["files"])
        staging.rename(backup / NEXT)
        _sync_folders(backup, [])
        _promote(backup)


def abandon(path: str) -> None:
    """Deletes a backup's staging folder, and the backup's own folder if that is then empty."""
    file_io.delete(path)
    with contextlib.suppress(OSError):
        Path(path).parent.rmdir()


def _promote(backup: Path) -> None:
    """Replaces a backup with its `.next` folder if that is complete, and then deletes `.next`.

    The manifest is deleted first and linked last, so this can be interrupted and repeated at any point.
    """
    manifest = _complete_manifest(backup / NEXT)
    if manifest:
        file_io.delete(backup / MANIFEST)
        old_entries = [entry for entry in backup.iterdir() if not entry.name.startswith(NEXT)]
        for entry in old_entries:
            file_io.delete(entry)
        for name in [*manifest["files"], MANIFEST]:
            _link(backup / NEXT / name, backup / name)
        _sync_folders(backup, manifest["files"])

    file_io.delete(backup / NEXT / MANIFEST)
    file_io.delete(backup / NEXT)


def _sync_folders(root: Path, names: Iterable[str]) -> None:
    """Flushes to the disk the folder `root`, and every folder between it and the named files."""
    folders = {root}
    for name in names:
        folders.update(root / parent for parent in Path(name).parents)
    copy_target.sync(folders)


def _complete_manifest(folder: Path) -> BackupManifest | None:
    """Returns a backup's manifest if every listed file is present with the right size, or else None."""
    manifest = file_io.read_json(folder / MANIFEST)
    present = file_io.tree(folder)
    if manifest.get("format") != FORMAT or not {"step", "state", "files"} <= manifest.keys():
        return None

    for name, file in manifest["files"].items():
        if name not in present or present[name][0] != file["size"]:
            return None
    return cast("BackupManifest", manifest)


def _link(source: Path, target: Path) -> None:
    """Makes `target` a hard link to `source`, or a copy of it on a file system without hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # the file system has no links
        copier.copy_file(source, target)


def find(path: str, prefix: str) -> list[tuple[str, str, BackupManifest]]:
    """Returns the run ID, folder and manifest of each complete backup whose run ID starts with `prefix`."""
    found = []
    for backup in Path(path, BACKUPS).expanduser().glob("*"):
        if not backup.name.startswith(prefix):
            continue
        for folder in (backup / NEXT, backup):
            version: Any = file_io.read_json(folder / MANIFEST).get("format")
            if isinstance(version, int) and version > FORMAT:
                raise Refusal(f"{backup} was written by a newer clusterctl; upgrade this one")
            manifest = _complete_manifest(folder)
            if manifest:
                found.append((backup.name, str(folder), manifest))
    return found


def link_all(path: str, names: list[str], to: str) -> None:
    """Hard-links the named files of the folder `path` into the folder `to`."""
    for name in names:
        _link(Path(path, name).expanduser(), Path(to, name).expanduser())


def damaged(path: str, copied: CopiedFiles) -> list[str]:
    """Returns the files in the folder `path` whose checksums differ from those in a backup's manifest."""
    sums = file_io.checksums(path, {name: file["size"] for name, file in copied.items()})
    return [name for name, file in copied.items() if sums[name] != file["sha256"]]


def exists(path: str) -> bool:
    return os.access(Path(path).expanduser(), os.F_OK)
