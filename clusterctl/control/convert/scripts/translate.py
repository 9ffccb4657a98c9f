"""Converts a launch script into a job. An option without a job key goes to [extra], or is listed as lost."""

import re
import shlex
from pathlib import Path
from typing import Any

from clusterctl.common.config import sources
from clusterctl.common.config.keys import flatten
from clusterctl.common.config.load import validate
from clusterctl.common.data.model_files import hub_id
from clusterctl.control.convert.scripts import foreign, from_openrlhf, from_verl
from clusterctl.control.convert.scripts.imported import Imported
from clusterctl.control.convert.scripts.launch import is_secret
from clusterctl.control.convert.scripts.script import OTHER, PPO, SFT, SIMPLE_RL, VERL, Script
from clusterctl.control.engines import engine_of
from clusterctl.control.engines.base import Capacity
from clusterctl.control.engines.external import Options, unresolved
from clusterctl.control.engines.openrlhf import options as openrlhf_options
from clusterctl.control.engines.openrlhf import rules as openrlhf_rules
from clusterctl.control.jobs import inputs
from clusterctl.control.jobs.load import about
from clusterctl.errors import BadInput, BadSetting

ENGINES = {PPO: "openrlhf", SFT: "openrlhf", SIMPLE_RL: "builtin", VERL: "verl", OTHER: "command"}
READERS = {PPO: from_openrlhf.ppo, SIMPLE_RL: from_openrlhf.ppo, SFT: from_openrlhf.sft, VERL: from_verl.ppo}
RAYS_OWN = ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
# These choose the Python that a launcher starts. A job always uses the runtime's Python.
_LAUNCHERS_OWN = re.compile(r"UV_\w+|VIRTUAL_ENV|CONDA_PREFIX|RAY_ENABLE_UV_RUN_RUNTIME_ENV")
_ONLY_A_LABEL = re.compile(r"(project|experiment)_name$|^logger\.|(data|dump|run)_dir$|save_path$")
_NAMED_FILES = (".py", ".yaml", ".yml", ".json", ".jinja")


def convert(script: Script, engine: str | None) -> Imported:
    """Converts a launch script into a job for `engine`, which by default is the script's own trainer."""
    if engine and script.trainer in (SFT, OTHER) and engine != ENGINES[script.trainer]:
        raise BadInput(
            f"{script.path} starts {script.trainer}, which {engine} cannot run; leave --engine out"
        )
    foreign.refuse(script, any_backend=engine not in (None, "verl"))

    result = Imported(notes=[*script.notes], dropped=[*script.dropped])
    result.name(script.path.stem)
    result.job |= {"engine": engine or ENGINES[script.trainer]} | script.submit
    _variables(script, result)
    if script.trainer == OTHER:
        result.set("command", " ".join(map(_quoted, script.start)))
        _needs(script, result)
        return _with_unknowns(script, result)

    same_engine = script.trainer != SIMPLE_RL and result.job["engine"] == ENGINES[script.trainer]
    options = script.options
    for name in [name for name in options if is_secret(name)]:
        result.dropped.append(f"{script.spelling(name)}, a secret; use [wandb] and `secrets`")
        del options[name]
    with about(str(script.path)):
        READERS[script.trainer](script, options, result, same_engine)

    _remaining_options(script, options, result, same_engine)
    _sources(script, result)
    _named_files(script, result)
    reward_arguments = [word for word in script.strays if "reward" in word.lower()]
    if reward_arguments:
        result.lose_reward(f"the argument {reward_arguments[0]}")
    if not same_engine:
        _drop_unsupported_keys(result)
    return _with_unknowns(script, result)


def _needs(script: Script, result: Imported) -> None:
    """Fills in a `command` job's [needs] from verl-style options, or else notes that the user must."""
    pools = foreign.pools(script)
    gpus_per_node = {gpus for _, gpus in pools}
    if len(gpus_per_node) == 1:
        result.job["needs"] = {"workers": sum(nodes for nodes, _ in pools), "gpus": gpus_per_node.pop()}
        result.notes.append(
            "[needs] is taken from the script's nnodes and n_gpus_per_node; check that it needs no more"
        )
    else:
        result.notes.append("add [needs], so that the plan and the queue know what resources the job takes")


def _remaining_options(script: Script, options: Options, result: Imported, same_engine: bool) -> None:
    """Puts the trainer options that have no job key under [extra], or lists them as dropped.

    An option with an unknown value stays in [extra], so that the plan refuses the job until it is filled in.
    """
    for name, value in options.items():
        written = script.spelling(name)
        if value is not True:
            written += f" = {value}"

        if not same_engine or (unresolved(name, value) and _ONLY_A_LABEL.search(name)):
            result.dropped.append(written)
        elif script.trainer == VERL or name in openrlhf_options.known(script.trainer == SFT):
            result.job.setdefault("extra", {})[name] = value
        elif re.search("reward|remote_rm|agent", name) and not result.job.get("reward"):
            result.job.setdefault("extra", {})[name] = value  # for the plan to refuse
        else:
            result.dropped.append(f"{written}, which OpenRLHF {openrlhf_rules.VERSION} does not have")


def _quoted(word: str) -> str:
    """Quotes a word for a shell command, writing a leading ~ as "$HOME".

    The script's $HOME was read as ~, which a shell would expand only unquoted and at the start of a word.
    """
    found = re.fullmatch(r"([\w.-]+=)?~(/.*)?", word, re.DOTALL)
    if not found:
        return shlex.quote(word)

    option, path = found.groups("")
    quoted_path = shlex.quote(path) if path else ""
    return f'{option}"$HOME"{quoted_path}'


