"""What the engines for OpenRLHF and verl share: checking a job's keys, and merging its [extra]."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from functools import cache, reduce
from importlib import resources
from typing import Any, NamedTuple

from clusterctl.common.config import keys as job_keys
from clusterctl.common.config import sources, train_job
from clusterctl.common.config.external import ExternalJob
from clusterctl.common.config.job import Job
from clusterctl.common.config.train_job import DEFAULT_STEPS, TrainJob
from clusterctl.common.data import templates
from clusterctl.common.runfolder import protocol
from clusterctl.control.engines.base import Capacity
from clusterctl.errors import BadSetting

Options = dict[str, Any]  # a trainer's command-line options, by name
Table = Mapping[str, tuple[str, ...]]  # maps each key of a job to the trainer's options that it sets

BRIDGE = ["python", "-m", "clusterctl.bridge"]
CONVERTED = f"{{run}}/{protocol.CONVERTED}"  # where the bridge writes the data in the trainer's format
# The keys that we honour ourselves, while converting the data for the trainer.
CONVERTED_KEYS = {"data.subset", "data.overlong", "data.max_eval_prompts", "data.system", "data.chat_options"}
CONVERTED_KEYS |= {"data.overlap"}
SHARED_KEYS = {  # the keys that both OpenRLHF and verl accept
    *("data.train", "data.eval", "data.train_split", "data.eval_split", "data.prompt", "data.answer"),
    *("data.template", "data.max_prompt_tokens"),
    *("model.path", "model.revision", "placement.learners", "checkpoint.every", "checkpoint.keep"),
    *("train.steps", "train.epochs", "train.eval_every", "train.batch", "train.micro_batch"),
    *("train.gradient_checkpointing", "train.warmup_steps", "rollout.warn_cut_off"),
}
SHARED_VALUES = {  # the keys that they accept only with these values
    "train.precision": ("auto", "bf16"),
    "placement.device": ("cuda",),
    "checkpoint.copies": (1,),
}
INPUTS = {  # the trainers' options that would take the place of a job's converted data, or of its reward
    **dict.fromkeys(("data.prompt_dataset", "data.dataset", "data.train_files"), "data.train"),
    **dict.fromkeys(("eval.dataset", "data.val_files"), "data.eval"),
    **dict.fromkeys(("reward.remote_url", "reward.model_name_or_path", "train.agent_func_path"), "[reward]"),
    **dict.fromkeys(("reward.custom_reward_function.path", "reward.reward_model.model_path"), "[reward]"),
}
# No trainer is given these tables: the runner acts on those of `Job`, and our own code scores responses.
_TABLES_FOR_US = {*Job.model_fields, "reward", "agent"}
MICRO_TOKENS = train_job.MICRO_TOKENS["cuda"]
# Matches a shell variable or command substitution, but not Hydra's own ${a.b}.
_SHELL = re.compile(r"\$(\w|\(|\{(?!\w*\.|now:))|`")


@cache
def option_list(engine: str) -> dict[str, Any]:
    """Loads the list of all options that the pinned version of OpenRLHF or verl accepts."""
    return json.loads(resources.files(f"{__package__}.{engine}").joinpath("options.json").read_bytes())


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns the advice for an unknown option, which names a similar known option if there is one."""
    like = difflib.get_close_matches(name, known, 1, cutoff=0.9)
    return f"remove it, or did you mean {like[0]}?" if like else "remove it"


def unresolved(name: str, value: Any) -> bool:
    """Returns whether an option's value holds a shell variable or command that was not expanded."""
    return "template" not in name and bool(_SHELL.search(str(value)))


def given(job: Job) -> dict[str, Any]:
    """Returns the dotted keys that the user set explicitly, with their values, in the trainer's tables."""
    written = job.model_dump(exclude=_TABLES_FOR_US, exclude_unset=True)
    found = {}
    for table, values in written.items():
        if values is None or not job_keys.table_class(type(job).model_fields[table]):
            continue
        for key, value in values.items():
            found[f"{table}.{key}"] = value
    return found


