"""What all scorers share: the interface, the test of a reward, and how a sample is shown."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

LARGEST = 3.4e38  # beyond it a reward is infinite as a 32-bit float


class Scorer(Protocol):
    def score(
        self, prompts: Sequence[str], responses: Sequence[str], answers: Sequence[str | None]
    ) -> list[float]:
        """A finite reward for each response, in order, or `clusterctl.errors.Error`."""

    def close(self) -> None:
        """Give back its processes and memory."""


class Sample(NamedTuple):
    prompt: str
    response: str
    answer: str | None

    def __str__(self) -> str:
        return "\n".join(f"  {name}: {brief(value)}" for name, value in self._asdict().items())


def samples(prompts: Sequence[str], responses: Sequence[str], answers: Sequence[str | None]) -> list[Sample]:
    return [Sample(*parts) for parts in zip(prompts, responses, answers, strict=True)]


def as_reward(value: Any) -> float | None:
    """`value` as a float if it is one finite number, of Python, NumPy or torch. "1.0" is not."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) and abs(number) <= LARGEST else None


def brief(value: object, width: int = 300) -> str:
    text = repr(value)
    return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"
