"""The job of `task = "ppo"`: reinforcement learning with PPO, GRPO or one of their relatives."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from clusterctl.common.config.job import ENGINE_DESCRIPTION
from clusterctl.common.config.tasks import TASK_DESCRIPTION
from clusterctl.common.config.train_job import SamplingJob


def _reward_is_optional(schema: dict[str, Any]) -> None:
    """Removes `reward` from the required keys of a JSON schema, since an [agent] can take its place."""
    schema["required"] = [key for key in schema["required"] if key != "reward"]


class PpoJob(SamplingJob):
    """Reinforcement learning on the built-in trainer."""

    model_config = ConfigDict(json_schema_extra=_reward_is_optional)

    engine: Literal["builtin"] = Field(default="builtin", description=ENGINE_DESCRIPTION)
    task: Literal["ppo"] = Field(default="ppo", description=TASK_DESCRIPTION)
