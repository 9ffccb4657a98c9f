"""The one protocol of all rewards: a `Scorer` turns each `Completion` into a `Grade`.

This module also checks a reward's value, and writes samples for messages and for samples.jsonl.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from clusterctl.common.runfolder.redact import blank

LARGEST = 3.4e38  # beyond it a reward is infinite as a 32-bit float
MOST_FAILED_STEPS = 3  # a run fails after this many steps in a row with no score from the reward


class Sample(NamedTuple):
    """The three texts of a completion that error messages show, and that a reward service is sent."""

    prompt: str
    response: str
    answer: str | None

    def __str__(self) -> str:
        return "\n".join(f"  {name}: {brief(value)}" for name, value in self._asdict().items())


@dataclass(frozen=True)
class Grade:
    """The reward of one completion."""

    total: float | None  # None where the reward has no verdict
    parts: dict[str, float] = field(default_factory=dict)  # its named components
    error: str | None = None  # why the reward failed; `reward.on_error` then stands in for it
    term_fallback: float | None = None  # in a sum, what stands in for the term that failed

    @property
    def fallback(self) -> float | None:
        """The value that stands in for the reward that failed. It has a meaning only if `error` is set."""
        return self.total if self.term_fallback is None else self.term_fallback


@dataclass(frozen=True)
class Completion:
    """A response or an agent's episode, with all that a scorer may ask about it."""

    prompt: str
    response: str
    answer: str | None
    row: dict[str, Any] = field(default_factory=dict)
    answer_cell: Any = None  # the answer as the data has it, such as a list
    ground_truth: Any = None  # the cell in which verl would look for the answer
    messages: list[dict[str, Any]] | None = None  # the prompt, if the data has a chat
    conversation: list[dict[str, Any]] = field(default_factory=list)  # all that came before the response
    rendered: str = ""  # the prompt as the model read it
    raw_response: str = ""  # the response with its special tokens
    tokens: list[int] = field(default_factory=list)  # the response's token ids
    progress: dict[str, int] | None = None  # TRL's `global_step` and `max_steps`
    turns: list[dict[str, Any]] = field(default_factory=list)  # an agent's messages, after the prompt
    environment: dict[str, Any] = field(default_factory=dict)  # the public attributes of its environment
    ending: str = ""  # why its episode ended
    finished: bool = True  # it ended by itself, and was not cut off at a limit of tokens
    environment_grade: Grade | None = None  # what its environment's `get_reward` returned

    @property
    def sample(self) -> Sample:
        return Sample(self.prompt, self.response, self.answer)


class Scorer(Protocol):
    """A source of rewards: a rule, a function, a model, a service, an environment, or a sum of these."""

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        """Returns a grade for each completion, in order, or raises `clusterctl.errors.Error`."""

    def close(self) -> None:
        """Releases the scorer's processes and memory."""


@dataclass(frozen=True)
class FunctionContext:
    """The facts about a job that decide how its reward function is called."""

    columns: list[str] = field(default_factory=list)
    prompt_column: str = "prompt"
    answer_column: str = "answer"
    keeps_folder: bool = False  # the job has a working_dir; else the function runs in its file's folder


def summary(grades: Sequence[Grade], counts_errors: bool) -> dict[str, float]:
    """Returns metrics: each part's mean over the responses that have it, and the number of failures.

    With `counts_errors`, the number of failures is there even if it is 0.
    """
    values_of_part: dict[str, list[float]] = {}
    for grade in grades:
        for name, value in grade.parts.items():
            values_of_part.setdefault(name, []).append(value)
    metrics = {f"reward/parts/{name}": fmean(values) for name, values in values_of_part.items()}

    errors = sum(grade.error is not None for grade in grades)
    if errors or counts_errors:
        metrics["reward/errors"] = errors
    return metrics


def sample_record(completion: Completion, grade: Grade) -> dict[str, Any]:
    """Returns a line of samples.jsonl, without its step and split.

    The text of an error is left out, since it may hold a secret.
    """
    record = completion.sample._asdict()
    record["reward"] = grade.total
    record["parts"] = grade.parts
    record["finished"] = completion.finished
    if completion.turns:
        opening = completion.messages or []
        record["response"] = transcript(completion.turns)
        record["conversation"] = [*opening, *completion.turns]
        record["ending"] = completion.ending
    if grade.error:
        record["error"] = True
    return record


def transcript(messages: list[dict[str, Any]]) -> str:
    """Returns the messages as text, each beginning a line with its role.

    A message's further lines are indented, so that none of them can be mistaken for another message.
    """
    lines = []
    for message in messages:
        content = "\n  ".join(message["content"].splitlines())
        lines.append(f"[{message['role']}] {content}")
    return "\n".join(lines)


def as_reward(value: Any) -> float | None:
    """Returns `value` as a float if it is one finite number, of Python, NumPy or torch, and else None.

    A string such as "1.0" is not a number.
    """
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    if math.isfinite(number) and abs(number) <= LARGEST:
        return number
    return None


def brief(value: object, width: int = 300) -> str:
    """Returns a value's repr for a message, with secrets hidden, and with its middle cut if it is long."""
    text = blank(repr(value))
    if len(text) <= width:
        return text
    return f"{text[: width // 2]} ... {text[-width // 2 :]}"
