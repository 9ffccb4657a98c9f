"""Follows metrics.jsonl or samples.jsonl, which grow, and which a resume truncates."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Record = dict[str, Any]


class Tail:
    """Reads the new rows of a file of JSON lines at each call, and notices when the file was truncated."""

    def __init__(self, read: Callable[[int], Iterable[bytes]], offset: int = 0) -> None:
        """Starts at the byte `offset`. If that is in the middle of a line, the line is skipped.

        `read` is a function that yields the file's bytes from a given offset on.
        """
        self._read = read
        self._offset = offset
        self._last = b""

    def new(self) -> Iterator[Record | None]:
        """Yields the rows added since the last call. After a truncation it yields None, then every row."""
        lines = _lines(self._read(self._offset - len(self._last)))
        if self._last and next(lines, None) != self._last:
            for _ in lines:  # a stream over SSH must be read to its end
                pass
            self._offset = 0
            self._last = b""
            yield None
            lines = _lines(self._read(0))

        for line in lines:
            self._offset += len(line)
            self._last = line
            try:
                row = json.loads(line.decode("utf-8-sig", "replace"))
            except (ValueError, RecursionError):  # a failure cut it short
                continue
            if isinstance(row, dict):
                yield row


def _lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the complete lines in a stream of bytes. An unfinished last line is left out."""
    rest = b""
    for piece in pieces:
        *whole, rest = (rest + piece).split(b"\n")
        yield from (line + b"\n" for line in whole)


def is_number(value: object) -> bool:
    """Returns whether a value is a finite number that can be plotted.

    A command job may write anything in its metrics, and a diverging run writes NaN.
    """
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 3e38


def measures(row: Record, count: int) -> tuple[int, dict[str, float]]:
    """Returns the step and the plottable numbers of a row of metrics.

    `count` is the row's position in the file, which is used if the row has no valid step.
    """
    found = {name: value for name, value in row.items() if is_number(value)}
    found.pop("steps", None)
    step = found.pop("step", count)
    if not 0 <= step < 2**63:
        return count, found
    return int(step), found
