"""The operators of ${name...} that compute a new string from a value."""

import re
from collections.abc import Callable

from clusterctl.control.convert.scripts.bash import patterns


def remove(value: str, sign: str, pattern: str) -> str:
    """# ## % and %%."""
    matches = patterns.regex(pattern).fullmatch
    cuts = range(len(value) + 1)
    for cut in reversed(cuts) if sign in ("##", "%") else cuts:
        if matches(value, 0, cut) if sign[0] == "#" else matches(value, cut):
            return value[cut:] if sign[0] == "#" else value[:cut]
    return value


def substitute(value: str, sign: str, pattern: str, new: Callable[[str], str]) -> str:
    """/ // /# and /%. `new` gives the replacement of a match."""
    if not pattern and sign in ("/", "//"):
        return value
    form = {"/#": r"\A{}", "/%": r"{}\Z"}.get(sign, "(?=.){}" if value else "{}")
    expression = re.compile(form.format(patterns.regex(pattern).pattern), re.DOTALL)
    return expression.sub(lambda found: new(found[0]), value, count=int(sign != "//"))


def recase(value: str, sign: str, pattern: str) -> str:
    """^ ^^ , and ,,."""
    matches = patterns.regex(pattern or "?").fullmatch
    change = str.upper if sign[0] == "^" else str.lower
    end = len(value) if sign[1:] else 1
    return "".join(change(letter) if matches(letter) else letter for letter in value[:end]) + value[end:]


def span(size: int, offset: int, length: int | None = None) -> slice:
    """:offset:length."""
    start = offset + size if offset < 0 else offset
    if start < 0:
        return slice(0)
    return slice(start, length if length is None or length < 0 else start + length)


def quote(value: str) -> str:
    return "'" + value.replace("'", "'\\''") + "'"


TRANSFORMS: dict[str, Callable[[str], str]] = {  # after @
    "U": str.upper,
    "L": str.lower,
    "u": lambda value: recase(value, "^", ""),
    "Q": quote,
    "E": patterns.unescape,
}
