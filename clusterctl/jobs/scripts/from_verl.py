"""Takes the job's keys out of verl's overrides. With `own`, the job stays with verl."""

from typing import Any

from clusterctl.engines import verl, verl_rules
from clusterctl.engines.native import Options, number
from clusterctl.engines.verl_rules import ACTOR, MODEL, REF, ROLLOUT
from clusterctl.jobs.scripts.imported import Imported, move
from clusterctl.jobs.scripts.launch import Script

# Where verl's defaults differ from a job's.
DEFAULTS = {
    "data.train_batch_size": 1024,
    f"{ACTOR}.ppo_mini_batch_size": 256,
    f"{ACTOR}.optim.weight_decay": 0.01,
    f"{ROLLOUT}.tensor_model_parallel_size": 2,
}
TWINS = {  # the defaults of options that a job's key sets together with another
    f"{ACTOR}.clip_ratio_high": 0.2,
    "critic.optim.lr_scheduler_type": "constant",
    "critic.optim.lr_warmup_steps": -1,
    "critic.optim.weight_decay": 0.01,
    "critic.optim.clip_grad": 1.0,
    "critic.fsdp.optimizer_offload": False,
}
ADVANTAGES = {theirs: ours for ours, theirs in reversed(verl.ESTIMATORS.items())}
KL_KINDS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", "k1": "k1", "k2": "k2", "k3": "k3"}


def ppo(script: Script, options: Options, result: Imported, own: bool) -> None:
    options |= DEFAULTS | options
    for name in [name for name in options if verl_rules.dead_keys({name: None})]:
        options[f"reward.{name.lstrip('+')}".replace(".model.path", ".model_path")] = options.pop(name)
        result.notes.append(f"{name} now lies under reward., since verl {verl_rules.VERSION} ignores it here")
    samples, mini = number(options, f"{ROLLOUT}.n", 1), number(options, f"{ACTOR}.ppo_mini_batch_size", 256)
    result.set("train.batch", mini * samples)
    gpus = number(options, "trainer.nnodes", 1) * number(options, "trainer.n_gpus_per_node", 8)
    result.set("placement.learners", gpus)
    if isinstance(options.get(f"{MODEL}.target_modules"), str):
        result.dropped += [f"target_modules = {options.pop(f'{MODEL}.target_modules')}"]
    critic = options.get("algorithm.adv_estimator", "gae") == "gae"
    twins = {name: value for name, value in TWINS.items() if critic or not name.startswith("critic.")}
    move(options, result, verl.OVERRIDES, twins)
    result.set("model.path", model := options.pop(f"{MODEL}.path", None))
    result.set("train.zero_stage", 3)
    result.set("train.gradient_checkpointing", options.pop(f"{MODEL}.enable_gradient_checkpointing", None))
    alpha = options.pop(f"{MODEL}.lora_alpha", 16)
    result.set("train.lora_alpha", alpha if result.job["train"].get("lora_rank") else None)
    result.set("train.critic_warmup", max(0, number(options, "trainer.critic_warmup", 0, 0) - 1) or None)
    steps, epochs = (
        options.pop("trainer.total_training_steps", "null"),
        options.pop("trainer.total_epochs", 30),
    )
    result.set(*(("train.epochs", epochs) if steps == "null" else ("train.steps", steps)))
    result.set("checkpoint.every", max(0, number(options, "trainer.save_freq", -1, -1)))
    if result.job["checkpoint"]["every"] and "trainer.max_actor_ckpt_to_keep" not in options:
        result.dropped.append("keeping every checkpoint: the job keeps the last 2; see checkpoint.keep")
    result.name(options.pop("trainer.experiment_name", script.path.stem))
    _data(options, result, own)
    _algorithm(options, result)
    _micro_batch(options, result)
    if "trainer.default_local_dir" in options:
        result.dropped.append(f"saving to {options['trainer.default_local_dir']}: all goes to the run folder")
    if options.pop("trainer.logger", "console") not in ("console", ["console"]):
        result.dropped.append("trainer.logger: every run writes TensorBoard files; see [wandb] for W&B")
    _drop(options, f"{ACTOR}.ppo_mini_batch_size")
    _drop(options, "trainer.nnodes", "trainer.n_gpus_per_node", "trainer.critic_warmup")
    _drop(options, "trainer.default_local_dir", "trainer.save_freq", "trainer.test_freq")
    _drop(options, "critic.model.path", value=model)
    _drop(options, f"{ROLLOUT}.name", value="vllm")


