"""Derives from verl 0.9.1's Hydra overrides the resources that it requests, and any bad settings."""

import math
import re
from typing import Any

from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.control.engines.base import ACTORS, PINNED, Capacity, Claim, Demand
from clusterctl.control.engines.batches import Batches
from clusterctl.control.engines.external import Options, number
from clusterctl.control.engines.memory import estimate
from clusterctl.control.engines.memory.work import TRAINED, Workload
from clusterctl.control.engines.verl import pools
from clusterctl.control.engines.verl.options import renamed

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
EXPERTS = f"{ROLLOUT}.expert_parallel_size"
PY_EXECUTABLE = "ray_kwargs.ray_init.runtime_env.py_executable"
KEEP = "trainer.max_actor_ckpt_to_keep"
MAX_LORA_RANK = 512
PADS = "the batch does not divide a step, so verl pads the last update with dummy sequences"
_BARE = re.compile(r"(?!(true|false|inf|nan)$)[a-z_/][\w/.-]*|\{\w+:.*\}", re.IGNORECASE | re.ASCII)


def words(options: Options) -> list[str]:
    """Formats overrides as the `name=value` words of verl's command line."""
    return [f"{name}={_hydra(value)}" for name, value in options.items()]


def _hydra(value: Any) -> str:
    """Formats a value in Hydra's override syntax, in quotes if Hydra would otherwise misread it."""
    if isinstance(value, list):
        return f"[{','.join(map(_hydra, value))}]"
    if isinstance(value, str) and not _BARE.fullmatch(value):
        escaped = re.sub(r'(\\*)("|\Z)', _escape, value)
        return f'"{escaped}"'
    return str(value)


def _escape(found: re.Match[str]) -> str:
    """Doubles the backslashes before a quote or at the end of a value, and escapes the quote."""
    backslashes = found[1] * 2
    return backslashes + r"\"" if found[2] else backslashes


def dead_keys(options: Options) -> list[str]:
    """Returns a message for each older spelling of an option, which verl still parses but ignores."""
    found = []
    for name in options:
        bare = name.lstrip("+")
        if bare.startswith(("custom_reward_function.", "reward_model.", "sandbox_fusion.")):
            fix = f"write {renamed(bare)}" if renamed(bare) != bare else "it has no successor, so remove it"
            found.append(f"{name} is accepted and ignored by verl {VERSION}; {fix}")
    return found


def keeps_every_checkpoint(options: Options) -> bool:
    """Returns whether verl keeps all checkpoints, as it does unless its limit is a positive number."""
    if str(options.get(KEEP)).lower() in ("none", "null"):
        return True
    return number(options, KEEP, 0, -1) <= 0


def lora_rank(options: Options) -> int:
    """Returns the LoRA rank, or 0 if all the weights are trained."""
    return max(0, number(options, f"{MODEL}.lora_rank", 0, -1))


