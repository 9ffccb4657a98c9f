"""Jobs for OpenRLHF and verl. They take the built-in trainer's keys.

docs/reference/job.md says which.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from clusterctl.common.config.base import InvalidKey
from clusterctl.common.config.data import DATA_DESCRIPTION, SftData
from clusterctl.common.config.job import ENGINE_DESCRIPTION
from clusterctl.common.config.keys import flatten
from clusterctl.common.config.reward import Reward
from clusterctl.common.config.tasks import TASK_DESCRIPTION
from clusterctl.common.config.train_job import USUAL_EXAMPLE, USUAL_PROMPT, SamplingJob, SupervisedJob
from clusterctl.common.config.training import USUAL_ZERO_STAGE


def _as_options(table: dict[str, Any]) -> dict[str, Any]:
    """Returns [extra] as the trainer's options by dotted name, and checks each name and value."""
    options = {key.removeprefix("--"): value for key, value in flatten(table)}
    for key, value in options.items():
        if not key or any(character.isspace() or character == "=" for character in key):
            raise ValueError(f"{key!r} is not an option's name; write it like ds.zero_stage = 3")

        items = value if isinstance(value, list) else [value]
        for item in items:
            if not isinstance(item, str | int | float) or "\0" in str(item):
                raise InvalidKey(
                    f"extra.{key} must be text, a number, true, false, or a list of those", key=f"extra.{key}"
                )
    return options


_EXTRA_DESCRIPTION = (
    "Options of OpenRLHF or verl, under their own names, which are passed through. See "
    "docs/guides/use-other-engines.md."
)
Extra = Annotated[dict[str, Any], AfterValidator(_as_options)]


class ExternalPpoJob(SamplingJob):
    """Reinforcement learning on OpenRLHF or verl."""

    engine: Literal["openrlhf", "verl"] = Field(description=ENGINE_DESCRIPTION)
    task: Literal["ppo"] = Field(default="ppo", description=TASK_DESCRIPTION)
    reward: Reward | None = Field(
        default=None,
        description=(
            "Without this table, OpenRLHF and verl read the data as it is, and call their own reward."
        ),
    )
    agent: SkipJsonSchema[None] = Field(None, exclude=True)
    extra: Extra = Field(default_factory=dict, description=_EXTRA_DESCRIPTION)

    @model_validator(mode="before")
    @classmethod
    def _refuse_agent(cls, document: Any) -> Any:
        if isinstance(document, dict) and document.get("agent") is not None:
            raise ValueError(
                f'[agent] is only for the built-in trainer, and engine is "{document.get("engine")}"; '
                'set engine = "builtin", or remove it'
            )
        return document

    def _fill_in_defaults(self) -> None:
        super()._fill_in_defaults()
        self.fill_in("data", max_prompt_tokens=USUAL_PROMPT)
        self.fill_in("train", zero_stage=USUAL_ZERO_STAGE)
        self.fill_in("rollout", max_new_tokens=self.rollout.longest_response)


class SftJob(SupervisedJob):
    """Supervised fine-tuning on OpenRLHF."""

    engine: Literal["openrlhf"] = Field(description=ENGINE_DESCRIPTION)
    task: Literal["sft"] = Field(description=TASK_DESCRIPTION)
    data: SftData = Field(description=DATA_DESCRIPTION)
    extra: Extra = Field(default_factory=dict, description=_EXTRA_DESCRIPTION)

    def _fill_in_defaults(self) -> None:
        super()._fill_in_defaults()
        self.fill_in("train", zero_stage=USUAL_ZERO_STAGE)
        self.fill_in("data", max_tokens=USUAL_EXAMPLE)

    def _check_tables(self) -> None:
        """Checks nothing: the translation to OpenRLHF's flags refuses the keys that it cannot honour."""


ExternalJob = ExternalPpoJob | SftJob
