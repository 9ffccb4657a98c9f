"""Converts the overrides of a verl launch script into the keys of a job.

Each function removes the overrides that it has converted from `options`. `same_engine` is True if the new job
also runs on verl, so that an override without a job key can be kept under [extra].
"""

import re
from typing import Any

from clusterctl.control.convert.scripts.imported import Imported, move
from clusterctl.control.convert.scripts.script import Script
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
REWARD_MODEL = "reward.reward_model"
CRITIC_KEEP = "trainer.max_critic_ckpt_to_keep"
# How an older verl ran its reward model, which does not change the scores.
_OLD_REWARD_MODEL_OPTION = re.compile(
    r"reward_model\.(model\.|micro_|use_|strategy|max_length|forward_|ulysses|launch|profil)"
)


def ppo(script: Script, options: Options, result: Imported, same_engine: bool) -> None:
    """Converts the overrides of a verl script into job keys in `result`."""
    _spell_out(options)
    _update(options, result)
    options |= DEFAULTS | options

    samples = number(options, f"{ROLLOUT}.n", 1)
    prompts_per_batch = number(options, f"{ACTOR}.ppo_mini_batch_size", 256)
    result.set("train.batch", prompts_per_batch * samples)
    gpus = number(options, "trainer.nnodes", 1) * number(options, "trainer.n_gpus_per_node", 8)
    result.set("placement.learners", gpus)

    _simple_overrides(options, result)
    model = options.pop(f"{MODEL}.path", None)
    result.set("model.path", model)
    _training(options, result)
    result.name(options.pop("trainer.experiment_name", script.path.stem))
    _data(options, result)
    _overlong(options, result, same_engine)
    _refill(options, result, same_engine)
    _reward(options, result, same_engine)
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


def _simple_overrides(options: Options, result: Imported) -> None:
    """Converts the verl overrides whose value carries over unchanged to a job key."""
    _drop(options, f"{MODEL}.target_modules", value="all-linear")
    _drop(options, f"{ACTOR}.optim.lr_warmup_steps", f"{MODEL}.lora_rank", value=-1)

    has_critic = options.get("algorithm.adv_estimator", "gae") == "gae"
    twins = {name: value for name, value in TWINS.items() if has_critic or not name.startswith("critic.")}
    targets_are_pattern = isinstance(options.get(f"{MODEL}.target_modules"), str)  # which only verl takes
    move(options, result, overrides.OVERRIDES, twins, but="train.lora_targets" if targets_are_pattern else "")


def _training(options: Options, result: Imported) -> None:
    """Converts verl's overrides for LoRA, the critic's warm-up, the run's length and checkpoints."""
    result.set("train.zero_stage", 3)
    result.set("train.gradient_checkpointing", options.pop(f"{MODEL}.enable_gradient_checkpointing", None))
    alpha = options.pop(f"{MODEL}.lora_alpha", 16)
    result.set("train.lora_alpha", alpha if result.job["train"].get("lora_rank") else None)
    critic_warmup = max(0, number(options, "trainer.critic_warmup", 0, -1) - 1)
    result.set("train.critic_warmup", critic_warmup or None)

    steps = options.pop("trainer.total_training_steps", "null")
    epochs = options.pop("trainer.total_epochs", 30)
    if steps == "null":
        result.set("train.epochs", epochs)
    else:
        result.set("train.steps", steps)

    result.set("checkpoint.every", max(0, number(options, "trainer.save_freq", -1, -1)))
    if result.job["checkpoint"]["every"] and rules.KEEP not in options:
        result.dropped.append("keeping every checkpoint: the job keeps the last 2; see checkpoint.keep")


def _spell_out(options: Options) -> None:
    """Replaces verl's special values, such as null for "keep every checkpoint", with explicit ones."""
    if options.get(f"{ACTOR}.clip_ratio_low") == "null":
        options[f"{ACTOR}.clip_ratio_low"] = options.get(f"{ACTOR}.clip_ratio", 0.2)
    keep = options.get(rules.KEEP)
    if keep is not None and not unresolved(rules.KEEP, keep) and rules.keeps_every_checkpoint(options):
        options[rules.KEEP] = 0
        if options.get(CRITIC_KEEP, "null") == "null":
            options[CRITIC_KEEP] = 0


