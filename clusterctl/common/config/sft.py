"""The job of `task = "sft"`: supervised fine-tuning on the built-in trainer."""

from typing import ClassVar, Literal

from pydantic import Field

from clusterctl.common.config.checkpoint import Checkpoint
from clusterctl.common.config.data import SftData
from clusterctl.common.config.train_job import SupervisedJob


class ChatData(SftData):
    """Examples whose prompt column may also hold a whole chat, which ends with the assistant's message."""

    trains_several_replies: ClassVar[bool] = True


class SftCheckpoint(Checkpoint):
    """When checkpoints are saved, and which models are kept. The models are ranked by a loss."""

    score: Literal["eval/loss", "loss"] | None = None
    order: Literal["max", "min"] = "min"


class BuiltinSftJob(SupervisedJob):
    """Supervised fine-tuning on the built-in trainer."""

    engine: Literal["builtin"] = "builtin"
    task: Literal["sft"]
    data: ChatData
    checkpoint: SftCheckpoint = Field(default_factory=SftCheckpoint)
