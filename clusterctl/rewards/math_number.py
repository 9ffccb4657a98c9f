"""Reads the notations of a number, such as `1,200.50`, `\\frac{3}{4}` or `1.2 \\times 10^3`.

Anything that is not listed here is no plain number, so no list of operations has to be complete.
"""

import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

from clusterctl.rewards.math_notation import DEGREES, NUMBER, SEPARATOR

_POWER = r"(?:10|\{10\})\^ ?(?P<power>-?\d{1,4}|\{ ?[-+]?\d{1,4}\}|\([-+]?\d{1,4}\))"
_DECIMAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<digits>{NUMBER})"
    rf"(?:[eE](?P<e>[-+]?\d{{1,4}})| ?(?:\\times|\\cdot|\*|x) ?{_POWER})?"
)
_INTEGER = rf"-? ?(?:[1-9]\d{{0,2}}(?:{SEPARATOR}\d{{3}})+|\d+)"
_ARGUMENT = rf"\d|\{{ ?{_INTEGER} ?\}}"
_FRACTIONS = [
    re.compile(rf"(?:(?P<whole>\d+) ?)?\\[dtc]?frac ?(?P<top>{_ARGUMENT}) ?(?P<bottom>{_ARGUMENT})"),
    re.compile(rf"(?P<whole>)\((?P<top>{_INTEGER})\) ?/ ?\((?P<bottom>{_INTEGER})\)"),
    re.compile(rf"(?:(?P<whole>\d+) )?(?P<top>{_INTEGER}) ?(?:[/:]|\\over) ?(?P<bottom>{_INTEGER})"),
]
_SIGNED = re.compile(rf"(?P<sign>[-+]?) ?(?P<size>.+?) ?(?:(?P<percent>\\?%)|{DEGREES}|')?")


@dataclass(frozen=True)
class Number:
    value: Fraction
    has_exponent: bool = False
    is_product: bool = False  # `847 \times 10^2` or `10^3`, which are not scientific notation
    unreduced: tuple[int, int] | None = None  # the terms of a fraction that are not its lowest


def decimal(text: str) -> Decimal | None:
    """Return the value of "1,200.50" or "3e-7", or None for anything else."""
    found = _DECIMAL.fullmatch(text)
    if not found:
        return None
    power = (found["e"] or found["power"] or "0").strip("{}() ")
    return Decimal(f"{found['sign']}{re.sub(SEPARATOR, '', found['digits'])}e{power}")


def read(text: str) -> Number | None:
    """Return the number that a text spells, or None if it is a calculation or a formula."""
    found = _SIGNED.fullmatch(text)
    if not found:
        return None
    size = _unsigned_decimal(found["size"]) or _fraction(found["size"])
    if size is None:
        return None
    value = -size.value if found["sign"] == "-" else size.value
    if found["percent"]:
        value /= 100
    return replace(size, value=value)


def _unsigned_decimal(text: str) -> Number | None:
    bare = re.fullmatch(_POWER, text)
    if bare:
        return Number(Fraction(10) ** int(bare["power"].strip("{}() ")), has_exponent=True, is_product=True)
    found = _DECIMAL.fullmatch(text)
    value = decimal(text)
    if not found or value is None or found["sign"]:
        return None
    is_product = bool(found["power"]) and not re.fullmatch(r"[1-9](?:\.\d+)?", found["digits"])
    return Number(Fraction(value), has_exponent=bool(found["e"] or found["power"]), is_product=is_product)


def _fraction(text: str) -> Number | None:
    text = re.sub(r"^\(([^()]*)\)$", r"\1", text)  # as in -(3/4)
    found = next(filter(None, (pattern.fullmatch(text) for pattern in _FRACTIONS)), None)
    if not found:
        return None
    top = _integer(found["top"])
    bottom = _integer(found["bottom"])
    if bottom == 0 or (found["whole"] and not 0 < top < bottom):
        return None
    value = _integer(found["whole"] or "0") + Fraction(top, bottom)
    return Number(value, unreduced=None if math.gcd(top, bottom) == 1 else (abs(top), abs(bottom)))


def _integer(text: str) -> int:
    return int(Decimal(re.sub(r"[^-\d]", "", text)))  # int() alone refuses over 4,300 digits
