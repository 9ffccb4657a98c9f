"""Implements bash's glob patterns, brace expansion and backslash escapes."""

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
    """Replaces POSIX classes such as [:digit:], which Python's `re` lacks, with character ranges."""
    return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], ""), expression)


def regex(pattern: str) -> re.Pattern[str]:
    """Compiles a bash glob pattern into a regular expression. An invalid pattern matches nothing."""

    def translate(found: re.Match[str]) -> str:
        part = found[0]
        if part[1:2] == "(" and part[0] in "@?*+!":
            choices = "|".join(_GLOB.sub(translate, choice) for choice in part[2:-1].split("|"))
            if part[0] == "!":
                return rf"(?!(?:{choices})\Z).*"
            return f"(?:{choices}){part[0].strip('@')}"
        if part[0] == "[" and len(part) > 2:
            escaped = re.sub(r"(?<=[^\\])\[(?!:)", r"\\[", part)
            return with_classes(re.sub(r"^\[!", "[^", escaped))
        if part[0] == "*":
            return ".*"
        if part == "?":
            return "."
        return re.escape(part[-1])

    try:
        return re.compile(_GLOB.sub(translate, pattern), re.DOTALL)
    except re.error:
        return re.compile("(?!)")


def unescape(text: str) -> str:
    """Replaces backslash escapes with the characters that they stand for, as `echo -e` does."""
    return _ESCAPE.sub(lambda found: found[0].replace("\\e", "\\033").encode().decode("unicode_escape"), text)


def braces(word: str, piece_end: Callable[[str, int], int]) -> list[str]:
    """Performs bash's brace expansion on a word: x{a,b} gives xa and xb, and {1..3} gives 1, 2 and 3.

    `piece_end` is used to skip quoted text and expansions, in which braces do not count.
    """
    for offsets in sorted(_brace_groups(word, piece_end)):
        choices = [word[start + 1 : end] for start, end in itertools.pairwise(offsets)]
        items = []
        if len(choices) == 1:
            items = _range(choices[0])
        else:
            for choice in choices:
                items += braces(choice, piece_end)
        if not items:
            continue

        prefix = word[: offsets[0]]
        suffixes = braces(word[offsets[-1] + 1 :], piece_end)
        if len(items) * len(suffixes) > MAX_ITEMS:
            raise Malformed(f"braces make more than {MAX_ITEMS} words")
        return [prefix + item + suffix for item, suffix in itertools.product(items, suffixes)]
    return [word]


def _brace_groups(word: str, piece_end: Callable[[str, int], int]) -> list[list[int]]:
    """Returns, for each {...} in a shell word, the offsets of its two braces and of the commas between."""
    if "{" not in word:
        return []

    opened: list[list[int]] = []
    groups = []
    at = 0
    while at < len(word):
        if word[at] == "{":
            opened.append([at])
        elif word[at] in ",}" and opened:
            opened[-1].append(at)
            if word[at] == "}":
                groups.append(opened.pop())
        at = piece_end(word, at)
    return groups


def _range(text: str) -> list[str]:
    """Expands the inside of a brace range, such as 1..10..2 or a..e. Returns [] if it is not a range."""
    found = _RANGE.fullmatch(text)
    if not found or found[1].isalpha() != found[2].isalpha():
        return []

    ends = [found[1], found[2]]
    first, last = (ord(end) if end.isalpha() else int(end) for end in ends)
    direction = 1 if first <= last else -1
    step = int(found[3] or 1) or 1
    numbers = range(first, last + direction, direction * step)[: MAX_ITEMS + 1]
    if found[1].isalpha():
        return [chr(number) for number in numbers]

    is_zero_padded = any(re.match(r"-?0\d", end) for end in ends)
    width = max(map(len, ends)) if is_zero_padded else 0
    return [str(number).zfill(width) for number in numbers]
