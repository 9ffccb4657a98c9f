"""The files and locks under a run's state. run_state.py decides what is written, and when.

The state goes to two slots in turn. Each is a file that is overwritten in place and begins with a checksum,
so a state survives a power cut, and can be changed on a full disk.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import Refusal
from ..files import file_io

SLOTS = (".state.0", ".state.1")
LOCK = ".lock"
SLOT_BYTES = 32 << 10
MUTEX_SECONDS = 60
LOCK_SECONDS = 2  # a reader holds a run's lock for a moment


def newest_slot(contents: list[bytes]) -> Any:
    """Returns the state with the highest revision among the slots that are intact, or {}."""
    slots = [file_io.json_object(data[9:]) for data in contents if data[:8] == _checksum(data[9:])]
    return max(slots, key=lambda slot: slot["revision"], default={})


def write_slot(folder: Path, revision: int, state: Mapping[str, object]) -> None:
    text = json.dumps(state).encode()
    mode = _shared_mode(folder)
    slot, other = (folder / SLOTS[(revision + n) % 2] for n in (0, 1))
    if not other.exists():  # reserve the disk space of both slots at the start
        _overwrite(other, b" " * (len(text) + SLOT_BYTES), mode)
    padded = text.ljust((slot if slot.exists() else other).stat().st_size - 9)
    _overwrite(slot, _checksum(padded) + b" " + padded, mode)


def write_shared(folder: Path, path: Path, document: Mapping[str, object]) -> None:
    """Write a JSON file for everyone who may read the run's `folder`."""
    file_io.write_json(path, document)
    path.chmod(_shared_mode(folder))


def read_bytes(path: Path) -> bytes:
    """Returns nothing if `path` is not a regular file, or is private to another user."""
    with contextlib.suppress(PermissionError, FileNotFoundError, IsADirectoryError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(16 << 20)
    return b""


def _shared_mode(folder: Path) -> int:
    return 0o600 | folder.stat().st_mode & 0o044


def _overwrite(path: Path, data: bytes, mode: int) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        file.write(data)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def _checksum(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)


def _flock(descriptor: int, kind: int, seconds: float) -> bool | None:
    """Returns whether the lock was acquired in time, or None on a file system without locks."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        except OSError:
            return None


@contextlib.contextmanager
def mutex(folder: Path) -> Iterator[None]:
    """Guards one change of the state. It locks the folder itself, and so needs no room on the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        raise Refusal(f"{folder.name} has been deleted") from None
    try:
        if _flock(descriptor, fcntl.LOCK_EX, MUTEX_SECONDS) is False:
            raise Refusal(f"another process has been changing {folder} for {MUTEX_SECONDS} s; try again")
        yield
    finally:
        os.close(descriptor)


def lock(folder: Path) -> int:
    """Take the lock that a runner holds while it lives, and return its file descriptor."""
    descriptor = os.open(folder / LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
    if _flock(descriptor, fcntl.LOCK_EX, LOCK_SECONDS) is False:
        os.close(descriptor)
        raise Refusal(f"{folder.name} is running already")
    return descriptor


def is_locked(folder: Path) -> bool | None:
    try:
        with (folder / LOCK).open("rb") as file:
            had = _flock(file.fileno(), fcntl.LOCK_SH, 0)
    except FileNotFoundError:
        return False
    except PermissionError:  # another user's run is not ours to end
        return True
    return None if had is None else not had
