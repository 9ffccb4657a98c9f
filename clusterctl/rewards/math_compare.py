"""Decides whether two answers are equal. Formulas that it cannot settle itself go to `math_formulas`."""

import re
from decimal import Decimal

from clusterctl.rewards import math_formulas, math_number
from clusterctl.rewards.math_notation import EVASION, FORMULA, FUNCTIONS, NUMBER, OPERATOR_WORDS, SCALES, TEXT
from clusterctl.rewards.math_units import without_units
from clusterctl.rewards.math_worked import is_worked_out

LONGEST = 500  # characters beyond twice the expected answer's; SymPy would time out on a longer answer

# A letter of multiple choice, alone (group 1) or before its value (group 2 or 3, and the value in 4).
_CHOICE = re.compile(r"(?i:(?:option|choice) )?(?:\(?([A-Za-z])\)?|(?:\(([A-J])\)[.:]?|([A-J])[.):]) (.+))")
_SECOND_LETTER = re.compile(r"\b[A-J]\)|(?:^|\b(?:or|and) |[,/] ?)[A-J](?:$|[.,:])")
_CLOCK = re.compile(r"0?(\d\d?):([0-5]\d)")
_BASE = re.compile(r"(?<![a-zA-Z\\^_])\(?(\d[\dA-F.]*)\)?_(\d+|\{\w+\})")  # digits and their base: 101_2
_EQUALS = re.compile(r"(?<![<>!])=")
_WORDS = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]{2,})*")
_PRODUCT_OF_LETTERS = re.compile(r"ab|ba|[^\WaeiouA-Z]{2,3}")
# Letters that are no unknowns: words, commands, subscripts, a function's arguments, and the x of `3 x 4`.
_NO_UNKNOWN = re.compile(
    r"\\?[a-zA-Z]{3,}|\\[a-z]+|_\{?\w+|(?<=[a-zA-Z])(?:\^\{-1\})?\([^()]*\)|(?<=\d) ?x ?(?=\d)"
)


def equal(expected: str, given: str, seconds: int) -> bool:
    """Returns whether the given answer is the expected one. Where that is a plain number, so must it be."""
    expected = _normalised(expected)
    given = _normalised(given)
    if len(given) > 2 * len(expected) + LONGEST:
        return False
    if _compact(expected) == _compact(given):
        return bool(expected)

    expected_letter, expected = _choice(expected)
    given_letter, given = _choice(given)
    if expected_letter and given_letter:
        return expected_letter == given_letter
    if EVASION.search(given):
        return False

    sides = given.split(r"\approx")
    if len(sides) == 2:
        given = _exact_or_rounded(expected, sides[0].strip(), sides[1].strip())
    if not _EQUALS.search(expected):
        given = _result(given)

    expected, expected_units = without_units(expected)
    given, given_units = without_units(given)
    units_agree = expected_units <= given_units or given_units <= expected_units  # either may leave some out
    if not units_agree:
        return False

    only_one_has_percent = ("%" in expected) != ("%" in given)
    # 25% is both 0.25 and the answer to "what percent".
    if only_one_has_percent and _same_value(_without_percent(expected), _without_percent(given), seconds):
        return True
    return _same_value(expected, given, seconds)


def _normalised(text: str) -> str:
    """Returns an answer without what only changes its looks, and with one spelling for common notations."""
    text = re.sub(FORMULA, _without_delimiters, text)
    text = re.sub(r"\\(?:left|right)\b\.?|\\displaystyle", "", text)
    text = re.sub(TEXT, _without_text_command, text)

    # Spaces: first LaTeX's own, then runs of them, then those around scripts and braces.
    text = re.sub(r"(?<!\\)\\[ ;:]|\\q?quad|~|(?<!\d)\\,|\\,(?!\d{3})", " ", text)
    text = re.sub(r"[ \t\r\n]+", " ", text)
    text = re.sub(r" (?=[\^_])|(?<=_\{) | (?=\})", "", text)

    # Words that stand for notation: "base 2", "percent", "pi" and "million".
    text = re.sub(r"(?i)(?<=\w) \(?(?:in )?base (\d+)\)?", r"_{\1}", text)
    text = re.sub(r"(?<=\d) ?per ?cent\b", "%", text)
    text = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|cot|csc|log|ln)(?![a-zA-Z])", r"\\\1", text)
    text = re.sub(rf"(\d) ({'|'.join(SCALES)})\b", lambda found: f"{found[1]}e{SCALES[found[2]]}", text)
    return text.strip().removesuffix(".").strip('*" ')


def _without_delimiters(formula: re.Match[str]) -> str:
    if formula[0].startswith("$"):
        return formula[0].strip("$")
    return formula[0][2:-2]


def _without_text_command(command: re.Match[str]) -> str:
    """Returns the text in `\\text{...}` between spaces. The constants i and e get no spaces."""
    text = command[1]
    return text if text in ("i", "e") else f" {text} "


def _without_percent(text: str) -> str:
    return re.sub(r" ?\\?%", "", text)


