"""A job's [algorithm], [rollout] and [train]."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from clusterctl.common.config.base import InvalidKey, Section, Text
from clusterctl.common.config.keys import CountsSteps, KeptOnResume, NeedsRole, UsedByEval
from clusterctl.common.config.tasks import CRITIC, CRITIC_RATES, PPO_RATES, SAMPLER
from clusterctl.common.config.vllm_options import VllmOptions

Share = Annotated[float, Field(ge=0, le=1)]

# GSPO's default clip ranges are small, since a whole response's ratio moves far less than a token's.
GSPO_CLIP = 3e-4
GSPO_CLIP_HIGH = 4e-4
USUAL_RESPONSE = 512  # tokens, of a model that does not think first
USUAL_ZERO_STAGE = 2  # of OpenRLHF, and of a learner that has no peer to send to


class Algorithm(Section):
    """How rewards become advantages, and advantages a loss."""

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
    old_logprobs: Literal["learners", "sampler"] = "learners"  # against which the ratio is clipped
    mismatch_cap: Annotated[float, Field(ge=1)] = 2.0
    max_mismatch: PositiveFloat = 0.25
    overlong_tokens: NonNegativeInt = 0  # the penalty grows over the last so many of rollout.max_new_tokens
    overlong_penalty: PositiveFloat = 1.0

    @property
    def kl_place(self) -> str:
        """Where the KL penalty goes: `kl_in`, or else the usual place for the advantage."""
        if self.kl_in:
            return self.kl_in
        return "loss" if self.advantage in ("grpo", "dr_grpo") else "reward"

    @property
    def kl_kind(self) -> str:
        """The KL estimator: `kl_estimator`, or else the usual one for the penalty's place."""
        if self.kl_estimator:
            return self.kl_estimator
        return "k3" if self.kl_place == "loss" else "k1"

    @model_validator(mode="before")
    @classmethod
    def _default_clips(cls, keys: object) -> object:
        if isinstance(keys, dict) and keys.get("loss") == "gspo" and "clip" not in keys:
            return {"clip": GSPO_CLIP, "clip_high": GSPO_CLIP_HIGH} | keys
        return keys

    @model_validator(mode="after")
    def _check_overlong(self) -> Self:
        if self.overlong_penalty != 1 and not self.overlong_tokens:
            raise InvalidKey(
                f"algorithm.overlong_penalty is {self.overlong_penalty:g}, but algorithm.overlong_tokens "
                "is 0, so no response would get it; set over how many of the last tokens it grows",
                key="algorithm.overlong_penalty",
            )
        return self

    @model_validator(mode="after")
    def _check_kl(self) -> Self:
        if self.kl_place == "loss" and self.kl_kind == "k1":
            raise InvalidKey(
                'algorithm.kl_estimator is "k1" with the KL as a loss, where its gradient averages to zero; '
                'use "k2" or "k3", or set algorithm.kl_in = "reward"',
                key="algorithm.kl_estimator",
            )
        return self


class Rollout(Section):
    """How responses are sampled."""

    backend: Literal["auto", "vllm", "transformers"] = "auto"
    prompts: Annotated[PositiveInt, CountsSteps()] = 64
    samples: PositiveInt = 1
    max_new_tokens: Annotated[PositiveInt | None, KeptOnResume()] = None  # None: by the model
    temperature: PositiveFloat = 1.0
    eval_temperature: NonNegativeFloat = 0.0
    eval_samples: PositiveInt = 1  # the K of pass@K
    stop: list[Text] = Field(default_factory=list)  # a response ends with the first of these
    lag: NonNegativeInt = 0  # how many updates a response may be behind
    refill: bool = False  # replace groups whose rewards are all equal
    refill_rounds: PositiveInt = 10  # a step looks at no more than so many times `prompts` groups
    balance: bool = True  # faster samplers get more prompts
    warn_cut_off: Share = 0.5
    max_sequences: PositiveInt = 64  # that the transformers back end decodes at once
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None  # None: what is free
    enforce_eager: bool = False
    vllm: VllmOptions = Field(default_factory=dict)
    weight_transfer: Literal["auto", "patches", "whole", "plain"] = "auto"

    @property
    def sequences(self) -> int:
        """The number of responses in one step."""
        return self.prompts * self.samples

    @property
    def longest_response(self) -> int:
        """The most tokens of a response: `max_new_tokens`, or a usual length while that is not filled in."""
        return self.max_new_tokens or USUAL_RESPONSE

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.vllm and self.backend == "transformers":
            raise InvalidKey(
                'rollout.vllm has options, but rollout.backend is "transformers"; remove one of them',
                key="rollout.vllm",
            )
        return self


