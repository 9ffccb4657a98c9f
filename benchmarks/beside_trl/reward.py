"""The reward of both trainers. It is dense, and quick to learn."""

import zlib


def digits_and_capitals(completions: list, **_: object) -> list[float]:
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [sum(char.isdigit() or char.isupper() for char in text) / 48 + _tie_break(text) for text in texts]


def _tie_break(text: str) -> float:
    """Keeps each response off its group's mean, where it would have no advantage and we would skip it."""
    return zlib.crc32(text.encode()) / 2**32 / 1000
