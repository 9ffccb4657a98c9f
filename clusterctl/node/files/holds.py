"""Keeps `prune` out of a folder while files arrive there that no run or environment names yet.

A hold is a lock on the file beside the folder. The agent keeps it until `release`, or until its session ends.
"""

from __future__ import annotations

import os
from pathlib import Path

from .. import Refusal, paths

SECONDS = 900  # for `prune` to end
_held: dict[str, list[int]] = {}


def for_sending(folder: str) -> None:
    """Any number of senders can hold a folder at once."""
    Path(folder).expanduser().parent.mkdir(parents=True, exist_ok=True)
    _take(folder, SECONDS, shared=True)


def for_deleting(folder: str) -> bool:
    """Returns False if another clusterctl holds the folder, or may yet make it."""
    if not Path(folder).expanduser().exists():
        return False
    try:
        _take(folder, 0, shared=False)
    except Refusal:
        return False
    except OSError:  # a full disk has no room for the file, so no sender has made it
        return not Path(f"{folder}.lock").expanduser().exists()
    return True


def release(folder: str) -> None:
    handles = _held.get(folder)
    if handles:  # a session that was opened again has none
        os.close(handles.pop())


def _take(folder: str, seconds: float, shared: bool) -> None:
    file = Path(f"{folder}.lock").expanduser()
    handle = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        busy = f"`clusterctl prune` is still at work in {folder}; try again after it"
        paths.await_lock(handle, seconds, busy, shared)
    except BaseException:
        os.close(handle)
        raise
    _held.setdefault(folder, []).append(handle)
