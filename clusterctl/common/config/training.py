"""A job's [algorithm], [rollout] and [train]."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from clusterctl.common.config.base import Section, Text
from clusterctl.common.config.vllm_options import VllmOptions

Share = Annotated[float, Field(ge=0, le=1)]

GSPO_CLIP, GSPO_CLIP_HIGH = 3e-4, 4e-4  # a whole response's ratio moves far less than a token's
USUAL_RESPONSE = 512  # tokens, of a model that does not think first
# The default rates, by task: of full training, and with LoRA.
RATES = {"ppo": (1e-6, 1e-5), "sft": (2e-5, 2e-4)}
CRITIC_RATES = (1e-5, 1e-4)
USUAL_ZERO_STAGE = 2  # of OpenRLHF, and of a learner that has no peer to send to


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
    old_logprobs: Literal["learners", "sampler"] = "learners"  # against which the ratio is clipped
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
    max_new_tokens: PositiveInt | None = None  # None: by the model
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
        return self.prompts * self.samples

    @property
    def longest_response(self) -> int:
        """`max_new_tokens`, or before the model has decided that, what the planner assumes."""
        return self.max_new_tokens or USUAL_RESPONSE

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.vllm and self.backend == "transformers":
            raise ValueError(
                'rollout.vllm has options, but rollout.backend is "transformers"; remove one of them'
            )
        return self


class Train(Section):
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    eval_every: NonNegativeInt = 0
    batch: PositiveInt | None = None
    ppo_epochs: PositiveInt = 1
    micro_batch: PositiveInt | None = None
    micro_tokens: PositiveInt | None = None
    lr: PositiveFloat = RATES["ppo"][0]  # a job puts in `default_rates`
    critic_lr: PositiveFloat = CRITIC_RATES[0]
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    critic_warmup: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    zero_stage: Annotated[int, Field(ge=0, le=3)] | None = None  # None: the first of `zero_stages` that fits
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    offload: bool = False
    gradient_checkpointing: bool | None = None  # None, here and in the next three: where memory needs it
    offload_activations: bool | None = None
    tile_mlp: bool | None = None
    park_frozen: bool | None = None
    lora_rank: NonNegativeInt = 0
    lora_alpha: PositiveFloat | None = None
    lora_targets: Annotated[list[Text], Field(min_length=1)] | None = None
    seed: NonNegativeInt = 0
    timeout: PositiveFloat = 7200
    _lora_on_experts: bool = False  # not a key: it is set from the checkpoint that a run resumes
    _zero_stage_is_chosen: bool = False  # not a key: the user left it out, so the run may raise it

    def zero_stages(self, ranks: int, fp32: bool) -> list[int]:
        """The ZeRO stages worth choosing. Each sends more than the one before, and takes less memory."""
        if ranks == 1:
            return [USUAL_ZERO_STAGE]
        # In bf16, stage 0 would round the summed gradient. Stage 1 does not, and gathers only 2-byte weights.
        first = 0 if fp32 and not self.offload else 1
        return [first, 3] if self.lora_rank else [*range(first, 4)]  # an adapter's state is small

    def stage_at_work(self, stage: int, ranks: int, fp32: bool) -> int:
        """The stage that a model runs at, where a lower one than `stage` does the same for less."""
        if stage == 2 and self.lora_rank and ranks > 1:
            return 1  # an adapter's whole gradient takes no room to speak of, so it is sent only once
        # Alone and in fp32, stages 1 and 2 have nothing to split, and would only copy.
        return 0 if ranks == 1 and fp32 and stage < 3 and not self.offload else stage

    def default_rates(self, task: str) -> dict[str, float]:
        with_lora = self.lora_rank > 0
        if task == "sft":
            return {"lr": RATES["sft"][with_lora]}
        return {"lr": RATES["ppo"][with_lora], "critic_lr": CRITIC_RATES[with_lora]}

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
        if self.offload_activations and self.gradient_checkpointing is False:
            raise ValueError(
                "train.offload_activations keeps the checkpoints of activations in host memory, but "
                "train.gradient_checkpointing is false; remove one"
            )
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            raise ValueError(
                "train.lora_alpha and train.lora_targets need LoRA, but train.lora_rank is 0; set a rank"
            )
        return self
