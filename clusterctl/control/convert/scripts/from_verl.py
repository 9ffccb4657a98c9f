"""Turns verl's overrides into job keys, removing those it uses. `own` means that the job's engine is verl."""

import re
from typing import Any

from clusterctl.control.convert.scripts.imported import Imported, move
from clusterctl.control.convert.scripts.launch import Script
from clusterctl.control.engines.external import Options, number, option_list, unresolved
from clusterctl.control.engines.verl import overrides, recipes, rules
from clusterctl.control.engines.verl.options import renamed, spelling
from clusterctl.control.engines.verl.rules import ACTOR, MODEL, REF, ROLLOUT

# Where verl's defaults differ from a job's.
DEFAULTS = {
    "data.train_batch_size": 1024,
    f"{ACTOR}.ppo_mini_batch_size": 256,
    f"{ACTOR}.optim.weight_decay": 0.01,
    f"{ROLLOUT}.tensor_model_parallel_size": 2,
}
TWINS = {  # verl's defaults for the second option, where one job key sets two
    f"{ACTOR}.clip_ratio_high": 0.2,
    "critic.optim.lr_scheduler_type": "constant",
    "critic.optim.lr_warmup_steps": -1,
    "critic.optim.weight_decay": 0.01,
    "critic.optim.clip_grad": 1.0,
    "critic.fsdp.optimizer_offload": False,
}
ADVANTAGES = {theirs: ours for ours, theirs in reversed(overrides.ESTIMATORS.items())}
LOSSES = {theirs: ours for ours, theirs in recipes.LOSSES.items()}
KL_KINDS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", "k1": "k1", "k2": "k2", "k3": "k3"}
FUNCTION = "reward.custom_reward_function"
JUDGE = "reward.reward_model"
CRITIC_KEEP = "trainer.max_critic_ckpt_to_keep"
# How an older verl ran its reward model, which does not change the scores.
_OLD_JUDGE = re.compile(
    r"reward_model\.(model\.|micro_|use_|strategy|max_length|forward_|ulysses|launch|profil)"
)


def ppo(script: Script, options: Options, result: Imported, own: bool) -> None:
    _spell_out(options)
    _update(options, result)
    options |= DEFAULTS | options
    samples = number(options, f"{ROLLOUT}.n", 1)
    mini = number(options, f"{ACTOR}.ppo_mini_batch_size", 256)
    result.set("train.batch", mini * samples)
    gpus = number(options, "trainer.nnodes", 1) * number(options, "trainer.n_gpus_per_node", 8)
    result.set("placement.learners", gpus)
    _drop(options, f"{MODEL}.target_modules", value="all-linear")
    _drop(options, f"{ACTOR}.optim.lr_warmup_steps", f"{MODEL}.lora_rank", value=-1)
    text_targets = isinstance(options.get(f"{MODEL}.target_modules"), str)  # a pattern, which only verl takes
    critic = options.get("algorithm.adv_estimator", "gae") == "gae"
    twins = {name: value for name, value in TWINS.items() if critic or not name.startswith("critic.")}
    move(options, result, overrides.OVERRIDES, twins, but="train.lora_targets" * text_targets)
    result.set("model.path", model := options.pop(f"{MODEL}.path", None))
    result.set("train.zero_stage", 3)
    result.set("train.gradient_checkpointing", options.pop(f"{MODEL}.enable_gradient_checkpointing", None))
    alpha = options.pop(f"{MODEL}.lora_alpha", 16)
    result.set("train.lora_alpha", alpha if result.job["train"].get("lora_rank") else None)
    result.set("train.critic_warmup", max(0, number(options, "trainer.critic_warmup", 0, -1) - 1) or None)
    steps = options.pop("trainer.total_training_steps", "null")
    epochs = options.pop("trainer.total_epochs", 30)
    result.set(*(("train.epochs", epochs) if steps == "null" else ("train.steps", steps)))
    result.set("checkpoint.every", max(0, number(options, "trainer.save_freq", -1, -1)))
    if result.job["checkpoint"]["every"] and rules.KEEP not in options:
        result.dropped.append("keeping every checkpoint: the job keeps the last 2; see checkpoint.keep")
    result.name(options.pop("trainer.experiment_name", script.path.stem))
    _data(options, result)
    _overlong(options, result, own)
    _refill(options, result, own)
    _reward(options, result, own)
    _algorithm(options, result)
    _loss(options, result)
    _micro_batch(options, result, gpus)
    if "trainer.default_local_dir" in options:
        result.dropped.append(f"saving to {options['trainer.default_local_dir']}: all goes to the run folder")
    if options.pop("trainer.logger", "console") not in ("console", ["console"]):
        result.dropped.append("trainer.logger: every run writes TensorBoard files; see [wandb] for W&B")
    _drop(options, f"{ACTOR}.ppo_mini_batch_size", "trainer.nnodes", "trainer.n_gpus_per_node")
    _drop(options, "trainer.critic_warmup", "trainer.default_local_dir")
    _drop(options, "trainer.save_freq", "trainer.test_freq")
    _drop(options, "trainer.resume_mode", value="disable")  # a new run has nothing to resume from
    _drop(options, "critic.model.path", value=model)
    _drop(options, f"{ROLLOUT}.name", value="vllm")


