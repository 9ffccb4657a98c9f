"""Bash's patterns, braces and backslash escapes."""

import itertools
import re
from collections.abc import Callable

from clusterctl.control.convert.scripts.syntax import Malformed

MAX_ITEMS = 10_000  # of one brace expansion or `seq`
_CLASSES = {
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "alnum": "a-zA-Z0-9",
    "upper": "A-Z",
    "lower": "a-z",
    "space": r" \t\n\r\f\v",
    "blank": r" \t",
    "xdigit": "0-9a-fA-F",
    "punct": r"!-/:-@\[-`{-~",
}
_GLOB = re.compile(
    r"[@?*+!]\((?>(?:\\.|[^()\\])*)\)|\\.|\[[!^]?+\]?+(?>(?:\[:\w+:\]|\\.|[^\]])*)\]|\*+|.", re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:[0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-cA-C][0-9a-fA-F]{3}|[abefnrtv\\'\"])")
_RANGE = re.compile(r"(-?\d{1,18}|[a-zA-Z])\.\.(-?\d{1,18}|[a-zA-Z])(?:\.\.-?(\d{1,18}))?")


def with_classes(expression: str) -> str:
    """Spells out [:digit:] and its like, which Python's expressions lack."""
    return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], ""), expression)


def regex(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern, in which a backslash quotes the next character."""

    def translate(found: re.Match[str]) -> str:
        part = found[0]
        if part[1:2] == "(" and part[0] in "@?*+!":
            choices = "|".join(_GLOB.sub(translate, choice) for choice in part[2:-1].split("|"))
            return rf"(?!(?:{choices})\Z).*" if part[0] == "!" else f"(?:{choices}){part[0].strip('@')}"
        if part[0] == "[" and len(part) > 2:
            return with_classes(re.sub(r"^\[!", "[^", re.sub(r"(?<=[^\\])\[(?!:)", r"\\[", part)))
        return ".*" if part[0] == "*" else "." if part == "?" else re.escape(part[-1])

    try:
        return re.compile(_GLOB.sub(translate, pattern), re.DOTALL)
    except re.error:
        return re.compile("(?!)")


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: found[0].replace("\\e", "\\033").encode().decode("unicode_escape"), text)


def braces(word: str, piece_end: Callable[[str, int], int]) -> list[str]:
    """Expands {a,b} and {1..3}. `piece_end` steps over quotations and expansions."""
    opened: list[list[int]] = []  # the places of each open brace, and of its commas
    groups = []
    at = 0
    while "{" in word and at < len(word):
        if word[at] == "{":
            opened.append([at])
        elif word[at] in ",}" and opened:
            opened[-1].append(at)
            groups += [opened.pop()] if word[at] == "}" else []
        at = piece_end(word, at)
    for places in sorted(groups):
        items = [word[start + 1 : end] for start, end in itertools.pairwise(places)]
        items = _range(items[0]) if len(items) == 1 else [x for i in items for x in braces(i, piece_end)]
        if items:
            rests = braces(word[places[-1] + 1 :], piece_end)
            if len(items) * len(rests) > MAX_ITEMS:
                raise Malformed(f"braces make more than {MAX_ITEMS} words")
            return [word[: places[0]] + item + rest for item in items for rest in rests]
    return [word]


def _range(text: str) -> list[str]:
    found = _RANGE.fullmatch(text)
    if not found or found[1].isalpha() != found[2].isalpha():
        return []
    ends = found[1], found[2]
    first, last = (ord(end) if end.isalpha() else int(end) for end in ends)
    sign = 1 if first <= last else -1
    numbers = range(first, last + sign, sign * (int(found[3] or 1) or 1))[: MAX_ITEMS + 1]
    width = max(map(len, ends)) if any(re.match(r"-?0\d", end) for end in ends) else 0
    return [chr(number) if found[1].isalpha() else str(number).zfill(width) for number in numbers]