class Train(Section):
    """How long a job trains, its optimizer, and how its models use memory."""

    steps: Annotated[PositiveInt | None, CountsSteps()] = None
    epochs: Annotated[PositiveInt | None, CountsSteps()] = None
    eval_every: NonNegativeInt = 0
    batch: Annotated[PositiveInt | None, CountsSteps()] = None
    ppo_epochs: Annotated[PositiveInt, NeedsRole(SAMPLER)] = 1
    micro_batch: PositiveInt | None = None
    micro_tokens: PositiveInt | None = None
    lr: Annotated[PositiveFloat, KeptOnResume()] = PPO_RATES.full  # a job puts in the rates of its task
    critic_lr: Annotated[PositiveFloat, KeptOnResume(), NeedsRole(CRITIC)] = CRITIC_RATES.full
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    critic_warmup: Annotated[NonNegativeInt, NeedsRole(CRITIC)] = 0
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    zero_stage: Annotated[int, Field(ge=0, le=3)] | None = None  # None: the first of `zero_stages` that fits
    precision: Annotated[Literal["auto", "bf16", "fp32"], UsedByEval()] = "auto"
    offload: bool = False
    gradient_checkpointing: bool | None = None  # None, here and in the next three: where memory needs it
    offload_activations: bool | None = None
    tile_mlp: bool | None = None
    park_frozen: Annotated[bool | None, NeedsRole(SAMPLER)] = None
    lora_rank: NonNegativeInt = 0
    lora_alpha: PositiveFloat | None = None
    lora_targets: Annotated[list[Text], Field(min_length=1)] | None = None
    seed: Annotated[NonNegativeInt, UsedByEval()] = 0
    timeout: Annotated[PositiveFloat, UsedByEval()] = 7200
    _lora_on_experts: bool = False  # not a key: it is set from the checkpoint that a run resumes
    _zero_stage_is_chosen: bool = False  # not a key: the user left it out, so the run may raise it

    def zero_stages(self, ranks: int, fp32: bool) -> list[int]:
        """The ZeRO stages worth choosing. Each sends more than the one before, and takes less memory."""
        if ranks == 1:
            return [USUAL_ZERO_STAGE]

        # In bf16, stage 0 would round the summed gradient. Stage 1 does not, and gathers only 2-byte weights.
        first = 0 if fp32 and not self.offload else 1
        if self.lora_rank:  # an adapter's state is so small that stage 2 would save nothing
            return [first, 3]
        return list(range(first, 4))

    def stage_at_work(self, stage: int, ranks: int, fp32: bool) -> int:
        """Returns the ZeRO stage that a model really runs at: `stage`, or a cheaper one that equals it."""
        if stage == 2 and self.lora_rank and ranks > 1:
            return 1  # an adapter's whole gradient takes no room to speak of, so it is sent only once
        if ranks == 1 and fp32 and stage < 3 and not self.offload:
            return 0  # on one rank in fp32, stages 1 and 2 have nothing to split, and would only copy
        return stage

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for one, other in (("steps", "epochs"), ("micro_batch", "micro_tokens")):
            if getattr(self, one) and getattr(self, other):
                raise InvalidKey(
                    f"train.{one} is {getattr(self, one)} and train.{other} is {getattr(self, other)}, "
                    "but they are two ways to say one thing; remove one",
                    key=f"train.{one}",
                )
        if self.offload and self.zero_stage == 0:
            raise InvalidKey(
                "train.offload needs ZeRO, but train.zero_stage is 0; set it to 1, 2 or 3",
                key="train.offload",
            )
        if self.offload_activations and self.gradient_checkpointing is False:
            raise InvalidKey(
                "train.offload_activations keeps the checkpoints of activations in host memory, but "
                "train.gradient_checkpointing is false; remove one",
                key="train.offload_activations",
            )
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            raise InvalidKey(
                "train.lora_alpha and train.lora_targets need LoRA, but train.lora_rank is 0; set a rank",
                key="train.lora_alpha",
            )
        return self