def _spell_out(options: Options) -> None:
    """Replaces each null or 0 that means something to verl by options that mean the same in a job."""
    if options.get(f"{ACTOR}.clip_ratio_low") == "null":
        options[f"{ACTOR}.clip_ratio_low"] = options.get(f"{ACTOR}.clip_ratio", 0.2)
    keep = options.get(rules.KEEP)
    if keep is not None and not unresolved(rules.KEEP, keep) and rules.keeps_every_checkpoint(options):
        options[rules.KEEP] = 0
        if options.get(CRITIC_KEEP, "null") == "null":
            options[CRITIC_KEEP] = 0


def _update(options: Options, result: Imported) -> None:
    """Spells the options as the pinned verl does, and removes those that it or a job has no use for."""
    written = dict(options)
    version = f"verl {rules.VERSION}"
    current = {name.lstrip("+") for name in written}
    options.clear()
    for name, value in written.items():
        bare = name.lstrip("+")
        new = renamed(bare)
        right = spelling(name.removesuffix(bare) + new)
        dead = rules.dead_keys({new: value})
        if new.startswith("ray_kwargs.ray_init.") and ".env_vars." not in new:
            result.dropped.append(f"{name} = {value}: Ray is running already, and in the cluster's runtime")
        elif (bare, value) in ((f"{ROLLOUT}.mode", "sync"), ("model_engine", "dp")):
            result.dropped += [f"{name} = sync, which {version} no longer has"] * (value == "sync")
        elif value == "null" and (
            dead or not right or right[0] == "+" or new in option_list("verl")["unset"]
        ):
            options.pop(right or new, None)
        elif name.startswith("~") or (right and not dead and new == bare):
            options[right or name] = value
        elif right and not dead:
            result.notes.append(f"{name} is {right} in {version}")
            options |= {} if new in current else {right: value}
        elif bare.startswith(("reward", "custom_reward")) and not _OLD_JUDGE.match(bare):
            options[name] = value
            result.notes.append(
                f"{name} shapes the reward, but {version} does not have it; mend or remove it"
            )
        else:
            result.dropped.append(f"{name} = {value}, which {version} does not have")


def _drop(options: Options, *names: str, value: Any = ...) -> None:
    """Removes options that the job's keys now express. With `value`, only those that equal it."""
    for name in names:
        if value is ... or options.get(name) == value:
            options.pop(name, None)


def _data(options: Options, result: Imported) -> None:
    train = options.pop("data.train_files", None)
    evaluation = options.get("data.val_files")
    result.set("data.train", train[0] if isinstance(train, list) and len(train) == 1 else train)
    result.set("data.eval", evaluation[0] if isinstance(evaluation, list) and evaluation else evaluation)
    if not isinstance(evaluation, list) or len(evaluation) == 1:
        _drop(options, "data.val_files")
    result.set("data.prompt", options.pop("data.prompt_key", None))
    if "eval" in result.job.get("data", {}):
        result.set("train.eval_every", max(0, number(options, "trainer.test_freq", -1, -1)) or None)


def _reward(options: Options, result: Imported, own: bool) -> None:
    function = options.get(f"{FUNCTION}.path")
    judged = options.get(f"{JUDGE}.enable")
    _drop(options, "reward.reward_manager.name", value="naive")
    shaping = r"\+*reward(_model)?\.(?!reward_model|num_workers|custom_reward_function\.(path|name)$)"
    others = [name for name in options if re.match(shaping, name)]
    if function == "":
        result.lose_reward(f"{FUNCTION}.path, which is empty,")
    elif own:
        called = "the script's function" if function else "its own reward for each row's data_source"
        called = "the script's reward model" if judged and not function else called
        result.notes.append(f"there is no [reward]: verl calls {called}, on the data as it is")
        if judged:
            options.setdefault(f"{JUDGE}.rollout.name", "vllm")
    elif others or (function and judged):
        result.lose_reward(f"the reward with {others[0] if others else 'both a function and a model'}")
    elif function:
        result.set("reward.function", f"{function}:{options.pop(f'{FUNCTION}.name', 'compute_score')}")
    elif judged:
        result.job["reward"] = {}
        result.set("reward.model", options.pop(f"{JUDGE}.model_path", None))
    else:
        result.set("reward.rule", "math")
        result.notes.append(
            "verl picks its reward by data_source; the rule math takes its place, so check it"
        )
    if "reward" in result.job:
        result.set("data.answer", "reward_model.ground_truth")
    if result.job.get("reward"):
        _drop(options, f"{FUNCTION}.path", f"{JUDGE}.enable")


