"""Streams the rows of a CSV or TSV file as spreadsheets save them, finding its header and delimiter."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from clusterctl.common.data import rows
from clusterctl.common.data.rows import CHAT_COLUMNS, DELIMITERS, Row, RowTooLong, fold
from clusterctl.errors import BadInput

TITLE_LINES = 30  # how far down a CSV file's header may be
NO_DELIMITER = "\x1f"  # a character that never occurs, for a file with one column
LONGEST_HEADER = 1_000_000  # characters


class _CsvLines:
    """Feeds lines to Python's `csv` reader, and refuses a row that grows too long.

    An unclosed quote would otherwise make the rest of the file one row.
    """

    def __init__(self, lines: Iterator[str], name: str, skipped: int) -> None:
        self.lines = lines
        self.name = name
        self.number = skipped  # of the last line read
        self.begin_row()

    def begin_row(self) -> str:
        """Starts measuring a new row, and returns the row's place for messages, such as "line 7"."""
        self.place = f"line {self.number + 1}"
        self.length = 0
        return self.place

    def __iter__(self) -> Iterator[str]:
        for line in self.lines:
            self.number += 1
            self.length += len(line)
            if self.length > rows.LONGEST_ROW:
                raise RowTooLong(self.name, self.place)
            yield line


def _top_lines(lines: Iterator[str], name: str) -> list[str]:
    """Reads the first lines of a CSV file, in which the header will be searched for.

    Stops early after a line that is too long to be a header.
    """
    top = []
    for line in itertools.islice(lines, TITLE_LINES):
        top.append(line)
        if len(line) > rows.LONGEST_ROW:
            raise RowTooLong(name, f"line {len(top)}")
        if len(line) > LONGEST_HEADER:
            break
    return top


def read(lines: Iterator[str], name: str, column: str) -> Iterator[Row]:
    """Yields the rows below a CSV file's header, skipping blank rows and repeats of the header."""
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


class _CsvReading(NamedTuple):
    """One line of a CSV file, split at one of the possible delimiters."""

    line_number: int
    delimiter: str
    cells: list[str]


def _find_header(top: list[str], name: str, column: str) -> _CsvReading:
    """Finds the header among a CSV file's first lines, by trying each delimiter until `column` appears."""
    readings = []
    for number, line in enumerate(top, 1):
        for delimiter in NO_DELIMITER + DELIMITERS:
            for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True):
                readings.append(_CsvReading(number, delimiter, [cell.strip() for cell in cells]))

    headers = [reading for reading in readings if fold(column) in map(fold, reading.cells)]
    if not headers and column == "prompt":
        headers = [reading for reading in readings if set(CHAT_COLUMNS) & set(map(fold, reading.cells))]
    if not headers:
        first = next(line.strip() for line in top if line.strip())
        raise BadInput(
            f"{name} has no header with a column {column!r}: it begins {first[:120]!r}; "
            "add a header, or set data.prompt to the column's name"
        )

    # A title above the header may be just the column's name, so a line with several columns is preferred.
    with_several_columns = (header for header in headers if sum(map(bool, header.cells)) > 1)
    header = next(with_several_columns, headers[0])
    twice = [cell for cell in header.cells if cell and header.cells.count(cell) > 1]
    if twice:
        raise BadInput(f"{name}, line {header.line_number}: two columns are called {twice[0]!r}; rename one")
    return header
