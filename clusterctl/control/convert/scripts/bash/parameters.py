"""Implements the string operators of bash's ${name...}, such as removing a prefix or replacing text."""

import re
from collections.abc import Callable

from clusterctl.control.convert.scripts.bash import patterns


def remove(value: str, sign: str, pattern: str) -> str:
    """Removes a prefix (# and ##) or a suffix (% and %%) that matches a glob, as in ${name%%PATTERN}."""
    matches = patterns.regex(pattern).fullmatch
    cuts = range(len(value) + 1)
    for cut in reversed(cuts) if sign in ("##", "%") else cuts:
        if sign[0] == "#" and matches(value, 0, cut):
            return value[cut:]
        if sign[0] == "%" and matches(value, cut):
            return value[:cut]
    return value


def substitute(value: str, sign: str, pattern: str, new: Callable[[str], str]) -> str:
    """Replaces matches of a glob, as in ${name/PATTERN/NEW}. `new` gives the replacement of a match.

    `sign` is "/" for the first match, "//" for all, "/#" for one at the start, and "/%" for one at the end.
    """
    if not pattern and sign in ("/", "//"):
        return value
    form = {"/#": r"\A{}", "/%": r"{}\Z"}.get(sign, "(?=.){}" if value else "{}")
    expression = re.compile(form.format(patterns.regex(pattern).pattern), re.DOTALL)
    count = 0 if sign == "//" else 1  # 0 means all
    return expression.sub(lambda found: new(found[0]), value, count=count)


def recase(value: str, sign: str, pattern: str) -> str:
    """Changes letters to upper case (^) or lower case (,), as in ${name^^}. A doubled sign changes all."""
    matches = patterns.regex(pattern or "?").fullmatch
    change = str.upper if sign[0] == "^" else str.lower
    end = len(value) if sign[1:] else 1
    return "".join(change(letter) if matches(letter) else letter for letter in value[:end]) + value[end:]


def span(size: int, offset: int, length: int | None = None) -> slice:
    """Returns the slice that bash's ${name:OFFSET:LENGTH} takes from a string or an array of `size`."""
    start = offset + size if offset < 0 else offset
    if start < 0:
        return slice(0)
    if length is None or length < 0:  # a negative length counts from the end
        return slice(start, length)
    return slice(start, start + length)


def quote(value: str) -> str:
    return "'" + value.replace("'", "'\\''") + "'"


TRANSFORMS: dict[str, Callable[[str], str]] = {  # by the letter in ${name@X}
    "U": str.upper,
    "L": str.lower,
    "u": lambda value: recase(value, "^", ""),
    "Q": quote,
    "E": patterns.unescape,
}
