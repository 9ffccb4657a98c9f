"""The job of `task = "eval"`, which the verb `eval` makes of a training job's file."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from clusterctl.common.config import keys
from clusterctl.common.config.data import DATA_DESCRIPTION, Data
from clusterctl.common.config.job import ENGINE_DESCRIPTION
from clusterctl.common.config.placement import On, Placement
from clusterctl.common.config.reward import Reward
from clusterctl.common.config.tasks import TASK_DESCRIPTION
from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.config.training import Algorithm, Train


class EvalData(Data):
    """The held-out data of an evaluation. Its training sources are ignored."""

    drops_last_reply: ClassVar[bool] = True

    train: Annotated[list[str], keys.NamesInput("data")] = Field(
        default_factory=list, description="An evaluation ignores the training rows."
    )

    @field_validator("train", mode="before")
    @classmethod
    def _ignore(cls, _: Any) -> list[str]:
        return []


class EvalJob(SamplingJob):
    """Samples and scores `data.eval`. It takes a training job's file, and ignores what only training uses."""

    engine: Literal["builtin"] = Field(default="builtin", description=ENGINE_DESCRIPTION)
    task: Literal["eval"] = Field(description=TASK_DESCRIPTION)
    data: EvalData = Field(description=DATA_DESCRIPTION)
    reward: Reward | None = Field(default=None, description="An evaluation without this table only samples.")

    @model_validator(mode="after")
    def _drop_training(self) -> Self:
        if not self.data.eval:
            raise ValueError("there is no data.eval to evaluate on; name a file, or a table of named sets")

        self.train = Train(**_used_by_eval(self.train))
        on = On(engines=self.placement.on.engines or self.placement.on.learners)
        self.placement = Placement(**_used_by_eval(self.placement), on=on)
        self.recovery.shrink = False
        self.algorithm = Algorithm()

        # No learner starts. In shared mode, their number is that of the GPUs on which the engines run.
        engines = self.placement.engines
        self.placement.learners = engines * self.placement.tensor_parallel if engines else None
        return self


def _used_by_eval(table: BaseModel) -> dict[str, Any]:
    """Returns the values of the table's keys that an evaluation keeps."""
    kept = keys.marked(type(table), keys.UsedByEval)
    return table.model_dump(include=set(kept))