def _update(options: Options, result: Imported) -> None:
    """Renames an older verl's options for the pinned release, and removes those that no longer apply."""
    written = dict(options)
    version = f"verl {rules.VERSION}"
    written_names = {name.lstrip("+") for name in written}
    options.clear()

    for name, value in written.items():
        bare = name.lstrip("+")
        new_name = renamed(bare)
        # The name with the + that Hydra needs, if any. It is empty if the pinned verl has no such option.
        override = spelling(name.removesuffix(bare) + new_name)
        is_dead = rules.dead_keys({new_name: value})
        is_valid = override and not is_dead

        if new_name.startswith("ray_kwargs.ray_init.") and ".env_vars." not in new_name:
            result.dropped.append(f"{name} = {value}: Ray is running already, and in the cluster's runtime")
        elif bare == f"{ROLLOUT}.mode" and value == "sync":
            result.dropped.append(f"{name} = sync, which {version} no longer has")
        elif bare == "model_engine" and value == "dp":
            continue
        elif value == "null" and _null_means_unset(new_name, override if is_valid else None):
            options.pop(override or new_name, None)
        elif name.startswith("~") or (is_valid and new_name == bare):
            options[override or name] = value
        elif override and is_valid:
            result.notes.append(f"{name} is {override} in {version}")
            if new_name not in written_names:
                options[override] = value
        elif bare.startswith(("reward", "custom_reward")) and not _OLD_REWARD_MODEL_OPTION.match(bare):
            options[name] = value
            result.notes.append(f"{name} shapes the reward, but {version} does not have it; fix or remove it")
        else:
            result.dropped.append(f"{name} = {value}, which {version} does not have")


def _null_means_unset(name: str, override: str | None) -> bool:
    """True if setting a verl option to null is the same as leaving it out.

    `override` is how the pinned verl spells the option, or None if it has no such option.
    """
    return not override or override.startswith("+") or name in option_list("verl")["unset"]


def _drop(options: Options, *names: str, value: Any = ...) -> None:
    """Removes the named verl overrides. If `value` is given, removes only those that equal it."""
    for name in names:
        if value is ... or options.get(name) == value:
            options.pop(name, None)


def _data(options: Options, result: Imported) -> None:
    """Converts verl's overrides for the training and validation files into the job's [data]."""
    train = options.pop("data.train_files", None)
    evaluation = options.get("data.val_files")
    result.set("data.train", train[0] if isinstance(train, list) and len(train) == 1 else train)
    result.set("data.eval", evaluation[0] if isinstance(evaluation, list) and evaluation else evaluation)
    if not isinstance(evaluation, list) or len(evaluation) == 1:
        _drop(options, "data.val_files")
    result.set("data.prompt", options.pop("data.prompt_key", None))
    if "eval" in result.job.get("data", {}):
        result.set("train.eval_every", max(0, number(options, "trainer.test_freq", -1, -1)) or None)


def _reward(options: Options, result: Imported, same_engine: bool) -> None:
    """Converts a verl script's reward (a function, a model, or verl's default) into the job's [reward]."""
    function = options.get(f"{FUNCTION}.path")
    has_model = options.get(f"{REWARD_MODEL}.enable")
    _drop(options, "reward.reward_manager.name", value="naive")
    shaping = r"\+*reward(_model)?\.(?!reward_model|num_workers|custom_reward_function\.(path|name)$)"
    shaping_options = [name for name in options if re.match(shaping, name)]

    if function == "":
        result.lose_reward(f"{FUNCTION}.path, which is empty,")
    elif same_engine:
        if function:
            called = "the script's function"
        elif has_model:
            called = "the script's reward model"
        else:
            called = "its own reward for each row's data_source"
        result.notes.append(f"there is no [reward]: verl calls {called}, on the data as it is")
        if has_model:
            options.setdefault(f"{REWARD_MODEL}.rollout.name", "vllm")
    elif shaping_options:
        result.lose_reward(f"the reward with {shaping_options[0]}")
    elif function and has_model:
        result.lose_reward("the reward with both a function and a model")
    elif function:
        function_name = options.pop(f"{FUNCTION}.name", "compute_score")
        result.set("reward.function", f"{function}:{function_name}")
    elif has_model:
        result.job["reward"] = {}
        result.set("reward.model", options.pop(f"{REWARD_MODEL}.model_path", None))
    else:
        result.set("reward.rule", "math")
        result.notes.append(
            "verl picks its reward by data_source; the rule math takes its place, so check it"
        )

    if "reward" in result.job:
        result.set("data.answer", "reward_model.ground_truth")
    if result.job.get("reward"):
        _drop(options, f"{FUNCTION}.path", f"{REWARD_MODEL}.enable")


