"""Translates a job into the flags of OpenRLHF 0.11.2: PPO on Ray, or SFT under DeepSpeed's launcher."""

from collections.abc import Iterator
from dataclasses import replace

from clusterctl.common.config.external import ExternalJob, ExternalPpoJob, SftJob
from clusterctl.common.runfolder import protocol
from clusterctl.control.engines import command, external, layout_search
from clusterctl.control.engines.base import Capacity, Demand, Launch, Settings
from clusterctl.control.engines.external import Options
from clusterctl.control.engines.openrlhf import recipes
from clusterctl.control.engines.openrlhf.rules import ppo_demand, sft_demand
from clusterctl.errors import BadSetting


def _both(name: str) -> tuple[str, str]:
    return f"actor.{name}", f"critic.{name}"


# Each table maps a key of the job to the flags that it sets. The *_FLAGS tables pass the value on unchanged.
_DEEPSPEED = {
    "train.zero_stage": ("ds.zero_stage",),
    "train.offload": ("ds.adam_offload",),
    "train.seed": ("train.seed",),
}
_DERIVED = {  # the flags that are worked out from a key
    "train.batch": ("train.batch_size",),
    "train.micro_batch": ("train.micro_batch_size",),
    "train.eval_every": ("eval.steps",),
    "checkpoint.every": ("ckpt.save_steps",),
    "checkpoint.keep": ("ckpt.max_num",),
}
PPO_DERIVED = _DERIVED | {
    "model.path": ("actor.model_name_or_path",),
    "algorithm.kl_in": ("algo.kl.use_loss",),
    "algorithm.kl_estimator": ("algo.kl.estimator",),
    "algorithm.entropy_coef": ("actor.entropy_coef",),
    "algorithm.dual_clip": ("actor.dual_clip",),
    "rollout.gpu_memory_utilization": ("vllm.gpu_memory_utilization",),
    "train.steps": ("data.max_samples",),
    "train.epochs": ("train.num_episodes",),
    "train.micro_tokens": ("train.max_tokens_per_gpu",),
    "train.warmup_steps": ("actor.lr_warmup_ratio",),
    "train.critic_warmup": ("critic.freezing_steps",),
    "train.gradient_checkpointing": ("actor.gradient_checkpointing_enable",),
    "placement.engines": ("vllm.num_engines",),
}
SFT_DERIVED = _DERIVED | {
    "model.path": ("model.model_name_or_path",),
    "train.steps": ("data.max_samples",),
    "train.epochs": ("train.max_epochs",),
    "train.warmup_steps": ("lr_warmup_ratio",),
    "train.lora_alpha": ("ds.lora.alpha",),
    "train.gradient_checkpointing": ("model.gradient_checkpointing_enable",),
}
PPO_FLAGS = _DEEPSPEED | {
    "algorithm.kl_coef": ("algo.kl.init_coef",),
    "algorithm.gamma": ("algo.advantage.gamma",),
    "algorithm.lam": ("algo.advantage.lambd",),
    "algorithm.clip": ("actor.eps_clip",),
    "algorithm.value_clip": ("critic.value_clip",),
    "rollout.prompts": ("rollout.batch_size",),
    "rollout.samples": ("rollout.n_samples_per_prompt",),
    "rollout.max_new_tokens": ("rollout.max_new_tokens",),
    "rollout.temperature": ("rollout.temperature",),
    "rollout.eval_temperature": ("eval.temperature",),
    "rollout.enforce_eager": ("vllm.enforce_eager",),
    "train.ppo_epochs": ("train.max_epochs",),
    "train.lr": ("actor.adam.lr",),
    "train.critic_lr": ("critic.adam.lr",),
    "train.schedule": _both("lr_scheduler"),
    "train.weight_decay": _both("adam.weight_decay"),
    "train.max_grad_norm": _both("max_norm"),
    "placement.tensor_parallel": ("vllm.tensor_parallel_size",),
}
PPO_KEYS = {*PPO_DERIVED, *recipes.KEYS, "algorithm.advantage", "algorithm.mismatch_cap"}
PPO_KEYS |= {"placement.mode", "placement.critics"}
PPO_VALUES = {
    "rollout.backend": ("auto", "vllm"),
    "train.lora_rank": (0,),  # OpenRLHF sends adapters to vLLM under names that vLLM does not know
    "checkpoint.score": ("eval/reward",),
    "checkpoint.order": ("max",),
}
SFT_FLAGS = _DEEPSPEED | {
    "data.max_tokens": ("data.max_len",),
    "train.lr": ("adam.lr",),
    "train.schedule": ("lr_scheduler",),
    "train.weight_decay": ("adam.weight_decay",),
    "train.max_grad_norm": ("max_norm",),
    "train.lora_rank": ("ds.lora.rank",),
    "train.lora_targets": ("ds.lora.target_modules",),
}
SFT_KEYS = {"train.lora_alpha"}  # taken too, though `SFT_FLAGS` has no flag for it
ESTIMATORS = {
    "gae": "gae",
    "grpo": "group_norm",
    "dr_grpo": "dr_grpo",
    "rloo": "rloo",
    "reinforce++": "reinforce",
}
NO_CLIP = [-(10**9), 10**9]


