"""The reward of both trainers. It is dense, so that every group has an advantage, and quick to learn."""


def digits_and_capitals(completions: list, **_: object) -> list[float]:
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [sum(char.isdigit() or char.isupper() for char in text) / 48 for text in texts]
