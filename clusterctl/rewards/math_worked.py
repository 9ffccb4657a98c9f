"""Checks that an answer has worked out the plain numbers that are expected of it.

math-verify evaluates what it compares, so by itself it would accept `847*175`, copied from the question.
"""

import re
from collections.abc import Iterator
from fractions import Fraction

from clusterctl.rewards import math_number
from clusterctl.rewards.math_notation import NUMBER
from clusterctl.rewards.math_number import Number

# Two numbers this near may be one that was rounded. The comparison that follows is stricter.
RELATIVE_GAP = Fraction(1, 1000)
ABSOLUTE_GAP = Fraction(1, 10**6)

_OPENING = r"\\begin\{(?:[pb]?matrix|array\}\{[lcr]+)\}|\\langle|\\?\{|[(\[]"
_CLOSING = r"\\end\{(?:[pb]?matrix|array)\}|\\rangle|\\?\}|[)\]]"
_BRACKET = rf"(?P<opening>{_OPENING})|(?P<closing>{_CLOSING})"
_BETWEEN_ITEMS = r"\\\\|[,;&]|\\cup|\b(?:and|or)\b"
_EQUALS = r"(?<![<>!])=|\\in\b"
_INEQUALITY = r"[<>]=?|\\(?:[lgn]eq?|[lg]t|[lg]eqslant)(?![a-zA-Z])"
_NAME = re.compile(r"(?:\\?[^\W\d_]| )+(?:_\w+|_\{\w+\})?(?:\([^()]*\))?|\([a-zA-Z, ]+\)")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
_INFINITY = re.compile(r"[-+]? ?\\infty")


def is_worked_out(expected: str, given: str) -> bool:
    """Returns whether each plain number of the expected answer is a plain number in the given one."""
    wanted = [math_number.read(item) for item in _items(expected)]
    if not any(wanted):
        return True
    wanted_numbers = [number for number in wanted if number]
    written = [math_number.read(item) for item in _items(given)]

    for number in wanted_numbers:
        if not any(_spells(item, number) for item in written):
            return False
    if not all(wanted):  # as in (3, \pi/2), so the given answer may have items that are no plain numbers
        return True

    unwanted = [item for item in written if not any(_spells(item, number) for number in wanted_numbers)]
    return not unwanted


def _spells(written: Number | None, wanted: Number) -> bool:
    """Returns whether a number is the wanted one, and is simplified at least as far."""
    if written is None:
        return False
    if written.unreduced not in (None, wanted.unreduced):
        return False
    if written.is_product and not wanted.has_exponent:
        return False
    allowed_gap = max(ABSOLUTE_GAP, RELATIVE_GAP * abs(wanted.value))
    return abs(written.value - wanted.value) <= allowed_gap


def _items(text: str) -> Iterator[str]:
    """Yields the values in a list, a tuple, a set, an interval or a matrix, without their names."""
    pending = [text]
    while pending:
        item = pending.pop().strip()
        parts = _parts(item)
        if parts is not None:
            pending += parts
        elif item and not _INFINITY.fullmatch(item):
            yield item


def _parts(text: str) -> list[str] | None:
    """Returns the parts of an answer's outermost level, or None if it is a single value."""
    listed = _split(text, _BETWEEN_ITEMS)
    if len(listed) > 1:
        return listed

    sides = _split(text, _EQUALS)
    if len(sides) > 1:
        return _value_of(sides)

    sides = _split(text, _INEQUALITY)
    if len(sides) > 1:
        bounds = [side for side in sides if not _NAME.fullmatch(side)]
        return bounds if len(bounds) < len(sides) else None

    if text.startswith(r"\pm"):
        size = text.removeprefix(r"\pm").strip()
        return [size, f"-{size}"] if math_number.read(size) else None

    inside = _inside(text)
    if inside is None:
        return None
    if ", " not in inside:
        inside = re.sub(r"(?<![\\{]),", ", ", inside)  # (1,200) is a pair
    return [inside]


def _value_of(sides: list[str]) -> list[str] | None:
    """Returns the 5 of `x = 5`, `5 = x` or `2 + 3 = 5`, and None for an unsolved `2x = 10`."""
    if len(sides) > 2 or _NAME.fullmatch(sides[0]):
        return sides[-1:]
    if _VARIABLE.search(sides[0]):
        return None
    return sides[:1] if _NAME.fullmatch(sides[1]) else sides[1:]


def _split(text: str, separator: str) -> list[str]:
    """Splits a text at each separator that is outside of all brackets and numbers."""
    parts = []
    start = 0
    depth = 0
    for token in re.finditer(rf"(?P<separator>{separator})|{_BRACKET}|{NUMBER}", text):
        if token["opening"]:
            depth += 1
        elif token["closing"]:
            depth -= 1
        elif token["separator"] and depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def _inside(text: str) -> str | None:
    """Returns what is in the brackets, if one pair holds the whole text. `(2)(3)` has two pairs."""
    first = re.match(_OPENING, text)
    if not first:
        return None
    depth = 0
    for bracket in re.finditer(_BRACKET, text):
        depth += 1 if bracket["opening"] else -1
        if depth == 0:
            return text[first.end() : bracket.start()] if bracket.end() == len(text) else None
    return None
