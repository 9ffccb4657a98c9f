"""Writes TensorBoard's event files.

No library is used: the runner has only `ray[default]`, which brings no writer of these files.
A file is a sequence of TFRecords. Each holds an `Event` in protobuf's wire format, with the time first.
"""

import struct
import time
from collections.abc import Iterator
from pathlib import Path

from clusterctl.common.runfolder.tail import Record, measures

_TIME = struct.Struct("<Bd")  # Event.wall_time
_VERSION = b"\x1a\x0dbrain.Event:2"  # Event.file_version
_START = b"\x3a\x02\x08\x01"  # Event.session_log: an open TensorBoard drops what it has read so far


class EventFile:
    """A new TensorBoard event file, which replaces the earlier files that we wrote in `folder`.

    Rows that were in an earlier file keep their original times.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        earlier = sorted(folder.glob("events.out.tfevents.*.clusterctl"))
        self._times = {}  # the encoded time of each earlier event, by the hash of the event's other fields
        for file in earlier:
            for event in _events(file):
                self._times[hash(event[_TIME.size :])] = event[: _TIME.size]

        self._path = folder / f"events.out.tfevents.{time.time():.6f}.clusterctl"
        self._rows = 0
        self._append(_VERSION)
        self._append(_START)
        for file in earlier:
            file.write_bytes(b"")  # if it were deleted, an open TensorBoard would never move on

    def add(self, row: Record) -> None:
        """Writes the numbers in one row of metrics as one event."""
        self._rows += 1
        step, numbers = measures(row, self._rows)
        values = (  # Summary.value: a tag and a simple_value
            _field(1, _field(1, name.encode(errors="replace")) + struct.pack("<Bf", 0x15, value))
            for name, value in numbers.items()
        )
        self._append(b"\x10" + _varint(step) + _field(5, b"".join(values)))  # Event.step and .summary

    def _append(self, body: bytes) -> None:
        """Writes an event as a TFRecord. `body` holds all of the event's fields but its time."""
        event = self._times.pop(hash(body), _TIME.pack(0x09, time.time())) + body
        size = struct.pack("<Q", len(event))
        with self._path.open("ab") as file:
            file.write(size + _checksum(size) + event + _checksum(event))


def _events(path: Path) -> Iterator[bytes]:
    """Yields the encoded events in an event file."""
    data = path.read_bytes()
    offset = 0
    while offset < len(data):
        end = offset + 12 + int.from_bytes(data[offset : offset + 8], "little")
        yield data[offset + 12 : end]
        offset = end + 4


def _field(number: int, data: bytes) -> bytes:
    """Encodes a length-delimited field of protobuf."""
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    """Encodes a non-negative integer as a varint of protobuf."""
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _crc_of_byte(crc: int) -> int:
    """Returns the entry of the CRC-32C lookup table for one byte."""
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """Returns the masked CRC-32C that TFRecord requires."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
