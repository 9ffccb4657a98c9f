"""Says whether two answers are equal. math-verify decides for formulas, where its leniency is checked."""

import re
import threading
from collections.abc import Iterator
from typing import Any

from clusterctl.rewards import math_number
from clusterctl.rewards.math_notation import (
    CURRENCY,
    DEGREES,
    EVASION,
    FORMULA,
    FRACTIONS,
    FUNCTIONS,
    NUMBER,
    OPERATOR_WORDS,
    SCALES,
    TEXT,
    UNITS,
    is_product,
)
from clusterctl.rewards.math_worked import is_worked_out

LONGEST = 500  # characters beyond twice the expected answer's; SymPy would time out on such babble
TINY = 1e-3  # math-verify rounds to 6 decimals, which leaves a smaller number under 4 digits
TINY_ERROR = 1e-4  # relative, where a tiny number is written with decimals
EXACT_ERROR = 1e-50  # relative, where neither is

_CHOICE = re.compile(r"(?i:(?:option|choice) )?(?:\(?([A-Za-z])\)?|(?:\(([A-J])\)[.:]?|([A-J])[.):]) (.+))")
_WORD = r"(?<![\\a-zA-Z])[^\W\d_]+"
_UNIT = re.compile(  # words after a value, up to the end of an item
    rf"(?<=[\d}})%])(?: ?\\pi)?(?P<unit>(?:(?: ?/ ?| )?(?!(?:and|or|to)\b){_WORD}\b\.?(?:\^\{{?-?\d\}}?)?)+)"
    r"(?= ?(?:$|[,;)\]=]|(?:and|or)\b))"
)
_NO_UNIT = re.compile(
    rf"(?:{FUNCTIONS}|{'|'.join(SCALES)}|squared|cubed|factorial|half|halves|third|{FRACTIONS})"
)
_CLOCK = re.compile(r"0?(\d\d?):([0-5]\d)")
_BASE = re.compile(r"(?<![a-zA-Z\\^_])\(?(\d[\dA-F.]*)\)?_(\d+|\{\w+\})")
_EQUALS = re.compile(r"(?<![<>!])=")


def equal(expected: str, given: str, seconds: int) -> bool:
    """Whether the given answer is the expected one, and is worked out as far as a plain number asks."""
    expected = _normalised(expected)
    given = _normalised(given)
    if len(given) > 2 * len(expected) + LONGEST:
        return False
    if _compact(expected) == _compact(given):
        return bool(expected)
    wanted, expected = _choice(expected)
    chosen, given = _choice(given)
    if wanted and chosen:
        return wanted == chosen
    if EVASION.search(given):
        return False
    if len(sides := given.split(r"\approx")) == 2:
        given = _exact_or_rounded(expected, sides[0].strip(), sides[1].strip())
    if not _EQUALS.search(expected):
        given = _result(given)
    expected, wanted_units = _without_units(expected)
    given, units = _without_units(given)
    if wanted_units and units and not (wanted_units <= units or units <= wanted_units):
        return False
    if ("%" in expected) != ("%" in given):  # 25% is both 0.25 and the answer to "what percent"
        bare = (re.sub(r" ?\\?%", "", text) for text in (expected, given))
        if _same_value(*bare, seconds=seconds):
            return True
    return _same_value(expected, given, seconds=seconds)


def _normalised(text: str) -> str:
    """Remove what only changes an answer's looks."""
    text = re.sub(FORMULA, lambda found: found[0].strip("$") if found[0][0] == "$" else found[0][2:-2], text)
    text = re.sub(r"\\(?:left|right)\b\.?|\\displaystyle", "", text)
    text = re.sub(TEXT, lambda found: f" {found[1]} " if found[1] not in ("i", "e") else found[1], text)
    text = re.sub(r"(?<!\\)\\[ ;:]|\\q?quad|~|(?<!\d)\\,|\\,(?!\d{3})", " ", text)
    text = re.sub(r" (?=[\^_])|(?<=_\{) | (?=\})", "", re.sub(r"[ \t\r\n]+", " ", text))
    text = re.sub(r"(?i)(?<=\w) \(?(?:in )?base (\d+)\)?", r"_{\1}", text)
    text = re.sub(r"(?<=\d) ?per ?cent\b", "%", text)
    text = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|cot|csc|log|ln)(?![a-zA-Z])", r"\\\1", text)
    text = re.sub(rf"(\d) ({'|'.join(SCALES)})\b", lambda found: f"{found[1]}e{SCALES[found[2]]}", text)
    return text.strip().removesuffix(".").strip('*" ')


