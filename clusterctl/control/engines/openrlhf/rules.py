"""Derives from OpenRLHF's flags the resources that it will request, and the settings that would fail.

Covers OpenRLHF 0.11.2, and the version 0.5 that is bundled with simpleRL-reason.
"""

import math
from dataclasses import replace

from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.control.engines.base import ACTORS, PACK, STRICT_PACK, STRICT_SPREAD, Capacity, Claim, Demand
from clusterctl.control.engines.batches import Batches
from clusterctl.control.engines.external import Options, device, number
from clusterctl.control.engines.memory.work import FROZEN, TRAINED, Workload

VERSION = "0.11.2"
PPO = "openrlhf.cli.train_ppo_ray"
SFT = "openrlhf.cli.train_sft"
PREFIXES = {POLICY: "actor", REFERENCE: "ref", CRITIC: "critic", REWARD: "reward"}
BATCH_FLAGS = {
    "prompts": "rollout.batch_size",
    "samples": "rollout.n_samples_per_prompt",
    "batch": "train.batch_size",
    "micro": "train.micro_batch_size",
    "forward": "rollout.micro_batch_size",
}
GROUPED = ("rloo", "reinforce_baseline", "group_norm", "dr_grpo")
ON_EACH_NODE = [  # of DeepSpeed's launcher; runner/launch/place.py fills these in
    *("--no_ssh", "--hostfile", "{hostfile}", "--include", "{devices}"),
    *("--node_rank", "{node_rank}", "--master_addr", "{master}"),
]
NOT_ON_NPUS = (
    "OpenRLHF's PPO asks Ray for GPU bundles, which Ascend nodes do not offer (theirs are NPU), so it would "
    'wait for ever; only task = "sft" runs there'
)
ONE = {"GPU": 1.0, "CPU": 1.0}

Sizes = dict[str, tuple[int, int]]  # each role's nodes, and its GPUs on each


def words(flags: Options) -> list[str]:
    """Formats flags as the words of a command line. True gives a bare flag, and False leaves the flag out."""
    found = []
    for name, value in flags.items():
        if isinstance(value, list):
            found += [f"--{name}", *map(str, value)]
        elif isinstance(value, str) and value.startswith("-"):
            found.append(f"--{name}={value}")
        elif value is True:
            found.append(f"--{name}")
        elif value is not False:
            found += [f"--{name}", str(value)]
    return found


def size_of(flags: Options, role: str) -> tuple[int, int]:
    """Returns the number of nodes, and of GPUs per node, that OpenRLHF's flags give to a role."""
    prefix = PREFIXES[role]
    return number(flags, f"{prefix}.num_nodes", 1, 0), number(flags, f"{prefix}.num_gpus_per_node", 8, 0)


def kept_checkpoints(flags: Options) -> int:
    """Returns how many checkpoints stay. Under a limit of 0 or -1, each save deletes all earlier ones."""
    return max(1, number(flags, "ckpt.max_num", 3, -1))


def has_lora(flags: Options) -> bool:
    return number(flags, "ds.lora.rank", 0, -1) > 0


def role_sizes(flags: Options, box: bool = False) -> Sizes:
    """Returns the number of nodes, and of GPUs per node, of each role that OpenRLHF would start."""
    scored = flags.get("reward.remote_url") or flags.get("train.agent_func_path")
    exists = {
        POLICY: True,
        REFERENCE: box or number(flags, "algo.kl.init_coef", 0.01) > 0,
        CRITIC: flags.get("algo.advantage.estimator", "gae") == "gae",
        REWARD: not scored and (not box or "reward.model_name_or_path" in flags),
    }
    return {role: size_of(flags, role) for role in PREFIXES if exists[role]}


