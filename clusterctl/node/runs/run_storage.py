"""The files and locks that store a run's state. run_state.py decides what is written, and when.

The state is written to two files, called slots, in turn. Each slot is overwritten in place and begins with a
checksum, so a state survives a power cut, and can be changed on a full disk.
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
SLOT_BYTES = 32 << 10  # of padding, reserved so that a state can grow on a full disk
CHECKSUM_BYTES = 8
HEADER_BYTES = CHECKSUM_BYTES + 1  # a slot is its checksum, a space, and the state as padded JSON
MUTEX_SECONDS = 60
LOCK_SECONDS = 2  # a reader holds a run's lock for a moment


def newest_slot(contents: list[bytes]) -> Any:
    """Returns the newest run state in the contents of the slot files, or {} if no checksum is right."""
    states = []
    for data in contents:
        text = data[HEADER_BYTES:]
        if data[:CHECKSUM_BYTES] == _checksum(text):
            states.append(file_io.json_object(text))
    return max(states, key=lambda state: state["revision"], default={})


def write_slot(folder: Path, revision: int, state: Mapping[str, object]) -> None:
    """Writes a run's state to one of its two slot files. The other slot keeps the previous revision."""
    text = json.dumps(state).encode()
    mode = _shared_mode(folder)
    slot = folder / SLOTS[revision % 2]
    other = folder / SLOTS[(revision + 1) % 2]
    if not other.exists():  # reserve the disk space of both slots at the start
        _overwrite(other, b" " * (len(text) + SLOT_BYTES), mode)

    reserved = (slot if slot.exists() else other).stat().st_size
    padded = text.ljust(reserved - HEADER_BYTES)
    _overwrite(slot, _checksum(padded) + b" " + padded, mode)


def write_shared(folder: Path, path: Path, document: Mapping[str, object]) -> None:
    """Writes a JSON file that is readable by every account that may read the run's `folder`."""
    file_io.write_json(path, document)
    path.chmod(_shared_mode(folder))


def read_bytes(path: Path) -> bytes:
    """Returns up to 16 MiB of a file, or b"" if it is not a regular file or is private to another user."""
    with contextlib.suppress(PermissionError, FileNotFoundError, IsADirectoryError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(16 << 20)
    return b""


def _shared_mode(folder: Path) -> int:
    """Returns the permissions for a file that its owner can write, and that the folder's readers can read."""
    return 0o600 | (folder.stat().st_mode & 0o044)


def _overwrite(path: Path, data: bytes, mode: int) -> None:
    """Overwrites a file in place, reusing its disk blocks, and flushes it to the disk."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        file.write(data)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def _checksum(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)


def _flock(descriptor: int, kind: int, seconds: float) -> bool | None:
    """Tries to lock a file for `seconds`.

    Returns whether it succeeded, or None on a file system without locks.
    """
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
    """Holds an exclusive lock on a run's folder during one change of the run's state.

    The lock is on the folder itself, so it needs no free disk space.
    """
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
    """Takes the lock that a run's runner holds while it lives, and returns the lock's file descriptor."""
    descriptor = os.open(folder / LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
    if _flock(descriptor, fcntl.LOCK_EX, LOCK_SECONDS) is False:
        os.close(descriptor)
        raise Refusal(f"{folder.name} is running already")
    return descriptor


def is_locked(folder: Path) -> bool | None:
    """Returns whether a runner holds the run's lock, or None on a file system without locks."""
    try:
        with (folder / LOCK).open("rb") as file:
            acquired = _flock(file.fileno(), fcntl.LOCK_SH, 0)
    except FileNotFoundError:
        return False
    except PermissionError:  # another user's run is not ours to end
        return True
    return None if acquired is None else not acquired
