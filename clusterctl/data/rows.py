"""Reads JSON Lines, JSON and CSV files as people save them, with the standard library alone."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from clusterctl.config.nesting import TOO_DEEP
from clusterctl.config.text import BOM, open_text
from clusterctl.errors import BadInput

Row = tuple[str, dict[str, Any]]  # its place in the file, such as "line 7", and its cells

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv")
DELIMITERS = ",;\t|"
TITLE_LINES = 30  # how far down a CSV file's header may be
NO_DELIMITER = "\x1f"
PIECE = 1 << 16  # characters of JSON read at a time, since a whole file may be one line

_DECODER, _FILLED = json.JSONDecoder(), re.compile(r"\S")


def read_rows(path: Path, name: str, column: str) -> Iterator[Row]:
    """Yield the rows that are not blank. `column` marks a CSV file's header; `name` is for messages.

    Rows are read as they are asked for, except that an object like {"data": [...]} is parsed whole.
    """
    try:
        if path.suffix.lower() in JSON_SUFFIXES:
            yield from _json_rows(_JsonText(_lines(path, name, PIECE), name), column)
        else:
            yield from _csv_rows(_lines(path, name), name, column)
    except OSError as error:
        raise BadInput(f"{name} cannot be read: {error.strerror}") from None


def fold(column: str) -> str:
    """Normalize a column's name for comparison."""
    return column.strip().casefold()


def _lines(path: Path, name: str, limit: int = -1) -> Iterator[str]:
    """Yield the file's lines. One that is longer than `limit` comes in pieces."""
    with path.open("rb") as raw, open_text(raw, errors="surrogateescape") as file:
        if raw.peek().startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b")):
            raise BadInput(
                f"{name} is a spreadsheet, an archive or Parquet, not text; export it as CSV or JSON"
            )
        number, at_start = 1, True
        try:
            while line := file.readline(limit):
                if stray := re.search("[\udc80-\udcff]", line):
                    raise BadInput(
                        f"{name}, line {number}: the byte {ord(stray[0]) & 0xFF:#x} is not UTF-8; "
                        'save the file as UTF-8 ("CSV UTF-8" in Excel)'
                    )
                yield line.lstrip(BOM) if at_start else line
                at_start = line.endswith("\n")
                number += at_start
        except UnicodeError as error:
            raise BadInput(f"{name} is not whole {file.encoding} ({error}); save it again as UTF-8") from None


class _JsonText:
    """A window that moves over JSON text, so that memory holds little more than one value.

    `json` parses each value, but cannot stream a list. A streaming parser such as ijson would be a new
    requirement of every user's runtime, where this code runs.
    """

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self.pieces, self.name = pieces, name
        self.text, self.position, self.line = "", 0, 1

    def peek(self) -> str:
        """Return the next character that is not whitespace, or "" at the end."""
        while not (found := _FILLED.search(self.text, self.position)):
            self._move(len(self.text))
            if not self._extend():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - len("-Infinity")
                if not (cut and self._extend()):
                    raise self.not_json(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise BadInput(f"{self.name}, line {self.line}: its JSON is {TOO_DEEP}") from None
            except ValueError as error:
                raise self.not_json(str(error), self.position) from None
            else:
                self._move(end)
                return value

    def items(self) -> Iterator[Any]:
        """Yield the items of the list whose opening bracket was just taken."""
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and self.peek() != "]":
                raise self.not_json("Expecting ',' or ']'", self.position)

    def not_json(self, cause: str, at: int) -> BadInput:
        last = self.line + self.text.count("\n", self.position, at)
        lines = f"line {last}" if last == self.line else f"lines {self.line} to {last}"
        near = self.text[max(self.position, at - 30) : at + 30]
        return BadInput(f"{self.name}, {lines}: not valid JSON ({cause}) near {near!r}; correct or remove it")

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.position, to)
        self.position = to

    def _extend(self) -> bool:
        """At least double what is left in the window. Returns False at the end of the file."""
        left, more = self.text[self.position :], io.StringIO()
        while more.tell() <= len(left) and (piece := next(self.pieces, None)) is not None:
            more.write(piece)
        if more.tell():
            self.text, self.position = left + more.getvalue(), 0
        return bool(more.tell())


def _json_rows(text: _JsonText, column: str) -> Iterator[Row]:
    """Yield objects that follow one another or stand in a list, whatever the file's suffix."""
    while text.peek():
        place = f"line {text.line}"
        value = text.items() if text.take("[") else _unwrapped(text.value(), column)
        many = isinstance(value, list | Iterator)
        for number, row in enumerate(value if many else [value], 1):
            place = f"row {number}" if many else place
            if not isinstance(row, dict):
                raise BadInput(
                    f'{text.name}, {place}: {repr(row)[:80]} is not an object like {{"{column}": ...}}'
                )
            if row:
                yield place, row


def _unwrapped(value: Any, column: str) -> Any:
    """Return the rows in an object such as {"data": [...]}, and any other value unchanged."""
    if not isinstance(value, dict) or _has(value, column):
        return value
    lists = [inner for inner in value.values() if isinstance(inner, list) and inner]
    return next((rows for rows in lists if isinstance(rows[0], dict) and _has(rows[0], column)), value)


def _has(names: Iterable[str], column: str) -> bool:
    return any(fold(name) in (fold(column), fold(column.partition(".")[0])) for name in names)


def _csv_rows(lines: Iterator[str], name: str, column: str) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    top = list(itertools.islice(lines, TITLE_LINES))
    if not any(line.strip() for line in top):
        return
    skipped, delimiter, header = _find_header(top, name, column)
    reader = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise BadInput(
                f"{name}, {place}: a quote is out of place ({error}); put the whole cell in quotes, "
                'and write "" for each quote in it'
            ) from None
        if extra := [cell for cell in cells[len(header) :] if cell]:
            raise BadInput(
                f"{name}, {place}: {extra[0][:80]!r} is beyond the header's {len(header)} columns; "
                f"put quotes around cells that hold {delimiter!r}"
            )
        if any(cells) and cells != header:
            yield place, {key: cell for key, cell in itertools.zip_longest(header, cells) if key}


def _find_header(top: list[str], name: str, column: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, the delimiter and the column names."""
    readings = [
        (number, delimiter, [cell.strip() for cell in cells])
        for number, line in enumerate(top, 1)
        for delimiter in NO_DELIMITER + DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    headers = [reading for reading in readings if fold(column) in map(fold, reading[2])]
    if not headers:
        first = next(line.strip() for line in top if line.strip())
        raise BadInput(
            f"{name} has no header with a column {column!r}: it begins {first[:120]!r}; "
            "add a header, or set data.prompt to the column's name"
        )
    # A title may be just the column's name, so a line with more columns goes first.
    number, delimiter, header = next((found for found in headers if sum(map(bool, found[2])) > 1), headers[0])
    if twice := [cell for cell in header if cell and header.count(cell) > 1]:
        raise BadInput(f"{name}, line {number}: two columns are called {twice[0]!r}; rename one")
    return number, delimiter, header
