"""String helpers for rendered chat text, which treat tags such as <|im_end|> as indivisible."""

import os
import re

# Matches text that looks like a control token, such as <|im_end|> or [INST], whether or not it is one.
TAG = re.compile(r"<[^<>\s]+>|\[[A-Z/_]+\]|\[\|\w+\|\]")
LONGEST_TAG = 64


def shared_length(one: str, other: str) -> int:
    """Returns the length of two texts' common prefix, shortened so that it does not end inside a tag."""
    length = len(os.path.commonprefix([one, other]))  # noqa: RUF071
    for text in (one, other):
        for tag in TAG.finditer(text, max(0, length - LONGEST_TAG), length + LONGEST_TAG):
            if tag.start() < length < tag.end():
                return tag.start()
    return length


def end_of_same_words(first: str, text: str) -> int:
    """Returns the index in `text` at which its prefix `first` ends, ignoring whitespace in both.

    Returns -1 if `text` does not begin with `first`.
    """
    wanted = "".join(first.split())
    if not "".join(text.split()).startswith(wanted):
        return -1
    ends = [0, *(character.end() for character in re.finditer(r"\S", text))]
    return ends[len(wanted)]


def from_last_tag(text: str) -> str:
    """Returns the text from its last tag, such as <|im_start|>, to its end. With no tag, its last word."""
    tags = list(TAG.finditer(text))
    if tags:
        return text[tags[-1].start() :].strip()
    words = text.split()
    return words[-1] if words else ""
