"""Parses the argument values of a tool call: JSON, and the looser literals of Python and of Gemma models."""

import ast
import json
import re
import warnings
from typing import Any

from clusterctl.common.config.nesting import is_too_deep

_DECODER = json.JSONDecoder(parse_constant=str, strict=False)  # models write line breaks in strings
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_TOKEN_QUOTED = re.compile(r'(<\|"\|>|<escape>)(.*?)\1', re.DOTALL)
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_CONSTANT = re.compile("|".join(_CONSTANTS), re.IGNORECASE)
_BARE_KEY = re.compile(r"[^\s:,{}\[\]<>\"'][^:,{}\[\]<>]*")
_SPACE = re.compile(r"\s*")
_CLOSING = {"[": "]", "(": ")", "{": "}"}


class Unquoted(str):
    """A tool call's argument that was written without quotes, so it may be a string or another type.

    The tool's schema decides which it is.
    """


def json_at(text: str, start: int) -> tuple[Any, int]:
    """Parses the JSON value that begins at `text[start]`, and returns it with the index of its end.

    Raises ValueError if there is no valid value.
    """
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return recordable(value), end


def literal_at(text: str, start: int) -> tuple[Any, int]:
    """Parses the loose literal that begins at `text[start]`, and returns it with the index of its end.

    Besides JSON, it accepts Python's quotes and constants, Gemma's quote tokens, and keys without quotes.
    Raises ValueError if there is no valid value.
    """
    scanner = _Scanner(text, start)
    try:
        value = recordable(scanner.value())
        return value, scanner.position
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def whole_literal(text: str) -> Any:
    """Parses a text that is exactly one JSON or Python-style literal. Raises ValueError otherwise."""
    value, end = literal_at(text, 0)
    if text[end:].strip():
        raise ValueError(f"{text[end : end + 20]!r} follows the value")
    return value


def recordable(value: Any) -> Any:
    """Returns the value unchanged, or raises ValueError if it could not be written to a file as JSON.

    Examples are a lone surrogate character, the number 1e999, and nesting that is too deep.
    """
    if is_too_deep(value):
        raise ValueError("it is nested too deeply")
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


class _Scanner:
    """A recursive-descent parser for one JSON, Python or Gemma literal, starting at a position in a text."""

    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position

    def value(self) -> Any:
        """Parses the string, number, constant, list or object at the current position, and moves past it."""
        self._take(_SPACE)
        found = self._take(_TOKEN_QUOTED)
        if found:
            return Unquoted(found[2]) if found[1] == "<escape>" else found[2]

        found = self._take(_QUOTED)
        if found:
            return _unquoted(found[0])

        found = self._take(_NUMBER)
        if found:
            is_float = found[1] or found[2]  # it has a fraction or an exponent
            return float(found[0]) if is_float else int(found[0])

        found = self._take(_CONSTANT)
        if found:
            return _CONSTANTS[found[0].lower()]
        return self._container()

    def _container(self) -> list[Any] | dict[str, Any]:
        """Parses the list, tuple or object at the current position. A trailing comma is allowed."""
        opening = self.text[self.position : self.position + 1]
        if opening not in _CLOSING:
            raise self._expected("a value")
        closing = _CLOSING[opening]
        is_object = opening == "{"
        self.position += 1

        items: list[Any] = []
        while not self._skip(closing):
            if items and not self._skip(","):
                raise self._expected(f"',' or '{closing}'")
            if self._skip(closing):
                break
            items.append(self._pair() if is_object else self.value())
        return dict(items) if is_object else items

    def _pair(self) -> tuple[str, Any]:
        """Parses one `key: value` entry of an object. The key may be written without quotes."""
        self._take(_SPACE)
        bare = self._take(_BARE_KEY)
        key = bare[0].strip() if bare else self.value()
        if not isinstance(key, str) or not self._skip(":"):
            raise self._expected("a key and ':'")
        return key, self.value()

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Matches a regex at the current position, moves past the match, and returns it or None."""
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def _skip(self, character: str) -> bool:
        """Skips whitespace and then `character` if that comes next.

        Returns True if the character was there.
        """
        self._take(_SPACE)
        found = self.text.startswith(character, self.position)
        if found:
            self.position += 1
        return found

    def _expected(self, what: str) -> ValueError:
        return ValueError(f"expected {what} at {self.text[self.position : self.position + 20]!r}")


def _unquoted(quoted: str) -> str:
    """Returns the contents of a quoted string, decoded as JSON if possible and otherwise as Python."""
    try:
        return _DECODER.decode(quoted)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes, and keeps them
            return ast.literal_eval(quoted.replace("\n", "\\n"))
    except SyntaxError as error:
        raise ValueError(error.msg) from None
