"""Reads JSON Lines, JSON and CSV files as people save them, with the standard library alone."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from clusterctl.common.config.nesting import TOO_DEEP
from clusterctl.common.config.text import BOM, open_text
from clusterctl.errors import BadInput

Row = tuple[str, dict[str, Any]]  # its place in the file, such as "line 7", and its cells

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv")
CHAT_COLUMNS = ("messages", "conversations", "conversation")  # these may stand in for `prompt`
DELIMITERS = ",;\t|"
TITLE_LINES = 30  # how far down a CSV file's header may be
NO_DELIMITER = "\x1f"
PIECE = 1 << 16  # characters of JSON read at a time, since a whole file may be one line
LONGEST_ROW = 50_000_000  # characters; parsing one takes several times as many bytes
LONGEST_HEADER = 1_000_000  # characters
SPLIT_NAMES = ("train", "test", "validation", "valid", "val", "dev", "eval")

_DECODER = json.JSONDecoder()
_FILLED = re.compile(r"\S")


class RowTooLong(BadInput):
    def __init__(self, name: str, place: str) -> None:
        super().__init__(
            f"{name}, {place}: the row is longer than the limit of {LONGEST_ROW:,} characters; "
            "shorten or remove it, or close a quote that was left open"
        )


def read_stream(raw: Any, suffix: str, name: str, column: str) -> Iterator[Row]:
    """Yield the rows that are not blank, as they are asked for.

    `raw` is a binary file that can seek and peek. `column` marks a CSV file's header; `name` is for messages.
    """
    try:
        if suffix in JSON_SUFFIXES:
            yield from _json_rows(_JsonText(_lines(raw, name, PIECE), name), column)
        else:
            yield from _csv_rows(_lines(raw, name, LONGEST_ROW + 1), name, column)
    except MemoryError:  # a row within the limit, but of millions of parts
        raise BadInput(f"{name} has a row that does not fit in memory; shorten or remove it") from None


def fold(column: str) -> str:
    """Normalize a column's name for comparison."""
    return column.strip().casefold()


def _lines(raw: Any, name: str, limit: int) -> Iterator[str]:
    """Yield the file's lines. One that is longer than `limit` comes in pieces."""
    with open_text(raw, errors="surrogateescape") as file:
        if raw.peek(4).startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b")):
            raise BadInput(
                f"{name} is a spreadsheet, an archive or Parquet, not text; export it as CSV or JSON"
            )
        number = 1
        at_start = True
        try:
            while line := file.readline(limit):
                stray = re.search("[\udc80-\udcff]", line)
                if stray:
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
        self.pieces = pieces
        self.name = name
        self.text = ""
        self.position = 0
        self.line = 1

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

    def take_table(self) -> bool:
        """Take the opening bracket of a list that begins with an object, and of no other."""
        if self.peek() != "[":
            return False
        while not (first := _FILLED.search(self.text, self.position + 1)):
            self._check_length(len(self.text))
            if not self._extend():
                return False
        return first[0] == "{" and self.take("[")

    def value(self) -> Any:
        """Parse the next value. If it is longer than a row may be, raise and stay before it."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - len("-Infinity")
                if cut:
                    self._check_length(len(self.text))
                if not (cut and self._extend()):
                    raise self.not_json(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise BadInput(f"{self.name}, line {self.line}: its JSON is {TOO_DEEP}") from None
            except ValueError as error:
                raise self.not_json(str(error), self.position) from None
            else:
                self._check_length(end)
                may_go_on = isinstance(value, int | float) and end + len("e+") >= len(self.text)
                if not (may_go_on and self._extend()):
                    self._move(end)
                    return value

    def items(self) -> Iterator[Any]:
        """Yield the items of the list whose opening bracket was just taken."""
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and self.peek() != "]":
                raise self.not_json("Expecting ',' or ']'", self.position)

    def keys(self) -> Iterator[str]:
        """Yield the keys of the object whose opening brace was just taken. The caller reads each value."""
        while not self.take("}"):
            key = self.value()
            if not isinstance(key, str) or not self.take(":"):
                raise self.not_json("Expecting a key and ':'", self.position)
            yield key
            if not self.take(",") and self.peek() != "}":
                raise self.not_json("Expecting ',' or '}'", self.position)

    def not_json(self, cause: str, at: int) -> BadInput:
        last = self.line + self.text.count("\n", self.position, at)
        lines = f"line {last}" if last == self.line else f"lines {self.line} to {last}"
        near = self.text[max(self.position, at - 30) : at + 30]
        return BadInput(f"{self.name}, {lines}: not valid JSON ({cause}) near {near!r}; correct or remove it")

    def _check_length(self, end: int) -> None:
        if end - self.position > LONGEST_ROW:
            raise RowTooLong(self.name, f"line {self.line}")

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.position, to)
        self.position = to

    def _extend(self) -> bool:
        """Double what is left in the window, or fill it to a row's limit. Returns False at the file's end."""
        left = len(self.text) - self.position
        wanted = min(left, LONGEST_ROW - left)
        more: list[str] = []
        for piece in self.pieces:
            more.append(piece)
            wanted -= len(piece)
            if wanted < 0 and piece:
                break
        if not any(more):
            return False
        self.text = "".join([self.text[self.position :], *more])
        self.position = 0
        return True


def _json_rows(text: _JsonText, column: str) -> Iterator[Row]:
    """Yield objects that follow one another or stand in a list, whatever the file's suffix."""
    while text.peek():
        place = f"line {text.line}"
        value = text.items() if text.take("[") else _row_or_rows(text, column)
        many = isinstance(value, list | Iterator)
        for number, row in enumerate(value if many else [value], 1):
            place = f"row {number}" if many else place
            if not isinstance(row, dict):
                raise BadInput(
                    f'{text.name}, {place}: {repr(row)[:80]} is not an object like {{"{column}": ...}}'
                )
            if row:
                yield place, row


