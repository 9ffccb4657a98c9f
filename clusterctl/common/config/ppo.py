"""A job for the built-in trainer. docs/reference/trainer.md explains every key."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from clusterctl.common.config.base import Section, either
from clusterctl.common.config.data import Data, Model
from clusterctl.common.config.job import Job
from clusterctl.common.config.placement import Placement
from clusterctl.common.config.reward import Agent, Reward
from clusterctl.common.config.training import USUAL_ZERO_STAGE, Algorithm, Rollout, Train

Score = Literal["eval/reward", "eval/length", "reward/mean", "response/length", "kl", "entropy"]
SetScore = Annotated[str, StringConstraints(pattern=r"^eval/[^/]+/reward$")]  # of a named set

GROUPED = ("grpo", "dr_grpo", "rloo")  # these compare the responses to one prompt with each other
GROUP_SIZE = 8  # their default `rollout.samples`
DEFAULT_STEPS = 100
USUAL_CHECKPOINT_STEPS = 20
# The lengths that the planner assumes where the model will decide them. OpenRLHF and verl are given them.
USUAL_PROMPT = 512
USUAL_EXAMPLE = 2048
USUAL_EPISODE = 4096
MICRO_TOKENS = {"cuda": 8192, "cpu": 2048}


class Checkpoint(Section):
    every: Annotated[NonNegativeInt | Literal["auto"], either('a number of steps, 0 or "auto"')] = "auto"
    keep: NonNegativeInt = 0  # a job with data.eval puts in 1
    copies: PositiveInt = 2  # on so many nodes, the head included, where no storage is shared
    score: Annotated[
        Score | SetScore | None, either(f"one of {', '.join(get_args(Score))} and eval/NAME/reward")
    ] = None
    order: Literal["max", "min"] = "max"

    @property
    def steps(self) -> int:
        """The steps between regular checkpoints. With "auto" the built-in trainer also goes by the clock."""
        return USUAL_CHECKPOINT_STEPS if self.every == "auto" else self.every


def _reward_is_optional(schema: dict[str, Any]) -> None:
    schema["required"] = [key for key in schema["required"] if key != "reward"]


class PpoJob(Job):
    model_config = ConfigDict(json_schema_extra=_reward_is_optional)

    engine: Literal["builtin"] = "builtin"
    task: Literal["ppo"] = "ppo"
    model: Model
    data: Data
    reward: Reward | None  # only an agent or an evaluation may do without
    agent: Agent | None = None
    algorithm: Algorithm = Field(default_factory=Algorithm)
    rollout: Rollout = Field(default_factory=Rollout)
    train: Train = Field(default_factory=Train)
    placement: Placement = Field(default_factory=Placement)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    _planned_length: int | None = None  # not a key: what `plan` expects of the model's own limits

    @property
    def batch(self) -> int:
        """The number of sequences in one optimizer step."""
        return self.train.batch or self.rollout.sequences

    @property
    def length(self) -> int:
        """The length of the longest sequence, in tokens."""
        if self._planned_length:
            return self._planned_length
        if self.agent:
            return self.agent.max_tokens or USUAL_EPISODE
        return (self.data.max_prompt_tokens or USUAL_PROMPT) + self.rollout.longest_response

    @property
    def most_sampled(self) -> int:
        """How many tokens may be sampled for one sequence."""
        return min(self.rollout.longest_response * (self.agent.max_turns if self.agent else 1), self.length)

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def in_fp32(self) -> bool:
        """Whether it surely trains in fp32. With "auto", GPUs that lack bf16 do too."""
        precision = self.train.precision
        return precision == "fp32" or (precision == "auto" and self.placement.device == "cpu")

    @property
    def zero_stages(self) -> list[int]:
        """The ZeRO stages to choose from, for a placement that is filled in."""
        ranks = max(self.placement.learners or 1, self.placement.critics)
        stages = self.train.zero_stages(ranks, self.in_fp32)
        return [stage for stage in stages if stage < 3 or not self.model.quantization]

    def at_zero_stage(self, stage: int) -> Self:
        return self.model_copy(update={"train": self.train.model_copy(update={"zero_stage": stage})})

    @property
    def score(self) -> str:
        """The metric that ranks checkpoints."""
        return self.checkpoint.score or ("eval/reward" if self.data.eval else "reward/mean")

    @model_validator(mode="before")
    @classmethod
    def _default_reward(cls, document: Any) -> Any:
        return {"reward": None} | document if isinstance(document, dict) and "agent" in document else document

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        self.fill_in("train", **self.train.default_rates(self.task))
        if self.algorithm.advantage in GROUPED:
            self.fill_in("rollout", samples=GROUP_SIZE)
        if self.engine == "builtin" and self.task != "eval" and self.data.eval and self.checkpoint.every:
            self.fill_in("checkpoint", keep=1)  # or a run that collapses would leave only the collapsed model
        if self.engine != "builtin":
            self.fill_in("data", max_prompt_tokens=USUAL_PROMPT)
            self.fill_in("train", zero_stage=USUAL_ZERO_STAGE)
            self.fill_in("rollout", max_new_tokens=self.rollout.longest_response)
        return self

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if not self.model.quantization or self.engine != "builtin" or self.task == "eval":
            return self
        given = f'model.quantization is "{self.model.quantization}"'
        if not self.train.lora_rank:
            raise ValueError(
                f"{given}, but weights of 4 bits cannot be trained, and train.lora_rank is 0; "
                "set a rank, such as 16"
            )
        if self.train.zero_stage == 3:
            raise ValueError(
                f"{given}, but train.zero_stage = 3 cannot split weights of 4 bits; set it to 0, 1 or 2"
            )
        return self

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.agent and self.algorithm.overlong_tokens:
            raise ValueError(
                f"algorithm.overlong_tokens is {self.algorithm.overlong_tokens}, but it measures a single "
                "response, and [agent] has several; remove it, and subtract a cost in get_reward"
            )
        advantage = self.algorithm.advantage
        if advantage in GROUPED and self.rollout.samples < 2:
            raise ValueError(
                f'algorithm.advantage = "{advantage}" compares the responses to one prompt, but '
                f"rollout.samples is {self.rollout.samples}; set it to 2 or more"
            )
        if self.rollout.max_new_tokens and self.algorithm.overlong_tokens > self.rollout.max_new_tokens:
            raise ValueError(
                f"algorithm.overlong_tokens is {self.algorithm.overlong_tokens}, above "
                f"rollout.max_new_tokens = {self.rollout.max_new_tokens}; lower it"
            )
        if self.rollout.refill and self.rollout.samples < 2:
            raise ValueError(
                "rollout.refill compares the responses to one prompt, but rollout.samples is 1; "
                "set it to 2 or more"
            )
        for key, value in (
            ("placement.critics", self.placement.critics),
            ("train.critic_warmup", self.train.critic_warmup),
        ):
            if value and not self.has_critic:
                raise ValueError(
                    f'{key} is {value}, but algorithm.advantage = "{advantage}" has no critic; '
                    'remove it, or use "gae"'
                )
        if self.data.eval is None and self.score.startswith("eval/"):
            raise ValueError(
                f'checkpoint.score is "{self.score}", but there is no data.eval; '
                'add one, or use "reward/mean"'
            )
        sets = self.data.eval if isinstance(self.data.eval, dict) else {}
        if self.score.count("/") == 2 and self.score.split("/")[1] not in sets:
            raise ValueError(
                f'checkpoint.score is "{self.score}", but data.eval has no set of that name; '
                'name one of its sets, or use "eval/reward"'
            )
        if self.rollout.eval_samples > 1 and not self.rollout.eval_temperature:
            raise ValueError(
                f"rollout.eval_samples is {self.rollout.eval_samples}, but at rollout.eval_temperature = 0 "
                "all samples are the same; set that above 0, such as 0.6"
            )
        if self.data.eval is None and self.train.eval_every:
            raise ValueError(
                f"train.eval_every is {self.train.eval_every}, but there is no data.eval; "
                "add one, or remove this key"
            )
        if self.checkpoint.keep and not self.checkpoint.every:
            raise ValueError(
                f"checkpoint.keep is {self.checkpoint.keep}, but checkpoint.every = 0 saves none; set both"
            )
        if self.train.park_frozen and self.placement.mode == "split":
            raise ValueError(
                'train.park_frozen makes room for an engine, but with placement.mode = "split" engines have '
                "GPUs of their own; remove it"
            )
        if self.placement.tensor_parallel > 1 and self.rollout.backend == "transformers":
            raise ValueError(
                f"placement.tensor_parallel is {self.placement.tensor_parallel}, but only vLLM can split a "
                'model; set it to 1, or rollout.backend to "vllm"'
            )
        return self
