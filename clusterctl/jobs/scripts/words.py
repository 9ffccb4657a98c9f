"""Cuts shell text into words, and expands them. What only a running shell could know stays as written."""

import ast
import codecs
import operator
import re
from collections.abc import Iterator
from typing import Any

MAX_LENGTH = 1 << 20
Variables = dict[str, list[str]]  # a plain variable is an array of one

_SIMPLE = re.compile(r"\\.|\$[A-Za-z_]\w*|\$[\d@*#?$!]", re.DOTALL)
_QUOTED = re.compile(r"\$'(?:\\.|[^'\\])*'|'[^']*'", re.DOTALL)
_FIELD = re.compile(r"(?:\$\([^)]*\)|\S)+")  # a $(...) that could not be filled in stays whole
_CLOSERS = {"$(": ")", "${": "}", '"': '"', "`": "`"}
_PARAMETER = re.compile(r"(\w+|[@*])(?:\[([@*]|\d+)\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


class Malformed(Exception):
    """No shell could read it."""


def piece_end(text: str, start: int, quoted: bool = False) -> int:
    """Where the character, quotation or expansion at `start` ends."""
    if found := _SIMPLE.match(text, start) or (not quoted and _QUOTED.match(text, start)):
        return found.end()
    if text[start] == "'" and not quoted:
        raise Malformed("a ' is never closed")
    opener = next((opener for opener in _CLOSERS if text.startswith(opener, start)), None)
    if opener is None:
        return start + 1
    at, depth = start + len(opener), 0
    while at < len(text):
        if text[at] == _CLOSERS[opener] and not depth:
            return at + 1
        depth += (text[at] == "(") - (text[at] == ")") if opener == "$(" else 0
        at = piece_end(text, at, opener == '"')
    raise Malformed(f"a {opener} is never closed")


class Expander:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables

    def fields(self, word: str) -> list[str]:
        """The arguments that a word becomes."""
        fields: list[str | None] = [None]
        for text in self._texts(word, quoted=False, split=True):
            if text is None:
                fields.append(None)
            else:
                fields[-1] = (fields[-1] or "") + text
        return [field for field in fields if field is not None]

    def text(self, word: str, quoted: bool = False) -> str:
        text = "".join(" " if part is None else part for part in self._texts(word, quoted, split=False))
        if len(text) > MAX_LENGTH:
            raise Malformed("a value grows beyond 1 MiB")
        return text

    def _texts(self, word: str, quoted: bool, split: bool) -> Iterator[str | None]:
        """Parts of arguments. None ends one."""
        at = 0
        while at < len(word):
            end = at + 1 if quoted and word[at] == '"' else piece_end(word, at, quoted)
            piece, at = word[at:end], end
            if len(piece) == 1:
                yield piece
            elif piece[0] == "\\":
                kept = quoted and piece[1] not in '$`"\\\n'
                yield from [piece] if kept else [] if piece[1] == "\n" else [piece[1]]
            elif piece[0] == '"':
                yield from self._texts(piece[1:-1], True, False) if piece != '""' else [""]
            elif piece[0] == "'":
                yield piece[1:-1]
            elif piece.startswith("$'"):
                yield codecs.decode(
                    piece[2:-1].encode("ascii", "backslashreplace"), "unicode_escape", "ignore"
                )
            elif (values := self._values(piece)) is None:
                yield piece
            else:
                parts = [part for value in values for part in _FIELD.findall(value)] if split else values
                yield from [item for part in parts for item in (None, part)][1:]

    def _values(self, piece: str) -> list[str] | None:
        if piece.startswith("$(("):
            try:
                return [str(self._number(ast.parse(self.text(piece[3:-2]).strip(), mode="eval").body))]
            except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
                return None
        found = _PARAMETER.fullmatch(piece[2:-1] if piece.startswith("${") else piece[1:])
        if not found or piece[0] == "`":
            return None
        name, index, test, other = found.groups()
        values = self.variables.get(name)
        if values and name not in "@*" and index not in ("@", "*"):
            values = values[int(index or 0) :][:1]
        absent = not values or (values == [""] and ":" in (test or ""))
        if test and test[-1] == "+":
            return [] if absent else [self.text(other)]
        if test and absent and test[-1] in "-=":
            values = [self.text(other)]
            self.variables |= {name: values} if test[-1] == "=" else {}
        return values

    def _number(self, node: ast.expr) -> int:
        if isinstance(node, ast.Name):
            return int(self.variables[node.id][0])
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._number(node.left), self._number(node.right))
        return int(ast.unparse(node))
