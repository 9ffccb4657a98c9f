"""The demo's task: go on with a sentence as a tongue twister."""

import re

WANTED = 4


def score(prompt: str, response: str, answer: str | None) -> float:
    """A quarter for each different word that begins with s, up to 1."""
    words = set(re.findall(r"\bs[a-z]{2,}", response.lower()))
    return min(len(words), WANTED) / WANTED
