"""Files on a node. Paths may begin with `~`."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PIECE = 1 << 20


def read(path: str, offset: int = 0) -> Iterator[bytes]:
    """The file from `offset` to its end; nothing if it is not there."""
    try:
        file = Path(path).expanduser().open("rb")
    except FileNotFoundError:
        return
    with file:
        file.seek(offset)
        yield from iter(lambda: file.read(PIECE), b"")


def write(path: str | Path, data: bytes = b"", parents: bool = False) -> None:
    """Readers, and the disk after a power cut, hold the old file or the new one, for this user alone."""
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
    except OSError:
        Path(temporary).unlink()
        raise


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}


def documents(path: str, name: str) -> dict[str, dict[str, Any]]:
    """The JSON file `name` of each folder in `path` that has one."""
    found = {file.parent.name: read_json(file) for file in Path(path).expanduser().glob("*/" + name)}
    return {folder: document for folder, document in found.items() if document}


def tree(path: str) -> dict[str, list[int]]:
    """The size and the time of change of every file below `path`."""
    root, found = Path(path).expanduser(), {}
    for folder, _, names in os.walk(root):
        for file in (Path(folder, name) for name in names):
            try:
                facts = file.stat()
            except FileNotFoundError:  # a running job replaced it
                continue
            found[file.relative_to(root).as_posix()] = [facts.st_size, facts.st_mtime_ns]
    return found


def free_bytes(path: str) -> int:
    """On the disk that holds `path`, or will once it is made."""
    target = Path(path).expanduser().absolute()
    return shutil.disk_usage(next(at for at in (target, *target.parents) if os.access(at, os.F_OK))).free


def checksum(path: Path, size: int) -> str:
    """Of the first `size` bytes."""
    digest = hashlib.sha256()
    for piece in read(str(path)):
        digest.update(piece[:size])
        size = max(0, size - len(piece))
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
