"""The functions that the copier calls on the machine that has the files.

File names are relative to the argument `path`, and the name "" stands for `path` itself.
"""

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

SAMPLES = 64  # how many blocks of a file `seal` hashes
SAMPLE_BYTES = 4096
_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def describe(path: str, names: Sequence[str]) -> dict[str, Entry]:
    """Returns the size, modification time and mode of each of `names` that is a file. Links are followed."""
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
    """Hashes prefixes of files. For each file, it returns one SHA-256 per ascending length in `sizes`.

    Each file is read once. A file is left out if it is missing or too short, or if its modification time is
    no longer the one in `times`.
    """
    found = {}
    for name, ends in sizes.items():
        with contextlib.suppress(EOFError, *_GONE), _open(path, name) as file:
            sums = list(_prefix_digests(file, ends))
            if name not in times or os.fstat(file.fileno()).st_mtime_ns == times[name]:
                found[name] = sums
    return found


def _prefix_digests(file: IO[bytes], ends: list[int]) -> Iterator[str]:
    """Yields the SHA-256 of the file's first N bytes for each N in `ends`. A short file raises EOFError."""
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
    """Yields the bytes of each range of a file, or fewer bytes if the file has shrunk or is gone."""
    for name, offset, length in ranges:
        data = b""
        with contextlib.suppress(*_GONE), _open(path, name) as file:
            data = os.pread(file.fileno(), length, offset)
        yield data


def appended(path: str, name: str, start: int, end: int) -> Iterator[bytes]:
    """Reads what was appended to a file: yields a checksum (see `seal`), then the bytes from `start` to
    `end`.

    It yields nothing if the file is gone.
    """
    with contextlib.suppress(*_GONE), _open(path, name) as file:
        data = os.pread(file.fileno(), end - start, start)
        yield seal(file, start, data).encode()
        yield data


def seal(file: IO[bytes], start: int, data: bytes) -> str:
    """Returns a checksum for appending `data` to a file at offset `start`.

    The checksum is the SHA-256 of `data` and of evenly spaced samples of the file's first `start` bytes. It
    lets the target check cheaply that its file begins as the source's does.
    """
    digest = hashlib.sha256(data)
    length = min(start, SAMPLE_BYTES)
    for index in range(SAMPLES):
        offset = (start - length) * index // (SAMPLES - 1)
        digest.update(os.pread(file.fileno(), length, offset))
    return digest.hexdigest()


def _open(path: str, name: str) -> IO[bytes]:
    file = Path(path, name).expanduser()
    if file.is_fifo():  # a FIFO has replaced the file, and opening a FIFO would block forever
        raise FileNotFoundError(file)
    return file.open("rb")
