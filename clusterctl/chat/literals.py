"""Reads the values in a tool call: JSON, and the looser literals of Python and of Gemma."""

import ast
import json
import re
import warnings
from typing import Any

from clusterctl.config.nesting import is_too_deep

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
    """A value whose syntax does not say if it is text. The tool's schema decides."""


def json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that begins at `start`, and its end. Raises ValueError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return recordable(value), end


def literal_at(text: str, start: int) -> tuple[Any, int]:
    """As `json_at`, but also with Python's quotes and constants, Gemma's quotes, and keys with none."""
    scanner = _Scanner(text, start)
    try:
        return recordable(scanner.value()), scanner.position
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def whole_literal(text: str) -> Any:
    value, end = literal_at(text, 0)
    if text[end:].strip():
        raise ValueError(f"{text[end : end + 20]!r} follows the value")
    return value


def recordable(value: Any) -> Any:
    """Raise ValueError for what cannot be written as JSON again, such as half a character or 1e999."""
    if is_too_deep(value):
        raise ValueError("it is nested too deeply")
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


class _Scanner:
    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position

    def value(self) -> Any:
        self._take(_SPACE)
        found = self._take(_TOKEN_QUOTED)
        if found:
            return Unquoted(found[2]) if found[1] == "<escape>" else found[2]
        found = self._take(_QUOTED)
        if found:
            return _unquoted(found[0])
        found = self._take(_NUMBER)
        if found:
            return float(found[0]) if found[1] or found[2] else int(found[0])
        found = self._take(_CONSTANT)
        if found:
            return _CONSTANTS[found[0].lower()]
        opening = self.text[self.position : self.position + 1]
        if opening not in _CLOSING:
            raise self._expected("a value")
        self.position += 1
        items: list[Any] = []
        while not self._skip(_CLOSING[opening]):
            if items and not self._skip(","):
                raise self._expected(f"',' or '{_CLOSING[opening]}'")
            if self._skip(_CLOSING[opening]):
                break
            items.append(self._pair() if opening == "{" else self.value())
        return dict(items) if opening == "{" else items

    def _pair(self) -> tuple[str, Any]:
        self._take(_SPACE)
        bare = self._take(_BARE_KEY)
        key = bare[0].strip() if bare else self.value()
        if not isinstance(key, str) or not self._skip(":"):
            raise self._expected("a key and ':'")
        return key, self.value()

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def _skip(self, character: str) -> bool:
        self._take(_SPACE)
        found = self.text.startswith(character, self.position)
        if found:
            self.position += 1
        return found

    def _expected(self, what: str) -> ValueError:
        return ValueError(f"expected {what} at {self.text[self.position : self.position + 20]!r}")


def _unquoted(quoted: str) -> str:
    try:
        return _DECODER.decode(quoted)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which Python keeps
            return ast.literal_eval(quoted.replace("\n", "\\n"))
    except SyntaxError as error:
        raise ValueError(error.msg) from None
