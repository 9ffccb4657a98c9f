"""A job for the built-in trainer. docs/trainer.md explains every key."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    create_model,
    model_validator,
)

from clusterctl.config.base import Name, Section, Text, either
from clusterctl.config.job import Job

Share = Annotated[float, Field(ge=0, le=1)]
Score = Literal["eval/reward", "eval/length", "reward/mean", "response/length", "kl", "entropy"]
SetScore = Annotated[str, StringConstraints(pattern=r"^eval/[^/]+/reward$")]  # of a named set

GROUPED = ("grpo", "dr_grpo", "rloo")  # these compare the responses to one prompt with each other
GSPO_CLIP, GSPO_CLIP_HIGH = 3e-4, 4e-4  # a whole response's ratio moves far less than a token's
DEFAULT_STEPS = 100
MICRO_TOKENS = {"cuda": 8192, "cpu": 2048}
# These are arguments of transformers' apply_chat_template, or are set by it.
_CHAT_ARGUMENTS = {
    "messages",
    "conversation",
    "tokenize",
    "add_generation_prompt",
    "chat_template",
    "documents",
}


class Model(Section):
    path: Text


class Data(Section):
    train: Annotated[Text | Annotated[list[Text], Field(min_length=1)], either("text, or a list of texts")]
    eval: Annotated[
        Text | Annotated[dict[Name, Text], Field(min_length=1)] | None,
        either('text, or a table of named sets such as { gsm8k = "test.jsonl" }'),
    ] = None
    subset: Text | None = None  # this and the splits are for hub data sets
    train_split: Text = "train"
    eval_split: Text = "test"
    prompt: Text = "prompt"
    answer: Text = "answer"
    template: Text | None = None
    system: Text | None = None
    chat_options: dict[str, JsonValue] = Field(default_factory=dict)
    max_prompt_tokens: PositiveInt = 512
    overlong: Literal["skip", "error"] = "skip"
    max_eval_prompts: PositiveInt | None = None

    @property
    def sources(self) -> list[str]:
        """The training sources."""
        return [self.train] if isinstance(self.train, str) else self.train

    @property
    def eval_sets(self) -> dict[str, str]:
        """The held-out sources by name. A single one is named `eval`."""
        return {"eval": self.eval} if isinstance(self.eval, str) else self.eval or {}

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if taken := _CHAT_ARGUMENTS & self.chat_options.keys():
            raise ValueError(f"data.chat_options.{min(taken)} is not an option of a template; remove it")
        if self.template not in (None, "chat") and not re.search(r"\{[^\W\d][\w. -]*\}", str(self.template)):
            raise ValueError(
                f'data.template is {self.template!r}, but must be "chat" or hold {{prompt}} or a column; '
                "put {prompt} where the prompt goes"
            )
        return self


class Reward(Section):
    rule: Literal["math"] | None = None
    function: Text | None = None
    model: Text | None = None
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
        given = [key for key in ("rule", "function", "model", "url") if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError(
                f"reward has {' and '.join(given) or 'no source'}; "
                "give exactly one of rule, function, model and url"
            )
        if self.model and self.fallback is not None:
            raise ValueError("reward.on_error is for a function or a url, not for a reward model; remove it")
        if self.function is not None:
            file, _, name = self.function.rpartition(":")
            if not file.endswith(".py") or not name.isidentifier():
                raise ValueError(
                    f"reward.function is {self.function!r}, but must name a file and a function in it; "
                    'write it like "reward.py:score"'
                )
        if self.url is not None and not self.url.startswith(("http://", "https://")):
            raise ValueError(
                'reward.url must begin with http:// or https://, like "http://scorer:5000/score"'
            )
        return self


_WITH_CLASS: Any = {"class": (Text, ...)}  # a keyword, which cannot be written as a field


class Agent(create_model("Agent", __base__=Section, **_WITH_CLASS)):  # type: ignore[misc]
    max_turns: PositiveInt = 8
    max_tokens: PositiveInt = 4096  # of a whole episode, with its prompt
    max_observation_tokens: Annotated[int, Field(ge=8)] = 512
    timeout: Annotated[float, Field(gt=0, le=86400)] = 60
    retries: NonNegativeInt = 2  # new starts of an episode whose environment breaks
    workers: PositiveInt = 1

    @property
    def source(self) -> str:
        return getattr(self, "class")

    @model_validator(mode="after")
    def _check_class(self) -> Self:
        file, _, name = self.source.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            raise ValueError(
                f"agent.class is {self.source!r}, but must name a file and a class in it; "
                'write it like "game.py:Game"'
            )
        return self


class Algorithm(Section):
    advantage: Literal["gae", "grpo", "dr_grpo", "rloo", "reinforce++"] = "gae"
    kl_coef: NonNegativeFloat = 0.01
    kl_in: Literal["reward", "loss"] | None = None
    kl_estimator: Literal["k1", "k2", "k3"] | None = None
    gamma: Share = 1.0
    lam: Share = 1.0
    loss: Literal["ppo", "gspo", "cispo"] = "ppo"
    clip: PositiveFloat = 0.2
    clip_high: PositiveFloat | None = None  # the upper clip range, where it differs from `clip`
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    value_clip: PositiveFloat = 0.5
    entropy_coef: NonNegativeFloat = 0.0
    mismatch_cap: Annotated[float, Field(ge=1)] = 2.0
    max_mismatch: PositiveFloat = 0.25
    overlong_tokens: NonNegativeInt = 0  # the penalty grows over the last so many of rollout.max_new_tokens
    overlong_penalty: PositiveFloat = 1.0

    @property
    def kl_place(self) -> str:
        return self.kl_in or ("loss" if self.advantage in ("grpo", "dr_grpo") else "reward")

    @property
    def kl_kind(self) -> str:
        return self.kl_estimator or ("k3" if self.kl_place == "loss" else "k1")

    @model_validator(mode="before")
    @classmethod
    def _default_clips(cls, keys: object) -> object:
        if isinstance(keys, dict) and keys.get("loss") == "gspo" and "clip" not in keys:
            return {"clip": GSPO_CLIP, "clip_high": GSPO_CLIP_HIGH} | keys
        return keys

    @model_validator(mode="after")
    def _check_overlong(self) -> Self:
        if self.overlong_penalty != 1 and not self.overlong_tokens:
            raise ValueError(
                f"algorithm.overlong_penalty is {self.overlong_penalty:g}, but algorithm.overlong_tokens "
                "is 0, so no response would get it; set over how many of the last tokens it grows"
            )
        return self

    @model_validator(mode="after")
    def _check_kl(self) -> Self:
        if self.kl_place == "loss" and self.kl_kind == "k1":
            raise ValueError(
                'algorithm.kl_estimator is "k1" with the KL as a loss, where its gradient averages to zero; '
                'use "k2" or "k3", or set algorithm.kl_in = "reward"'
            )
        return self


class Rollout(Section):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    prompts: PositiveInt = 64
    samples: PositiveInt = 1
    max_new_tokens: PositiveInt = 512
    temperature: PositiveFloat = 1.0
    eval_temperature: NonNegativeFloat = 0.0
    eval_samples: PositiveInt = 1  # the K of pass@K
    stop: list[Text] = Field(default_factory=list)  # a response ends with the first of these
    lag: NonNegativeInt = 0  # how many updates a response may be behind
    refill: bool = False  # replace groups whose rewards are all equal
    refill_rounds: PositiveInt = 10  # a step looks at no more than so many times `prompts` groups
    warn_cut_off: Share = 0.5
    max_sequences: PositiveInt = 64  # that the transformers back end decodes at once
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None  # None: what is free
    enforce_eager: bool = False
    weight_transfer: Literal["auto", "plain"] = "auto"

    @property
    def sequences(self) -> int:
        return self.prompts * self.samples


class Train(Section):
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    eval_every: NonNegativeInt = 0
    batch: PositiveInt | None = None
    ppo_epochs: PositiveInt = 1
    micro_batch: PositiveInt | None = None
    micro_tokens: PositiveInt | None = None
    lr: PositiveFloat = 1e-6
    critic_lr: PositiveFloat = 1e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    critic_warmup: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    offload: bool = False
    gradient_checkpointing: bool | None = None
    lora_rank: NonNegativeInt = 0
    lora_alpha: PositiveFloat | None = None
    lora_targets: Annotated[list[Text], Field(min_length=1)] | None = None
    seed: NonNegativeInt = 0
    timeout: PositiveFloat = 7200
    _lora_on_experts: bool = False  # not a key: it is set from the checkpoint that a run resumes

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for one, other in (("steps", "epochs"), ("micro_batch", "micro_tokens")):
            if getattr(self, one) and getattr(self, other):
                raise ValueError(
                    f"train.{one} is {getattr(self, one)} and train.{other} is {getattr(self, other)}, "
                    "but they are two ways to say one thing; remove one"
                )
        if self.offload and self.zero_stage == 0:
            raise ValueError("train.offload needs ZeRO, but train.zero_stage is 0; set it to 1, 2 or 3")
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            raise ValueError(
                "train.lora_alpha and train.lora_targets need LoRA, but train.lora_rank is 0; set a rank"
            )
        return self


class Placement(Section):
    """The planner fills in whatever is None."""

    mode: Literal["shared", "split"] = "shared"
    device: Literal["cuda", "cpu"] | None = None
    learners: PositiveInt | None = None
    critics: NonNegativeInt = 0
    engines: PositiveInt | None = None
    tensor_parallel: PositiveInt = 1
    cpus: PositiveInt | None = None  # for each GPU, or for each process where there is no GPU
    timeout: PositiveFloat = 600

    def bundles(self) -> list[dict[str, float]]:
        """Return Ray's bundles: for the engines, for learners that share none of those, for the critics."""
        assert self.learners and self.engines and self.cpus, "the planner has not filled these in"
        shared = self.engines * self.tensor_parallel if self.mode == "shared" else 0
        widths = [self.tensor_parallel] * self.engines + [1] * (self.learners - shared + self.critics)
        if self.device == "cpu":
            return [{"CPU": self.cpus} for _ in widths]
        return [{"CPU": self.cpus * width, "GPU": width} for width in widths]


