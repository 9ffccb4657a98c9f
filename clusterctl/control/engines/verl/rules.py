"""What the Hydra overrides of verl 0.9.1 ask of a cluster."""

import math
import re
from typing import Any

from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.control.engines.base import ACTORS, PINNED, Capacity, Claim, Demand
from clusterctl.control.engines.batches import Batches
from clusterctl.control.engines.external import Options, device, number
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
    return [f"{name}={_hydra(value)}" for name, value in options.items()]


def _hydra(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_hydra, value))}]"
    if isinstance(value, str) and not _BARE.fullmatch(value):
        return '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + (found[2] and r"\""), value) + '"'
    return str(value)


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
    """Whether verl deletes no checkpoint. It does so only under a limit that is a positive number."""
    if str(options.get(KEEP)).lower() in ("none", "null"):
        return True
    return number(options, KEEP, 0, -1) <= 0


def lora_rank(options: Options) -> int:
    """Returns the LoRA rank, or 0 if all the weights are trained."""
    return max(0, number(options, f"{MODEL}.lora_rank", 0, -1))


def demand(overrides: Options, nodes: list[Capacity]) -> Demand:
    options = {name.lstrip("+"): value for name, value in overrides.items() if value != "null"}
    hosts = number(options, "trainer.nnodes", 1)
    each = number(options, "trainer.n_gpus_per_node", 8)
    gpus = hosts * each
    width = number(options, f"{ROLLOUT}.tensor_model_parallel_size", 2)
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
    """TransferQueue's actors come first. Its storage units go round-robin to all nodes, free or not."""
    rounds, rest = divmod(number(options, STORAGE_UNITS, 8), max(1, len(nodes)))
    claims = [Claim(("queue storage",), len(nodes), {"CPU": rounds}, PINNED)] if rounds and nodes else []
    claims += [Claim(("queue storage",), rest, {"CPU": 1}, PINNED)] if rest else []
    claims = [Claim(("queue controller",), 1, {"CPU": 1}, ACTORS), *claims]
    if options.get("trainer.use_v1") is False:
        claims = [Claim(("controller",), 1, {"CPU": 1}, ACTORS)]
    apart = options.get(pools.SWITCHES[pools.JUDGE])
    together = [role for role in roles if not (apart and role == REWARD)]
    claims.append(pools.claim(together, hosts, each, nodes))
    return claims + pools.claims(options, nodes)


