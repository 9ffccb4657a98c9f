"""The functions that the copier calls on the machine that receives the files.

File names are relative to the argument `path`, and the name "" stands for `path` itself. A file is first
written as a hidden partial file, which is renamed once its checksum is right and it is synced to disk.

A `FileRequest` is a file's entry (see listing.py) with its `sha256`. If the request has `replaces`, only that
version of the file may be replaced. With `remember`, the digest is added to this machine's cache
(digests.py).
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

Version = List[int]  # a file's size and modification time, as in `file_io.tree`
FileRequest = Dict[str, Any]
Outcome = Dict[str, Any]  # has a whole file's `version`, or the `offset` to resume at, or why it `failed`

SYNCS = 16  # how many files are synced to disk at once
PART = re.compile(r"\.clusterctl-[0-9a-f]{8}-[0-9a-f]{16}")
DAMAGED = "changed or was damaged on the way"
CONFLICT = "was changed at its destination meanwhile"


def part_of(path: Path, digest: str) -> Path:
    """Returns the path of the hidden partial file to which `path` is written before it is complete.

    The name includes the content's digest. So two senders of one file write the same bytes, and a file that
    has changed starts from scratch.
    """
    name = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]
    return path.with_name(f".clusterctl-{name}-{digest[:16]}")


def look(path: str, names: Sequence[str], follow_links: bool) -> dict[str, Entry]:
    """Returns the size, modification time and mode of each of `names` that is already a file here."""
    found = copy_source.describe(path, names)
    return {name: entry for name, entry in found.items() if follow_links or not _at(path, name).is_symlink()}


def make_folders(path: str, modes: dict[str, int]) -> None:
    """Creates folders with the given modes.

    A symbolic link in a folder's place is removed first, so that nothing is written through the link.
    """
    for name, mode in sorted(modes.items()):
        folder = _at(path, name)
        if name and folder.is_symlink():
            folder.unlink()
        _make_folder(folder, mode | 0o700)


def prepare(path: str, requests: dict[str, FileRequest], check: bool) -> dict[str, Outcome]:
    """Checks how much of each requested file is already here, and sets up its partial file.

    A request's `prefix` is a size and a digest. An existing file that has both is reused as the start of the
    new file. With `check`, nothing is changed.
    """
    if not check:
        large = {name: request for name, request in requests.items() if request["size"] > file_io.PIECE}
        _drop_stale({_at(path, name): request for name, request in large.items()})
    outcomes = {name: _prepare(_at(path, name), request, check) for name, request in requests.items()}
    if not check:
        whole = [_at(path, name) for name, outcome in outcomes.items() if "version" in outcome]
        sync({*whole, *(file.parent for file in whole)})
    return outcomes


def _prepare(file: Path, request: FileRequest, check: bool) -> Outcome:
    """Returns one file's outcome: its version if it is complete, a conflict, or the offset to resume at."""
    if file.is_dir() and not file.is_symlink():
        raise Refusal(f"{file} is a folder, so no file can go there; give the file's whole path")

    size, digest = request.get("prefix", (None, None))
    seen = _version(file)
    usable = seen is not None and seen[0] == size and _digest(file, size, request) == digest
    if usable and size == request["size"] and _version(file) == seen:
        if not check:
            _stamp(file, request)
            _remember(file, request)
        return {"version": _version(file)}

    if not _may_replace(file, request):
        return {"failed": CONFLICT}
    part = part_of(file, request["sha256"])
    if not check:
        _start(part, file if usable else None)
    part_version = _version(part)
    received = part_version[0] if part_version else 0
    return {"offset": min(received, request["size"])}


def _drop_stale(requests: dict[Path, FileRequest]) -> None:
    """Deletes partial files left from copying other versions of these files. Lists each folder once."""
    replaceable = [file for file, request in requests.items() if _may_replace(file, request)]
    parts = {part_of(file, requests[file]["sha256"]) for file in replaceable}

    # The name of a partial file is its stem, a dash, and the start of its content's digest.
    stems = {str(part).rpartition("-")[0] for part in parts}
    for folder in {part.parent for part in parts}:
        for found in folder.glob(".clusterctl-*"):
            if found not in parts and str(found).rpartition("-")[0] in stems:
                found.unlink(missing_ok=True)


def _start(part: Path, prefix: Path | None) -> None:
    """Makes a partial file ready for writing. A new one starts as a copy of `prefix`, if given."""
    if part.is_symlink() or (part.exists() and not os.access(part, os.W_OK)):
        part.unlink()
    if prefix and not part.exists():  # copy and do not rename, since the file may have hard links and readers
        for index, piece in enumerate(file_io.read(prefix)):
            _write(part, index * file_io.PIECE, piece)


def write(path: str, pieces: list[FileRequest], data: bytes) -> dict[str, Outcome]:
    """Writes one batch of pieces to their partial files, and renames each file that is complete and correct.

    Returns the outcomes of the files that have finished or failed. Each piece is a request with a `name`, an
    `offset`, a `length`, and the number of bytes that the source could `read`. `data` holds those bytes for
    all the pieces, in order.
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

        facts = None if is_short else _check(part, piece)
        if facts:
            checked.append(_Checked(part, facts, file, piece))
        else:
            part.unlink(missing_ok=True)
            ended[piece["name"]] = {"failed": DAMAGED}

    sync(finished.part for finished in checked)
    for finished in checked:
        ended[finished.request["name"]] = _rename(finished)
    sync({finished.file.parent for finished in checked})
    return ended


def _write(part: Path, offset: int, data: bytes | memoryview) -> None:
    """Writes `data` into a partial file at `offset`, and creates the file if necessary."""
    try:
        descriptor = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            _start_writeback(file.fileno(), offset, len(data))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(part.parent)) from None  # a full disk names no file


def _start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Asks the kernel to start writing these bytes to disk, so that the disk works while more data arrives.

    Despite the advice DONTNEED, Linux keeps the pages in its cache, since they are not yet written.
    """
    with contextlib.suppress(OSError, AttributeError):  # macOS lacks it
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