def _algorithm(options: Options, result: Imported) -> None:
    """Converts verl's overrides for the advantage estimator and the KL penalty into [algorithm]."""
    estimator = str(options.get("algorithm.adv_estimator", "gae"))
    result.set("algorithm.advantage", ADVANTAGES.get(estimator, "reinforce++"))
    if estimator in ADVANTAGES:
        _drop(options, "algorithm.adv_estimator")

    in_loss = options.get(f"{ACTOR}.use_kl_loss")
    in_reward = options.get("algorithm.use_kl_in_reward")
    kl_in = "loss" if in_loss else "reward"
    switch_option, coef_option, kind_option = overrides.KL[kl_in]
    if in_loss or in_reward:
        result.set("algorithm.kl_in", kl_in)
        result.set("algorithm.kl_coef", options.pop(coef_option, 0.001))
        kind = KL_KINDS.get(str(options.get(kind_option, "k3" if in_loss else "k1")))
        if kind:
            result.set("algorithm.kl_estimator", kind)
            _drop(options, kind_option)
    else:
        result.set("algorithm.kl_coef", 0.0)
        if options.pop(coef_option, None):
            result.notes.append(
                f"{coef_option} did nothing without {switch_option}, so algorithm.kl_coef is 0"
            )

    _drop(options, switch_option)
    _drop(options, f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward", value=False)


def _loss(options: Options, result: Imported) -> None:
    """Converts verl's overrides for the policy loss, its upper clip and its averaging."""
    if options.get(recipes.CLIP_HIGH) != "null":
        result.set("algorithm.clip_high", options.pop(recipes.CLIP_HIGH, None))
    loss = LOSSES.get(str(options.get(recipes.LOSS)))
    if loss:
        result.set("algorithm.loss", loss)
        del options[recipes.LOSS]

    # A job's loss = "gspo" also changes the default clip and averaging. verl's does not, so keep verl's.
    if loss == "gspo":
        result.job["algorithm"].setdefault("clip", 0.2)
        mean = options.setdefault(recipes.AGGREGATION, "token-mean")
        if result.job["algorithm"]["advantage"] == "gae":
            options.setdefault("critic.loss_agg_mode", mean)
            _drop(options, "critic.loss_agg_mode", value="token-mean")
    _drop(options, recipes.AGGREGATION, value=recipes.GSPO_MEAN if loss == "gspo" else "token-mean")


def _overlong(options: Options, result: Imported, same_engine: bool) -> None:
    """Converts DAPO's penalty on overlong responses from verl's overrides into job keys.

    The job keys can express only a penalty that ends at the longest allowed response. Any other is left as it
    is.
    """
    bare = {name.lstrip("+"): value for name, value in options.items()}
    tokens = bare.get(f"{recipes.OVERLONG}.len")
    factor = bare.get(f"{recipes.OVERLONG}.penalty_factor")
    bare[recipes.RESPONSE] = result.job["rollout"].get("max_new_tokens", 512)
    if not (recipes.penalises(bare) and tokens and factor):
        return

    result.set("algorithm.overlong_tokens", tokens)
    result.set("algorithm.overlong_penalty", factor)
    used = [f"{recipes.OVERLONG}.{name}" for name in ("enable", "len", "penalty_factor")]
    used += [recipes.LONGEST, f"{recipes.MANAGER}.name"]
    if not (same_engine and bare.get(f"{recipes.OVERLONG}.log")):
        used.append(f"{recipes.OVERLONG}.log")
    converted = [name for name in options if name.lstrip("+") in used]
    _drop(options, *converted)


def _refill(options: Options, result: Imported, same_engine: bool) -> None:
    """Converts verl's group filtering, which replaces groups with equal rewards, into rollout.refill."""
    enable = f"{recipes.FILTER}.enable"
    metric = f"{recipes.FILTER}.metric"
    rounds = f"{recipes.FILTER}.max_num_gen_batches"
    grouped = result.job["rollout"].get("samples", 1) != 1
    if not (options.get(enable) is True and grouped and recipes.filters(options)):
        return

    result.set("rollout.refill", options.pop(enable))
    options.setdefault(metric, "reward")
    _drop(options, metric, value=recipes.filter_metric("overlong_tokens" in result.job.get("algorithm", {})))
    if not same_engine and number(options, rounds, 0, -1) > 0:  # verl itself now ignores this option
        result.set("rollout.refill_rounds", options.pop(rounds))


def _micro_batch(options: Options, result: Imported, gpus: int) -> None:
    """Converts verl's micro-batch sizes, which are for all GPUs together, for each GPU, or in tokens."""
    total_sizes = [name for name in options if name.endswith("_micro_batch_size")]
    for name in total_sizes:
        size = options[name]
        if isinstance(size, int):
            ranks = max(1, gpus // number(options, f"{ACTOR}.ulysses_sequence_parallel_size", 1))
            per_gpu = options.setdefault(f"{name}_per_gpu", max(1, size // ranks))
            del options[name]
            result.notes.append(f"{name} = {size} is {per_gpu} for each GPU")

    micro = options.pop(f"{ACTOR}.ppo_micro_batch_size_per_gpu", None)
    if options.pop(f"{ACTOR}.use_dynamic_bsz", False):
        result.set("train.micro_tokens", options.pop(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384))
        return

    result.set("train.micro_batch", micro)
    others = [f"{role}.log_prob_micro_batch_size_per_gpu" for role in (ROLLOUT, REF)]
    _drop(options, "critic.ppo_micro_batch_size_per_gpu", *others, value=micro)
