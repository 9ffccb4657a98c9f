"""A job's [reward] and [agent]."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, create_model, model_validator

from clusterctl.common.config.base import InvalidKey, Section, Text, either
from clusterctl.common.config.keys import KeptOnResume, NamesInput

REWARD_SOURCES = ("rule", "function", "model", "url")  # a [reward] has exactly one of these keys


class Reward(Section):
    """How a response is scored."""

    rule: Literal["math"] | None = Field(
        default=None, description="A built-in rule. See docs/reference/math-rule.md."
    )
    function: Annotated[Text | None, NamesInput("code")] = Field(
        default=None, description='A Python file and a function in it, such as `"reward.py:score"`.'
    )
    model: Annotated[Text | None, NamesInput("model")] = Field(
        default=None, description="A reward model, in the same forms as `model.path`."
    )
    url: Text | None = Field(
        default=None, description="The address of an HTTP service that scores responses."
    )
    timeout: Annotated[float, Field(gt=0, le=86400)] = Field(
        default=60,
        description=(
            "The seconds that one call of the function, or one request, may take. For `async` calls that "
            "overlap, it is the time until the next one ends."
        ),
    )
    retries: NonNegativeInt = Field(default=3, description="How often a failed request is sent again.")
    workers: PositiveInt = Field(
        default=1,
        description=(
            "The number of processes for the rule or the function, or of concurrent requests. In the "
            "built-in trainer, the rule gets the head's cores by default, up to 16."
        ),
    )
    on_error: Annotated[
        Literal["fail"] | Annotated[float, Field(ge=-1e30, le=1e30)], either('"fail" or a number')
    ] = Field(
        default="fail",
        description=(
            'The score of a response on which the function or the service fails. `"fail"` ends the run '
            "instead."
        ),
    )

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
_CLASS_DESCRIPTION = 'A Python file and a class in it, such as `"game.py:Game"`.'
_WITH_CLASS: Any = {"class": (Annotated[Text, NamesInput("code")], Field(description=_CLASS_DESCRIPTION))}


class Agent(create_model("Agent", __base__=Section, **_WITH_CLASS)):  # type: ignore[misc]
    """The environment with which the model interacts over several turns."""

    max_turns: PositiveInt = Field(
        default=8,
        description=(
            "The most turns that the model gets in an episode. The last turn's calls, or `respond`, still "
            "run."
        ),
    )
    max_tokens: Annotated[PositiveInt | None, KeptOnResume()] = Field(
        default=None,
        description=(
            "The longest episode, with its prompt, tools, turns and observations. It must fit the model's "
            "context. The default is that context, up to 32,768."
        ),
    )
    max_observation_tokens: Annotated[Annotated[int, Field(ge=8)] | None, KeptOnResume()] = Field(
        default=None,
        description=(
            "The longest result or reply. A longer one loses its middle, and is counted. The default is an "
            "eighth of `max_tokens`."
        ),
    )
    timeout: Annotated[float, Field(gt=0, le=86400)] = Field(
        default=60, description="The seconds that one call of a method may take."
    )
    retries: NonNegativeInt = Field(
        default=2, description="How often an episode starts again after a fault of its own environment."
    )
    workers: PositiveInt = Field(
        default=1,
        description=(
            "The number of processes. Raise it for tools that compute in Python. Tools that only wait "
            "overlap in one process."
        ),
    )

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
