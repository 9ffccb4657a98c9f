"""Separates the value of an answer from its units."""

import re

from clusterctl.rewards.math_notation import (
    CURRENCY,
    DEGREES,
    FRACTIONS,
    FUNCTIONS,
    SCALES,
    UNITS,
    is_product,
)

_WORD = r"(?<![\\a-zA-Z])[^\W\d_]+"
_UNIT = re.compile(  # words after a value, up to the end of an item
    rf"(?<=[\d}})%])(?: ?\\pi)?(?P<unit>(?:(?: ?/ ?| )?(?!(?:and|or|to)\b){_WORD}\b\.?(?:\^\{{?-?\d\}}?)?)+)"
    r"(?= ?(?:$|[,;)\]=]|(?:and|or)\b))"
)
# Words after a number that change its value.
_NO_UNIT = re.compile(
    rf"(?:{FUNCTIONS}|{'|'.join(SCALES)}|squared|cubed|factorial|half|halves|third|{FRACTIONS})"
)
_DEGREES_AT_END = re.compile(rf"(?:{DEGREES})(?: ?[CF]\b)?(?= ?(?:$|[,;]|[a-z]{{2}}))")
_ONE_LETTER_UNITS = "mgshlLNJWVK"
_ATTACHED_UNITS = (*UNITS, "st", "nd", "rd", "th", "mph")  # these may follow a number with no space


def without_units(text: str) -> tuple[str, set[str]]:
    """Returns the value of an answer such as "$18" or "18 eggs", and those of its units that we know."""
    units = {"dollar"} if "$" in text else set()

    def remove(found: re.Match[str]) -> str:
        if not _is_unit(found):
            return found[0]
        units.update(_known_units(found["unit"]))
        return found[0].removesuffix(found["unit"])

    text = re.sub(CURRENCY, "", text)
    text = _DEGREES_AT_END.sub(" deg ", text)
    text = re.sub(" +", " ", text).strip()
    value = _UNIT.sub(remove, text).strip()
    return value, units


def _is_unit(found: re.Match[str]) -> bool:
    """Returns whether the words after a value are its unit, and not variables, a function or a divisor."""
    words = found["unit"]
    first = re.findall(_WORD, words)[0]
    if words.lstrip().startswith("/"):
        return False
    if _NO_UNIT.fullmatch(first) and first != "sec":
        return False

    is_spaced = words.startswith(" ")
    if len(first) == 1 and first.isascii():  # `9m` is a product, and `9 m` a length
        before = found.string[: found.start()]
        item = re.split(r"[,;=]|\b(?:and|or)\b", before)[-1]
        has_variable = re.search(_WORD, re.sub(r"\de", "", item))  # the e of 1e5 is none
        return is_spaced and first in _ONE_LETTER_UNITS and not has_variable
    if is_spaced or not first.isascii():
        is_greek_letter = re.match(r"[\u0370-\u03ff]$", first)
        return not is_product(first) and not is_greek_letter
    return first.lower() in _ATTACHED_UNITS


def _known_units(text: str) -> set[str]:
    """Returns the units that these words name. Beside other words, "in" does not mean inches."""
    words = [word.lower() for word in re.findall(_WORD, text)]
    if len(words) > 1:
        words = [word for word in words if word != "in"]
    return {UNITS[word] for word in words if word in UNITS}
