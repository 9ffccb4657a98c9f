"""Reads JSON Lines, JSON and CSV files as people save them, with the standard library alone."""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from clusterctl.errors import BadInput

Row = tuple[str, dict[str, Any]]  # its place in the file, such as "line 7", and its cells

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv")
DELIMITERS = ",;\t|"
TITLE_LINES = 30  # how far down a CSV file's header may be
NO_DELIMITER = "\x1f"


def read_rows(path: Path, name: str, column: str) -> Iterator[Row]:
    """The rows that are not blank. `column` marks a CSV file's header, and messages call the file `name`.

    Rows are read as they are asked for, except that a file which is one JSON document is parsed whole.
    """
    reader = _json_rows if path.suffix.lower() in JSON_SUFFIXES else _csv_rows
    try:
        yield from reader(_lines(path, name), name, column)
    except OSError as error:
        raise BadInput(f"{name} cannot be read: {error.strerror}") from None


def fold(column: str) -> str:
    """The form in which column names are compared."""
    return column.strip().casefold()


def _lines(path: Path, name: str) -> Iterator[str]:
    with path.open("rb") as raw:
        start = raw.read(4)
    if start in (b"PK\x03\x04", b"PAR1") or start.startswith(b"\x1f\x8b"):
        raise BadInput(f"{name} is a spreadsheet, an archive or Parquet, not text; export it as CSV or JSON")
    encoding = _encoding(start)
    errors = "surrogateescape" if encoding == "utf-8" else "strict"
    try:
        with path.open(encoding=encoding, errors=errors) as file:
            for number, line in enumerate(file, 1):
                if stray := re.search("[\udc80-\udcff]", line):
                    raise BadInput(
                        f"{name}, line {number}: the byte {ord(stray[0]) & 0xFF:#x} is not UTF-8; "
                        'save the file as UTF-8 ("CSV UTF-8" in Excel)'
                    )
                yield line.removeprefix("\ufeff")  # files that were joined have more than one
    except UnicodeError as error:
        raise BadInput(f"{name} is not whole {encoding} ({error}); save it again as UTF-8") from None


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start.startswith(codecs.BOM_UTF16_LE) or start[1:2] == b"\0":
        return "utf-16-le"
    if start.startswith((codecs.BOM_UTF16_BE, b"\0")):
        return "utf-16-be"
    return "utf-8"


def _json_rows(lines: Iterator[str], name: str, column: str) -> Iterator[Row]:
    """An object on each line, whatever the file's suffix; failing that, one document."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in filled:
        try:
            value = json.loads(line)
        except ValueError as error:
            if line.lstrip().startswith("[") or line.strip() == "{":
                yield from _document_rows("\n" * (number - 1) + line + "".join(lines), name, column)
                return
            raise _not_json(name, number, error, line) from None
        yield from _objects(value, f"line {number}", name, column)


def _document_rows(text: str, name: str, column: str) -> Iterator[Row]:
    """The rest of a file, in which values span lines."""
    decoder, filled = json.JSONDecoder(), re.compile(r"\S")
    position = counted = 0
    number = 1
    while start := filled.search(text, position):
        number, counted = number + text.count("\n", counted, start.start()), start.start()
        try:
            value, position = decoder.raw_decode(text, start.start())
        except ValueError as error:
            number = getattr(error, "lineno", number)
            raise _not_json(name, number, error, text.split("\n")[number - 1]) from None
        yield from _objects(value, f"line {number}", name, column)


def _objects(value: Any, place: str, name: str, column: str) -> Iterator[Row]:
    """The rows in a JSON value: itself, its items, or those that it wraps, as in {"data": [...]}."""
    if isinstance(value, dict) and not _has(value, column):
        lists = [inner for inner in value.values() if isinstance(inner, list) and inner]
        value = next((rows for rows in lists if isinstance(rows[0], dict) and _has(rows[0], column)), value)
    many = isinstance(value, list)
    for number, row in enumerate(value if many else [value], 1):
        where = f"row {number}" if many else place
        if not isinstance(row, dict):
            raise BadInput(f'{name}, {where}: {repr(row)[:80]} is not an object; write {{"{column}": ...}}')
        if row:
            yield where, row


def _has(names: Iterable[str], column: str) -> bool:
    return any(fold(name) in (fold(column), fold(column.partition(".")[0])) for name in names)


def _not_json(name: str, number: int, error: ValueError, line: str) -> BadInput:
    at = getattr(error, "colno", 1)
    return BadInput(
        f"{name}, line {number}, column {at}: not valid JSON ({getattr(error, 'msg', error)}) near "
        f"{line[max(0, at - 30) : at + 30].strip()!r}; correct or remove the line"
    )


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
    """The number of lines up to and with the header, the delimiter and the columns."""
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
