"""What the copier calls on the machine that has the files. Names are relative to `path`; "" is `path`."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Tuple

from . import file_io
from .listing import Entry

Range = Tuple[str, int, int]  # a file's name, an offset and a length

SAMPLES, SAMPLE_BYTES = 64, 4096  # of a fingerprint
_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def describe(path: str, names: Sequence[str]) -> dict[str, Entry]:
    """Returns the entries of those names that are files. Links are followed."""
    found = {}
    for name in names:
        file = Path(path, name).expanduser()
        with contextlib.suppress(*_GONE):
            facts = file.stat()
            if file.is_file():
                mode = facts.st_mode & 0o777
                found[name] = {
                    "kind": "file",
                    "size": facts.st_size,
                    "mtime": facts.st_mtime_ns,
                    "mode": mode,
                }
    return found


def digests(path: str, sizes: dict[str, list[int]], times: dict[str, int]) -> dict[str, list[str]]:
    """Returns the SHA-256 of each file's first bytes, for each of its ascending sizes, in one pass.

    A file that is gone or too short is left out, and so is one that no longer has its time in `times`.
    """
    found = {}
    for name, ends in sizes.items():
        with contextlib.suppress(EOFError, *_GONE), _open(path, name) as file:
            sums = list(_prefix_digests(file, ends))
            if name not in times or os.fstat(file.fileno()).st_mtime_ns == times[name]:
                found[name] = sums
    return found


def _prefix_digests(file: IO[bytes], ends: list[int]) -> Iterator[str]:
    digest = hashlib.sha256()
    done = 0
    for end in ends:
        while done < end:
            piece = file.read(min(file_io.PIECE, end - done))
            if not piece:
                raise EOFError
            digest.update(piece)
            done += len(piece)
        yield digest.hexdigest()


def read(path: str, ranges: Sequence[Range]) -> Iterator[bytes]:
    """Yields one item for each range. It is short if the file has shrunk or is gone."""
    for name, offset, length in ranges:
        data = b""
        with contextlib.suppress(*_GONE), _open(path, name) as file:
            data = os.pread(file.fileno(), length, offset)
        yield data


def appended(path: str, name: str, start: int, end: int) -> Iterator[bytes]:
    """Yields a seal and then the bytes from `start` to `end`, or nothing if the file is gone."""
    with contextlib.suppress(*_GONE), _open(path, name) as file:
        data = os.pread(file.fileno(), end - start, start)
        yield seal(file, start, data).encode()
        yield data


def seal(file: IO[bytes], start: int, data: bytes) -> str:
    """Returns the SHA-256 of `data` and of samples of what precedes it: the file's first `start` bytes."""
    digest = hashlib.sha256(data)
    length = min(start, SAMPLE_BYTES)
    for index in range(SAMPLES):
        digest.update(os.pread(file.fileno(), length, (start - length) * index // (SAMPLES - 1)))
    return digest.hexdigest()


def _open(path: str, name: str) -> IO[bytes]:
    file = Path(path, name).expanduser()
    if file.is_fifo():  # it has taken the file's place, and opening it would wait for ever
        raise FileNotFoundError(file)
    return file.open("rb")
