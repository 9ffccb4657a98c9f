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
    """A plain number's value, and the facts about its notation that show whether it is worked out."""

    value: Fraction
    has_exponent: bool = False
    is_product: bool = False  # `847 \times 10^2` or `10^3`, which are not scientific notation
    unreduced: tuple[int, int] | None = None  # the top and bottom of a fraction that is not in lowest terms


def decimal(text: str) -> Decimal | None:
    """Returns the value of "1,200.50" or "3e-7", or None for anything else."""
    found = _DECIMAL.fullmatch(text)
    if not found:
        return None
    power = (found["e"] or found["power"] or "0").strip("{}() ")
    digits = re.sub(SEPARATOR, "", found["digits"])
    return Decimal(f"{found['sign']}{digits}e{power}")


def read(text: str) -> Number | None:
    """Returns the number that a text spells, or None if it is a calculation or a formula."""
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
    """Reads a decimal, a number in scientific notation, or a bare power of ten."""
    bare_power = re.fullmatch(_POWER, text)
    if bare_power:
        exponent = int(bare_power["power"].strip("{}() "))
        return Number(Fraction(10) ** exponent, has_exponent=True, is_product=True)

    found = _DECIMAL.fullmatch(text)
    value = decimal(text)
    if not found or value is None or found["sign"]:
        return None
    has_exponent = bool(found["e"] or found["power"])
    has_one_leading_digit = re.fullmatch(r"[1-9](?:\.\d+)?", found["digits"])
    is_product = bool(found["power"]) and not has_one_leading_digit
    return Number(Fraction(value), has_exponent, is_product)


def _fraction(text: str) -> Number | None:
    """Reads a fraction of two integers, or a mixed number such as `1 1/2`."""
    text = re.sub(r"^\(([^()]*)\)$", r"\1", text)  # as in -(3/4)
    for pattern in _FRACTIONS:
        found = pattern.fullmatch(text)
        if found:
            break
    else:
        return None

    top = _integer(found["top"])
    bottom = _integer(found["bottom"])
    if bottom == 0 or (found["whole"] and not 0 < top < bottom):
        return None
    value = _integer(found["whole"] or "0") + Fraction(top, bottom)
    if math.gcd(top, bottom) == 1:
        return Number(value)
    return Number(value, unreduced=(abs(top), abs(bottom)))


def _integer(text: str) -> int:
    return int(Decimal(re.sub(r"[^-\d]", "", text)))  # int() alone refuses over 4,300 digits