def _row_or_rows(text: _JsonText, column: str) -> Any:
    """Return the next value, or the rows in it if it is an object such as {"data": [...]}."""
    try:
        value = text.value()
    except RowTooLong as too_long:
        if not text.take("{"):
            raise
        return _wrapped_rows(text, column, too_long.with_traceback(None))
    if not isinstance(value, dict) or _has(value, column):
        return value
    keys = [
        key for key, rows in value.items() if isinstance(rows, list) and rows and _is_row(rows[0], column)
    ]
    _refuse_splits(keys, text.name)
    return value[keys[0]] if keys else value


def _wrapped_rows(text: _JsonText, column: str, too_long: RowTooLong) -> Iterator[Any]:
    """Yield the rows in an object that is too long to parse whole. Raise `too_long` if it is itself a row."""
    keys: list[str] = []  # of its lists of rows
    for key in text.keys():  # noqa: SIM118  # it is no dict
        if _has([key], column):
            raise too_long
        if not text.take_table():
            text.value()
            continue
        items = text.items()
        first = next(items)
        if _is_row(first, column):
            keys.append(key)
            _refuse_splits(keys, text.name)
        if keys == [key]:
            yield first
            yield from items
        for _ in items:  # another table, which may be of any length too
            pass
    if not keys:
        raise too_long


def _refuse_splits(keys: list[str], name: str) -> None:
    """Refuse an object such as {"train": [...], "test": [...]}, whose first list would serve as both."""
    if len(keys) > 1 and any(fold(key) in SPLIT_NAMES for key in keys):
        raise BadInput(
            f"{name} holds the splits {keys}, but a file is read as one table; save each in a file of its own"
        )


def _is_row(value: Any, column: str) -> bool:
    return isinstance(value, dict) and _has(value, column)


def _has(names: Iterable[str], column: str) -> bool:
    return any(fold(name) in (fold(column), fold(column.partition(".")[0])) for name in names)


class _CsvLines:
    """Passes lines to `csv`, and refuses a row that grows too long, as one with an open quote does."""

    def __init__(self, lines: Iterator[str], name: str, skipped: int) -> None:
        self.lines = lines
        self.name = name
        self.number = skipped  # of the last line read
        self.begin_row()

    def begin_row(self) -> str:
        """Return the place of the next row."""
        self.place = f"line {self.number + 1}"
        self.length = 0
        return self.place

    def __iter__(self) -> Iterator[str]:
        for line in self.lines:
            self.number += 1
            self.length += len(line)
            if self.length > LONGEST_ROW:
                raise RowTooLong(self.name, self.place)
            yield line


def _top_lines(lines: Iterator[str], name: str) -> list[str]:
    """Read the lines among which the header is. They end early at a line that is too long to be one."""
    top = []
    for line in itertools.islice(lines, TITLE_LINES):
        top.append(line)
        if len(line) > LONGEST_ROW:
            raise RowTooLong(name, f"line {len(top)}")
        if len(line) > LONGEST_HEADER:
            break
    return top


def _csv_rows(lines: Iterator[str], name: str, column: str) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    top = _top_lines(lines, name)
    if not any(line.strip() for line in top):
        return
    skipped, delimiter, header = _find_header([line[:LONGEST_HEADER] for line in top], name, column)
    rest = _CsvLines(itertools.chain(top[skipped:], lines), name, skipped)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = rest.begin_row()
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise BadInput(
                f"{name}, {place}: a quote is out of place ({error}); put the whole cell in quotes, "
                'and write "" for each quote in it'
            ) from None
        extra = [cell for cell in cells[len(header) :] if cell]
        if extra:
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
    if not headers and column == "prompt":
        headers = [reading for reading in readings if {*CHAT_COLUMNS} & {*map(fold, reading[2])}]
    if not headers:
        first = next(line.strip() for line in top if line.strip())
        raise BadInput(
            f"{name} has no header with a column {column!r}: it begins {first[:120]!r}; "
            "add a header, or set data.prompt to the column's name"
        )
    # A title may be just the column's name, so a line with more columns goes first.
    number, delimiter, header = next((found for found in headers if sum(map(bool, found[2])) > 1), headers[0])
    twice = [cell for cell in header if cell and header.count(cell) > 1]
    if twice:
        raise BadInput(f"{name}, line {number}: two columns are called {twice[0]!r}; rename one")
    return number, delimiter, header
