"""Second copies of runs, in `.copies/ID` of a node's runs folder.

A copy is laid out like its run folder, and is whole while it has a manifest. The next copy is put together in
its subfolder `.next`, so that at every moment one of the two is whole. Unchanged files are hard links.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Dict, TypedDict, cast

from . import Refusal, files, run_state, run_storage

FORMAT = 1
COPIES, NEXT, MANIFEST = ".copies", ".next", "copy.json"
BATCH_BYTES = 8 << 20
SPARE_SHARE = 0.5  # of a copy's size, which must stay free beside it


class CopiedFile(TypedDict):
    source: list[int]  # the size and the modification time of the original
    size: int  # less, if that was cut back meanwhile
    sha256: str


CopiedFiles = Dict[str, CopiedFile]


class CopyManifest(TypedDict):
    format: int
    step: int  # of the checkpoint
    state: run_state.RunState
    files: CopiedFiles


def begin(
    path: str, run_id: str, wanted: dict[str, list[int]], submission: str | None = None
) -> CopiedFiles | None:
    """Start the next copy of the files `wanted`, and return those that need not be sent.

    Returns None if the runs folder `path` is on the head's own disk.
    """
    runs = Path(path).expanduser()
    locked = os.access(runs / run_id / run_storage.LOCK, os.F_OK)  # never copied, but a former head has one
    if locked and submission in (None, run_state.read(runs / run_id).get("submission")):
        return None
    copy = runs / COPIES / run_id
    copy.parent.mkdir(0o700, parents=True, exist_ok=True)
    copy.mkdir(0o700, exist_ok=True)
    _promote(copy)
    held = _whole(copy)
    kept = (
        {name: file for name, file in held["files"].items() if file["source"] == wanted.get(name)}
        if held
        else {}
    )
    size = sum(size for name, (size, _) in wanted.items() if name not in kept)
    if size * (1 + SPARE_SHARE) > files.free_bytes(str(copy)):
        raise Refusal(f"{runs} has too little room for {size / 2**30:.1f} GiB")
    for name in kept:
        _link(copy / name, copy / NEXT / name)
    return kept


def batches(
    names: Iterable[str], read: Callable[[str], Iterable[bytes]]
) -> Iterator[tuple[list[tuple[str, int]], bytes]]:
    """Yields arguments for `append`. A large file is split, and small files share a batch."""
    sizes: list[tuple[str, int]] = []
    data = bytearray()
    for name in names:
        sizes.append((name, 0))
        for piece in read(name):
            if len(data) >= BATCH_BYTES:
                yield sizes, bytes(data)
                sizes, data = [(name, 0)], bytearray()
            sizes[-1] = name, sizes[-1][1] + len(piece)
            data += piece
    yield sizes, bytes(data)


def append(path: str, sizes: list[tuple[str, int]], data: bytes) -> None:
    """Append consecutive parts of `data` to these files below `path`."""
    start = 0
    for name, size in sizes:
        target = Path(path, name).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("ab") as file:
            file.write(data[start : start + size])
            file.flush()
            os.fsync(file.fileno())
        start += size


def commit(path: str, manifest: CopyManifest) -> None:
    """Make the next copy the copy in `path`."""
    copy = Path(path).expanduser()
    files.write_json(copy / NEXT / MANIFEST, manifest)
    if not _whole(copy / NEXT):
        raise Refusal(f"{copy} was changed while it was written")
    _promote(copy)


def _promote(copy: Path) -> None:
    if manifest := _whole(copy / NEXT):
        files.delete(copy / MANIFEST)
        for entry in set(copy.iterdir()) - {copy / NEXT}:
            files.delete(entry)
        for name in [*manifest["files"], MANIFEST]:
            _link(copy / NEXT / name, copy / name)
    files.delete(copy / NEXT / MANIFEST)
    files.delete(copy / NEXT)


def _whole(folder: Path) -> CopyManifest | None:
    manifest, present = files.read_json(folder / MANIFEST), files.tree(folder)
    if manifest.get("format") != FORMAT:
        return None
    whole = all(present.get(name, [None])[0] == file["size"] for name, file in manifest["files"].items())
    return cast("CopyManifest", manifest) if whole else None


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # the file system has no links
        shutil.copy(source, target)


def find(path: str, prefix: str) -> list[tuple[str, str, CopyManifest]]:
    """Returns the ID, the folder and the manifest of each whole copy of a run whose ID begins so."""
    found = []
    for copy in Path(path, COPIES).expanduser().glob("*"):
        for folder in (copy / NEXT, copy) if copy.name.startswith(prefix) else ():
            version: Any = files.read_json(folder / MANIFEST).get("format")
            if isinstance(version, int) and version > FORMAT:
                raise Refusal(f"{copy} was written by a newer clusterctl; upgrade this one")
            if manifest := _whole(folder):
                found.append((copy.name, str(folder), manifest))
    return found


def link_all(path: str, names: list[str], to: str) -> None:
    for name in names:
        _link(Path(path, name).expanduser(), Path(to, name).expanduser())


def damaged(path: str, copied: CopiedFiles) -> list[str]:
    sums = files.checksums(path, {name: file["size"] for name, file in copied.items()})
    return [name for name, file in copied.items() if sums[name] != file["sha256"]]


def rename(path: str, to: str) -> None:
    Path(path).expanduser().rename(Path(to).expanduser())


def make_private(path: str) -> None:
    Path(path).expanduser().mkdir(0o700, parents=True)


def exists(path: str) -> bool:
    return os.access(Path(path).expanduser(), os.F_OK)
