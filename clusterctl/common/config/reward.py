"""A job's [reward] and [agent]."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, create_model, model_validator

from clusterctl.common.config.base import InvalidKey, Section, Text, either
from clusterctl.common.config.keys import KeptOnResume, NamesInput

REWARD_SOURCES = ("rule", "function", "model", "url")  # a [reward] has exactly one of these keys


class Reward(Section):
    """How a response is scored."""

    rule: Literal["math"] | None = None
    function: Annotated[Text | None, NamesInput("code")] = None
    model: Annotated[Text | None, NamesInput("model")] = None
    url: Text | None = None
    timeout: Annotated[float, Field(gt=0, le=86400)] = 60
    retries: NonNegativeInt = 3
    workers: PositiveInt = 1  # for the rule, the planner fills in the head's cores
    on_error: Annotated[
        Literal["fail"] | Annotated[float, Field(ge=-1e30, le=1e30)], either('"fail" or a number')
    ] = "fail"

    @property
    def fallback(self) -> float | None:
        """The score of a response on which the reward fails, or None if that ends the run."""
        return None if isinstance(self.on_error, str) else self.on_error

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        given = [key for key in REWARD_SOURCES if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError(
                f"reward has {' and '.join(given) or 'no source'}; "
                "give exactly one of rule, function, model and url"
            )
        if self.model and self.fallback is not None:
            raise InvalidKey(
                "reward.on_error is for a function or a url, not for a reward model; remove it",
                key="reward.on_error",
            )
        if self.function is not None and not _names_python_object(self.function):
            raise InvalidKey(
                f"reward.function is {self.function!r}, but must name a file and a function in it; "
                'write it like "reward.py:score"',
                key="reward.function",
            )
        if self.url is not None and not self.url.startswith(("http://", "https://")):
            raise InvalidKey(
                'reward.url must begin with http:// or https://, like "http://scorer:5000/score"',
                key="reward.url",
            )
        return self


def _names_python_object(source: str) -> bool:
    """Whether the text has the form FILE.py:NAME."""
    file, _, name = source.rpartition(":")
    return file.endswith(".py") and name.isidentifier()


# `class` is a keyword, so this key cannot be written as a field.
_WITH_CLASS: Any = {"class": (Annotated[Text, NamesInput("code")], ...)}


class Agent(create_model("Agent", __base__=Section, **_WITH_CLASS)):  # type: ignore[misc]
    """The environment with which the model interacts over several turns."""

    max_turns: PositiveInt = 8
    # The limit on a whole episode, with its prompt. None: it follows from the model.
    max_tokens: Annotated[PositiveInt | None, KeptOnResume()] = None
    # None: a share of `max_tokens`.
    max_observation_tokens: Annotated[Annotated[int, Field(ge=8)] | None, KeptOnResume()] = None
    timeout: Annotated[float, Field(gt=0, le=86400)] = 60
    retries: NonNegativeInt = 2  # new starts of an episode whose environment breaks
    workers: PositiveInt = 1

    @property
    def source(self) -> str:
        """The value of `class`, as FILE:NAME."""
        return getattr(self, "class")

    @model_validator(mode="after")
    def _check_class(self) -> Self:
        if not _names_python_object(self.source):
            raise InvalidKey(
                f"agent.class is {self.source!r}, but must name a file and a class in it; "
                'write it like "game.py:Game"',
                key="agent.class",
            )
        return self
