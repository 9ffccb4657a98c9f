"""Recognises arithmetic in a sentence, so that an operand does not pass for the answer: the 6 of "12 - 6"."""

import re

from clusterctl.rewards import math_number
from clusterctl.rewards.math_notation import CURRENCY, OPERATOR_WORDS

# Looks ahead for the start of a number.
_OPERAND = rf"(?=[-(]*(?:{CURRENCY})?\.?\d)"
_SIGN = r"[+*]|\\(?:times|cdot|div)"

# The words between two operands: "847 times 175", "5 pears + 7 pears", "20% of 50".
LINK = (
    rf"(?<=[\d%)])(?: (?!and|equals|gives)[a-z]{{3,}})? (?:{OPERATOR_WORDS}|{_SIGN}|/) +{_OPERAND}"
    r"|(?<=\d) (?P<unit>[a-z]+) - (?=[\d.,]+ (?P=unit)\b)"
    rf"|(?:(?<=%)|(?<=\d) percent|(?<=/\d)) of {_OPERAND}"
    r"|(?<=\d) over (?=\d++(?! ?[a-z]))"
)
# The words before the last operand: "abs(5)", "root of 9", "gcd of 84 and 42".
CALL = (
    r"\b(?i:(?:abs|floor|ceil|round|gc[df]|lcm|max|min|sum|pow|cbrt|det|binom|comb|factorial)(?=\()"
    rf"|(?:root|absolute value|floor|ceiling|factorial|logarithm) of {_OPERAND}"
    r"|(?:sum|product|difference|quotient|gc[df]|lcm|common \w+|m(?:ax|in)imum|mean|average)"
    r" (?:of|between) (?:-?[\d.]+,? ){1,20}and )"
)

# Any sign that two numbers are joined by an operation.
_CALCULATION = re.compile(
    rf"{LINK}|{CALL}"
    rf"|(?:[\d%)]|\b[b-z]\b) ?(?:{_SIGN}|x| /|/ |/(?=[$(\\])| -|- ) *{_OPERAND}"
    r"|\d [a-z]+ - \d|[\d)]\(-?\d|\)[-/]|\d/\(|-\(-?\d"  # with a unit, or with brackets
    r"|\d/\d+[./]\d|\.\d+/\d"  # a division that is no fraction
    r"|\|-?[\d.]+\||[\u2308\u230a]"  # an absolute value, a ceiling or a floor
)
# A factorial, a power or a named function.
_FUNCTION = re.compile(
    r"\d(?:!|\^(?!\{?\\circ))|sqrt|\\(?:[dt]?binom|log|ln|sin|cos|tan|gcd|sum|prod|int|lim)"
)
# Two numbers with only a dash between them.
_DASHED = re.compile(r"(?<![\d.])(\d+(?:\.\d+)?)-(?=(\d+(?:\.\d+)?))")
# The words between a calculation and its result.
_WHICH_IS = re.compile(
    r",? (?:(?:which|that) )?(?:is equal to|is|equals|gives|makes|comes to|simplifies to|or) (?=[-\d$\\])"
)


def is_calculation(text: str) -> bool:
    """Returns whether a text joins numbers by arithmetic. "3/4" is a number, and "3-5" is a range."""
    subtracts = any(float(first) >= float(second) for first, second in _DASHED.findall(text))
    return subtracts or bool(_CALCULATION.search(text))


def with_result(line: str) -> str:
    """Returns the result that follows a calculation, as the 12 of "3 * 4, which is 12", or else the line."""
    found = _WHICH_IS.search(line)
    if not found or "=" in line:
        return line

    before = re.sub(r"\$|\\[()]", "", line[: found.start()]).strip()
    number = math_number.read(before)
    if number:
        needs_working_out = bool(number.unreduced or number.is_product)
    else:
        needs_working_out = is_calculation(before) or bool(_FUNCTION.search(before))
    return line[found.end() :] if needs_working_out else line