class _Checked(NamedTuple):
    """A partial file whose checksum is right, and which is waiting to be renamed to `file`."""

    part: Path
    facts: os.stat_result
    file: Path
    request: FileRequest


def _check(part: Path, request: FileRequest) -> os.stat_result | None:
    """Verifies a partial file's size and checksum. If both are right, sets its mode and time.

    Returns the file's `stat` result from before the check, or None if the file is wrong or gone.
    """
    with contextlib.suppress(FileNotFoundError):  # another sender has finished or dropped it
        facts = part.stat()
        if facts.st_size == request["size"] and file_io.checksum(part, request["size"]) == request["sha256"]:
            _stamp(part, request)
            return facts
    return None


def _rename(checked: _Checked) -> Outcome:
    """Gives a verified partial file its final name, and returns the outcome.

    The file must still be the one that was verified: a second sender may have renamed it since, and a third
    may have begun a new partial file of the same name.
    """
    part, facts, file, request = checked
    if not _may_replace(file, request):
        part.unlink(missing_ok=True)
        return {"failed": CONFLICT}
    with contextlib.suppress(FileNotFoundError):
        now = part.stat()
        if os.path.samestat(now, facts) and now.st_size == facts.st_size:
            part.replace(file)
            _remember(file, request)
            return {"version": [now.st_size, now.st_mtime_ns]}
    return {"failed": DAMAGED}


def append(path: str, name: str, request: FileRequest, data: bytes) -> Version | None:
    """Appends `data` to a file in place. Returns the file's new version, or None if nothing was appended.

    The file must be the version that the request `replaces`, match the request's `seal` (a checksum of
    samples), and have no other hard link.
    """
    file = _at(path, name)
    start = request["replaces"][0]
    with contextlib.suppress(FileNotFoundError, PermissionError), file.open("r+b") as opened:
        has_hard_links = os.fstat(opened.fileno()).st_nlink != 1
        if has_hard_links or copy_source.seal(opened, start, data) != request["seal"]:
            return None
        if not _may_replace(file, request):
            return None

        opened.seek(start)
        opened.write(data)
        opened.flush()
        _stamp(file, request)
        os.fsync(opened.fileno())
        return _version(file)
    return None


def make_links(path: str, requests: dict[str, FileRequest]) -> list[str]:
    """Creates the requested symbolic links. Returns the names at which something else is in the way."""
    conflicts = []
    for name, request in requests.items():
        link = _at(path, name)
        if not is_inside(_at(path, ""), link.parent):
            raise Refusal(f"{link} would land outside {path}")
        if link.is_symlink() and os.readlink(link) == request["link"]:
            continue
        if not link.is_symlink() and (link.is_dir() or not _may_replace(link, request)):
            conflicts.append(name)
            continue

        _make_folder(link.parent)
        link.unlink(missing_ok=True)
        link.symlink_to(request["link"])
        sync([link.parent])
    return conflicts


def discard(path: str, versions: dict[str, Version]) -> list[str]:
    """Deletes each file that still has the given size and time, and the folders that this leaves empty.

    The folder `path` itself stays. Returns the names of the files that have changed, and so were kept.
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
    """True if `path` is `folder` or lies below it, once symbolic links are resolved."""
    top = Path(os.path.realpath(folder))
    end = Path(os.path.realpath(path))
    return top in (end, *end.parents)


def _at(path: str, name: str) -> Path:
    return Path(path, name).expanduser()


def _version(file: Path) -> Version | None:
    """Returns a file's size and modification time, or None if there is no such file."""
    with contextlib.suppress(FileNotFoundError):
        if file.is_file():
            facts = file.stat()
            return [facts.st_size, facts.st_mtime_ns]
    return None


def _may_replace(file: Path, request: FileRequest) -> bool:
    """True unless the request limits which version it `replaces`, and the file here is another version."""
    if "replaces" not in request or file.is_symlink():  # no work is lost with a link
        return True
    return _version(file) in (None, request["replaces"])


def _digest(file: Path, size: int, request: FileRequest) -> str:
    """Returns the SHA-256 of an existing file, through the digest cache if the request has `remember`."""
    return digests.sha256(file) if request.get("remember") else file_io.checksum(file, size)


def _remember(file: Path, request: FileRequest) -> None:
    if request.get("remember"):
        digests.remember(file, request["sha256"])


def _make_folder(folder: Path, mode: int = 0o777) -> None:
    """Creates a folder and its missing parents, and syncs each new name to disk."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync([folder.parent])


def _stamp(file: Path, request: FileRequest) -> None:
    """Sets a file's mode and modification time to those in the request."""
    if stat.S_IMODE(file.stat().st_mode) != request["mode"]:
        file.chmod(request["mode"])
    with contextlib.suppress(PermissionError):  # the time only saves a checksum at the next copy
        os.utime(file, ns=(request["mtime"], request["mtime"]))


def sync(paths: Iterable[Path]) -> None:
    """Waits until these files and folders are on disk. Many are synced in parallel, to share disk flushes."""
    waiting = list(paths)
    if len(waiting) > 2:
        # RuntimeError means that no more threads can be started, so the loop below does the work.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(SYNCS) as pool:
            list(pool.map(_sync, waiting))
            return
    for path in waiting:
        _sync(path)


def _sync(path: Path) -> None:
    """Flushes one file or folder to disk. A path that cannot be opened is skipped."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (PermissionError, FileNotFoundError):  # it is write-only, or another sender renamed it
        return
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
