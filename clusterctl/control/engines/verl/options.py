"""Checks overrides against verl's own config, which `make option-lists` writes to options.json."""

import functools
import re
from collections.abc import Collection
from typing import Any

from clusterctl.control.engines.external import Options, option_list, suggestion, unresolved

ROLLOUT = "actor_rollout_ref.rollout"
# The options of verl 0.2 to 0.8 that have moved. The first pattern that matches a name's start counts.
RENAMED = {
    r"critic\.model\.fsdp_config\.": "critic.fsdp.",
    r"(actor_rollout_ref\.actor|critic)\.grad_clip$": r"\1.optim.clip_grad",
    r"(.*\.optim)\.warmup_style$": r"\1.lr_scheduler_type",
    r"(.*\.actor)\.policy_loss\.(tau_)": r"\1.\2",
    r"(.*\.checkpoint)\.contents$": r"\1.save_contents",
    r"actor_rollout_ref\.rollout\.(update_weights_bucket)": rf"{ROLLOUT}.checkpoint_engine.\1",
    r"actor_rollout_ref\.rollout\.multi_turn\.max_turns$": f"{ROLLOUT}.multi_turn.max_assistant_turns",
    r"actor_rollout_ref\.rollout\.skip_rollout$": "skip.rollout.enable",
    r"actor_rollout_ref\.rollout\.skip(\.|_(?=dump))": "skip.rollout.",
    r"algorithm\.(rollout_is)": r"algorithm.rollout_correction.\1",
    r"trainer\.val_generations_to_log_to_wandb$": "trainer.log_val_generations",
    r"trainer\.profile_steps$": "global_profiler.steps",
    r"ray_init\.timeline_json_file$": "ray_kwargs.timeline_json_file",
    r"ray_init\.": "ray_kwargs.ray_init.",
    r"(reward_model\.)?(custom_reward_function|sandbox_fusion|reward_kwargs|num_workers)\b": r"reward.\2",
    r"reward_model\.(reward_manager|reward_loop_class_name)$": "reward.reward_manager.name",
    r"reward_model\.reward_loop_source$": "reward.reward_manager.source",
    r"reward_model\.reward_loop_module_path$": "reward.reward_manager.module.path",
    r"reward_model\.model\.path$": "reward.reward_model.model_path",
    r"reward_model\.(enable|n_gpus_per_node|nnodes|rollout\.)": r"reward.reward_model.\1",
}
_OTHER_BACKENDS = "megatron|veomni|torchtitan|mindspeed|automodel"


def renamed(name: str) -> str:
    """Returns the current name of an older verl option, or `name` if it has not moved. `name` has no +."""
    for old, new in RENAMED.items():
        if re.match(old, name):
            return re.sub(old, new, name, count=1)
    return name


def spelling(name: str) -> str | None:
    """Returns a verl option's name as Hydra needs it, with a leading + if the override adds a key.

    Returns None if verl has no such option.
    """
    listed = option_list("verl")
    bare = name.lstrip("+")
    if bare == "model_engine" or bare.startswith(("hydra.", "hydra/")):
        return name
    if bare in listed["options"]:
        is_table = listed["options"][bare] == "table"
        needs_plus = is_table and (name != bare or _is_empty(bare))
        return f"+{bare}" if needs_plus else bare

    # The option is not listed, so its nearest listed parent decides whether it may be added.
    parent, _, child = bare.rpartition(".")
    while parent and parent not in listed["options"]:
        parent, _, child = parent.rpartition(".")
    if parent in listed["closed"]:
        return f"+{bare}" if f"{parent}.{child}" in listed["addable"] else None
    if listed["options"].get(parent) in ("number", "boolean"):
        return None
    return f"+{bare}" if name != bare or (parent and _is_empty(parent)) else None


@functools.cache
def _is_empty(table: str) -> bool:
    """Returns whether a table of verl's config has no listed keys.

    verl passes such a table on whole, for example to vLLM, so the table accepts any key.
    """
    return not any(name.startswith(f"{table}.") for name in option_list("verl")["options"])


def other_backend(options: Options) -> str | None:
    """Returns the override that selects a training back end other than FSDP, or None if there is none."""
    for name, value in options.items():
        group = name.lstrip("+") == "model_engine" or re.match(r"\+*(actor|ref|critic)@", name)
        named = f"{name}.{value}." if name.endswith(".strategy") else name
        if re.search(rf"\.({_OTHER_BACKENDS})\.", named) or (group and not str(value).startswith("dp")):
            return f"{name}={value}"
    return None


def problems(options: Options, plugins: bool = False, extra: Collection[str] = ()) -> list[str]:
    """Returns a message for each override that verl would refuse.

    With `plugins`, any choice is accepted, because the user's code may add estimators, losses and the like.
    An option that is in `extra` is named as a key of the job's [extra].
    """
    override = other_backend(options)
    if override:
        return [f"{override} is for a back end that clusterctl does not run; use FSDP, verl's default"]
    own_manager = any(name.endswith("reward_manager.module.path") for name in options)
    plugins = plugins or any(name.endswith(".external_lib") for name in options)
    found = []
    for name, value in options.items():
        free = plugins or (own_manager and "reward_manager" in name)
        fault = _name_fault(name, value) or _value_fault(name.lstrip("+"), value, free)
        if fault:
            key = f"extra.{name}" if name in extra else name
            found.append(f"{key} {fault}")
    return found


def _name_fault(name: str, value: Any) -> str | None:
    """Returns what is wrong with an override's name or its leading +, as the end of a sentence; or None."""
    listed = option_list("verl")
    bare = name.lstrip("+~")
    new = renamed(bare)
    if new != bare and bare not in listed["options"]:
        right = spelling(new)
        if right:
            return f"has a new name in verl {listed['version']}; write {right}"

    right = spelling(name.lstrip("~"))
    if right is None:
        return f"is not an option of verl {listed['version']}; {suggestion(bare, listed['options'])}"
    if right.startswith("+") and not name.startswith("+"):
        return f"adds to verl's config, for which Hydra needs a +; write {right}"
    is_set = not right.startswith("+") and bare not in listed["unset"]
    if name == f"+{bare}" and is_set and not isinstance(value, list):
        return "is in verl's config already, so Hydra refuses to add it; remove the +"
    return None


def _value_fault(name: str, value: Any, any_choice: bool) -> str | None:
    """Returns what is wrong with an override's value, as the end of a sentence; or None."""
    listed = option_list("verl")
    if value == "null" or "${" in str(value) or unresolved(name, value):
        return None
    kind = listed["options"].get(name) or listed["addable"].get(name)
    choices = None if any_choice else listed["choices"].get(name)
    if choices and value not in choices:
        return f"is {value!r}, which verl {listed['version']} does not have; use one of {', '.join(choices)}"
    if kind in ("number", "boolean") and not isinstance(value, int | float):
        rule = "a number" if kind == "number" else "true or false"
        return f"is {value!r}, but must be {rule}; correct it"
    return None
