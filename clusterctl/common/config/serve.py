"""The job that `serve` makes. Nobody writes it as a file."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from clusterctl.common.config.base import Text
from clusterctl.common.config.data import Model
from clusterctl.common.config.job import Job


class ServeJob(Job):
    """A job that serves a model through vLLM's OpenAI-compatible API."""

    engine: Literal["serve"]
    model: Model
    served_as: Text  # the model's name in requests
    key_hash: Text  # SHA-256; the key itself is stored nowhere
    gone_after: PositiveFloat  # seconds without a sign of the laptop, after which the run ends
    options: list[Text] = Field(default_factory=list)  # vLLM's
    gpus: NonNegativeInt | None = None  # the planner fills in `gpus` and `cpus`
    cpus: PositiveInt | None = None
