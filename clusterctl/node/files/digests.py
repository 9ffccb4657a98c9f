"""Computes the SHA-256 of files, on the laptop and on nodes, with a cache for large files.

The cache has one small entry for each large file, with its digest, size, times and inode. So a file is read
again once it changes, even if it was rewritten with its old modification time.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from . import file_io

FORMAT = 1
CACHED_BYTES = 1 << 20  # a smaller file is read about as quickly as its entry
TICK_NS = 20_000_000  # the resolution of a usual file system's timestamps
COARSE_TICK_NS = 2_000_000_000  # the same for a file system that stores whole seconds


def sha256(path: str | Path) -> str:
    """Returns a file's SHA-256, from the cache if the file is unchanged. May raise OSError."""
    file = Path(path).expanduser()
    before = file.stat()
    if before.st_size < CACHED_BYTES:
        return _read(file)

    entry = file_io.read_json(_entry_of(file, before)) if _has_entry(file, before) else {}
    if entry.get("format") == FORMAT and entry.get("facts") == _facts(before) and "sha256" in entry:
        return entry["sha256"]

    is_settled = _is_settled(before)
    digest = _read(file)
    if is_settled and _facts(file.stat()) == _facts(before):
        _store(file, before, digest)
    return digest


def remember(path: str | Path, digest: str) -> None:
    """Caches the digest of a file that the caller has just written and verified, to save reading it again.

    The file must already have its final name.
    """
    file = Path(path).expanduser()
    facts = file.stat()
    if facts.st_size >= CACHED_BYTES:
        _store(file, facts, digest)


def combined(digests: Mapping[str, str]) -> str:
    """Returns one digest for several files, given the digest of each by its name."""
    return hashlib.sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()


def _read(file: Path) -> str:
    """Reads a whole file and returns its SHA-256."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        for piece in iter(lambda: stream.read(file_io.PIECE), b""):
            digest.update(piece)
    return digest.hexdigest()


def _facts(facts: os.stat_result) -> list[int]:
    """Returns the values that change whenever a file does: its size, its two times and its inode."""
    return [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino]


def _is_settled(facts: os.stat_result) -> bool:
    """True if the file's last change is old enough that another write would get a different timestamp.

    Two writes within one tick of the file system's clock get the same timestamp, so a digest taken between
    them must not be cached.
    """
    tick = TICK_NS if facts.st_ctime_ns % 1_000_000_000 else COARSE_TICK_NS
    return abs(time.time_ns() - facts.st_ctime_ns) > tick


def _entry_of(file: Path, facts: os.stat_result) -> Path:
    """Returns the path of a file's entry in the digest cache.

    The name depends on the inode too, since nodes that share a home may have different files at one path.
    """
    name = hashlib.sha256(os.fsencode(f"{file.resolve()}\0{facts.st_ino}")).hexdigest()[:32]
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "clusterctl/digests", name).expanduser()


def _has_entry(file: Path, facts: os.stat_result) -> bool:
    return os.access(_entry_of(file, facts), os.R_OK)


def _store(file: Path, facts: os.stat_result, digest: str) -> None:
    entry = {"format": FORMAT, "facts": _facts(facts), "sha256": digest}
    with contextlib.suppress(OSError):  # with a full or read-only home, the file is read again next time
        file_io.write(_entry_of(file, facts), json.dumps(entry).encode(), parents=True)
