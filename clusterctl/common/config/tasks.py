"""The built-in trainer's other tasks. Each is a `PpoJob` with only some of its roles."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from clusterctl.common.config.external import SftData
from clusterctl.common.config.placement import On
from clusterctl.common.config.ppo import (
    USUAL_EXAMPLE,
    Algorithm,
    Checkpoint,
    Data,
    Placement,
    PpoJob,
    Reward,
    Rollout,
    Train,
)

_KEPT_FOR_EVALUATION = {
    "train": ("precision", "seed", "timeout"),
    "placement": ("device", "engines", "tensor_parallel", "cpus", "timeout"),
}
_NOT_FOR_SFT = {
    "train": (Train, ("ppo_epochs", "critic_lr", "critic_warmup", "park_frozen")),
    "placement": (Placement, ("mode", "critics", "tensor_parallel")),
}


class EvalData(Data):
    train: list[str] = Field(default_factory=list)

    @field_validator("train", mode="before")
    @classmethod
    def _ignore(cls, _: Any) -> list[str]:
        return []


class EvalJob(PpoJob):
    """Samples and scores `data.eval`. It takes a training job's file, and ignores what only training uses."""

    task: Literal["eval"]  # type: ignore[assignment]
    data: EvalData
    reward: Reward | None = None

    @model_validator(mode="after")
    def _drop_training(self) -> Self:
        if not self.data.eval:
            raise ValueError("there is no data.eval to evaluate on; name a file, or a table of named sets")
        self.train = Train(**self.train.model_dump(include={*_KEPT_FOR_EVALUATION["train"]}))
        on = On(engines=self.placement.on.engines or self.placement.on.learners)
        kept = self.placement.model_dump(include={*_KEPT_FOR_EVALUATION["placement"]})
        self.placement = Placement(**kept, on=on)
        self.recovery.shrink = False
        self.algorithm, layout = Algorithm(), self.placement
        layout.learners = layout.engines and layout.engines * layout.tensor_parallel  # their GPUs, as slots
        return self


class ChatData(SftData):
    """Its prompt column may also hold a whole chat, which ends with the assistant's message."""


class SftCheckpoint(Checkpoint):
    score: Literal["eval/loss", "loss"] | None = None
    order: Literal["max", "min"] = "min"


class BuiltinSftJob(PpoJob):
    task: Literal["sft"]  # type: ignore[assignment]
    data: ChatData
    checkpoint: SftCheckpoint = Field(default_factory=SftCheckpoint)
    # These are no keys. They describe a policy alone, which takes one batch of examples a step.
    reward: SkipJsonSchema[None] = Field(None, exclude=True)
    agent: SkipJsonSchema[None] = Field(None, exclude=True)
    algorithm: SkipJsonSchema[Algorithm] = Field(
        default_factory=lambda: Algorithm(advantage="reinforce++", kl_coef=0), exclude=True
    )
    rollout: SkipJsonSchema[Rollout] = Field(default_factory=Rollout, exclude=True)

    @property
    def batch(self) -> int:
        return self.train.batch or 128

    @property
    def length(self) -> int:
        return self.data.max_tokens or USUAL_EXAMPLE

    @property
    def score(self) -> str:
        return self.checkpoint.score or ("eval/loss" if self.data.eval else "loss")

    @model_validator(mode="before")
    @classmethod
    def _refuse_rl(cls, document: Any) -> Any:
        unused = [
            f"[{table}]" for table in ("reward", "algorithm", "rollout", "agent") if document.get(table)
        ]
        for table, (defaults, keys) in _NOT_FOR_SFT.items():
            if isinstance(given := document.get(table), dict):
                unused += [f"{table}.{k}" for k in keys if k in given and given[k] != getattr(defaults(), k)]
        if unused:
            raise ValueError(f'task = "sft" samples and scores nothing, so it has no {unused[0]}; remove it')
        return document

    @model_validator(mode="after")
    def _one_batch_a_step(self) -> Self:
        self.rollout = Rollout(prompts=self.batch)
        return self


TASKS: dict[str, type[PpoJob]] = {"ppo": PpoJob, "sft": BuiltinSftJob, "eval": EvalJob}


def builtin_job(document: dict[str, Any]) -> PpoJob:
    """Read the job of a run of the built-in trainer."""
    return TASKS[document.get("task", "ppo")].model_validate(document)
