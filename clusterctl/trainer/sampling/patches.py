"""The format in which the numbers that changed travel to another node. It keeps every bit.

Numbers are compared as integers, so NaN and -0 are values like any other. A patch is a checksum, the version
of the weights that it applies to, and a `Change` for some pieces of those.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow
import xxhash

CHECKSUM = VERSION = struct.Struct("<Q")
HEAD = struct.Struct("<III")  # of a change: its piece, its count and the length of its data
WHOLE = 0  # the count of a change whose data are the piece's own bytes


class Damaged(ValueError):
    """A patch does not match its checksum."""


class Change(NamedTuple):
    """The data are a bit for each number of the piece, and the steps of those that changed, under zstd."""

    piece: int
    changed: int
    data: bytes


def digest(data: np.ndarray | memoryview | bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)


def whole(piece: int, new: np.ndarray) -> Change:
    return Change(piece, WHOLE, new.tobytes())


def difference(piece: int, old: np.ndarray, new: np.ndarray) -> Change | None:
    """Returns what turns `old` into `new`, or None if they are equal. Both hold signed integers."""
    differs = old != new
    places = np.flatnonzero(differs)
    if not len(places):
        return None
    steps = _zigzag(new[places] - old[places])
    planes = steps.view(np.uint8).reshape(-1, steps.itemsize).T  # the high bytes, nearly all 0, lie together
    data = pyarrow.compress(np.packbits(differs).tobytes() + planes.tobytes(), "zstd", asbytes=True)
    return Change(piece, len(places), data) if len(data) < new.nbytes else whole(piece, new)


def apply(change: Change, old: np.ndarray) -> None:
    if change.changed == WHOLE:
        old[:] = np.frombuffer(change.data, old.dtype)
        return
    bitmap = -(-len(old) // 8)
    size = bitmap + change.changed * old.itemsize
    data = np.frombuffer(pyarrow.decompress(change.data, size, "zstd"), np.uint8)
    places = np.flatnonzero(np.unpackbits(data[:bitmap]).view(bool))
    steps = np.stack(data[bitmap:].reshape(old.itemsize, -1), axis=1).view(old.dtype)
    old[places] += _unzigzag(steps.ravel())


def _zigzag(steps: np.ndarray) -> np.ndarray:
    """Numbers 0, -1, 1, -2 and so on as 0, 1, 2, 3. Most weights that change move to a neighbouring value."""
    return (steps << 1) ^ (steps >> (8 * steps.itemsize - 1))


def _unzigzag(codes: np.ndarray) -> np.ndarray:
    return ((codes >> 1) & np.iinfo(codes.dtype).max) ^ -(codes & 1)


def pack(base: int, changes: Iterable[Change]) -> bytes:
    parts = [VERSION.pack(base)]
    for change in changes:
        parts += [HEAD.pack(change.piece, change.changed, len(change.data)), change.data]
    body = b"".join(parts)
    return CHECKSUM.pack(digest(body)) + body


def unpack(patch: bytes) -> tuple[int, list[Change]]:
    """Returns the version that a patch applies to, and its changes."""
    body = memoryview(patch)[CHECKSUM.size :]
    if patch[: CHECKSUM.size] != CHECKSUM.pack(digest(body)):
        raise Damaged
    changes = []
    start = VERSION.size
    while start < len(body):
        piece, changed, length = HEAD.unpack_from(body, start)
        start += HEAD.size + length
        changes.append(Change(piece, changed, bytes(body[start - length : start])))
    return VERSION.unpack_from(body)[0], changes