def prepare_ppo(job: ExternalPpoJob, nodes: list[Capacity]) -> Launch:
    """Returns the launch of a PPO job on OpenRLHF. Raises BadSetting for keys that OpenRLHF cannot honour."""
    external.refuse_the_rest(job, "OpenRLHF's PPO", {*PPO_FLAGS, *PPO_KEYS}, PPO_VALUES)
    wanted = job.placement
    if wanted.mode == "split" and job.has_critic and external.given(job).get("placement.critics") == 0:
        raise BadSetting(
            "placement.critics is 0, but OpenRLHF's critic shares the learners' GPUs only when all roles do; "
            'remove the key, or set placement.mode = "shared"',
            key="placement.critics",
        )
    if job.extra.get("train.async_enable") and job.data.eval and not job.train.eval_every:
        raise BadSetting(
            "data.eval needs train.eval_every with extra.train.async_enable, since OpenRLHF then evaluates "
            "only between steps, and not after the last two; set it, or remove data.eval",
            key="data.eval",
        )

    launch = layout_search.choose(job, _ppo_layouts(job, nodes), nodes)
    recipes.check(job, launch.demand.options)
    if job.reward is None and job.train.steps:
        launch.demand.warnings.append(
            f"without a [reward] the data is not repeated, so the run ends before train.steps unless it has "
            f"{job.train.steps * job.rollout.prompts} rows"
        )
    launch.demand.moves += layout_search.ZERO_MOVES + layout_search.TENSOR_PARALLEL_MOVES
    return launch


