"""Locks a folder so that `clusterctl prune` cannot delete files that are still being sent there.

Such files are not yet named by any run or environment, so they would look unused. A hold is a lock on the
file FOLDER.lock. The agent keeps a hold until `release` is called or its SSH session ends.
"""

from __future__ import annotations

import os
from pathlib import Path

from .. import Refusal, paths

SECONDS = 900  # how long a sender waits for `prune` to finish
_held: dict[str, list[int]] = {}


def for_sending(folder: str) -> None:
    """Takes a shared lock on `folder`, which keeps `prune` out. Any number of senders can hold it at once."""
    Path(folder).expanduser().parent.mkdir(parents=True, exist_ok=True)
    _take(folder, SECONDS, shared=True)


def for_deleting(folder: str) -> bool:
    """Tries to lock `folder` exclusively, so that files in it can be deleted safely. Returns True on success.

    Returns False if another clusterctl holds the lock, or if the folder is missing, since a sender may be
    about to create it.
    """
    if not Path(folder).expanduser().exists():
        return False
    try:
        _take(folder, 0, shared=False)
    except Refusal:
        return False
    except OSError:  # a full disk has no room for the lock file; if that is missing, no sender has it
        return not Path(f"{folder}.lock").expanduser().exists()
    return True


def release(folder: str) -> None:
    """Releases the lock that this session most recently took on `folder`, if it has any."""
    handles = _held.get(folder)
    if handles:  # a session that was opened again has none
        os.close(handles.pop())


def _take(folder: str, seconds: float, shared: bool) -> None:
    """Locks the file FOLDER.lock, waiting up to `seconds`, and keeps the file open until `release`."""
    file = Path(f"{folder}.lock").expanduser()
    handle = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        busy = f"`clusterctl prune` is still at work in {folder}; try again after it"
        paths.await_lock(handle, seconds, busy, shared)
    except BaseException:
        os.close(handle)
        raise
    _held.setdefault(folder, []).append(handle)