def _compact(text: str) -> str:
    """Returns a text without case, braces around subscripts, or spaces other than those between digits."""
    text = re.sub(r"_\{(\w+)\}", r"_\1", text)
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    return text.casefold()


def _choice(text: str) -> tuple[str | None, str]:
    """Splits "(C) 12" into its letter and its value. The letter is None if there is none, or a second one."""
    found = _CHOICE.fullmatch(text)
    if not found:
        return None, text
    lone_letter, bracketed_letter, plain_letter, value = found.groups()
    if lone_letter:
        return lone_letter.upper(), lone_letter
    if _SECOND_LETTER.search(value):
        return None, text
    return bracketed_letter or plain_letter, value


def _exact_or_rounded(expected: str, exact: str, rounded: str) -> str:
    """Returns the side of an "approximately equal" that is of the same kind as the expected answer."""
    if "." in expected or not re.search(r"\d", exact):
        return rounded
    expected_value, _ = without_units(expected)
    exact_value, _ = without_units(_result(exact))
    number = math_number.read(exact_value)
    is_calculation = number is None or number.unreduced
    if is_calculation and math_number.read(expected_value):
        return rounded
    return exact


def _result(text: str) -> str:
    """Returns the 12 of `5 + 7 = 12` or `a + b = 12`, and an empty text for an equation like `2x - 3 = 0`.

    A text with no equals sign, or with a list such as `x = 1, y = 2`, is returned as it is.
    """
    sides = _EQUALS.split(text)
    if len(sides) == 1:
        return text
    before_last = re.sub(rf"{NUMBER}|\([^()]*\)", "", "".join(sides[:-1]))
    is_list = re.search(r"[,;]|\b(?:and|or)\b", before_last)
    if is_list:
        return text

    if len(sides) == 2 and _has_number_and_unknown(sides[0]):
        return ""
    return sides[-1].strip()


def _has_number_and_unknown(side: str) -> bool:
    """Returns whether the left side of an equals sign makes it an equation that is yet to be solved."""
    if re.search(r"\\(?:int|lim|sum|prod)(?![a-z])", side):  # the variable of these is no unknown
        return False
    side = re.sub(rf"\b(?:{OPERATOR_WORDS}|of)\b(?= ?[-\d(\\$])", "*", side)
    side = _NO_UNKNOWN.sub("", side)
    if not re.search(r"\d", side):
        return False
    value, _ = without_units(side.strip())
    return bool(re.search(r"[a-zA-Z]", value))


def _same_value(expected: str, given: str, seconds: int) -> bool:
    """Returns whether two answers without units are equal. It tries the cheap comparisons before SymPy."""
    expected = _without_idle_suffix(expected)
    given = _without_idle_suffix(given)
    if not expected or not given:
        return False
    if _compact(expected) == _compact(given):
        return True

    expected_time = _CLOCK.fullmatch(expected)
    given_time = _CLOCK.fullmatch(given)
    if expected_time and given_time:  # as ratios, 7:15 would equal 14:30
        return expected_time.groups() == given_time.groups()
    if not is_worked_out(expected, given):
        return False

    expected_number = math_number.read(expected)
    given_number = math_number.read(given)
    if expected_number and given_number and expected_number.value == given_number.value:
        return True
    expected_decimal = math_number.decimal(expected)
    given_decimal = math_number.decimal(given)
    if expected_decimal is not None and given_decimal is not None:
        return expected_decimal == given_decimal

    if _WORDS.fullmatch(expected) and _WORDS.fullmatch(given):  # `xy` equals `yx`, but a word no anagram
        return sorted(expected) == sorted(given) and bool(_PRODUCT_OF_LETTERS.fullmatch(given))
    if _misread_parts(expected) != _misread_parts(given):
        return False
    return math_formulas.equal(_latex(expected, expected_decimal), _latex(given, given_decimal), seconds)


def _without_idle_suffix(text: str) -> str:
    """Removes a base of 10, or the ":00" of a full hour."""
    return re.sub(r"(?<=\d)_\{?10\}?$|(?<=\d):00$", "", text)


def _misread_parts(text: str) -> list[str]:
    """Returns the parts that math-verify misreads: it drops a base, and takes a word for a product."""
    parts = [f"{digits}_{base.strip('{}')}" for digits, base in _BASE.findall(text)]
    for item in re.split(r"[,;()\[\]=]|\\[{}]|\b(?:and|or)\b", text):
        if not re.fullmatch(r" ?[a-zA-Z]*[a-zA-Z ]{2}[a-zA-Z]+ ?", item):
            continue
        word = item.strip().casefold()
        if re.search("[aeiou]", word) and not re.fullmatch(FUNCTIONS, word):
            parts.append(word)
    return sorted(parts)


def _latex(text: str, decimal: Decimal | None) -> str:
    """Returns an answer as math-verify reads it. `decimal` is its value, if it is a decimal number."""
    if decimal is not None:
        return f"{decimal:f}"
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)  # a mixed number
    return re.sub(r"(?<=\d)[eE]\+?(-?\d+)(?=$|[,)\]])", r"\\times 10^{\1}", text)  # scientific notation