def refuse_the_rest(
    job: ExternalJob, trainer: str, keys: Iterable[str], values: Mapping[str, tuple[Any, ...]]
) -> None:
    """Raises BadSetting for every setting of the job that the external trainer cannot honour.

    `keys` are the keys that the trainer accepts with any value. `values` lists the keys that it accepts only
    with certain values.
    """
    converted = not job.reads_data_itself
    keys = {*keys, *SHARED_KEYS}
    if converted:
        keys |= CONVERTED_KEYS
    values = {**SHARED_VALUES, **values}

    refused: list[tuple[str, str]] = []  # the key and the message
    for key, value in given(job).items():
        if key in values and value not in values[key]:
            known = " or ".join(map(repr, values[key]))
            refused.append((key, f"{key} is {value!r}, which {trainer} cannot honour; it takes {known}"))
        elif key not in values and key not in keys:
            message = f"{key} has no equivalent in {trainer}; remove it, or use an option in [extra]"
            refused.append((key, message))

    if isinstance(job.data.eval, dict):
        message = f"data.eval has named sets, which only the built-in trainer takes; give {trainer} one set"
        refused.append(("data.eval", message))
    if converted:
        refused += _refused_extras(job, trainer)
    elif not templates.needs_prompt_column(job.data):
        message = (
            f"data.template without {{prompt}} needs a [reward]: without one, {trainer} reads the "
            "data as it is; add one"
        )
        refused.append(("data.template", message))
    _refuse_all(refused)


def _refused_extras(job: ExternalJob, trainer: str) -> list[tuple[str, str]]:
    """Returns a key and a message for each [extra] option that conflicts with our data or reward."""
    refused = []
    for name in job.extra:
        extra_key = f"extra.{name}"
        bare = name.lstrip("+")
        option = bare.removeprefix("data.apply_chat_template_kwargs.")
        if option != bare:
            refused.append((extra_key, f"extra.{name} would do nothing; write data.chat_options.{option}"))

        key = INPUTS.get(bare)
        if key:
            otherwise = f", or remove [reward] to use {trainer}'s own" if job.reward else ""
            message = f"extra.{name} would take the place of {key}; remove it and set that{otherwise}"
            refused.append((extra_key, message))
    return refused


class KeyRule(NamedTuple):
    """A condition under which a trainer cannot honour one of the job's keys."""

    key: str
    applies: object  # if it is true, the key is refused
    message: str


def refuse(rules: Iterable[KeyRule]) -> None:
    """Raises one BadSetting with the messages of all rules that apply. Does nothing if none applies."""
    _refuse_all([(rule.key, rule.message) for rule in rules if rule.applies])


def _refuse_all(refused: list[tuple[str, str]]) -> None:
    """Raises one error for all these pairs of a key and a message, if there are any."""
    if refused:
        first_key, _ = refused[0]
        raise BadSetting("\n".join(message for _, message in refused), key=first_key)


def direct(job: Job, table: Table) -> Options:
    """Returns the trainer's options that `table` lists, each with the unchanged value of its job key."""
    options = {}
    for key, names in table.items():
        value = reduce(getattr, key.split("."), job)
        for name in names:
            options[name] = value
    return options


def with_extra(job: ExternalJob, options: Options, table: Table) -> Options:
    """Returns the trainer's options with the job's [extra] merged in, and without those that are None.

    Raises BadSetting if [extra] contradicts a key that the user also set. Only the key's first option in
    `table` is compared.
    """
    extra = {name.lstrip("+"): value for name, value in job.extra.items()}
    ours = {name.lstrip("+"): value for name, value in options.items()}
    for key in sorted(given(job).keys() & table.keys()):
        name = table[key][0]
        if name in ours and extra.get(name, ours[name]) != ours[name]:
            raise BadSetting(f"{key} and extra.{name} set the same thing differently; remove one", key=key)

    # Hydra's `name` and `+name` are the same option, so ours is dropped if [extra] spells it the other way.
    kept = {
        name: value for name, value in options.items() if name in job.extra or name.lstrip("+") not in extra
    }
    merged = kept | {name: _from_home(value) for name, value in job.extra.items()}
    return {name: value for name, value in merged.items() if value is not None}