def ppo_demand(flags: Options, nodes: list[Capacity], box: bool = False) -> Demand:
    """Returns the resources, batch sizes and problems of an OpenRLHF PPO run with these flags.

    `box` means that the script is simpleRL-reason's train_ppo_ray_box.py, with its flags renamed to those of
    0.11.2.
    """
    sizes = role_sizes(flags, box)
    gpus = {role: max(1, hosts * each) for role, (hosts, each) in sizes.items()}
    engines = number(flags, "vllm.num_engines", 0, 0)
    width = number(flags, "vllm.tensor_parallel_size", 1)
    claims, problems = _groups(flags, sizes, box)
    hybrid = bool(flags.get("train.colocate_all") and not flags.get("train.async_enable"))
    if engines and hybrid:
        claims[0] = replace(claims[0], roles=(*claims[0].roles, SAMPLER))
        if engines * width != gpus[POLICY]:
            problems.append(
                f"{engines} engines x {width} GPUs must equal the policy's {gpus[POLICY]} when all roles "
                "share GPUs; change the number of engines"
            )
    elif engines:
        sampler = Claim((SAMPLER,), engines * width, ONE, ACTORS if box and width == 1 else PACK)
        if box:
            claims.append(sampler)
        elif _shares(flags):  # the group that the policy shares is made before the engines
            claims.insert(1, sampler)
        else:
            claims.insert(0, sampler)

    batches = _ppo_batches(flags, gpus, box)
    sleepers = _sleepers(flags, hybrid)
    utilization = number(flags, "vllm.gpu_memory_utilization", 0.95)
    ranks = dict(gpus)
    if engines:
        ranks[SAMPLER] = width
    work = _workload(flags, "actor", ranks, batches)
    work = replace(work, sleepers=sleepers, utilization=utilization)

    problems += _box_rules(flags, gpus) if box else _rules(flags, sizes, batches)
    warnings = _warnings(flags, batches, hybrid, width, nodes)
    command = ["python", "-m", PPO, *words(flags)]
    demand = Demand(command, claims, batches, work, problems, warnings, options=flags)
    if device(nodes) == "NPU":
        return replace(demand, workload=None, misfit=NOT_ON_NPUS)
    return demand


def _ppo_batches(flags: Options, gpus: dict[str, int], box: bool) -> Batches:
    """Reads the batch sizes from OpenRLHF's PPO flags. `gpus` holds the number of GPUs of each role."""
    ranks = {role: _data_parallel_ranks(flags, count) for role, count in gpus.items()}
    dynamic = flags.get("train.dynamic_batch_enable")
    default_micro = 4 if box else 1
    return Batches(
        batch=number(flags, "train.batch_size", 128),
        micro=1 if dynamic else number(flags, "train.micro_batch_size", default_micro),
        trained={role: ranks[role] for role in TRAINED if role in ranks},
        prompts=number(flags, "rollout.batch_size", 1024),
        samples=number(flags, "rollout.n_samples_per_prompt", 1),
        forward=1 if dynamic else number(flags, "rollout.micro_batch_size", 1),
        scoring={} if box else ranks,
        padded=box,
        names=BATCH_FLAGS,
    )


def _sleepers(flags: Options, hybrid: bool) -> tuple[str, ...]:
    """Returns the roles that OpenRLHF moves off the GPU while another role works."""
    sleepers = []
    if hybrid and flags.get("vllm.enable_sleep"):
        sleepers.append(SAMPLER)
    if flags.get("ds.enable_sleep"):
        sleepers.extend(TRAINED)
    sleepers += [role for role in FROZEN if flags.get(f"{PREFIXES[role]}.offload")]
    return tuple(sleepers)


def sft_demand(flags: Options, hosts: int, gpus: int, kind: str) -> Demand:
    """Returns the resources, batch sizes and problems of an OpenRLHF SFT run on `gpus` ranks.

    If `hosts` is 1, all ranks must be on one node. `kind` is "GPU" or "NPU".
    """
    batch = number(flags, "train.batch_size", 128)
    micro = number(flags, "train.micro_batch_size", 8)
    batches = Batches(batch, micro, {POLICY: _data_parallel_ranks(flags, gpus)}, names=BATCH_FLAGS)
    claim = Claim((POLICY,), gpus, {kind: 1, "CPU": 1})
    if hosts == 1:
        claim = Claim((POLICY,), 1, {kind: gpus, "CPU": gpus}, STRICT_PACK)

    command = ["deepspeed"]
    if hosts > 1:
        command += ON_EACH_NODE
    command += ["--master_port", "{port}", "--module", SFT, *words(flags)]

    packing = flags.get("ds.packing_samples")
    chat = flags.get("data.apply_chat_template")
    flash = "flash" in str(flags.get("ds.attn_implementation", "flash")) or packing
    ring = number(flags, "ds.ring_attn_size", 1) > 1
    problems = []
    if kind == "NPU" and flash:
        problems.append(
            "flash attention and packing need CUDA; on NPUs set ds.attn_implementation to eager, and leave "
            "ds.packing_samples off"
        )
    if flags.get("data.multiturn") and not chat:
        problems.append("data.multiturn needs data.apply_chat_template; add it")
    if ring and not packing:
        problems.append("ds.ring_attn_size needs ds.packing_samples; add it")
    problems += _interval_rules(flags)

    work = _workload(flags, "model", {POLICY: gpus}, batches)
    return Demand(command, [claim], batches, work, problems, options=flags)


