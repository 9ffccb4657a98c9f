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

    advantage: Literal["gae", "grpo", "dr_grpo", "rloo", "reinforce++"] = Field(
        default="gae",
        description=(
            "The estimator of advantages. Only `gae` has a critic. `gae` and `reinforce++` are whitened "
            "over the step. `grpo`, `dr_grpo` and `rloo` compare the responses to one prompt. `dr_grpo` "
            "also divides the loss by `train.batch` x `rollout.max_new_tokens`, not by the number of "
            "response tokens. With an `[agent]`, the second factor is the most tokens that an episode can "
            "sample."
        ),
    )
    kl_coef: NonNegativeFloat = Field(
        default=0.01, description="The weight of the KL divergence from the starting model."
    )
    kl_in: Literal["reward", "loss"] | None = Field(
        default=None,
        description=(
            "Whether the KL penalty is part of each token's reward, or a term of the loss. The default is "
            '`"loss"` for `grpo` and `dr_grpo`, and otherwise `"reward"`.'
        ),
    )
    kl_estimator: Literal["k1", "k2", "k3"] | None = Field(
        default=None,
        description=(
            'The estimator of the KL. The default is `"k1"` in the reward, and `"k3"` in the loss, where '
            '`"k1"` is refused.'
        ),
    )
    gamma: Share = Field(default=1.0, description="The discount factor.")
    lam: Share = Field(default=1.0, description="GAE's lambda.")
    loss: Literal["ppo", "gspo", "cispo"] = Field(
        default="ppo",
        description=(
            "The policy's loss, which equals verl's of the same name. `\"gspo\"` clips one ratio for each "
            "response, the geometric mean of its tokens' ratios, and averages over responses, also in "
            'the KL and entropy terms. `"cispo"` uses the clipped ratio as a weight without a gradient, '
            "so that every token keeps a gradient."
        ),
    )
    clip: PositiveFloat = Field(
        default=0.2,
        description="The probability ratio is clipped below at 1 - `clip`. For `gspo`, the default is 3e-4.",
    )
    clip_high: PositiveFloat | None = Field(
        default=None,
        description=(
            "The probability ratio is clipped above at 1 + `clip_high`. The default is `clip`, or 4e-4 for "
            "`gspo` if `clip` is left out too."
        ),
    )
    dual_clip: Annotated[float, Field(gt=1)] = Field(
        default=3.0,
        description="The largest ratio that counts against a negative advantage, with the loss `ppo`.",
    )
    value_clip: PositiveFloat = Field(default=0.5, description="The clip range of the change in a value.")
    entropy_coef: NonNegativeFloat = Field(default=0.0, description="The weight of the entropy bonus.")
    old_logprobs: Literal["learners", "sampler"] = Field(
        default="learners",
        description=(
            'The log-probs against which the ratio is clipped. `"sampler"` saves a pass, and changes the '
            "algorithm. See docs/guides/speed-up-a-run.md."
        ),
    )
    mismatch_cap: Annotated[float, Field(ge=1)] = Field(
        default=2.0,
        description=(
            "Each token's loss is weighted by the trainer's probability over the sampler's, up to this limit."
        ),
    )
    max_mismatch: PositiveFloat = Field(
        default=0.25,
        description=(
            "The run ends if `rollout/gap`, or the gap of any one sampler, is larger, because the sampler "
            "then computes another model than the learners. The check is skipped where a lag, or a "
            "sampler's share, leaves fewer than 256 tokens to compare."
        ),
    )
    overlong_tokens: NonNegativeInt = Field(
        default=0,
        description=(
            "DAPO's length penalty grows from 0 to `overlong_penalty` over this many last tokens of "
            "`rollout.max_new_tokens`. 0 turns it off."
        ),
    )
    overlong_penalty: PositiveFloat = Field(
        default=1.0,
        description=(
            "The length penalty of a response that reaches the limit. It is not part of `reward/mean`."
        ),
    )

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

    backend: Literal["auto", "vllm", "transformers"] = Field(
        default="auto",
        description=(
            'What samples. `"auto"` takes vLLM where it can run, and otherwise transformers. The choice is '
            "printed. See docs/guides/use-vllm.md."
        ),
    )
    prompts: Annotated[PositiveInt, CountsSteps()] = Field(default=64, description="The prompts in one step.")
    samples: PositiveInt = Field(
        default=1,
        description="The responses to each prompt. For `grpo`, `dr_grpo` and `rloo`, the default is 8.",
    )
    max_new_tokens: Annotated[PositiveInt | None, KeptOnResume()] = Field(
        default=None,
        description=(
            "The longest response. The default is 512, or 8,192 if the chat template lets the model think, "
            "and at most half of the model's context, or of `agent.max_tokens`. For OpenRLHF and verl it is "
            "512."
        ),
    )
    temperature: PositiveFloat = Field(
        default=1.0,
        description="The sampling temperature. There is no top-k or top-p, which would bias the gradient.",
    )
    eval_temperature: NonNegativeFloat = Field(
        default=0.0, description="The temperature of an evaluation. 0 is greedy."
    )
    eval_samples: PositiveInt = Field(
        default=1,
        description=(
            "The responses to each held-out prompt, which is the K of pass@K. More than 1 needs an "
            "`eval_temperature` above 0."
        ),
    )
    stop: list[Text] = Field(
        default_factory=list,
        description=(
            'Strings that end a response, such as `["</answer>"]`. The response ends with the token that '
            "completes one, and counts as finished. The prompt is not searched. The reward reads the text "
            "up to the end of the string, but never the model's own end token."
        ),
    )
    lag: NonNegativeInt = Field(
        default=0,
        description=(
            "How many updates a response may be behind the policy. With 0, a step waits for every "
            "response. See docs/guides/speed-up-a-run.md."
        ),
    )
    refill: bool = Field(
        default=False,
        description="Replaces each group whose rewards are all equal with a new prompt's group.",
    )
    refill_rounds: PositiveInt = Field(
        default=10,
        description="With `refill`, a step looks at no more than this many times `prompts` groups.",
    )
    balance: bool = Field(
        default=True, description="Gives faster engines more prompts. With false, all get the same number."
    )
    warn_cut_off: Share = Field(
        default=0.5, description="Warns once if a larger share of the responses reaches `max_new_tokens`."
    )
    max_sequences: PositiveInt = Field(
        default=64, description="How many sequences the `transformers` back end decodes at once."
    )
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None,
        description=(
            "A vLLM engine's share of each GPU while it is awake, for its weights and its KV cache. The "
            "default is what is free, less a tenth of that and at least 2 GiB. For OpenRLHF and verl it is "
            "0.5, or 0.85 in split mode."
        ),
    )
    enforce_eager: bool = Field(
        default=False,
        description="Turns off compilation and CUDA graphs in vLLM, for a faster start and slower sampling.",
    )
    vllm: VllmOptions = Field(
        default_factory=dict,
        description="Further options for vLLM, such as `max_num_seqs`. See docs/guides/use-vllm.md.",
    )
    weight_transfer: Literal["auto", "patches", "whole", "plain"] = Field(
        default="auto",
        description=(
            'How new weights reach the engines. `"auto"` chooses by the layout. `"patches"` sends only '
            'changed weights to split engines, also within one node. `"whole"` never sends patches, so it '
            'uses NCCL between nodes too. `"plain"` always uses Ray\'s object store. See '
            "docs/guides/use-vllm.md."
        ),
    )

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

    steps: Annotated[PositiveInt | None, CountsSteps()] = Field(
        default=None, description="The length of the run in steps. Without this key or `epochs`, it is 100."
    )
    epochs: Annotated[PositiveInt | None, CountsSteps()] = Field(
        default=None,
        description=(
            "The length of the run in passes over the data, in place of `steps`. Each epoch has its own "
            "order of prompts."
        ),
    )
    eval_every: NonNegativeInt = Field(
        default=0,
        description=(
            "The steps between evaluations. With `data.eval`, there is always one before the first step "
            "and one after the last."
        ),
    )
    batch: Annotated[PositiveInt | None, CountsSteps()] = Field(
        default=None,
        description=(
            "The sequences in one optimizer step. It must divide by the number of learners. In RL it must "
            "divide `rollout.prompts` x `rollout.samples`, which is the default. For SFT, the default is "
            "128."
        ),
    )
    ppo_epochs: Annotated[PositiveInt, NeedsRole(SAMPLER)] = Field(
        default=1, description="The passes over one step's responses."
    )
    micro_batch: PositiveInt | None = Field(
        default=None, description="The sequences in one forward pass, in place of `micro_tokens`."
    )
    micro_tokens: PositiveInt | None = Field(
        default=None,
        description=(
            "The tokens in one forward pass. On a GPU, the default is what fits with a quarter to spare, "
            "from 1,024 to 32,768. On a CPU it is 2,048. For OpenRLHF and verl it is 8,192, or the longest "
            "sequence if that is more."
        ),
    )
    lr: Annotated[PositiveFloat, KeptOnResume()] = Field(
        default=PPO_RATES.full,
        description=(
            "AdamW's learning rate for the policy. With LoRA, the default is 1e-5. For SFT it is 2e-5, or "
            "2e-4 with LoRA."
        ),
    )
    critic_lr: Annotated[PositiveFloat, KeptOnResume(), NeedsRole(CRITIC)] = Field(
        default=CRITIC_RATES.full,
        description="AdamW's learning rate for the critic. With LoRA, the default is 1e-4.",
    )
    schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant",
        description=(
            'How the learning rate changes from step to step after the warm-up. `"linear"` and `"cosine"` '
            "fall towards 0."
        ),
    )
    warmup_steps: NonNegativeInt = Field(
        default=0, description="The first steps, over which the learning rate rises linearly."
    )
    critic_warmup: Annotated[NonNegativeInt, NeedsRole(CRITIC)] = Field(
        default=0,
        description=(
            "The first steps, in which only the critic trains. The policy's schedule begins after them."
        ),
    )
    weight_decay: NonNegativeFloat = Field(
        default=0.0, description="AdamW's weight decay, for the policy and the critic."
    )
    max_grad_norm: PositiveFloat = Field(
        default=1.0, description="The norm to which the gradients of the policy and the critic are clipped."
    )
    zero_stage: Annotated[int, Field(ge=0, le=3)] | None = Field(
        default=None,
        description=(
            "DeepSpeed's ZeRO stage. The default is the stage that sends least and fits, or 2 for OpenRLHF "
            "and 3 for verl. Stage 3 splits the reference too. One learner in fp32 skips stages 1 and 2, "
            "which would only copy. See docs/guides/train-over-ethernet.md."
        ),
    )
    precision: Annotated[Literal["auto", "bf16", "fp32"], UsedByEval()] = Field(
        default="auto",
        description=(
            '`"auto"` takes bf16, with fp32 master weights, if all learners\' GPUs have it, and otherwise '
            "fp32. See docs/guides/mix-gpus.md."
        ),
    )
    offload: bool = Field(
        default=False,
        description="Keeps the optimizer in host memory. The built-in trainer needs no compiler for that.",
    )
    gradient_checkpointing: bool | None = Field(
        default=None,
        description=(
            "Keeps only each layer's input, and computes the activations again in the backward pass. On "
            "GPUs it is on by default, unless the longest sequence and one pass fit without it. That pass "
            "is the job's own, or else 4,096 tokens. For OpenRLHF and verl it is always on by default."
        ),
    )
    offload_activations: bool | None = Field(
        default=None,
        description=(
            "Keeps the layers' inputs in pinned host memory, and turns on `gradient_checkpointing`. On "
            "GPUs it is on by default if the longest sequence, or the job's own pass, does not fit "
            "otherwise."
        ),
    )
    tile_mlp: bool | None = Field(
        default=None,
        description=(
            "Runs each MLP on an eighth of the tokens at a time, except for routed experts. On GPUs it is "
            "on by default if `offload_activations` is not enough."
        ),
    )
    park_frozen: Annotated[bool | None, NeedsRole(SAMPLER)] = Field(
        default=None,
        description=(
            "Keeps frozen weights in host memory while an engine on the same GPU is awake. It is on by "
            "default if that at least doubles the engine's KV cache, or if the job's own "
            "`rollout.gpu_memory_utilization` needs the room."
        ),
    )
    lora_rank: NonNegativeInt = Field(
        default=0,
        description=(
            "The rank of LoRA, for the policy and the critic. 0 trains all weights. See "
            "docs/reference/models.md#lora."
        ),
    )
    lora_alpha: PositiveFloat | None = Field(
        default=None, description="LoRA's alpha. The default is twice the rank."
    )
    lora_targets: Annotated[list[Text], Field(min_length=1)] | None = Field(
        default=None,
        description=(
            "The names of the layers that get an adapter. The default is all linear layers of the language "
            "model."
        ),
    )
    seed: Annotated[NonNegativeInt, UsedByEval()] = Field(
        default=0, description="The seed of the prompts' order, the sampling, the batches and LoRA."
    )
    timeout: Annotated[PositiveFloat, UsedByEval()] = Field(
        default=7200, description="The seconds that one call to a worker may take."
    )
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