def _from_home(value: Any) -> Any:
    """Replaces a leading ~ in a path with {home}, which our wrapper of the trainer fills in on the node.

    No shell starts the trainer, so nothing else would expand the ~.
    """
    if isinstance(value, list):
        return [*map(_from_home, value)]
    return "{home}" + value[1:] if isinstance(value, str) and value.startswith("~/") else value


def estimator_option(job: ExternalJob, name: str, estimators: Mapping[str, str]) -> Table:
    """Returns the table entry that makes `with_extra` check `algorithm.advantage` against [extra].

    The table is empty unless [extra] sets the option `name` to an estimator that `algorithm.advantage` could
    name too.
    """
    return {"algorithm.advantage": (name,)} if job.extra.get(name) in [*estimators.values()] else {}


def path(key: str, source: str | None) -> str | None:
    """Returns the path or hub id to give to the trainer for a model or data source.

    If only a node can resolve the source, returns the placeholder {key}, which the bridge fills in there.
    """
    if source and source.startswith((sources.MODELSCOPE, f"{sources.ON_NODE}~")):
        return f"{{{key}}}"
    return source and source.removeprefix(sources.ON_NODE)


def train_paths(job: ExternalJob) -> list[str]:
    """Returns the paths of the training data, for a trainer that reads the data without our conversion."""
    paths = []
    for number, source in enumerate(job.data.sources, 1):
        key = f"data.train.{number}" if isinstance(job.data.train, list) else "data.train"
        paths.append(str(path(key, source)))
    return paths


def steps(job: ExternalJob) -> int | None:
    """Returns the number of training steps, or None if the job gives only a number of epochs."""
    if job.train.steps:
        return job.train.steps
    return None if job.train.epochs else DEFAULT_STEPS


def micro_tokens(job: TrainJob) -> int:
    """Returns the token limit of one pass: `train.micro_tokens`, or a default that fits one sequence."""
    return job.train.micro_tokens or max(job.length, MICRO_TOKENS)


def warmup_share(job: ExternalJob) -> float:
    """Converts `train.warmup_steps` to a fraction of the run, which is what OpenRLHF takes."""
    if not job.train.warmup_steps:
        return 0.0
    total = steps(job)
    if not total:
        raise BadSetting(
            "train.warmup_steps needs train.steps in OpenRLHF, which warms up for a share of the run",
            key="train.warmup_steps",
        )
    return min(1.0, job.train.warmup_steps / total)


def lora_alpha(job: ExternalJob) -> int | None:
    """Returns LoRA's alpha as a whole number (by default twice the rank), or None without LoRA."""
    alpha = job.train.lora_alpha or 2 * job.train.lora_rank
    if alpha % 1:
        raise BadSetting(
            f"train.lora_alpha is {alpha}, but {job.engine} takes a whole number; round it",
            key="train.lora_alpha",
        )
    return int(alpha) or None


def number(options: Options, name: str, default: Any, least: int = 1) -> Any:
    """Returns the value of a trainer's numeric option, or `default`. Raises BadSetting for a bad value.

    If `default` is a float, any number from 0 is valid. Otherwise the value must be an integer from `least`.
    """
    value = options.get(name, default)
    if value in (None, "null"):
        return default

    if isinstance(default, float):
        is_valid = type(value) in (int, float) and 0 <= value < 1 << 31
        rule = "a number"
    else:
        is_valid = type(value) is int and least <= value < 1 << 31
        rule = f"a whole number from {least}"
    if not is_valid:
        raise BadSetting(f"{name} is {value!r}, but must be {rule}; write its value", key=name)
    return value


def device(nodes: list[Capacity]) -> str:
    """Returns Ray's resource name for the cluster's accelerators: "NPU" if it has only NPUs, else "GPU"."""
    return "NPU" if any(node.devices for node in nodes) and not any(node.gpus for node in nodes) else "GPU"