class Checkpoint(Section):
    every: NonNegativeInt = 20
    keep: NonNegativeInt = 0
    score: Annotated[
        Score | SetScore | None, either(f"one of {', '.join(get_args(Score))} and eval/NAME/reward")
    ] = None
    order: Literal["max", "min"] = "max"


def _reward_is_optional(schema: dict[str, Any]) -> None:
    schema["required"] = [key for key in schema["required"] if key != "reward"]


class PpoJob(Job):
    model_config = ConfigDict(json_schema_extra=_reward_is_optional)

    engine: Literal["builtin"] = "builtin"
    task: Literal["ppo"] = "ppo"
    model: Model
    data: Data
    reward: Reward | None  # only an agent may do without
    agent: Agent | None = None
    algorithm: Algorithm = Field(default_factory=Algorithm)
    rollout: Rollout = Field(default_factory=Rollout)
    train: Train = Field(default_factory=Train)
    placement: Placement = Field(default_factory=Placement)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)

    @property
    def batch(self) -> int:
        """The number of sequences in one optimizer step."""
        return self.train.batch or self.rollout.sequences

    @property
    def length(self) -> int:
        """The length of the longest sequence, in tokens."""
        if self.agent:
            return self.agent.max_tokens
        return self.data.max_prompt_tokens + self.rollout.max_new_tokens

    @property
    def most_sampled(self) -> int:
        """How many tokens may be sampled for one sequence."""
        return min(self.rollout.max_new_tokens * (self.agent.max_turns if self.agent else 1), self.length)

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def score(self) -> str:
        """The metric that ranks checkpoints."""
        return self.checkpoint.score or ("eval/reward" if self.data.eval else "reward/mean")

    @model_validator(mode="before")
    @classmethod
    def _default_reward(cls, document: Any) -> Any:
        return {"reward": None} | document if isinstance(document, dict) and "agent" in document else document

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
        if self.algorithm.overlong_tokens > self.rollout.max_new_tokens:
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
        if self.placement.tensor_parallel > 1 and self.rollout.backend == "transformers":
            raise ValueError(
                f"placement.tensor_parallel is {self.placement.tensor_parallel}, but only vLLM can split a "
                'model; set it to 1, or rollout.backend to "vllm"'
            )
        return self
