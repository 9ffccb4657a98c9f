"""Basic operations on a node's files: reading, atomic writing, listing and deleting. Paths may begin with
`~`.
"""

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
    """Yields a file's bytes from `offset` on, in pieces. A missing file, FIFO or device yields nothing."""
    source = Path(path).expanduser()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG(source.stat().st_mode):
            with source.open("rb") as file:
                file.seek(offset)
                yield from iter(lambda: file.read(PIECE), b"")


def contents(path: str | Path) -> bytes:
    """Returns a whole file's bytes, or b"" if the file is missing."""
    return b"".join(read(path))


def last_bytes(path: str, count: int) -> tuple[int, str]:
    """Returns the size of the file, and its last `count` bytes in base64."""
    source = Path(path).expanduser()
    size = source.stat().st_size if source.is_file() else 0
    pieces = itertools.islice(read(path, max(0, size - count)), count // PIECE + 1)
    data = b"".join(pieces)[: min(size, count)]
    return size, base64.b64encode(data).decode()


def write(path: str | Path, data: bytes = b"", parents: bool = False) -> None:
    """Replaces a file atomically, even if the power fails. Only this user can read the new file."""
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
    """Sets an existing file's times to now. Errors are ignored, and no file is created."""
    with contextlib.suppress(OSError):
        os.utime(Path(path).expanduser())


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or {} if the file is missing or holds anything else."""
    return json_object(contents(path))


def json_object(data: bytes) -> dict[str, Any]:
    """Parses `data` as a JSON object. Returns {} if it is invalid, or is another kind of JSON value."""
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(data)
        if isinstance(found, dict):
            return found
    return {}


def documents(path: str, name: str) -> dict[str, dict[str, Any]]:
    """Reads the JSON file `name` in each subfolder of `path` that has one. Returns them by subfolder."""
    found = {file.parent.name: read_json(file) for file in Path(path).expanduser().glob("*/" + name)}
    return {folder: document for folder, document in found.items() if document}


def tree(path: str | Path) -> dict[str, list[int]]:
    """Returns the size and the modification time of every file below `path`."""
    root = Path(path).expanduser()
    found = {}
    for folder, _, names in os.walk(root):
        for name in names:
            file = Path(folder, name)
            with contextlib.suppress(OSError):  # a running job replaced it, or it is a broken link
                facts = file.stat()
                found[file.relative_to(root).as_posix()] = [facts.st_size, facts.st_mtime_ns]
    return found


def free_bytes(path: str) -> int:
    """Returns the free space of the disk that holds `path`, or will hold it once it is made."""
    target = Path(path).expanduser().absolute()
    existing = next(folder for folder in (target, *target.parents) if os.access(folder, os.F_OK))
    return shutil.disk_usage(existing).free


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
    """Returns the SHA-256 of each named file below `path`, over as many bytes as `sizes` gives for it."""
    return {name: checksum(Path(path, name), size) for name, size in sizes.items()}


def delete(path: str | Path) -> None:
    """Deletes a file, a link or a whole folder, if it exists."""
    target = Path(path).expanduser()
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    else:
        target.unlink(missing_ok=True)


def tail(path: Path, lines: int = 15) -> str:
    """Returns the last `lines` non-blank lines of a text file, or "" if the file cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 400 * lines))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""

    non_blank = [line for line in text.splitlines() if line.strip()]
    return "\n".join(non_blank[-lines:])
