"""Reads and writes ranges of one file from several processes, and joins their checksums. Needs no torch."""

import functools
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

END_BYTES = 16  # at each end of a range, where a neighbour's write of the same page could undo it
POLYNOMIAL = 0xEDB88320  # of CRC-32, reflected: the highest bit is the constant term
ONE = 1 << 31  # the polynomial 1, in that form

Range = tuple[int, int]  # an offset and a size
Chunk = list[tuple[int, Any]]  # offsets, each with the buffer of bytes that belongs there


class Receipt(NamedTuple):
    """The record of a range that a process has written or read."""

    offset: int
    size: int
    crc32: int
    ends: bytes  # the range's first and last `END_BYTES`

    @classmethod
    def of(cls, offset: int, buffer: Any) -> "Receipt":
        data = memoryview(buffer)
        ends = bytes(data[:END_BYTES]) + bytes(data[-END_BYTES:])
        return cls(offset, len(data), zlib.crc32(data), ends)


def write(file: Path, chunk: Chunk, sync: bool = False) -> list[Receipt]:
    """Writes a chunk into an existing file, which is opened write-only, or NFS would write whole pages."""
    with os.fdopen(os.open(file, os.O_WRONLY), "wb") as out:
        for offset, buffer in chunk:
            out.seek(offset)
            out.write(buffer)
        if sync:
            out.flush()
            os.fsync(out.fileno())
    return [Receipt.of(offset, buffer) for offset, buffer in chunk]


def read(file: Path, ranges: Iterable[Range]) -> Chunk:
    """Reads these ranges of a file."""
    with file.open("rb", buffering=0) as source:
        return [(offset, os.pread(source.fileno(), size, offset)) for offset, size in ranges]


def is_on_disk(file: Path, receipts: Iterable[Receipt]) -> bool:
    """True if the ends of each range are on the disk as they were written. It bypasses this host's cache."""
    with file.open("rb", buffering=0) as source:
        descriptor = source.fileno()
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

        def ends(offset: int, size: int) -> bytes:
            count = min(size, END_BYTES)
            return os.pread(descriptor, count, offset) + os.pread(descriptor, count, offset + size - count)

        return all(ends(receipt.offset, receipt.size) == receipt.ends for receipt in sorted(receipts))


def file_crc32(receipts: Iterable[Receipt], size: int) -> int | None:
    """Combines the ranges' checksums into the file's CRC-32.

    Returns None unless the distinct ranges cover a file of this size exactly once.
    """
    checksum = 0
    end = 0
    for receipt in sorted(set(receipts)):
        if receipt.offset != end:
            return None
        checksum = _multiply(checksum, _shift(receipt.size)) ^ receipt.crc32
        end += receipt.size
    return checksum if end == size else None


@functools.lru_cache(maxsize=4096)
def _shift(size: int) -> int:
    """Returns x to the power of 8 * size: the factor by which so many more bytes move a checksum."""
    if size < 2:
        return ONE >> (8 * size)
    half = _shift(size // 2)
    squared = _multiply(half, half)
    return _multiply(squared, _shift(size % 2))


def _multiply(left: int, right: int) -> int:
    """Multiplies two polynomials over GF(2), modulo that of CRC-32."""
    product = 0
    for power in range(32):
        if left & (ONE >> power):
            product ^= right
        overflows = right & 1
        right >>= 1  # multiplies it by x
        if overflows:
            right ^= POLYNOMIAL
    return product


class PartWriter:
    """An actor that writes a learner's chunks from its node's object store, while the learner trains."""

    def write(self, chunk: Chunk, file: Path) -> list[Receipt] | OSError:
        """Writes a chunk, and waits until it is on the disk.

        An error is returned and not raised, since the driver can then write the chunk itself.
        """
        if not chunk:
            return []
        try:
            return write(file, chunk, sync=True)
        except OSError as error:
            return error
