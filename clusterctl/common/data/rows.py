"""Defines a data row, and the limits and column names that the readers of all formats share."""

from typing import Any

from clusterctl.errors import BadInput

Row = tuple[str, dict[str, Any]]  # its place in the file, such as "line 7", and its cells

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv")
CHAT_COLUMNS = ("messages", "conversations", "conversation")  # these may stand in for `prompt`
DELIMITERS = ",;\t|"
PIECE = 1 << 16  # characters of JSON read at a time, since a whole file may be one line
LONGEST_ROW = 50_000_000  # characters; parsing one takes several times as many bytes


class RowTooLong(BadInput):
    """A row of a data file has more than LONGEST_ROW characters."""

    def __init__(self, name: str, place: str) -> None:
        super().__init__(
            f"{name}, {place}: the row is longer than the limit of {LONGEST_ROW:,} characters; "
            "shorten or remove it, or close a quote that was left open"
        )


def fold(column: str) -> str:
    """Normalizes a column's name for comparison, by stripping whitespace and folding the case."""
    return column.strip().casefold()
