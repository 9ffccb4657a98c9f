"""Jobs for OpenRLHF and verl. They take the built-in trainer's keys.

docs/guides/use-other-engines.md says which.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from clusterctl.common.config.job import Job
from clusterctl.common.config.ppo import (
    USUAL_EXAMPLE,
    Checkpoint,
    Data,
    Model,
    Placement,
    PpoJob,
    Reward,
    Train,
)
from clusterctl.common.config.training import USUAL_ZERO_STAGE


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables under dotted keys."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _options(table: dict[str, Any]) -> dict[str, Any]:
    options = {key.removeprefix("--"): value for key, value in flatten(table)}
    for key, value in options.items():
        if not key or any(character.isspace() or character == "=" for character in key):
            raise ValueError(f"{key!r} is not an option's name; write it like ds.zero_stage = 3")
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, str | int | float) or "\0" in str(item):
                raise ValueError(f"extra.{key} must be text, a number, true, false, or a list of those")
    return options


Extra = Annotated[dict[str, Any], AfterValidator(_options)]


class ExternalPpoJob(PpoJob):
    engine: Literal["openrlhf", "verl"]  # type: ignore[assignment]
    reward: Reward | None = None  # None: the trainer's reward, on unconverted data
    agent: SkipJsonSchema[None] = Field(None, exclude=True)
    extra: Extra = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_agent(cls, document: Any) -> Any:
        if isinstance(document, dict) and document.get("agent") is not None:
            raise ValueError(
                f'[agent] is only for the built-in trainer, and engine is "{document.get("engine")}"; '
                'set engine = "builtin", or remove it'
            )
        return document


class SftData(Data):
    max_tokens: Annotated[int, Field(ge=8)] | None = None  # of a whole example; None: the model's context


class SftJob(Job):
    engine: Literal["openrlhf"]
    task: Literal["sft"]
    model: Model
    data: SftData
    train: Train = Field(default_factory=Train)
    placement: Placement = Field(default_factory=Placement)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    extra: Extra = Field(default_factory=dict)

    @property
    def batch(self) -> int:
        return self.train.batch or 128

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        self.fill_in("train", zero_stage=USUAL_ZERO_STAGE, **self.train.default_rates(self.task))
        self.fill_in("data", max_tokens=USUAL_EXAMPLE)
        return self


ExternalJob = ExternalPpoJob | SftJob
