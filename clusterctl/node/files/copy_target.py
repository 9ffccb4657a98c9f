"""What the copier calls on the machine that gets the files. Names are relative to `path`; "" is `path`.

A file is written under a hidden name, and gets its own once its checksum is right and it is on disk.
An order is a file's entry with its `sha256`. If it has `replaces`, nothing but that version is replaced.
With `remember`, the digest is kept in this machine's cache (digests.py).
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Dict, List, NamedTuple

from .. import Refusal
from . import copy_source, digests, file_io
from .listing import Entry

Version = List[int]  # a file's size and modification time, as in `files.tree`
Order = Dict[str, Any]
Outcome = Dict[str, Any]  # has a whole file's `version`, or the `offset` to go on from, or why it `failed`

SYNCS = 16  # at a time
PART = re.compile(r"\.clusterctl-[0-9a-f]{8}-[0-9a-f]{16}")
DAMAGED = "changed or was damaged on the way"
CONFLICT = "was changed at its destination meanwhile"


def part_of(path: Path, digest: str) -> Path:
    """Names a partial file by its content, so two senders write the same bytes and a change starts anew."""
    name = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]
    return path.with_name(f".clusterctl-{name}-{digest[:16]}")


def look(path: str, names: Sequence[str], follow_links: bool) -> dict[str, Entry]:
    """Returns the entries of the files that are here under these names."""
    found = copy_source.describe(path, names)
    return {name: entry for name, entry in found.items() if follow_links or not _at(path, name).is_symlink()}


def make_folders(path: str, modes: dict[str, int]) -> None:
    """A link in a folder's place is removed, so that nothing is written through it."""
    for name, mode in sorted(modes.items()):
        folder = _at(path, name)
        if name and folder.is_symlink():
            folder.unlink()
        _make_folder(folder, mode | 0o700)


def prepare(path: str, orders: dict[str, Order], check: bool) -> dict[str, Outcome]:
    """Finds what is here of each file. With `check`, nothing is changed.

    An order's `prefix` is a size and a digest: the file that is here is of use if it has those.
    """
    if not check:
        _drop_stale(
            {_at(path, name): order for name, order in orders.items() if order["size"] > file_io.PIECE}
        )
    outcomes = {name: _prepare(_at(path, name), order, check) for name, order in orders.items()}
    if not check:
        whole = [_at(path, name) for name, outcome in outcomes.items() if "version" in outcome]
        sync({*whole, *(file.parent for file in whole)})
    return outcomes


def _prepare(file: Path, order: Order, check: bool) -> Outcome:
    if file.is_dir() and not file.is_symlink():
        raise Refusal(f"{file} is a folder, so no file can go there; give the file's whole path")
    size, digest = order.get("prefix", (None, None))
    seen = _version(file)
    usable = seen is not None and seen[0] == size and _digest(file, size, order) == digest
    if usable and size == order["size"] and _version(file) == seen:
        if not check:
            _stamp(file, order)
            _remember(file, order)
        return {"version": _version(file)}
    if not _may_replace(file, order):
        return {"failed": CONFLICT}
    part = part_of(file, order["sha256"])
    if not check:
        _start(part, file if usable else None)
    return {"offset": min((_version(part) or [0])[0], order["size"])}


def _drop_stale(orders: dict[Path, Order]) -> None:
    """Deletes these files' partial files of other content. Each folder is read once."""
    parts = {part_of(file, order["sha256"]) for file, order in orders.items() if _may_replace(file, order)}
    stems = {str(part).rpartition("-")[0] for part in parts}
    for folder in {part.parent for part in parts}:
        for found in folder.glob(".clusterctl-*"):
            if found not in parts and str(found).rpartition("-")[0] in stems:
                found.unlink(missing_ok=True)


def _start(part: Path, prefix: Path | None) -> None:
    if part.is_symlink() or (part.exists() and not os.access(part, os.W_OK)):
        part.unlink()
    if prefix and not part.exists():  # a copy, since the file may have hard links and readers
        for index, piece in enumerate(file_io.read(prefix)):
            _write(part, index * file_io.PIECE, piece)


def write(path: str, pieces: list[Order], data: bytes) -> dict[str, Outcome]:
    """Returns the files that have ended.

    Each piece is an order with a `name`, an `offset`, a `length`, and how much of that could be `read`.
    """
    rest = memoryview(data)
    ended = {}
    checked = []
    for piece in pieces:
        file = _at(path, piece["name"])
        _make_folder(file.parent)
        part = part_of(file, piece["sha256"])
        is_short = piece["read"] < piece["length"]
        if not is_short:
            _write(part, piece["offset"], rest[: piece["length"]])
        rest = rest[piece["read"] :]
        if not is_short and piece["offset"] + piece["length"] < piece["size"]:
            continue
        if not is_short and (facts := _check(part, piece)):
            checked.append(_Checked(part, facts, file, piece))
        else:
            part.unlink(missing_ok=True)
            ended[piece["name"]] = {"failed": DAMAGED}
    sync(one.part for one in checked)
    ended.update({one.order["name"]: _rename(one) for one in checked})
    sync({one.file.parent for one in checked})
    return ended