def _algorithm(options: Options, result: Imported) -> None:
    estimator = str(options.get("algorithm.adv_estimator", "gae"))
    result.set("algorithm.advantage", ADVANTAGES.get(estimator, "reinforce++"))
    if estimator in ADVANTAGES:
        _drop(options, "algorithm.adv_estimator")
    in_loss = options.get(f"{ACTOR}.use_kl_loss")
    in_reward = options.get("algorithm.use_kl_in_reward")
    names = overrides.KL["loss" if in_loss else "reward"]
    if in_loss or in_reward:
        result.set("algorithm.kl_in", "loss" if in_loss else "reward")
        result.set("algorithm.kl_coef", options.pop(names[1], 0.001))
        kind = KL_KINDS.get(str(options.get(names[2], "k3" if in_loss else "k1")))
        if kind:
            result.set("algorithm.kl_estimator", kind)
            _drop(options, names[2])
    else:
        result.set("algorithm.kl_coef", 0.0)
        if options.pop(names[1], None):
            result.notes.append(f"{names[1]} did nothing without {names[0]}, so algorithm.kl_coef is 0")
    _drop(options, names[0])
    _drop(options, f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward", value=False)


def _loss(options: Options, result: Imported) -> None:
    if options.get(recipes.CLIP_HIGH) != "null":
        result.set("algorithm.clip_high", options.pop(recipes.CLIP_HIGH, None))
    loss = LOSSES.get(str(options.get(recipes.LOSS)))
    if loss:
        result.set("algorithm.loss", loss)
        del options[recipes.LOSS]
    if loss == "gspo":  # the key also chooses the clips and the means, which a script has to do itself
        result.job["algorithm"].setdefault("clip", 0.2)
        mean = options.setdefault(recipes.AGGREGATION, "token-mean")
        if result.job["algorithm"]["advantage"] == "gae":
            options.setdefault("critic.loss_agg_mode", mean)
            _drop(options, "critic.loss_agg_mode", value="token-mean")
    _drop(options, recipes.AGGREGATION, value=recipes.GSPO_MEAN if loss == "gspo" else "token-mean")


def _overlong(options: Options, result: Imported, own: bool) -> None:
    """A penalty that does not end at the longest response has no keys, and stays as it is."""
    bare = {name.lstrip("+"): value for name, value in options.items()}
    tokens, factor = (bare.get(f"{recipes.OVERLONG}.{name}") for name in ("len", "penalty_factor"))
    bare[recipes.RESPONSE] = result.job["rollout"].get("max_new_tokens", 512)
    if not (recipes.penalises(bare) and tokens and factor):
        return
    result.set("algorithm.overlong_tokens", tokens)
    result.set("algorithm.overlong_penalty", factor)
    used = [f"{recipes.OVERLONG}.{name}" for name in ("enable", "len", "penalty_factor")]
    used += [recipes.LONGEST, f"{recipes.MANAGER}.name"]
    if not (own and bare.get(f"{recipes.OVERLONG}.log")):
        used.append(f"{recipes.OVERLONG}.log")
    _drop(options, *(name for name in [*options] if name.lstrip("+") in used))


def _refill(options: Options, result: Imported, own: bool) -> None:
    enable, metric, rounds = (
        f"{recipes.FILTER}.{name}" for name in ("enable", "metric", "max_num_gen_batches")
    )
    grouped = result.job["rollout"].get("samples", 1) != 1
    if not (options.get(enable) is True and grouped and recipes.filters(options)):
        return
    result.set("rollout.refill", options.pop(enable))
    options.setdefault(metric, "reward")
    _drop(options, metric, value=recipes.filter_metric("overlong_tokens" in result.job.get("algorithm", {})))
    if not own and number(options, rounds, 0, -1) > 0:  # verl itself no longer heeds it
        result.set("rollout.refill_rounds", options.pop(rounds))


def _micro_batch(options: Options, result: Imported, gpus: int) -> None:
    for name in [name for name in options if name.endswith("_micro_batch_size")]:  # of all GPUs together
        if isinstance(size := options[name], int):
            ranks = max(1, gpus // number(options, f"{ACTOR}.ulysses_sequence_parallel_size", 1))
            each = options.setdefault(f"{name}_per_gpu", max(1, size // ranks))
            result.notes.append(f"{name} = {options.pop(name)} is {each} for each GPU")
    micro = options.pop(f"{ACTOR}.ppo_micro_batch_size_per_gpu", None)
    if options.pop(f"{ACTOR}.use_dynamic_bsz", False):
        return result.set("train.micro_tokens", options.pop(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384))
    result.set("train.micro_batch", micro)
    others = [f"{role}.log_prob_micro_batch_size_per_gpu" for role in (ROLLOUT, REF)]
    _drop(options, "critic.ppo_micro_batch_size_per_gpu", *others, value=micro)
