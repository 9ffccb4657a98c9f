"""The job of `task = "sft"`: supervised fine-tuning on the built-in trainer."""

from typing import ClassVar, Literal

from pydantic import Field

from clusterctl.common.config.checkpoint import CHECKPOINT_DESCRIPTION, Checkpoint
from clusterctl.common.config.data import DATA_DESCRIPTION, SftData
from clusterctl.common.config.job import ENGINE_DESCRIPTION
from clusterctl.common.config.tasks import TASK_DESCRIPTION
from clusterctl.common.config.train_job import SupervisedJob


class ChatData(SftData):
    """Examples whose prompt column may also hold a whole chat, which ends with the assistant's message."""

    trains_several_replies: ClassVar[bool] = True


class SftCheckpoint(Checkpoint):
    """When checkpoints are saved, and which models are kept. The models are ranked by a loss."""

    score: Literal["eval/loss", "loss"] | None = Field(
        default=None, description="For SFT, the default is `eval/loss`, or `loss` with no `data.eval`."
    )
    order: Literal["max", "min"] = Field(
        default="min", description="For SFT, the lowest loss is the best by default."
    )


class BuiltinSftJob(SupervisedJob):
    """Supervised fine-tuning on the built-in trainer."""

    engine: Literal["builtin"] = Field(default="builtin", description=ENGINE_DESCRIPTION)
    task: Literal["sft"] = Field(description=TASK_DESCRIPTION)
    data: ChatData = Field(description=DATA_DESCRIPTION)
    checkpoint: SftCheckpoint = Field(default_factory=SftCheckpoint, description=CHECKPOINT_DESCRIPTION)