def _write(part: Path, offset: int, data: bytes | memoryview) -> None:
    try:
        with os.fdopen(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            _start_writeback(file.fileno(), offset, len(data))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(part.parent)) from None  # a full disk names no file


def _start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Has the disk work while more arrives. Linux keeps the pages, since they are not yet written."""
    with contextlib.suppress(OSError, AttributeError):  # macOS lacks it
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


class _Checked(NamedTuple):
    part: Path
    facts: os.stat_result
    file: Path
    order: Order


def _check(part: Path, order: Order) -> os.stat_result | None:
    """If the partial file is right, gives it its mode and time, and returns what identifies it."""
    with contextlib.suppress(FileNotFoundError):  # another sender has finished or dropped it
        facts = part.stat()
        if facts.st_size == order["size"] and file_io.checksum(part, order["size"]) == order["sha256"]:
            _stamp(part, order)
            return facts
    return None


def _rename(checked: _Checked) -> Outcome:
    """Another sender may have finished the partial file, and a third have begun one of that name."""
    part, facts, file, order = checked
    if not _may_replace(file, order):
        part.unlink(missing_ok=True)
        return {"failed": CONFLICT}
    with contextlib.suppress(FileNotFoundError):
        now = part.stat()
        if os.path.samestat(now, facts) and now.st_size == facts.st_size:
            part.replace(file)
            _remember(file, order)
            return {"version": [now.st_size, now.st_mtime_ns]}
    return {"failed": DAMAGED}


def append(path: str, name: str, order: Order, data: bytes) -> Version | None:
    """Adds `data` in place, if the file is the version that the order `replaces` and has its `seal`."""
    file = _at(path, name)
    start = order["replaces"][0]
    with contextlib.suppress(FileNotFoundError, PermissionError), file.open("r+b") as opened:
        alone = os.fstat(opened.fileno()).st_nlink == 1
        if alone and copy_source.seal(opened, start, data) == order["seal"] and _may_replace(file, order):
            opened.seek(start)
            opened.write(data)
            opened.flush()
            _stamp(file, order)
            os.fsync(opened.fileno())
            return _version(file)
    return None


def make_links(path: str, orders: dict[str, Order]) -> list[str]:
    """Makes each order's symbolic `link`. Returns the names that were left alone as conflicts."""
    conflicts = []
    for name, order in orders.items():
        link = _at(path, name)
        if not is_inside(_at(path, ""), link.parent):
            raise Refusal(f"{link} would land outside {path}")
        if link.is_symlink() and os.readlink(link) == order["link"]:
            continue
        if not link.is_symlink() and (link.is_dir() or not _may_replace(link, order)):
            conflicts.append(name)
            continue
        _make_folder(link.parent)
        link.unlink(missing_ok=True)
        link.symlink_to(order["link"])
        sync([link.parent])
    return conflicts


def discard(path: str, versions: dict[str, Version]) -> list[str]:
    """Deletes the files that still are these versions, and the folders below `path` that this empties.

    Returns the files that have changed, and so were kept.
    """
    kept = []
    for name, version in versions.items():
        if _version(_at(path, name)) not in (None, list(version)):
            kept.append(name)
            continue
        _at(path, name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in list(Path(name).parents)[:-1]:
                _at(path, str(parent)).rmdir()
    return kept


def is_inside(folder: Path, path: Path) -> bool:
    top = Path(os.path.realpath(folder))
    end = Path(os.path.realpath(path))
    return top in (end, *end.parents)


def _at(path: str, name: str) -> Path:
    return Path(path, name).expanduser()


def _version(file: Path) -> Version | None:
    with contextlib.suppress(FileNotFoundError):
        if file.is_file():
            facts = file.stat()
            return [facts.st_size, facts.st_mtime_ns]
    return None


def _may_replace(file: Path, order: Order) -> bool:
    if "replaces" not in order or file.is_symlink():  # no work is lost with a link
        return True
    return _version(file) in (None, order["replaces"])


def _digest(file: Path, size: int, order: Order) -> str:
    return digests.sha256(file) if order.get("remember") else file_io.checksum(file, size)


def _remember(file: Path, order: Order) -> None:
    if order.get("remember"):
        digests.remember(file, order["sha256"])


def _make_folder(folder: Path, mode: int = 0o777) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync([folder.parent])


def _stamp(file: Path, order: Order) -> None:
    if stat.S_IMODE(file.stat().st_mode) != order["mode"]:
        file.chmod(order["mode"])
    with contextlib.suppress(PermissionError):  # the time only saves a checksum at the next copy
        os.utime(file, ns=(order["mtime"], order["mtime"]))


def sync(paths: Iterable[Path]) -> None:
    """Waits until these files and folders are on disk. Syncs that overlap share the disk's flushes."""
    waiting = list(paths)
    if len(waiting) > 2:
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(SYNCS) as pool:  # no thread may be left
            list(pool.map(_sync, waiting))
            return
    for path in waiting:
        _sync(path)


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (PermissionError, FileNotFoundError):  # it may be written but not read; another sender took it
        return
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
