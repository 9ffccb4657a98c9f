"""Files on a node. Paths may begin with `~`."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import itertools
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PIECE = 1 << 20


def read(path: str | Path, offset: int = 0) -> Iterator[bytes]:
    """Yields the file from `offset` on. A missing file, a FIFO or a device yields nothing."""
    source = Path(path).expanduser()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG(source.stat().st_mode):
            with source.open("rb") as file:
                file.seek(offset)
                yield from iter(lambda: file.read(PIECE), b"")


def contents(path: str | Path) -> bytes:
    return b"".join(read(path))


def last_bytes(path: str, count: int) -> tuple[int, str]:
    """Returns the size of the file, and its last `count` bytes in base64."""
    source = Path(path).expanduser()
    size = source.stat().st_size if source.is_file() else 0
    pieces = itertools.islice(read(path, max(0, size - count)), count // PIECE + 1)
    return size, base64.b64encode(b"".join(pieces)[: min(size, count)]).decode()


def write(path: str | Path, data: bytes = b"", parents: bool = False) -> None:
    """Replace the file atomically, also across a power cut. Only this user can read the new one."""
    target = Path(path).expanduser()
    if parents:
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)
        Path(temporary).replace(target)
    except OSError as error:
        Path(temporary).unlink()
        raise OSError(error.errno, error.strerror, str(target)) from None  # a full disk names no file


def touch(path: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(Path(path).expanduser())


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    return json_object(contents(path))


def json_object(data: bytes) -> dict[str, Any]:
    """Returns {} for anything but a JSON object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(data), dict):
            return found
    return {}


def documents(path: str, name: str) -> dict[str, dict[str, Any]]:
    """Returns the JSON file `name` of each folder in `path` that has one."""
    found = {file.parent.name: read_json(file) for file in Path(path).expanduser().glob("*/" + name)}
    return {folder: document for folder, document in found.items() if document}


def tree(path: str | Path) -> dict[str, list[int]]:
    """Returns the size and the modification time of every file below `path`."""
    root = Path(path).expanduser()
    found = {}
    for folder, _, names in os.walk(root):
        for file in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):  # a running job replaced it, or it is a broken link
                facts = file.stat()
                found[file.relative_to(root).as_posix()] = [facts.st_size, facts.st_mtime_ns]
    return found


def free_bytes(path: str) -> int:
    """Returns the free space of the disk that holds `path`, or will hold it once it is made."""
    target = Path(path).expanduser().absolute()
    return shutil.disk_usage(next(at for at in (target, *target.parents) if os.access(at, os.F_OK))).free


def checksum(path: Path, size: int) -> str:
    """Returns the SHA-256 of the file's first `size` bytes."""
    digest = hashlib.sha256()
    for piece in read(path):
        digest.update(piece[:size])
        size -= len(piece)
        if size <= 0:
            break
    return digest.hexdigest()


def checksums(path: str, sizes: dict[str, int]) -> dict[str, str]:
    return {name: checksum(Path(path, name), size) for name, size in sizes.items()}


def delete(path: str | Path) -> None:
    target = Path(path).expanduser()
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    else:
        target.unlink(missing_ok=True)


def tail(path: Path, lines: int = 15) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 400 * lines))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return "\n".join([line for line in text.splitlines() if line.strip()][-lines:])