def _compact(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"_\{(\w+)\}", r"_\1", text)).casefold()


def _choice(text: str) -> tuple[str | None, str]:
    """Split "(C) 12" into its letter and its value. An answer that names a second letter has none."""
    found = _CHOICE.fullmatch(text)
    if not found or re.search(r"\b[A-J]\)|(?:^|\b(?:or|and) |[,/] ?)[A-J](?:$|[.,:])", found[4] or ""):
        return None, text
    return (found[1] or found[2] or found[3]).upper(), found[4] or found[1]


def _exact_or_rounded(expected: str, exact: str, rounded: str) -> str:
    """Choose the side of an "approximately equal" that is of the expected answer's kind."""
    if "." in expected or not re.search(r"\d", exact):
        return rounded
    wanted, _ = _without_units(expected)
    result, _ = _without_units(_result(exact))
    number = math_number.read(result)
    is_calculation = number is None or number.unreduced
    return rounded if is_calculation and math_number.read(wanted) else exact


def _result(text: str) -> str:
    """Return the 12 of `5 + 7 = 12` or `a + b = 12`. `2x - 3 = 0` is an equation, and has no result."""
    sides = _EQUALS.split(text)
    if len(sides) == 1 or re.search(
        r"[,;]|\b(?:and|or)\b", re.sub(rf"{NUMBER}|\([^()]*\)", "", "".join(sides[:-1]))
    ):
        return text
    if re.search(r"\\(?:int|lim|sum|prod)(?![a-z])", sides[-2]):  # its variable is no unknown
        return sides[-1].strip()
    left = re.sub(
        r"\\?[a-zA-Z]{3,}|\\[a-z]+|_\{?\w+|(?<=[a-zA-Z])(?:\^\{-1\})?\([^()]*\)|(?<=\d) ?x ?(?=\d)",
        "",
        re.sub(rf"\b(?:{OPERATOR_WORDS}|of)\b(?= ?[-\d(\\$])", "*", sides[-2]),
    )
    is_equation = (
        len(sides) == 2 and re.search(r"\d", left) and re.search(r"[a-zA-Z]", _without_units(left.strip())[0])
    )
    return "" if is_equation else sides[-1].strip()


def _without_units(text: str) -> tuple[str, set[str]]:
    """Return the value of "$18" or "18 eggs", and those of its units that we know."""
    units = {"dollar"} if "$" in text else set()

    def remove(found: re.Match[str]) -> str:
        words = re.findall(_WORD, found["unit"])
        first = words[0]
        spaced = found["unit"][0] == " "
        if len(first) == 1 and first.isascii():  # `9m` is a product, and `9 m` a length
            item = re.split(r"[,;=]|\b(?:and|or)\b", found.string[: found.start()])[-1]
            is_unit = spaced and first in "mgshlLNJWVK" and not re.search(_WORD, re.sub(r"\de", "", item))
        elif spaced or not first.isascii():
            is_unit = not is_product(first) and not re.match(r"[\u0370-\u03ff]$", first)
        else:
            is_unit = first.lower() in (*UNITS, "st", "nd", "rd", "th", "mph")
        if not is_unit or (_NO_UNIT.fullmatch(first) and first != "sec") or found["unit"].lstrip()[0] == "/":
            return found[0]
        units.update(
            UNITS[word]
            for word in map(str.lower, words)
            if word in UNITS and (word != "in" or len(words) == 1)
        )
        return found[0].removesuffix(found["unit"])

    text = re.sub(
        rf"(?:{DEGREES})(?: ?[CF]\b)?(?= ?(?:$|[,;]|[a-z]{{2}}))", " deg ", re.sub(CURRENCY, "", text)
    )
    return _UNIT.sub(remove, re.sub(" +", " ", text).strip()).strip(), units