def _micro_batches(options: Options, roles: list[str], batches: Batches, ranks: int) -> list[str]:
    """Checks each role's micro batch, which has two spellings. verl checks it only in the first update."""
    step = (batches.prompts or 0) * batches.samples
    keys = {f"{ACTOR}.ppo": 0, f"{ROLLOUT}.log_prob": 0}  # `batches` holds the rules of these two
    keys |= {"critic.ppo": batches.sequences} if CRITIC in roles else {}
    keys |= {f"{REF}.log_prob": step} if REFERENCE in roles else {}
    problems = []
    for stem, total in keys.items():
        key = f"{stem}_micro_batch_size_per_gpu"
        dynamic = options.get(f"{ACTOR}.use_dynamic_bsz") is True
        if options.get("critic.use_dynamic_bsz", dynamic) if stem == "critic.ppo" else dynamic:
            continue
        if (key in options) == (f"{stem}_micro_batch_size" in options):
            problems.append(f"verl needs {key}, without the older {stem}_micro_batch_size; set just that")
        elif stem.endswith("ppo") and key not in options:
            size = number(options, f"{stem}_micro_batch_size", 1)
            name = f"{stem}_micro_batch_size"
            if batches.batch % size or size < ranks:
                problems.append(f"{name} is {size}, which does not suit the batch and the GPUs; use {key}")
        elif batches.divide and (share := total // ranks) % (micro := number(options, key, 1)):
            nearest = next(size for size in range(min(micro, 4096), 0, -1) if share % size == 0)
            problems.append(f"{key} is {micro}, which does not divide a rank's {share}; use {nearest}")
    return problems


def _rollout_rules(options: Options, gpus: int, width: int) -> list[str]:
    replica = width * number(options, f"{ROLLOUT}.data_parallel_size", 1)
    stages = number(options, f"{ROLLOUT}.pipeline_model_parallel_size", 1)
    experts = 1 if options.get(f"{ROLLOUT}.name") == "trtllm" else number(options, EXPERTS, 1, -1)
    rank = lora_rank(options)
    backend = options.get(f"{ROLLOUT}.name")
    leftover = gpus % replica
    rank_too_high = backend == "vllm" and rank > MAX_LORA_RANK
    rules = {
        f"{gpus} GPUs do not divide into samplers of {replica}; change the tensor parallelism": leftover,
        f"the LoRA rank is {rank}, above vLLM's {MAX_LORA_RANK}; lower it": rank_too_high,
        f"{ROLLOUT}.name is missing; set it to vllm": backend is None,
        f"{ROLLOUT}.mode is sync, which verl no longer has; remove it": options.get(f"{ROLLOUT}.mode")
        == "sync",
        f"{ROLLOUT}.pipeline_model_parallel_size is {stages}, but verl takes only 1; remove it": stages > 1,
        f"{EXPERTS} must be 1, or a sampler's {replica} GPUs; change it": experts > 1 and experts != replica,
    }
    return [text for text, broken in rules.items() if broken]


def _config_rules(options: Options, roles: list[str], gpus: int, nodes: list[Capacity]) -> list[str]:
    split = number(options, f"{ACTOR}.ulysses_sequence_parallel_size", 1)
    own = "ray_kwargs.ray_init.num_cpus"
    judge = "reward.reward_model"
    kind = device(nodes)
    rules = {
        f"{gpus} GPUs do not divide by {ACTOR}.ulysses_sequence_parallel_size; change it": gpus % split,
        f"sequence parallelism needs {MODEL}.use_remove_padding; set it to true": (
            split > 1 and not options.get(f"{MODEL}.use_remove_padding", True)
        ),
        f"the reward model needs {judge}.model_path and {judge}.rollout.name; set both": (
            REWARD in roles
            and not (options.get(f"{judge}.model_path") and options.get(f"{judge}.rollout.name"))
        ),
        f"{own} is for a Ray that verl starts, and a running cluster refuses it; remove it": own in options,
        "trainer.device is npu, but the nodes have GPUs; remove it": (
            options.get("trainer.device") == "npu" and kind == "GPU" and any(node.gpus for node in nodes)
        ),
    }
    return [text for text, broken in rules.items() if broken]


def _async_rules(options: Options, batches: Batches) -> list[str]:
    if not pools.samples_apart(options):
        return []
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


def _warnings(options: Options, batches: Batches) -> list[str]:
    warnings = {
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
        **{
            f"{name} does nothing; write {renamed(name)}": options.get(name, 1) != 1
            for name in (f"{ACTOR}.grad_clip", "critic.grad_clip")
        },
        f"{PY_EXECUTABLE} starts Ray's workers outside the runtime; they hang if a node lacks that program": (
            PY_EXECUTABLE in options
        ),
    }
    return [text for text, applies in warnings.items() if applies]


def _workload(options: Options, ranks: dict[str, int], batches: Batches, dynamic: bool) -> Workload:
    length = number(options, "data.max_prompt_length", 512) + number(options, "data.max_response_length", 512)
    sleepers = [SAMPLER] if options.get(f"{ROLLOUT}.free_cache_engine", True) else []
    sleepers += [REFERENCE, REWARD]
    sleepers += TRAINED if options.get(f"{ACTOR}.fsdp_config.optimizer_offload") else ()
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
        checkpoints=kept * saves,
        export_bytes=4 if lora_rank(options) else 2,
    )