def _ppo_layouts(job: ExternalPpoJob, nodes: list[Capacity]) -> Iterator[tuple[Settings, Demand]]:
    """Yields the candidate layouts of a PPO job, largest first, each with the resources that it needs."""
    wanted = job.placement
    flags = _ppo_flags(job)
    estimator = external.estimator_option(job, "algo.advantage.estimator", ESTIMATORS)
    guarded = {**PPO_FLAGS, **PPO_DERIVED, **recipes.KEYS, **estimator}
    width = wanted.tensor_parallel
    shared = wanted.mode == "shared"
    room = int(sum(min(node.gpus, node.cpus) for node in nodes))
    has_reward_model = bool(job.reward and job.reward.model)
    reward_gpus = 1 if has_reward_model and not shared and not job.has_critic else 0
    critic_matches_policy = job.has_critic and not shared and not wanted.critics

    most = room - wanted.critics - reward_gpus
    if not shared:
        trained_groups = 2 if critic_matches_policy else 1
        if wanted.engines:
            most = (most - wanted.engines * width) // trained_groups
        else:
            most //= trained_groups + 1  # the engines get an equal part

    fixed = wanted.learners or None
    if not fixed and wanted.engines and shared:
        fixed = wanted.engines * width
    counts = layout_search.counts(fixed, most, layout_search.share(job))
    if shared:
        counts = [count for count in counts if count % width == 0]

    for learners in counts or [fixed or width]:
        critics = learners if critic_matches_policy else wanted.critics
        spare = learners if shared else room - learners - critics - reward_gpus
        engines = wanted.engines or max(1, spare // width)
        sizes = {"actor": learners, "ref": learners, "critic": critics or learners}
        sizes["reward"] = reward_gpus or sizes["critic"]

        layout: Options = {"vllm.num_engines": engines, "train.colocate_critic_reward": critics > 0}
        for role, total in sizes.items():
            per_node = next((count for count in layout_search.per_node(total, nodes) if count > 1), total)
            layout[f"{role}.num_nodes"] = total // per_node
            layout[f"{role}.num_gpus_per_node"] = per_node
        demand = ppo_demand(_with_extra(job, flags | layout, guarded), nodes)
        yield {"learners": learners, "critics": critics, "engines": engines}, demand


def _ppo_flags(job: ExternalPpoJob) -> Options:
    """Returns all of OpenRLHF's PPO flags for a job, except those of the layout and of [extra]."""
    algorithm = job.algorithm
    train = job.train
    given = external.given(job)
    shared = job.placement.mode == "shared"
    ranks_by_default = train.eval_every and job.checkpoint.every and job.checkpoint.leaves_out("keep")
    ranked = job.checkpoint.keep or job.checkpoint.score or ranks_by_default  # the best checkpoint is kept

    flags = {"actor.model_name_or_path": external.path("model.path", job.model.path)} | _ppo_inputs(job)
    flags |= external.direct(job, PPO_FLAGS) | recipes.flags(job) | _saving(job)
    flags |= dict.fromkeys(_both("lr_warmup_ratio"), external.warmup_share(job))
    if train.warmup_steps and train.schedule == "constant":
        flags |= dict.fromkeys(_both("lr_scheduler"), "constant_with_warmup")
    if "algorithm.mismatch_cap" in given:
        correction = {"level": "token", "mode": "clip", "threshold": [algorithm.mismatch_cap]}
        flags |= {f"algo.advantage.is_correction_{name}": value for name, value in correction.items()}
    if train.micro_batch:
        flags |= dict.fromkeys(("train.micro_batch_size", "rollout.micro_batch_size"), train.micro_batch)
    else:
        flags |= {"train.dynamic_batch_enable": True, "train.max_tokens_per_gpu": external.micro_tokens(job)}

    return flags | {
        "data.max_len": job.length,
        "data.max_samples": _prompt_limit(job),
        "train.num_episodes": train.epochs or 1,
        "train.batch_size": job.batch,
        "eval.n_samples_per_prompt": 1,
        "ckpt.best_metric_key": "none" if job.data.eval and not ranked else None,  # else it saves one more
        "algo.advantage.estimator": ESTIMATORS[algorithm.advantage],
        "algo.kl.use_loss": algorithm.kl_place == "loss",
        "algo.kl.estimator": algorithm.kl_kind,
        "actor.entropy_coef": algorithm.entropy_coef or None,
        "actor.dual_clip": given.get("algorithm.dual_clip"),
        "actor.gradient_checkpointing_enable": train.gradient_checkpointing is not False,
        "critic.freezing_steps": train.critic_warmup - 1,  # OpenRLHF counts steps from 0
        "reward.clip_range": NO_CLIP,
        "vllm.gpu_memory_utilization": job.rollout.gpu_memory_utilization or (0.5 if shared else 0.85),
        "train.colocate_all" if shared else "train.colocate_actor_ref": True,
        "vllm.enable_sleep": shared and not job.extra.get("train.async_enable"),
        "ds.enable_sleep": shared,
    }


def _prompt_limit(job: ExternalPpoJob) -> int | None:
    """Returns the number of prompts after which OpenRLHF must end the run, or None if it needs no limit.

    OpenRLHF applies the limit to the evaluation data too. A job with converted data and evaluation gets no
    limit, since its converted data already ends with the last step.
    """
    steps = external.steps(job)
    if not steps or (job.reward and job.data.eval):
        return None
    return steps * job.rollout.prompts


def _ppo_inputs(job: ExternalPpoJob) -> Options:
    """Returns OpenRLHF's flags for a job's data and reward.

    With a [reward], OpenRLHF reads our converted copy of the data. Without one, it reads the user's files.
    """
    data = job.data
    if job.reward is None:
        escaped = str(data.template).replace("{", "{{").replace("}", "}}").replace("{{prompt}}", "{}")
        return {
            "data.prompt_dataset": ",".join(external.train_paths(job)),
            "data.prompt_split": data.train_split,
            "eval.dataset": external.path("data.eval", data.eval_sets.get("eval")),
            "eval.split": data.eval and data.eval_split,
            "data.input_key": data.prompt,
            "data.label_key": external.given(job).get("data.answer"),
            "data.apply_chat_template": data.template == "chat",
            "data.input_template": data.template not in (None, "chat") and escaped,
        }
    return {
        "data.prompt_dataset": f"{external.CONVERTED}/train.jsonl",
        "eval.dataset": data.eval and f"{external.CONVERTED}/eval.jsonl",
        "data.input_key": "input",
        "data.label_key": "label",
        "reward.model_name_or_path": external.path("reward.model", job.reward.model),
        "reward.remote_url": None if job.reward.model else f"{external.CONVERTED}/reward.py",
    }


def prepare_sft(job: SftJob, nodes: list[Capacity]) -> Launch:
    """Returns the launch of an SFT job on OpenRLHF. Raises BadSetting for keys that it cannot honour."""
    external.refuse_the_rest(job, "OpenRLHF's SFT", {*SFT_FLAGS, *SFT_KEYS}, {})
    train = job.train
    steps = external.steps(job)
    device = external.device(nodes)
    flags: Options = {"model.model_name_or_path": external.path("model.path", job.model.path)}
    flags |= external.direct(job, SFT_FLAGS) | _saving(job)
    if train.warmup_steps and train.schedule == "constant":
        flags["lr_scheduler"] = "constant_with_warmup"
    flags |= {
        "data.dataset": f"{external.CONVERTED}/train.jsonl",
        "eval.dataset": job.data.eval and f"{external.CONVERTED}/eval.jsonl",
        "data.input_key": "input",
        "data.output_key": "output",
        "data.input_template": "{}",  # the job's own has been applied
        "data.max_samples": steps * job.batch if steps else 10**9,
        "train.max_epochs": train.epochs or 1,
        "train.batch_size": job.batch,
        "train.micro_batch_size": train.micro_batch or 1,
        "lr_warmup_ratio": external.warmup_share(job),
        "model.gradient_checkpointing_enable": train.gradient_checkpointing is not False,
        "ds.lora.alpha": external.lora_alpha(job),
        "ds.attn_implementation": "eager" if device == "NPU" else None,
    }
    options = _with_extra(job, flags, SFT_FLAGS | SFT_DERIVED)

    launch = layout_search.choose(job, _sft_layouts(job, options, nodes), nodes)
    demand = launch.demand
    demand.moves += layout_search.ZERO_MOVES
    placed = command.placed(demand.claims[0], demand.command, ranks="--no_ssh" in demand.command)
    return replace(launch, command=[*external.BRIDGE, *placed])


def _sft_layouts(job: SftJob, flags: Options, nodes: list[Capacity]) -> Iterator[tuple[Settings, Demand]]:
    """Yields the candidate layouts of an SFT job, largest first, each with the resources that it needs."""
    device = external.device(nodes)
    largest_node = max((node.devices for node in nodes), default=0)
    total = sum(node.devices for node in nodes)
    for learners in layout_search.counts(job.placement.learners, total, job.batch):
        hosts = 2 if learners > largest_node else 1  # 2 stands for any number above 1
        yield {"learners": learners}, sft_demand(flags, hosts, learners, device)


def _saving(job: ExternalJob) -> Options:
    """Returns OpenRLHF's flags for checkpoints and for the evaluation interval. An interval of -1 is off."""
    eval_steps = None
    if job.data.eval:
        eval_steps = job.train.eval_every or external.steps(job)
    return {
        "eval.steps": eval_steps or -1,
        "ckpt.output_dir": f"{{run}}/{protocol.MODEL}",
        "ckpt.path": f"{{run}}/{protocol.CHECKPOINTS}",
        "ckpt.save_steps": job.checkpoint.steps or -1,
        "ckpt.max_num": job.checkpoint.keep or 2,
        "ckpt.load_enable": True,
    }


def _with_extra(job: ExternalJob, flags: Options, table: external.Table) -> Options:
    """Merges the job's [extra] into the flags, and refuses a W&B key that would show on the command line."""
    if job.extra.get("logger.wandb.key", "env") != "env":
        raise BadSetting(
            'extra.logger.wandb.key would put a secret on the command line; set it to "env", and add '
            'secrets = ["WANDB_API_KEY"]',
            key="extra.logger.wandb.key",
        )
    return external.with_extra(job, flags, table)