def _drop(options: Options, *names: str, value: Any = ...) -> None:
    """Those that the job now says; with `value`, only where they have it."""
    for name in names:
        if value is ... or options.get(name) == value:
            options.pop(name, None)


def _data(options: Options, result: Imported, own: bool) -> None:
    for key, name in (("data.train", "data.train_files"), ("data.eval", "data.val_files")):
        files = options.get(name)
        result.set(key, files[0] if isinstance(files, list) and files else files)
        if not isinstance(files, list) or len(files) == 1:
            _drop(options, name)
    result.set("data.prompt", options.pop("data.prompt_key", None))
    if "eval" in result.job.get("data", {}):
        result.set("train.eval_every", max(0, number(options, "trainer.test_freq", -1, -1)) or None)
    function = options.get("reward.custom_reward_function.path")
    if own:
        result.notes.append("there is no [reward]: verl calls the script's own, on the data as it is")
        if function and not str(function).startswith("/"):
            result.job.setdefault("working_dir", ".")
        return
    result.set("data.answer", "reward_model.ground_truth")
    if function:
        result.set("reward.function", f"{function}:score")
        result.notes.append(f"add score(prompt, response, answer) to {function}, which is written for verl")
    elif options.get("reward.reward_model.enable"):
        result.set("reward.model", options.pop("reward.reward_model.model_path", None))
    else:
        result.set("reward.rule", "math")
        result.notes.append(
            "verl picks its reward by data_source; the rule math takes its place, so check it"
        )
    _drop(options, "reward.custom_reward_function.path", "reward.reward_model.enable")


def _algorithm(options: Options, result: Imported) -> None:
    estimator = str(options.get("algorithm.adv_estimator", "gae"))
    result.set("algorithm.advantage", ADVANTAGES.get(estimator, "reinforce++"))
    if estimator in ADVANTAGES:
        _drop(options, "algorithm.adv_estimator")
    in_loss, in_reward = options.get(f"{ACTOR}.use_kl_loss"), options.get("algorithm.use_kl_in_reward")
    names = verl.KL["loss" if in_loss else "reward"]
    if in_loss or in_reward:
        result.set("algorithm.kl_in", "loss" if in_loss else "reward")
        result.set("algorithm.kl_coef", options.pop(names[1], 0.001))
        if kind := KL_KINDS.get(str(options.get(names[2], "k3" if in_loss else "k1"))):
            result.set("algorithm.kl_estimator", kind)
            _drop(options, names[2])
    else:
        result.set("algorithm.kl_coef", 0.0)
        if options.pop(names[1], None):
            result.notes.append(f"{names[1]} did nothing without {names[0]}, so algorithm.kl_coef is 0")
    _drop(options, names[0])
    _drop(options, f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward", value=False)


def _micro_batch(options: Options, result: Imported) -> None:
    micro = options.pop(f"{ACTOR}.ppo_micro_batch_size_per_gpu", None)
    if options.pop(f"{ACTOR}.use_dynamic_bsz", False):
        return result.set("train.micro_tokens", options.pop(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384))
    result.set("train.micro_batch", micro)
    others = [f"{role}.log_prob_micro_batch_size_per_gpu" for role in (ROLLOUT, REF)]
    _drop(options, "critic.ppo_micro_batch_size_per_gpu", *others, value=micro)
