"""What the Hydra overrides of verl 0.9.1 ask of a cluster."""

import math
import re
from typing import Any

from clusterctl.engines.base import ACTORS, PINNED, STRICT_PACK, Capacity, Claim, Demand
from clusterctl.engines.batches import Batches
from clusterctl.engines.memory import (
    CRITIC,
    MANY_CHECKPOINTS,
    POLICY,
    REFERENCE,
    REWARD,
    SAMPLER,
    TRAINED,
    Workload,
)
from clusterctl.engines.native import Options, device, number

VERSION = "0.9.1"
MAIN = "verl.trainer.main_ppo"
ACTOR, MODEL, REF, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "ref", "rollout"))
BATCH_KEYS = {
    "prompts": "data.train_batch_size",
    "samples": f"{ROLLOUT}.n",
    "batch": f"{ACTOR}.ppo_mini_batch_size",
    "micro": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    "forward": f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",
}
SPLITS = ("ulysses_sequence", "megatron.tensor_model", "megatron.pipeline_model", "megatron.context")
STORAGE_UNITS = "transfer_queue.backend.SimpleStorage.num_data_storage_units"
CRITIC_TOKENS = "critic.ppo_infer_max_token_len_per_gpu"  # the only size that the V1 trainer's critic heeds
MAX_LORA_RANK = 512
PADS = "the batch does not divide a step, so verl pads the last update with dummy sequences"
_BARE = re.compile(r"(?!(true|false|inf|nan)$)[a-z_/][\w/.-]*|\{\w+:.*\}", re.IGNORECASE | re.ASCII)


def words(options: Options) -> list[str]:
    return [f"{name}={_hydra(value)}" for name, value in options.items()]


def _hydra(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_hydra, value))}]"
    if isinstance(value, str) and not _BARE.fullmatch(value):
        return '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + (found[2] and r"\""), value) + '"'
    return str(value)


def dead_keys(options: Options) -> list[str]:
    """Older spellings, which still parse and do nothing."""
    dead = (
        name for name in options if name.lstrip("+").startswith(("custom_reward_function.", "reward_model."))
    )
    return [f"{name} is accepted and ignored by verl {VERSION}; it now lies under reward." for name in dead]


