"""Translates a job into the Hydra overrides of verl 0.9.1."""

from collections.abc import Iterator

from clusterctl.common.config.external import ExternalPpoJob
from clusterctl.common.runfolder import protocol
from clusterctl.control.engines import external, layout_search
from clusterctl.control.engines.base import Capacity, Demand, Launch, Settings
from clusterctl.control.engines.external import Options
from clusterctl.control.engines.verl import recipes, rules
from clusterctl.control.engines.verl.rules import ACTOR, MODEL, REF, ROLLOUT
from clusterctl.errors import BadSetting


def _both(name: str) -> tuple[str, str]:
    return f"{ACTOR}.{name}", f"critic.{name}"


OVERRIDES = {  # for each key of a job, the options that take its value unchanged
    "data.max_prompt_tokens": ("data.max_prompt_length",),
    "algorithm.gamma": ("algorithm.gamma",),
    "algorithm.lam": ("algorithm.lam",),
    "algorithm.clip": tuple(f"{ACTOR}.clip_ratio{side}" for side in ("_low", "_high", "")),
    "algorithm.dual_clip": (f"{ACTOR}.clip_ratio_c",),
    "algorithm.value_clip": ("critic.cliprange_value",),
    "algorithm.entropy_coef": (f"{ACTOR}.entropy_coeff",),
    "rollout.prompts": ("data.train_batch_size",),
    "rollout.samples": (f"{ROLLOUT}.n",),
    "rollout.max_new_tokens": ("data.max_response_length",),
    "rollout.temperature": (f"{ROLLOUT}.temperature",),
    "rollout.eval_temperature": (f"{ROLLOUT}.val_kwargs.temperature",),
    "rollout.enforce_eager": (f"{ROLLOUT}.enforce_eager",),
    "rollout.gpu_memory_utilization": (f"{ROLLOUT}.gpu_memory_utilization",),
    "train.ppo_epochs": (f"{ACTOR}.ppo_epochs",),
    "train.lr": (f"{ACTOR}.optim.lr",),
    "train.critic_lr": ("critic.optim.lr",),
    "train.schedule": _both("optim.lr_scheduler_type"),
    "train.warmup_steps": _both("optim.lr_warmup_steps"),
    "train.weight_decay": _both("optim.weight_decay"),
    "train.max_grad_norm": _both("optim.clip_grad"),
    "train.offload": (f"{ACTOR}.fsdp_config.optimizer_offload", "critic.fsdp.optimizer_offload"),
    "train.lora_rank": (f"{MODEL}.lora_rank",),
    "train.lora_targets": (f"{MODEL}.target_modules",),
    "train.seed": ("data.seed", f"{ROLLOUT}.seed"),
    "placement.tensor_parallel": (f"{ROLLOUT}.tensor_model_parallel_size",),
}
DERIVED = {  # the options that are worked out from a key
    "model.path": (f"{MODEL}.path",),
    "train.batch": (f"{ACTOR}.ppo_mini_batch_size",),
    "train.micro_batch": (f"{ACTOR}.ppo_micro_batch_size_per_gpu",),
    "train.micro_tokens": (f"{ACTOR}.ppo_max_token_len_per_gpu",),
    "train.steps": ("trainer.total_training_steps",),
    "train.epochs": ("trainer.total_epochs",),
    "train.eval_every": ("trainer.test_freq",),
    "train.critic_warmup": ("trainer.critic_warmup",),
    "train.lora_alpha": (f"{MODEL}.lora_alpha",),
    "train.gradient_checkpointing": (f"{MODEL}.enable_gradient_checkpointing",),
    "checkpoint.every": ("trainer.save_freq",),
    "checkpoint.keep": ("trainer.max_actor_ckpt_to_keep",),
}
KEYS = {*DERIVED, *recipes.KEYS, "placement.engines"}
KEYS |= {f"algorithm.{key}" for key in ("advantage", "kl_coef", "kl_in", "kl_estimator", "mismatch_cap")}
VALUES = {
    "rollout.backend": ("auto", "vllm"),
    "train.schedule": ("constant", "cosine"),
    "train.zero_stage": (2, 3),  # FSDP without and with resharding
    "placement.mode": ("shared",),
    "placement.critics": (0,),
}
ESTIMATORS = {
    "gae": "gae",
    "grpo": "grpo",
    "dr_grpo": "grpo",
    "rloo": "rloo",
    "reinforce++": "reinforce_plus_plus",
}
KL = {  # by where the penalty goes: its switch, its weight and its estimator
    "reward": ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty"),
    "loss": (f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type"),
}
# The bridge has applied the template. A message's content stays bare, for a reward model's own template.
AS_WRITTEN = "{% for message in messages %}{{ message.templated or message.content }}{% endfor %}"
AT_THE_END = 10**9  # an interval that is never reached; verl still saves and evaluates after the last step


def prepare(job: ExternalPpoJob, nodes: list[Capacity]) -> Launch:
    """Returns the launch of a PPO job on verl. Raises BadSetting for keys that verl cannot honour."""
    external.refuse_the_rest(job, "verl", {*OVERRIDES, *KEYS}, VALUES)
    for name, value in job.extra.items():
        dead = rules.dead_keys({name: value})
        if dead:
            raise BadSetting(f"extra.{dead[0]}", key=f"extra.{name}")
    if job.reward is None:
        conversion_keys = {"data.answer", "data.template"} & external.given(job).keys()
        if conversion_keys:
            key = min(conversion_keys)
            raise BadSetting(
                f"{key} needs a [reward]: without one, verl reads the data as it is; add one", key=key
            )

    launch = layout_search.choose(job, _layouts(job, nodes), nodes)
    wanted = job.placement
    demand = launch.demand
    recipes.check(job, demand.options)
    if job.rollout.refill:
        demand.warnings.append(recipes.NO_LIMIT)
    if demand.batches and not demand.batches.padded:  # a job's batch has to divide
        demand.warnings = [warning for warning in demand.warnings if warning != rules.PADS]
    if wanted.learners and wanted.engines and wanted.learners != wanted.engines * wanted.tensor_parallel:
        demand.problems.append(
            f"verl samples on all {wanted.learners} placement.learners, which is not {wanted.engines} "
            f"placement.engines x {wanted.tensor_parallel} tensor_parallel; remove one of the two keys"
        )
    demand.moves += [*reversed(layout_search.ZERO_MOVES), *layout_search.TENSOR_PARALLEL_MOVES]
    demand.moves += [{f"extra.{rules.STORAGE_UNITS}": 1}]
    return launch


def _layouts(job: ExternalPpoJob, nodes: list[Capacity]) -> Iterator[tuple[Settings, Demand]]:
    """Yields the candidate layouts of a verl job, largest first, each with the resources that it needs."""
    wanted = job.placement
    options = _overrides(job)
    width = wanted.tensor_parallel
    kl = KL[job.algorithm.kl_place]
    guarded = {**OVERRIDES, **DERIVED, "algorithm.kl_coef": kl[1:], "algorithm.kl_estimator": kl[2:]}
    guarded |= recipes.KEYS
    guarded |= external.estimator_option(job, "algorithm.adv_estimator", ESTIMATORS)

    fixed = wanted.learners or None
    if not fixed and wanted.engines:
        fixed = wanted.engines * width
    counts = layout_search.counts(fixed, sum(node.devices for node in nodes), layout_search.share(job))
    counts = [count for count in counts if count % width == 0]

    for total in counts or [fixed or width]:
        parts = layout_search.per_node(total, nodes)
        with_whole_engines = [part for part in parts if part % width == 0]
        for each in with_whole_engines or parts[:1]:
            layout = {"trainer.nnodes": total // each, "trainer.n_gpus_per_node": each}
            demand = rules.demand(external.with_extra(job, options | layout, guarded), nodes)
            yield {"learners": total, "engines": max(1, total // width)}, demand


def _overrides(job: ExternalPpoJob) -> Options:
    """Returns all of verl's overrides for a job, except those of the layout and of [extra]."""
    train = job.train
    every = job.checkpoint.steps
    model = external.path("model.path", job.model.path)
    recompute = train.gradient_checkpointing is not False
    reshard = external.given(job).get("train.zero_stage") != 2

    options = {f"{MODEL}.path": model, "critic.model.path": model} | _inputs(job)
    options |= external.direct(job, OVERRIDES) | _algorithm(job) | recipes.overrides(job)
    tokens = (train.micro_batch or 0) * job.length or external.micro_tokens(job)
    options[f"+{rules.CRITIC_TOKENS}"] = tokens
    if train.micro_batch:
        sizes = [*_both("ppo_micro_batch_size_per_gpu")]
        sizes += [f"{role}.log_prob_micro_batch_size_per_gpu" for role in (ROLLOUT, REF)]
        options |= dict.fromkeys(sizes, train.micro_batch)
    else:
        options[f"{ACTOR}.use_dynamic_bsz"] = True
        options |= dict.fromkeys(_both("ppo_max_token_len_per_gpu"), tokens)
    if train.lora_rank:
        options |= {f"{MODEL}.lora_alpha": external.lora_alpha(job), f"{ROLLOUT}.load_format": "safetensors"}
    else:
        options[f"{ACTOR}.checkpoint.save_contents"] = ["model", "optimizer", "extra", "hf_model"]

    return options | {
        f"{ACTOR}.ppo_mini_batch_size": max(1, job.batch // job.rollout.samples),
        f"{ACTOR}.fsdp_config.reshard_after_forward": reshard,
        "critic.fsdp.reshard_after_forward": reshard,
        f"{MODEL}.enable_gradient_checkpointing": recompute,
        "critic.model.enable_gradient_checkpointing": recompute,
        f"{ROLLOUT}.name": "vllm",
        f"{ROLLOUT}.max_model_len": job.length,
        f"{ROLLOUT}.val_kwargs.do_sample": job.rollout.eval_temperature > 0,
        "trainer.total_epochs": train.epochs or external.steps(job),  # an epoch has at least one step
        "trainer.total_training_steps": external.steps(job),
        "trainer.critic_warmup": train.critic_warmup and train.critic_warmup + 1,  # the policy's first step
        "trainer.val_before_train": bool(job.data.eval),
        "trainer.test_freq": (train.eval_every or AT_THE_END) if job.data.eval else -1,
        "trainer.default_local_dir": f"{{run}}/{protocol.CHECKPOINTS}",
        "trainer.save_freq": every or AT_THE_END,
        "trainer.max_actor_ckpt_to_keep": job.checkpoint.keep or 2,
        "trainer.max_critic_ckpt_to_keep": job.checkpoint.keep or 2,
        "trainer.checkpoint_callback_class": "clusterctl.bridge.hooks.VerlCallback",
        "+trainer.stop_file": f"{{run}}/{protocol.STOP}",
        "trainer.experiment_name": job.name,
        "trainer.logger": ["console"],
    }


def _algorithm(job: ExternalPpoJob) -> Options:
    """Returns verl's overrides for the job's advantage estimator, KL penalty and mismatch correction."""
    algorithm = job.algorithm
    options: Options = {"algorithm.adv_estimator": ESTIMATORS[algorithm.advantage]}
    if algorithm.advantage == "dr_grpo":
        options["algorithm.norm_adv_by_std_in_grpo"] = False
        options[f"{ACTOR}.loss_agg_mode"] = "seq-mean-token-sum-norm"
        options[f"{ACTOR}.loss_scale_factor"] = job.rollout.max_new_tokens  # else a pass's longest response
    if algorithm.kl_coef:
        options |= zip(KL[algorithm.kl_place], (True, algorithm.kl_coef, algorithm.kl_kind), strict=True)
    if "algorithm.mismatch_cap" in external.given(job):
        options["algorithm.rollout_correction.rollout_is"] = "token"
        options["algorithm.rollout_correction.rollout_is_threshold"] = algorithm.mismatch_cap
    return options


def _inputs(job: ExternalPpoJob) -> Options:
    """Returns verl's overrides for a job's data and reward.

    verl loads evaluation data even if it never evaluates, so a job without any is given one training row.
    """
    data = job.data
    converted = external.CONVERTED
    options: Options = {"data.val_max_samples": None if data.eval else 1}
    if job.reward is None:
        files = external.train_paths(job)
        options["data.train_files"] = files if isinstance(data.train, list) else files[0]
        options["data.val_files"] = external.path("data.eval", data.eval_sets.get("eval")) or files[0]
        return options | {"data.prompt_key": data.prompt}
    options |= {
        "data.train_files": f"{converted}/train.jsonl",
        "data.val_files": f"{converted}/{'eval' if data.eval else 'train'}.jsonl",
        "+data.apply_chat_template_kwargs.chat_template": AS_WRITTEN,
    }
    if job.reward.model is None:
        return options | {"reward.custom_reward_function.path": f"{converted}/reward.py"}
    return options | {
        "reward.reward_model.enable": True,
        "reward.reward_model.model_path": external.path("reward.model", job.reward.model),
        "reward.reward_model.rollout.name": "vllm",
        "reward.reward_model.rollout.tensor_model_parallel_size": job.placement.tensor_parallel,
    }