def demand(overrides: Options, nodes: list[Capacity]) -> Demand:
    """Returns the resources, batch sizes, problems and warnings of a verl run with these overrides."""
    options = {name.lstrip("+"): value for name, value in overrides.items() if value != "null"}
    hosts = number(options, "trainer.nnodes", 1)
    each = number(options, "trainer.n_gpus_per_node", 8)
    gpus = hosts * each
    width = number(options, f"{ROLLOUT}.tensor_model_parallel_size", 2)
    roles = _roles(options)
    gpus_per_rank = math.prod(number(options, f"{ACTOR}.{name}_parallel_size", 1) for name in SPLITS)
    ranks = max(1, gpus // gpus_per_rank)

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

    problems = _micro_batches(options, roles, batches, ranks)
    problems += _rollout_rules(options, gpus, width) + _async_rules(options, batches)
    problems += _config_rules(options, roles, gpus, nodes)
    problems += pools.problems(options, gpus)
    warnings = _warnings(options, batches)
    claims = _claims(options, roles, hosts, each, nodes)
    work = _workload(options, dict.fromkeys(roles, gpus) | {SAMPLER: width}, batches, dynamic)
    command = ["python", "-m", MAIN, *words(overrides)]
    return Demand(command, claims, batches, work, problems, warnings, options=overrides)


def _roles(options: Options) -> list[str]:
    """Returns the roles that verl starts with these options, such as policy, reference and critic."""
    kl = options.get("algorithm.use_kl_in_reward") or options.get(f"{ACTOR}.use_kl_loss")
    exists = {
        POLICY: True,
        REFERENCE: kl and not lora_rank(options),
        CRITIC: options.get("critic.enable", options.get("algorithm.adv_estimator", "gae") == "gae"),
        REWARD: options.get("reward.reward_model.enable"),
        SAMPLER: True,
    }
    return [role for role, present in exists.items() if present]


def _claims(options: Options, roles: list[str], hosts: int, each: int, nodes: list[Capacity]) -> list[Claim]:
    """Returns all the resource claims that verl makes, in the order that it makes them.

    The actors of verl's TransferQueue come first. Its storage units go round-robin to all nodes, free or not.
    """
    rounds, rest = divmod(number(options, STORAGE_UNITS, 8), max(1, len(nodes)))
    if options.get("trainer.use_v1") is False:
        claims = [Claim(("controller",), 1, {"CPU": 1}, ACTORS)]
    else:
        claims = [Claim(("queue controller",), 1, {"CPU": 1}, ACTORS)]
        if rounds and nodes:
            claims.append(Claim(("queue storage",), len(nodes), {"CPU": rounds}, PINNED))
        if rest:
            claims.append(Claim(("queue storage",), rest, {"CPU": 1}, PINNED))

    reward_has_pool = options.get(pools.SWITCHES[pools.JUDGE])
    together = [role for role in roles if not (reward_has_pool and role == REWARD)]
    claims.append(pools.claim(together, hosts, each, nodes))
    return claims + pools.claims(options, nodes)


def _micro_batches(options: Options, roles: list[str], batches: Batches, ranks: int) -> list[str]:
    """Returns a message for each role whose micro batch size is missing, set twice or does not divide.

    The option has an old and a new spelling. verl itself would notice a fault only in its first update.
    """
    # The sequences that each role's ranks divide among them. 0 where `batches` already checks that.
    totals = {f"{ACTOR}.ppo": 0, f"{ROLLOUT}.log_prob": 0}
    if CRITIC in roles:
        totals["critic.ppo"] = batches.sequences
    if REFERENCE in roles:
        totals[f"{REF}.log_prob"] = (batches.prompts or 0) * batches.samples

    problems = []
    for stem, total in totals.items():
        dynamic = options.get(f"{ACTOR}.use_dynamic_bsz") is True
        if stem == "critic.ppo":
            dynamic = options.get("critic.use_dynamic_bsz", dynamic)
        if dynamic:
            continue

        key = f"{stem}_micro_batch_size_per_gpu"
        old_key = f"{stem}_micro_batch_size"
        if (key in options) == (old_key in options):
            problems.append(f"verl needs {key}, without the older {old_key}; set just that")
        elif stem.endswith("ppo") and key not in options:
            size = number(options, old_key, 1)
            if batches.batch % size or size < ranks:
                problems.append(f"{old_key} is {size}, which does not suit the batch and the GPUs; use {key}")
        elif batches.divide:
            share = total // ranks
            micro = number(options, key, 1)
            if share % micro:
                nearest = next(size for size in range(min(micro, 4096), 0, -1) if share % size == 0)
                problems.append(f"{key} is {micro}, which does not divide a rank's {share}; use {nearest}")
    return problems


def _rollout_rules(options: Options, gpus: int, width: int) -> list[str]:
    """Returns a message for each setting of the samplers that verl would refuse."""
    replica = width * number(options, f"{ROLLOUT}.data_parallel_size", 1)
    stages = number(options, f"{ROLLOUT}.pipeline_model_parallel_size", 1)
    experts = 1 if options.get(f"{ROLLOUT}.name") == "trtllm" else number(options, EXPERTS, 1, -1)
    rank = lora_rank(options)
    backend = options.get(f"{ROLLOUT}.name")

    problems = []
    if gpus % replica:
        problems.append(
            f"{gpus} GPUs do not divide into samplers of {replica}; change the tensor parallelism"
        )
    if backend == "vllm" and rank > MAX_LORA_RANK:
        problems.append(f"the LoRA rank is {rank}, above vLLM's {MAX_LORA_RANK}; lower it")
    if backend is None:
        problems.append(f"{ROLLOUT}.name is missing; set it to vllm")
    if options.get(f"{ROLLOUT}.mode") == "sync":
        problems.append(f"{ROLLOUT}.mode is sync, which verl no longer has; remove it")
    if stages > 1:
        problems.append(
            f"{ROLLOUT}.pipeline_model_parallel_size is {stages}, but verl takes only 1; remove it"
        )
    if experts > 1 and experts != replica:
        problems.append(f"{EXPERTS} must be 1, or a sampler's {replica} GPUs; change it")
    return problems


def _config_rules(options: Options, roles: list[str], gpus: int, nodes: list[Capacity]) -> list[str]:
    """Returns a message for each bad setting of sequence parallelism, the reward model, Ray or the device."""
    problems = []
    split = number(options, f"{ACTOR}.ulysses_sequence_parallel_size", 1)
    if gpus % split:
        problems.append(f"{gpus} GPUs do not divide by {ACTOR}.ulysses_sequence_parallel_size; change it")
    if split > 1 and not options.get(f"{MODEL}.use_remove_padding", True):
        problems.append(f"sequence parallelism needs {MODEL}.use_remove_padding; set it to true")

    judge = pools.JUDGE
    if REWARD in roles and not (options.get(f"{judge}.model_path") and options.get(f"{judge}.rollout.name")):
        problems.append(f"the reward model needs {judge}.model_path and {judge}.rollout.name; set both")

    ray_cpus = "ray_kwargs.ray_init.num_cpus"
    if ray_cpus in options:
        problems.append(
            f"{ray_cpus} is for a Ray that verl starts, and a running cluster refuses it; remove it"
        )
    if options.get("trainer.device") == "npu" and any(node.gpus for node in nodes):
        problems.append("trainer.device is npu, but the nodes have GPUs; remove it")
    return problems


def _async_rules(options: Options, batches: Batches) -> list[str]:
    """Returns a message for each requirement of verl's mode separate_async that the options do not meet."""
    if not pools.samples_apart(options):
        return []
    updates = number(options, "trainer.v1.separate_async.parameter_sync_step", 4)
    prompts = updates * batches.batch

    unmet = []
    if batches.prompts != prompts:
        unmet.append(f"data.train_batch_size = parameter_sync_step x ppo_mini_batch_size = {prompts}")
    if not options.get(f"{ROLLOUT}.nnodes"):
        unmet.append(f"{ROLLOUT}.nnodes above 0")
    if options.get(f"{ROLLOUT}.checkpoint_engine.backend", "naive") == "naive":
        unmet.append(f"a {ROLLOUT}.checkpoint_engine.backend other than naive")
    return [f"separate_async needs {rule}; set it" for rule in unmet]


def _warnings(options: Options, batches: Batches) -> list[str]:
    """Returns warnings about options that verl accepts, but that do nothing or something unexpected."""
    warnings = []
    if options.get("algorithm.kl_ctrl.kl_coef") and not options.get("algorithm.use_kl_in_reward"):
        warnings.append("algorithm.kl_ctrl.kl_coef does nothing without algorithm.use_kl_in_reward=True")
    if f"{ACTOR}.clip_ratio" in options and f"{ACTOR}.clip_ratio_low" not in options:
        warnings.append(f"{ACTOR}.clip_ratio does nothing without clip_ratio_low and clip_ratio_high")

    has_critic = CRITIC in batches.trained
    if has_critic and "critic.model.path" not in options:
        warnings.append("without critic.model.path, verl takes an unrelated 7B model as the critic")
    if has_critic and CRITIC_TOKENS not in options and options.get("trainer.use_v1", True):
        warnings.append(
            f"the critic ignores its micro batch, and takes 32768 tokens in a pass; set +{CRITIC_TOKENS}"
        )

    if batches.divide and (batches.prompts or 0) % batches.batch:
        warnings.append(PADS)
    for name in (f"{ACTOR}.grad_clip", "critic.grad_clip"):
        if options.get(name, 1) != 1:
            warnings.append(f"{name} does nothing; write {renamed(name)}")
    if PY_EXECUTABLE in options:
        warnings.append(
            f"{PY_EXECUTABLE} starts Ray's workers outside the runtime; they hang if a node lacks "
            "that program"
        )
    return warnings


def _workload(options: Options, ranks: dict[str, int], batches: Batches, dynamic: bool) -> Workload:
    """Reads the settings that decide memory use from verl's options."""
    length = number(options, "data.max_prompt_length", 512) + number(options, "data.max_response_length", 512)
    sleepers = [SAMPLER] if options.get(f"{ROLLOUT}.free_cache_engine", True) else []
    sleepers += [REFERENCE, REWARD]
    if options.get(f"{ACTOR}.fsdp_config.optimizer_offload"):
        sleepers.extend(TRAINED)

    on_host = bool(options.get(f"{ACTOR}.fsdp_config.offload_policy"))
    max_tokens = f"{ACTOR}.ppo_max_token_len_per_gpu"
    saves = number(options, "trainer.save_freq", -1, -1) > 0
    kept = estimate.MANY_CHECKPOINTS + 1 if keeps_every_checkpoint(options) else options[KEEP]
    return Workload(
        model=str(options.get(f"{MODEL}.path", "")),
        ranks=ranks,
        zero_stage=3,  # even without resharding, only the active role holds whole weights
        length=length,
        tokens=number(options, max_tokens, 16384) if dynamic else batches.micro * length,
        offload=on_host,
        offload_weights=on_host,
        lora=lora_rank(options) > 0,
        recompute=bool(options.get(f"{MODEL}.enable_gradient_checkpointing", True)),
        utilization=number(options, f"{ROLLOUT}.gpu_memory_utilization", 0.5),
        sleepers=tuple(sleepers),
        checkpoints=kept if saves else 0,
        export_bytes=4 if lora_rank(options) else 2,
    )
