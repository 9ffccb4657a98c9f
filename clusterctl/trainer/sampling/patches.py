"""The lossless format of a weight patch, which carries only the changed values of the weights to a node.

Values are compared as integers, so NaN and -0 need no special care. A patch consists of a checksum, the
version of the weights that it applies to, and a `Change` for each piece of the weights that changed.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow
import xxhash

CHECKSUM = struct.Struct("<Q")
VERSION = struct.Struct("<Q")
HEAD = struct.Struct("<III")  # precedes each change: `piece`, `changed`, and the length of `data`
WHOLE = 0  # the value of `Change.changed` when the data are the piece's new bytes, and not a difference


class DamagedPatch(ValueError):
    """Raised when the bytes of a weight patch do not match the patch's checksum."""


class Change(NamedTuple):
    """The update of one numbered piece of the weights. `changed` is how many of its elements differ.

    `data` is compressed with zstd. It holds one bit for each element, set if the element changed, and then
    the integer differences of the changed elements. If `changed` is `WHOLE`, `data` is the piece's raw bytes.
    """

    piece: int
    changed: int
    data: bytes


def digest(data: np.ndarray | memoryview | bytes) -> int:
    """Returns a fast 64-bit hash (xxHash) of the bytes."""
    return xxhash.xxh3_64_intdigest(data)


def whole(piece: int, new: np.ndarray) -> Change:
    """Returns a `Change` that replaces all of piece number `piece` with `new`."""
    return Change(piece, WHOLE, new.tobytes())


def difference(piece: int, old: np.ndarray, new: np.ndarray) -> Change | None:
    """Returns the `Change` that turns the array `old` into `new`, or None if they are equal.

    Both hold signed integers. If the difference would not be smaller than `new`, the change holds `new`
    itself.
    """
    differs = old != new
    places = np.flatnonzero(differs)
    if not len(places):
        return None

    steps = _zigzag(new[places] - old[places])
    # Bytes of equal significance are stored together. The high ones are nearly all 0, and compress well.
    planes = steps.view(np.uint8).reshape(-1, steps.itemsize).T
    data = pyarrow.compress(np.packbits(differs).tobytes() + planes.tobytes(), "zstd", asbytes=True)
    if len(data) >= new.nbytes:
        return whole(piece, new)
    return Change(piece, len(places), data)


def apply(change: Change, old: np.ndarray) -> None:
    """Applies a `Change` in place to `old`, which is one piece of the weights as an array of integers."""
    if change.changed == WHOLE:
        old[:] = np.frombuffer(change.data, old.dtype)
        return

    bitmap_bytes = (len(old) + 7) // 8
    size = bitmap_bytes + change.changed * old.itemsize
    data = np.frombuffer(pyarrow.decompress(change.data, size, "zstd"), np.uint8)
    places = np.flatnonzero(np.unpackbits(data[:bitmap_bytes]).view(bool))
    steps = np.stack(data[bitmap_bytes:].reshape(old.itemsize, -1), axis=1).view(old.dtype)
    old[places] += _unzigzag(steps.ravel())


def _zigzag(steps: np.ndarray) -> np.ndarray:
    """Zigzag-encodes signed integers: 0, -1, 1, -2 and so on become 0, 1, 2, 3.

    Most weights that change move to a neighbouring value, so most codes are small.
    """
    return (steps << 1) ^ (steps >> (8 * steps.itemsize - 1))


def _unzigzag(codes: np.ndarray) -> np.ndarray:
    """Decodes zigzag codes to signed integers: 0, 1, 2, 3 and so on become 0, -1, 1, -2."""
    return ((codes >> 1) & np.iinfo(codes.dtype).max) ^ -(codes & 1)


def pack(base: int, changes: Iterable[Change]) -> bytes:
    """Serializes changes into a checksummed patch that applies to version `base` of the weights."""
    parts = [VERSION.pack(base)]
    for change in changes:
        parts += [HEAD.pack(change.piece, change.changed, len(change.data)), change.data]
    body = b"".join(parts)
    return CHECKSUM.pack(digest(body)) + body


def unpack(patch: bytes) -> tuple[int, list[Change]]:
    """Parses a weight patch, and returns the version of the weights that it applies to, and its changes.

    Raises `DamagedPatch` if the checksum does not match.
    """
    body = memoryview(patch)[CHECKSUM.size :]
    if patch[: CHECKSUM.size] != CHECKSUM.pack(digest(body)):
        raise DamagedPatch

    changes = []
    start = VERSION.size
    while start < len(body):
        piece, changed, length = HEAD.unpack_from(body, start)
        start += HEAD.size
        data = bytes(body[start : start + length])
        start += length
        changes.append(Change(piece, changed, data))
    return VERSION.unpack_from(body)[0], changes