def _same_value(*texts: str, seconds: int) -> bool:
    expected, given = texts = tuple(re.sub(r"(?<=\d)_\{?10\}?$|(?<=\d):00$", "", text) for text in texts)
    if not (expected and given) or _compact(expected) == _compact(given):
        return bool(expected and given)
    clocks = [*map(_CLOCK.fullmatch, texts)]
    if clocks[0] and clocks[1]:  # as ratios, 7:15 would equal 14:30
        return clocks[0].groups() == clocks[1].groups()
    if not is_worked_out(expected, given):
        return False
    wanted = math_number.read(expected)
    written = math_number.read(given)
    if wanted and written and wanted.value == written.value:
        return True
    values = [*map(math_number.decimal, texts)]
    if None not in values:
        return values[0] == values[1]
    if all(re.fullmatch(r"[^\W\d_]+(?:[ '-][^\W\d_]{2,})*", text) for text in texts):
        return sorted(expected) == sorted(given) and bool(re.fullmatch(r"ab|ba|[^\WaeiouA-Z]{2,3}", given))
    if _unread(expected) != _unread(given):
        return False
    return _verified(
        *(_latex(text) if value is None else f"{value:f}" for text, value in zip(texts, values, strict=True)),
        seconds=seconds,
    )


def _unread(text: str) -> list[str]:
    """Return the parts that math-verify misreads: it drops a base, and takes a word for a product."""
    numerals = [f"{digits}_{base.strip('{}')}" for digits, base in _BASE.findall(text)]
    items = re.split(r"[,;()\[\]=]|\\[{}]|\b(?:and|or)\b", text)
    words = [
        item.strip().casefold() for item in items if re.fullmatch(r" ?[a-zA-Z]*[a-zA-Z ]{2}[a-zA-Z]+ ?", item)
    ]
    return sorted(
        numerals
        + [word for word in words if re.search("[aeiou]", word) and not re.fullmatch(FUNCTIONS, word)]
    )


def _latex(text: str) -> str:
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    return re.sub(r"(?<=\d)[eE]\+?(-?\d+)(?=$|[,)\]])", r"\\times 10^{\1}", text)


def _verified(*texts: str, seconds: int) -> bool:
    # These bring SymPy, which takes a second.
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # math-verify's timeout is an alarm signal, which only the main thread can have.
    limit = seconds if threading.current_thread() is threading.main_thread() else None
    reading = NormalizationConfig(units=False, malformed_operators=True, nits=True)  # its units include `t`
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=reading)]
    one, other = (
        parse(rf"\boxed{{{text}}}", config, extraction_mode="first_match", parsing_timeout=limit)
        for text in texts
    )
    if not verify(one, other, timeout_seconds=limit):
        return False
    try:
        return timeout(limit)(_agree)(one[0], other[0])
    except TimeoutException:
        return False


def _agree(one: Any, other: Any) -> bool:
    """Check what math-verify calls equal, which includes any two tiny numbers, and a pair and a set."""
    from sympy import FiniteSet, Float, Interval, Tuple
    from sympy.core.relational import Relational

    if isinstance(one, str) or isinstance(other, str):
        return True
    if any(
        isinstance(a, FiniteSet) and isinstance(b, Tuple | Interval) for a, b in ((one, other), (other, one))
    ):
        return False
    try:
        ours, theirs = [*_numbers(one)], [*_numbers(other)]
    except (ArithmeticError, TypeError, ValueError, AttributeError):  # it has no value to check
        return True
    rounded = one.has(Float) or other.has(Float)
    # Equal relations, such as x = 2y and x - 2y = 0, need not hold the same numbers.
    only_tiny = rounded or one.has(Relational) or other.has(Relational)

    def close(a: Any, b: Any) -> bool:
        if a.is_Rational and b.is_Rational and not rounded:
            return a == b
        return abs(a - b) <= abs(a) * (TINY_ERROR if rounded else EXACT_ERROR)

    return all(
        any(close(a, b) for b in second)
        for first, second in ((ours, theirs), (theirs, ours))
        for a in first
        if not only_tiny or 0 < abs(a) < TINY
    )


def _numbers(value: Any) -> Iterator[Any]:
    """Yield the numbers in a set, a matrix or a relation. Each variable takes an arbitrary value."""
    from sympy import Expr, MatrixBase, Rational

    if isinstance(value, MatrixBase) or not isinstance(value, Expr):
        for part in value if isinstance(value, MatrixBase) else value.args:
            yield from _numbers(part)
        return
    point = {symbol: Rational(sum(str(symbol).lower().encode()), 71) for symbol in value.free_symbols}
    number = value.doit().subs(point).doit()
    if not number.is_number:
        raise ValueError(value)
    if number.is_finite:
        yield number if number.is_Rational else number.evalf(60, strict=True)