def demand(overrides: Options, nodes: list[Capacity]) -> Demand:
    options = {name.lstrip("+"): value for name, value in overrides.items() if value != "null"}
    hosts, each = number(options, "trainer.nnodes", 1), number(options, "trainer.n_gpus_per_node", 8)
    gpus, width = hosts * each, number(options, f"{ROLLOUT}.tensor_model_parallel_size", 2)
    roles = _roles(options)
    ranks = max(1, gpus // math.prod(number(options, f"{ACTOR}.{name}_parallel_size", 1) for name in SPLITS))
    dynamic = options.get(f"{ACTOR}.use_dynamic_bsz") is True
    batches = Batches(
        batch=number(options, BATCH_KEYS["batch"], 256),
        micro=1 if dynamic else number(options, BATCH_KEYS["micro"], 1),
        trained={role: ranks for role in TRAINED if role in roles},
        prompts=number(options, BATCH_KEYS["prompts"], 1024),
        samples=number(options, BATCH_KEYS["samples"], 1),
        forward=1 if dynamic else number(options, BATCH_KEYS["forward"], 1),
        scoring={} if dynamic else {POLICY: ranks},
        in_prompts=True,
        padded=True,
        names=BATCH_KEYS,
    )
    problems = [] if dynamic else _micro_batches(options, roles, batches, ranks)
    replica = width * number(options, f"{ROLLOUT}.data_parallel_size", 1)
    replica *= number(options, f"{ROLLOUT}.pipeline_model_parallel_size", 1)
    if gpus % replica:
        problems.append(
            f"{gpus} GPUs do not divide into samplers of {replica}; change the tensor parallelism"
        )
    if (
        number(options, f"{MODEL}.lora_rank", 0, 0) > MAX_LORA_RANK
        and options.get(f"{ROLLOUT}.name") == "vllm"
    ):
        problems.append(
            f"the LoRA rank is {options[f'{MODEL}.lora_rank']}, above vLLM's {MAX_LORA_RANK}; lower it"
        )
    if f"{ROLLOUT}.name" not in options:
        problems.append(f"{ROLLOUT}.name is missing; set it to vllm")
    if options.get("trainer.v1.trainer_mode") == "separate_async":
        problems += _async_rules(options, batches)
    warnings = dead_keys(options) + _traps(options, batches)
    claims = _claims(options, roles, hosts, each, nodes)
    work = _workload(options, dict.fromkeys(roles, gpus) | {SAMPLER: width}, batches, dynamic)
    return Demand(["python", "-m", MAIN, *words(overrides)], claims, batches, work, problems, warnings)


def _roles(options: Options) -> list[str]:
    kl = options.get("algorithm.use_kl_in_reward") or options.get(f"{ACTOR}.use_kl_loss")
    exists = {
        POLICY: True,
        REFERENCE: kl and not options.get(f"{MODEL}.lora_rank"),
        CRITIC: options.get("critic.enable", options.get("algorithm.adv_estimator", "gae") == "gae"),
        REWARD: options.get("reward.reward_model.enable"),
        SAMPLER: True,
    }
    return [role for role, present in exists.items() if present]


def _claims(options: Options, roles: list[str], hosts: int, each: int, nodes: list[Capacity]) -> list[Claim]:
    """TransferQueue's actors come first. It deals its storage out over all nodes, whatever they have free."""
    rounds, rest = divmod(number(options, STORAGE_UNITS, 8), max(1, len(nodes)))
    claims = [Claim(("queue storage",), len(nodes), {"CPU": rounds}, PINNED)] if rounds and nodes else []
    claims += [Claim(("queue storage",), rest, {"CPU": 1}, PINNED)] if rest else []
    claims = [Claim(("queue controller",), 1, {"CPU": 1}, ACTORS), *claims]
    if options.get("trainer.use_v1") is False:
        claims = [Claim(("controller",), 1, {"CPU": 1}, ACTORS)]

    def pool(holds: list[str], count: int, size: int, cpus: int) -> Claim:
        return Claim(tuple(holds), count, {device(nodes): size, "CPU": cpus * size}, STRICT_PACK)

    apart = REWARD in roles and options.get("reward.reward_model.enable_resource_pool")
    claims.append(pool([role for role in roles if not (apart and role == REWARD)], hosts, each, 3))
    if apart:
        size = number(options, "reward.reward_model.n_gpus_per_node", 8)
        claims.append(pool([REWARD], number(options, "reward.reward_model.nnodes", 1), size, 3))
    if options.get("trainer.v1.trainer_mode") == "separate_async":
        size = number(options, f"{ROLLOUT}.n_gpus_per_node", each)
        total = size * number(options, f"{ROLLOUT}.nnodes", 1, 0)
        width = min(size, number(options, f"{ROLLOUT}.tensor_model_parallel_size", 2))
        claims += [pool([SAMPLER], total // width, width, 2)] if total else []
    return claims


def _micro_batches(options: Options, roles: list[str], batches: Batches, ranks: int) -> list[str]:
    """Each role takes one of two spellings, and only the first update finds out whether it divides."""
    step = (batches.prompts or 0) * batches.samples
    keys = {f"{ACTOR}.ppo": 0, f"{ROLLOUT}.log_prob": 0}  # `batches` holds the rules of these two
    keys |= {"critic.ppo": batches.sequences} if CRITIC in roles else {}
    keys |= {f"{REF}.log_prob": step} if REFERENCE in roles else {}
    problems = []
    for stem, total in keys.items():
        key = f"{stem}_micro_batch_size_per_gpu"
        if (key in options) == (f"{stem}_micro_batch_size" in options):
            problems.append(f"verl needs {key}, without the older {stem}_micro_batch_size; set just that")
        elif batches.divide and (total // ranks) % (micro := number(options, key, 1)):
            nearest = next(size for size in range(min(micro, 4096), 0, -1) if total // ranks % size == 0)
            problems.append(
                f"{key} is {micro}, which does not divide a rank's {total // ranks}; use {nearest}"
            )
    return problems


def _async_rules(options: Options, batches: Batches) -> list[str]:
    updates = number(options, "trainer.v1.separate_async.parameter_sync_step", 4)
    rules = {
        f"data.train_batch_size = parameter_sync_step x ppo_mini_batch_size = {updates * batches.batch}": (
            batches.prompts == updates * batches.batch
        ),
        f"{ROLLOUT}.nnodes above 0": options.get(f"{ROLLOUT}.nnodes"),
        f"a {ROLLOUT}.checkpoint_engine.backend other than naive": (
            options.get(f"{ROLLOUT}.checkpoint_engine.backend", "naive") != "naive"
        ),
    }
    return [f"separate_async needs {rule}; set it" for rule, kept in rules.items() if not kept]


def _traps(options: Options, batches: Batches) -> list[str]:
    traps = {
        "algorithm.kl_ctrl.kl_coef does nothing without algorithm.use_kl_in_reward=True": (
            options.get("algorithm.kl_ctrl.kl_coef") and not options.get("algorithm.use_kl_in_reward")
        ),
        f"{ACTOR}.clip_ratio does nothing without clip_ratio_low and clip_ratio_high": (
            f"{ACTOR}.clip_ratio" in options and f"{ACTOR}.clip_ratio_low" not in options
        ),
        "without critic.model.path, verl takes an unrelated 7B model as the critic": (
            CRITIC in batches.trained and "critic.model.path" not in options
        ),
        f"the critic ignores its micro batch, and takes 32768 tokens in a pass; set +{CRITIC_TOKENS}": (
            CRITIC in batches.trained and CRITIC_TOKENS not in options and options.get("trainer.use_v1", True)
        ),
        PADS: (batches.divide and (batches.prompts or 0) % batches.batch),
        "the memory figures are those of FSDP, not of Megatron": any(
            "megatron" in f"{name}={value}" for name, value in options.items()
        ),
    }
    return [text for text, sprung in traps.items() if sprung]


def _workload(options: Options, ranks: dict[str, int], batches: Batches, dynamic: bool) -> Workload:
    length = number(options, "data.max_prompt_length", 512) + number(options, "data.max_response_length", 512)
    sleepers = [SAMPLER] if options.get(f"{ROLLOUT}.free_cache_engine", True) else []
    sleepers += [REFERENCE, REWARD]
    sleepers += TRAINED if options.get(f"{ACTOR}.fsdp_config.optimizer_offload") else ()
    on_host = bool(options.get(f"{ACTOR}.fsdp_config.offload_policy"))
    return Workload(
        model=str(options.get(f"{MODEL}.path", "")),
        ranks=ranks,
        zero_stage=3,  # without resharding, too, only the role that works holds whole weights
        length=length,
        tokens=number(options, f"{ACTOR}.ppo_max_token_len_per_gpu", 16384)
        if dynamic
        else batches.micro * length,
        offload=on_host,
        offload_weights=on_host,
        lora=bool(options.get(f"{MODEL}.lora_rank")),
        recompute=bool(options.get(f"{MODEL}.enable_gradient_checkpointing", True)),
        utilization=number(options, f"{ROLLOUT}.gpu_memory_utilization", 0.5),
        sleepers=tuple(sleepers),
        checkpoints=number(options, "trainer.max_actor_ckpt_to_keep", MANY_CHECKPOINTS + 1)
        * (number(options, "trainer.save_freq", -1, -1) > 0),
    )
