"""Streams the rows of a JSON or JSON Lines file, with the standard library alone."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from clusterctl.common.config.nesting import TOO_DEEP
from clusterctl.common.data import rows
from clusterctl.common.data.rows import Row, RowTooLong, fold
from clusterctl.errors import BadInput

SPLIT_NAMES = ("train", "test", "validation", "valid", "val", "dev", "eval")

_DECODER = json.JSONDecoder()
_FILLED = re.compile(r"\S")


class _JsonText:
    """A streaming JSON reader, which keeps little more than one value's text in memory.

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
        """Skips whitespace and returns the next character without consuming it, or "" at the end."""
        while not (found := _FILLED.search(self.text, self.position)):
            self._move(len(self.text))
            if not self._extend():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Consumes the next non-whitespace character if it is `character`, and returns whether it was."""
        found = self.peek() == character
        if found:
            self.position += 1
        return found

    def take_table(self) -> bool:
        """Consumes the opening bracket if a list of objects comes next, and returns whether it did."""
        if self.peek() != "[":
            return False
        while not (first := _FILLED.search(self.text, self.position + 1)):
            self._check_length(len(self.text))
            if not self._extend():
                return False
        return first[0] == "{" and self.take("[")

    def value(self) -> Any:
        """Parses and returns the next JSON value.

        If the value is longer than a row may be, raises RowTooLong and leaves the position before the value.
        """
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
        """Yields the items of the JSON list whose opening bracket was just consumed."""
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and self.peek() != "]":
                raise self.not_json("Expecting ',' or ']'", self.position)

    def keys(self) -> Iterator[str]:
        """Yields the keys of the JSON object whose opening brace was just consumed.

        The caller must read each key's value before asking for the next key.
        """
        while not self.take("}"):
            key = self.value()
            if not isinstance(key, str) or not self.take(":"):
                raise self.not_json("Expecting a key and ':'", self.position)
            yield key
            if not self.take(",") and self.peek() != "}":
                raise self.not_json("Expecting ',' or '}'", self.position)

    def not_json(self, cause: str, at: int) -> BadInput:
        """Returns the error for invalid JSON at the position `at`, with line numbers and nearby text."""
        last = self.line + self.text.count("\n", self.position, at)
        lines = f"line {last}" if last == self.line else f"lines {self.line} to {last}"
        near = self.text[max(self.position, at - 30) : at + 30]
        return BadInput(f"{self.name}, {lines}: not valid JSON ({cause}) near {near!r}; correct or remove it")

    def _check_length(self, end: int) -> None:
        if end - self.position > rows.LONGEST_ROW:
            raise RowTooLong(self.name, f"line {self.line}")

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.position, to)
        self.position = to

    def _extend(self) -> bool:
        """Reads more of the file into the buffer. Returns False at the end of the file.

        The unparsed text is doubled, but not far beyond the longest row that is allowed.
        """
        left = len(self.text) - self.position
        wanted = min(left, rows.LONGEST_ROW - left)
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


def read(pieces: Iterator[str], name: str, column: str) -> Iterator[Row]:
    """Yields the rows of a JSON file: objects that follow one another, or the objects in a list.

    Both forms are accepted whatever the file's suffix.
    """
    text = _JsonText(pieces, name)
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
    """Returns the next JSON value. For a wrapper such as {"data": [...]}, returns the rows inside."""
    try:
        value = text.value()
    except RowTooLong as too_long:
        if not text.take("{"):
            raise
        return _wrapped_rows(text, column, too_long.with_traceback(None))
    if not isinstance(value, dict) or _has(value, column):
        return value

    keys = []  # those that hold a list of rows
    for key, items in value.items():
        if isinstance(items, list) and items and _is_row(items[0], column):
            keys.append(key)
    _refuse_splits(keys, text.name)
    return value[keys[0]] if keys else value


def _wrapped_rows(text: _JsonText, column: str, too_long: RowTooLong) -> Iterator[Any]:
    """Streams the rows out of a wrapper such as {"data": [...]} that is too long to parse at once.

    Raises `too_long` if the object turns out to be a single row and not a wrapper.
    """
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
    """Refuses a JSON file with several splits, such as {"train": [...], "test": [...]}.

    Otherwise the first list would be used for both training and evaluation.
    """
    if len(keys) > 1 and any(fold(key) in SPLIT_NAMES for key in keys):
        raise BadInput(
            f"{name} holds the splits {keys}, but a file is read as one table; save each in a file of its own"
        )


def _is_row(value: Any, column: str) -> bool:
    return isinstance(value, dict) and _has(value, column)


def _has(names: Iterable[str], column: str) -> bool:
    """Returns whether `names` includes the column, or `a` for a nested column `a.b`, in any letter case."""
    return any(fold(name) in (fold(column), fold(column.partition(".")[0])) for name in names)
