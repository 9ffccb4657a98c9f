"""The scorers' interface, the check of a reward's value, and the display of a sample in messages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from clusterctl.runfolder.redact import blank

LARGEST = 3.4e38  # beyond it a reward is infinite as a 32-bit float
MOST_FAILED_STEPS = 3  # in a row with no score from the reward, after which a run fails


class Sample(NamedTuple):
    prompt: str
    response: str
    answer: str | None

    def __str__(self) -> str:
        return "\n".join(f"  {name}: {brief(value)}" for name, value in self._asdict().items())


@dataclass(frozen=True)
class Completion:
    """A response, with all that a reward function may ask about it. It can be written as JSON."""

    prompt: str
    response: str
    answer: str | None
    row: dict[str, Any] = field(default_factory=dict)
    answer_cell: Any = None  # the answer as the data has it, such as a list
    ground_truth: Any = None  # where verl would find one in the row
    messages: list[dict[str, Any]] | None = None  # the prompt, if the data has a chat
    conversation: list[dict[str, Any]] = field(default_factory=list)  # all that came before the response
    rendered: str = ""  # the prompt as the model read it
    raw_response: str = ""  # with special tokens
    tokens: list[int] = field(default_factory=list)  # the response's
    progress: dict[str, int] | None = None  # TRL's `global_step` and `max_steps`
    turns: list[dict[str, Any]] = field(default_factory=list)  # an agent's messages, after the prompt
    environment: dict[str, Any] = field(default_factory=dict)  # the public attributes of its environment
    ending: str = ""  # why its episode ended
    finished: bool = True  # it ended by itself, and was not cut off at a limit of tokens

    @property
    def sample(self) -> Sample:
        return Sample(self.prompt, self.response, self.answer)


@dataclass(frozen=True)
class Grade:
    total: float | None  # None where the reward has no verdict
    parts: dict[str, float] = field(default_factory=dict)  # its named components
    error: str | None = None  # why the reward failed; `total` then stands in for it


class Scorer(Protocol):
    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        """Return a grade for each completion, in order, or raise `clusterctl.errors.Error`."""

    def close(self) -> None:
        """Release the scorer's processes and memory."""


@dataclass(frozen=True)
class FunctionContext:
    """What decides how a reward function is called."""

    columns: list[str] = field(default_factory=list)
    prompt_column: str = "prompt"
    answer_column: str = "answer"
    keeps_folder: bool = False  # the job has a working_dir; else the function runs in its file's folder


def summary(grades: Sequence[Grade], counts_errors: bool) -> dict[str, float]:
    """Return each part's mean over the responses that have it, and the number of failures."""
    names = dict.fromkeys(name for one in grades for name in one.parts)
    means = {f"reward/parts/{n}": fmean(one.parts[n] for one in grades if n in one.parts) for n in names}
    errors = sum(one.error is not None for one in grades)
    if errors or counts_errors:
        means["reward/errors"] = errors
    return means


def sample_record(completion: Completion, grade: Grade) -> dict[str, Any]:
    """Return a line of samples.jsonl, without its step and split. An error's text may hold a secret."""
    record = completion.sample._asdict() | {"reward": grade.total, "parts": grade.parts}
    record["finished"] = completion.finished
    if completion.turns:
        whole = [*(completion.messages or []), *completion.turns]
        record |= {
            "response": transcript(completion.turns),
            "conversation": whole,
            "ending": completion.ending,
        }
    return record | ({"error": True} if grade.error else {})


def transcript(messages: list[dict[str, Any]]) -> str:
    """A message begins a line with its role. Its other lines are indented, so none can pass for a message."""
    return "\n".join(f"[{one['role']}] " + "\n  ".join(one["content"].splitlines()) for one in messages)


def as_reward(value: Any) -> float | None:
    """Return `value` as a float if it is one finite number, of Python, NumPy or torch. "1.0" is not."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) and abs(number) <= LARGEST else None


def brief(value: object, width: int = 300) -> str:
    text = blank(repr(value))
    return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"