def _with_unknowns(script: Script, result: Imported) -> Imported:
    """Prefixes each note about a script's unknown value with the first job key that holds the value."""
    for text, note in script.unknown.items():
        holder = next((f"{key} is {value}" for key, value in flatten(result.job) if text in str(value)), None)
        if holder and note in result.notes:
            result.notes[result.notes.index(note)] = f"{holder}: {note}"
    return result


def _variables(script: Script, result: Imported) -> None:
    """Converts a script's exported variables into [env] and `secrets`, and checks its runtime_env."""
    is_trainer = script.trainer != OTHER
    for name, value in script.env.items():
        if is_secret(name):
            result.job.setdefault("secrets", []).append(name)
            result.notes.append(f"{name} is a secret, so its value is left out; export it before you submit")
        elif name in RAYS_OWN or unresolved(name, value) or (is_trainer and _LAUNCHERS_OWN.fullmatch(name)):
            result.dropped.append(f"the variable {name}")
        else:
            result.set(f"env.{name}", value)

    folder = result.job.get("working_dir")
    if folder and not inputs.local(folder, Path()):
        del result.job["working_dir"]
        result.dropped.append(f"the working folder {folder}, which is not on this machine")
    if is_trainer and result.job.pop("pip", None):
        result.dropped.append("pip of the runtime environment: the trainer's packages are the preset's")


def _sources(script: Script, result: Imported) -> None:
    """Rewrites the imported job's model, data and reward paths in the form that a job file needs."""
    for table, key in (("model", "path"), ("data", "train"), ("data", "eval"), ("reward", "model")):
        value = result.job.get(table, {}).get(key)
        if value is not None:
            texts = value if isinstance(value, list) else [value]
            paths = [_source(script, result, f"{table}.{key}", str(text)) for text in texts]
            result.job[table][key] = paths if isinstance(value, list) else paths[0]

    function = result.job.get("reward", {}).get("function")
    if function:
        file, _, name = function.rpartition(":")
        result.set("reward.function", f"{_source(script, result, 'reward.function', file)}:{name}")
    result.job.get("extra", {}).pop("use_ms", None)


def _source(script: Script, result: Imported, key: str, text: str) -> str:
    """Returns a script's path or hub id as a job file writes it.

    An absolute path that is not on this machine is assumed to be on the nodes, and gets the prefix "node:".
    """
    here = _here(script, result, text)
    if here:
        return str(here)
    if text.startswith(("/", "~")):
        return sources.ON_NODE + text

    repo = hub_id(text) if "models--" in text else None
    if repo:
        result.notes.append(f"{key} is the hub's {repo}, whose cached copy the script named")
        return repo
    if text.count("/") > 1 or Path(text).suffix in (".json", ".jsonl", ".parquet", ".py"):
        result.notes.append(f"{key} is {text}, which is not here; fix it, or write node:/path")
        return text
    if script.written.get("use_ms"):
        return sources.MODELSCOPE + text
    return text


def _here(script: Script, result: Imported, text: str) -> Path | None:
    """Finds a script's path on this machine: in working_dir, the current folder, or beside the script."""
    folders = [Path(result.job.get("working_dir", ".")), Path(), script.path.parent]
    return next(filter(None, (inputs.local(text, folder) for folder in folders)), None)


def _named_files(script: Script, result: Imported) -> None:
    """Arranges for the reward, agent and tool files that [extra] names to be uploaded with the job.

    Only working_dir is uploaded, so each such path is made relative to it. Other local paths get a note.
    """
    extra = result.job.get("extra", {})
    for name, value in extra.items():
        if isinstance(value, str) and value.endswith(_NAMED_FILES) and "://" not in value:
            _include_file(script, result, name, value)
        elif name.endswith(("path", "files")):
            paths = value if isinstance(value, list) else [value]
            if any(path and _here(script, result, str(path)) for path in paths):
                result.notes.append(f"extra.{name} is read on the nodes, and is not shipped; put it there")


def _include_file(script: Script, result: Imported, name: str, path: str) -> None:
    """Makes the file path in extra.NAME relative to the job's working_dir, choosing one if there is none."""
    local = _here(script, result, path)
    if not local:
        if not path.startswith(("/", "~")) and not unresolved(name, path):
            result.notes.append(f"extra.{name} is {path}, which is not here; put it in working_dir")
        return

    file = local.parent.resolve() / local.name
    default_folder = "." if file.is_relative_to(Path.cwd()) else str(file.parent)
    folder = result.job.setdefault("working_dir", default_folder)
    root = sources.user_path(folder).resolve()
    if file.is_relative_to(root):
        result.job["extra"][name] = str(file.relative_to(root))


def _drop_unsupported_keys(result: Imported) -> None:
    """Removes the job keys that the chosen engine refuses, one at a time, and lists them as dropped."""
    while True:
        try:
            engine = engine_of(result.job, "")
            reward = result.job.get("reward") or {"rule": "math"}  # a stand-in, if the user must add one
            job = result.job | {"reward": reward}
            engine.prepare(validate(engine.model, job, ""), [Capacity("any", 64, 8)])
            return
        except BadInput as error:
            refusal = str(error).lstrip(": ").partition("\n")[0]
            refused_key = error.key if isinstance(error, BadSetting) else ""

        table, _, key = refused_key.partition(".")
        section: Any = result.job.get(table)
        if not isinstance(section, dict) or key not in section:
            result.notes.append(f"the job is not yet valid: {refusal}")
            return

        value = section.pop(key)
        result.dropped.append(f"{table}.{key} = {value}, which {result.job['engine']} cannot honour")
        if (table, key) == ("placement", "mode"):  # the counts were for roles on separate GPUs
            roles = [role for role in ("learners", "critics", "engines") if role in section]
            sizes = ", ".join(f"{section.pop(role)} {role}" for role in roles)
            result.dropped.append(f"{sizes}: the plan now chooses the GPUs that they share")