def _data_parallel_ranks(flags: Options, gpus: int) -> int:
    per_rank = number(flags, "ds.ring_attn_size", 1) * number(flags, "ds.tensor_parallel_size", 1)
    return max(1, gpus // per_rank)


def _shares(flags: Options) -> bool:
    """Returns whether OpenRLHF's flags put the policy and the reference model on the same GPUs."""
    return bool(flags.get("train.colocate_actor_ref") or flags.get("train.colocate_all"))


def _groups(flags: Options, sizes: Sizes, box: bool) -> tuple[list[Claim], list[str]]:
    """Returns the resource claims of the roles that run under DeepSpeed, and any problems with their sizes.

    Roles that share GPUs are placed in the bundles of the first of those roles.
    """
    first = {role: POLICY if flags.get("train.colocate_all") else role for role in sizes}
    equal = []  # pairs of roles that must have the same size
    if _shares(flags) and REFERENCE in sizes:
        first[REFERENCE] = POLICY
        equal.append((POLICY, REFERENCE))
    if flags.get("train.colocate_critic_reward") and CRITIC in sizes:
        first |= {role: CRITIC for role in (CRITIC, REWARD) if role in sizes}
        equal.append((CRITIC, REWARD))
    claims = []
    problems = []
    for one, other in equal:
        if sizes[one] != size_of(flags, other):
            shapes = [f"{hosts} x {each}" for hosts, each in (sizes[one], size_of(flags, other))]
            problems.append(
                f"the {one} has {shapes[0]} GPUs and the {other} {shapes[1]}, but colocated roles must have "
                "the same nodes and GPUs per node; make them equal"
            )
    for role, (hosts, each) in sizes.items():
        if not hosts * each:
            problems.append(f"the {role} has {hosts} x {each} GPUs; give it at least one")
        elif first[role] == role:
            roles = tuple(other for other in sizes if first[other] == role)
            grouped = each > 1 or (role == POLICY and _shares(flags)) or (role, REWARD) in equal
            if box and grouped:
                claims.append(Claim(roles, hosts, {"GPU": each, "CPU": each}, STRICT_SPREAD))
            else:
                claims.append(Claim(roles, hosts * each, ONE, PACK if grouped else ACTORS))
        else:
            room = math.prod(sizes[first[role]])
            if hosts * each > room:
                problems.append(
                    f"the {role} has {hosts * each} ranks, but shares the {first[role]}'s {room} GPUs; "
                    "lower it"
                )
    return claims or [Claim((POLICY,), 1, ONE)], problems


def _workload(flags: Options, model: str, ranks: dict[str, int], batches: Batches) -> Workload:
    """Reads the settings that decide memory use from OpenRLHF's flags.

    `model` is the prefix of the model's flags: "actor" for PPO, and "model" for SFT.
    """
    length = number(flags, "data.max_len", 2048)
    dynamic = flags.get("train.dynamic_batch_enable")
    saves = number(flags, "ckpt.save_steps", -1, -1) > 0
    best = model == "actor" and "eval.dataset" in flags and flags.get("ckpt.best_metric_key") != "none"
    checkpoints = kept_checkpoints(flags)
    if not saves:
        checkpoints = 0
    if best:
        checkpoints += 1

    return Workload(
        model=str(flags.get(f"{model}.model_name_or_path", "")),
        ranks=ranks,
        zero_stage=number(flags, "ds.zero_stage", 2, 0),
        length=length,
        tokens=number(flags, "train.max_tokens_per_gpu", 16192) if dynamic else batches.micro * length,
        offload=bool(flags.get("ds.adam_offload")),
        lora=has_lora(flags),
        recompute=bool(flags.get(f"{model}.gradient_checkpointing_enable")),
        checkpoints=checkpoints,
    )


def _rules(flags: Options, sizes: Sizes, batches: Batches) -> list[str]:
    """Returns a message for each combination of PPO flags that OpenRLHF 0.11.2 cannot run."""
    estimator = flags.get("algo.advantage.estimator")
    grouped = estimator in GROUPED or flags.get("algo.dynamic_filtering_enable")
    asynchronous = flags.get("train.async_enable")
    sleeps = flags.get("vllm.enable_sleep") and flags.get("train.colocate_all")
    images = number(flags, "data.max_images_per_prompt", 0, -1) > 0
    lacks_async = not asynchronous and (
        flags.get("train.partial_rollout_enable")
        or number(flags, "rollout.vllm_generate_batch_size", 0, 0) > batches.prompts
    )

    problems = []
    if REWARD in sizes and "reward.model_name_or_path" not in flags:
        problems.append("the reward has no source; give reward.remote_url or reward.model_name_or_path")
    if REWARD in sizes and "eval.dataset" in flags:
        problems.append(
            "OpenRLHF evaluates only with a reward function or service, not a reward model; remove the "
            "evaluation data"
        )
    if not flags.get("vllm.num_engines"):
        problems.append("OpenRLHF samples only with vLLM; set vllm.num_engines")
    if grouped and batches.samples < 2:
        problems.append(
            "the estimator or the filter compares the responses to one prompt; set "
            "rollout.n_samples_per_prompt to 2 or more"
        )
    if has_lora(flags):
        problems.append("OpenRLHF's PPO cannot send LoRA weights to vLLM; train all the weights")
    if lacks_async:
        problems.append(
            "partial rollouts and a larger vllm_generate_batch_size need train.async_enable; add it"
        )
    if asynchronous and sleeps:
        problems.append("train.async_enable rules out vllm.enable_sleep; remove one")
    if flags.get("algo.dynamic_filtering_enable") and REWARD in sizes:
        problems.append(
            "algo.dynamic_filtering_enable needs a reward function or service, not a reward model; remove it"
        )
    if images and (CRITIC in sizes or flags.get("ds.packing_samples")):
        problems.append(
            "data.max_images_per_prompt rules out a critic and packing; choose another estimator than gae, "
            "and leave ds.packing_samples off"
        )
    return problems + _interval_rules(flags)


def _interval_rules(flags: Options) -> list[str]:
    """Returns a message for each save or evaluation interval of 0, which OpenRLHF would divide by."""
    zeros = [name for name in ("ckpt.save_steps", "eval.steps") if flags.get(name) == 0]
    return [
        f"{name} is 0, which ends OpenRLHF after one step; write -1 for no interval"
        for name in zeros
        if flags[name] is not False  # which removes the flag
    ]


def _box_rules(flags: Options, gpus: dict[str, int]) -> list[str]:
    """Returns a message for each setting that simpleRL-reason's train_ppo_ray_box.py cannot run."""
    odd = [role for role in TRAINED if role in gpus and gpus[role].bit_count() != 1]
    problems = [f"the {role} has {gpus[role]} GPUs, but must have a power of two" for role in odd]
    if gpus[POLICY] % gpus.get(CRITIC, 1):
        problems.append(f"the policy's {gpus[POLICY]} GPUs must be a multiple of the critic's {gpus[CRITIC]}")
    if flags.get("ds.zero_stage") == 3 and not flags.get("vllm.num_engines"):
        problems.append("ZeRO-3 needs vLLM; set vllm.num_engines")
    return problems


def _warnings(flags: Options, batches: Batches, hybrid: bool, width: int, nodes: list[Capacity]) -> list[str]:
    """Returns warnings about PPO flags that may make OpenRLHF run out of memory, hang or be slow."""
    found = []
    if hybrid and number(flags, "vllm.gpu_memory_utilization", 0.95) > 0.9:
        found.append(
            "vLLM takes nearly all of the GPUs that it shares; set vllm.gpu_memory_utilization to 0.5"
        )
    limit = flags.get("data.max_samples")
    rest = limit % batches.prompts if isinstance(limit, int) and batches.prompts else 0
    if rest and batches.scoring and batches.divide and not replace(batches, prompts=rest).divide:
        found.append(
            f"data.max_samples leaves {rest} prompts for the last step, which do not divide as the others "
            f"do and may hang it; make it a multiple of {batches.prompts}"
        )
    sizes = [node.gpus for node in nodes if node.gpus]
    if len(sizes) > 1 and any(size % width for size in sizes):
        found.append(
            f"an engine of {width} GPUs may span two nodes, which is slow: not every node has a multiple"
        )
    return found
