"""A launch script becomes a job. An option that has no key goes to [extra], or is listed as lost."""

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
from clusterctl.control.convert.scripts.launch import BOX, OTHER, PPO, SFT, VERL, Script, is_secret
from clusterctl.control.engines import engine_of
from clusterctl.control.engines.base import Capacity
from clusterctl.control.engines.external import Options, unresolved
from clusterctl.control.engines.openrlhf import options as openrlhf_options
from clusterctl.control.engines.openrlhf import rules as openrlhf_rules
from clusterctl.control.jobs import inputs
from clusterctl.control.jobs.load import about
from clusterctl.errors import BadInput, BadSetting

ENGINES = {PPO: "openrlhf", SFT: "openrlhf", BOX: "builtin", VERL: "verl", OTHER: "command"}
READERS = {PPO: from_openrlhf.ppo, BOX: from_openrlhf.ppo, SFT: from_openrlhf.sft, VERL: from_verl.ppo}
RAYS_OWN = ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
# These choose the Python that a launcher starts. A job's is the runtime's.
_LAUNCHERS_OWN = re.compile(r"UV_\w+|VIRTUAL_ENV|CONDA_PREFIX|RAY_ENABLE_UV_RUN_RUNTIME_ENV")
_ONLY_A_LABEL = re.compile(r"(project|experiment)_name$|^logger\.|(data|dump|run)_dir$|save_path$")
_NAMED_FILES = (".py", ".yaml", ".yml", ".json", ".jinja")


def convert(script: Script, engine: str | None) -> Imported:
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
    own = script.trainer != BOX and result.job["engine"] == ENGINES[script.trainer]
    options = script.options
    for name in [name for name in options if is_secret(name)]:
        result.dropped.append(f"{script.spelling(name)}, a secret; use [wandb] and `secrets`")
        del options[name]
    with about(str(script.path)):
        READERS[script.trainer](script, options, result, own)
    _the_rest(script, options, result, own)
    _sources(script, result)
    _named_files(script, result)
    for word in [word for word in script.strays if "reward" in word.lower()][:1]:
        result.lose_reward(f"the argument {word}")
    if not own:
        _keep_what_runs(result)
    return _with_unknowns(script, result)


def _needs(script: Script, result: Imported) -> None:
    pools = foreign.pools(script)
    if len({each for _, each in pools}) == 1:
        result.job["needs"] = {"workers": sum(hosts for hosts, _ in pools), "gpus": pools[0][1]}
        result.notes.append(
            "[needs] is taken from its nnodes and n_gpus_per_node; check that it needs no more"
        )
    else:
        result.notes.append("add [needs], so that the plan and the queue know what it takes")


def _the_rest(script: Script, options: Options, result: Imported, own: bool) -> None:
    """An option whose value is not known stays in [extra], so the plan refuses it until it is filled in."""
    for name, value in options.items():
        written = script.spelling(name) + f" = {value}" * (value is not True)
        if not own or (unresolved(name, value) and _ONLY_A_LABEL.search(name)):
            result.dropped.append(written)
        elif script.trainer == VERL or name in openrlhf_options.known(script.trainer == SFT):
            result.job.setdefault("extra", {})[name] = value
        elif re.search("reward|remote_rm|agent", name) and not result.job.get("reward"):
            result.job.setdefault("extra", {})[name] = value  # for the plan to refuse
        else:
            result.dropped.append(f"{written}, which OpenRLHF {openrlhf_rules.VERSION} does not have")


def _quoted(word: str) -> str:
    """$HOME was read as ~, which a shell expands only outside quotes, and only at a word's start."""
    found = re.fullmatch(r"([\w.-]+=)?~(/.*)?", word, re.DOTALL)
    if found:
        return f'{found[1] or ""}"$HOME"{shlex.quote(found[2]) if found[2] else ""}'
    return shlex.quote(word)


def _with_unknowns(script: Script, result: Imported) -> Imported:
    """Adds to the note on an unknown value the first key that holds it."""
    for text, note in script.unknown.items():
        holder = next((f"{key} is {value}" for key, value in flatten(result.job) if text in str(value)), None)
        if holder and note in result.notes:
            result.notes[result.notes.index(note)] = f"{holder}: {note}"
    return result


def _variables(script: Script, result: Imported) -> None:
    ours = script.trainer != OTHER
    for name, value in script.env.items():
        if is_secret(name):
            result.job.setdefault("secrets", []).append(name)
            result.notes.append(f"{name} is a secret, so its value is left out; export it before you submit")
        elif name in RAYS_OWN or unresolved(name, value) or (ours and _LAUNCHERS_OWN.fullmatch(name)):
            result.dropped.append(f"the variable {name}")
        else:
            result.set(f"env.{name}", value)
    folder = result.job.get("working_dir")
    if folder and not inputs.local(folder, Path()):
        del result.job["working_dir"]
        result.dropped.append(f"the working folder {folder}, which is not on this machine")
    if ours and result.job.pop("pip", None):
        result.dropped.append("pip of the runtime environment: the trainer's packages are the preset's")


def _sources(script: Script, result: Imported) -> None:
    for table, key in (("model", "path"), ("data", "train"), ("data", "eval"), ("reward", "model")):
        value = result.job.get(table, {}).get(key)
        if value is not None:
            texts = value if isinstance(value, list) else [value]
            spelt = [_source(script, result, f"{table}.{key}", str(text)) for text in texts]
            result.job[table][key] = spelt if isinstance(value, list) else spelt[0]
    function = result.job.get("reward", {}).get("function")
    if function:
        file, _, name = function.rpartition(":")
        result.set("reward.function", f"{_source(script, result, 'reward.function', file)}:{name}")
    result.job.get("extra", {}).pop("use_ms", None)


def _source(script: Script, result: Imported, key: str, text: str) -> str:
    """Spells a path for a job. One that is not on this machine is taken to be on the nodes."""
    here = _here(script, result, text)
    if here:
        return str(here)
    if text.startswith(("/", "~")):
        return sources.ON_NODE + text
    if "models--" in text and (repo := hub_id(text)):
        result.notes.append(f"{key} is the hub's {repo}, whose cached copy the script named")
        return repo
    if text.count("/") > 1 or Path(text).suffix in (".json", ".jsonl", ".parquet", ".py"):
        result.notes.append(f"{key} is {text}, which is not here; mend it, or write node:/path")
        return text
    return sources.MODELSCOPE * bool(script.written.get("use_ms")) + text


def _here(script: Script, result: Imported, text: str) -> Path | None:
    folders = [Path(result.job.get("working_dir", ".")), Path(), script.path.parent]
    return next(filter(None, (inputs.local(text, folder) for folder in folders)), None)


def _named_files(script: Script, result: Imported) -> None:
    """A reward, agent or tool file that [extra] names reaches the nodes only within working_dir."""
    extra = result.job.get("extra", {})
    for name, text in extra.items():
        if not isinstance(text, str) or not text.endswith(_NAMED_FILES) or "://" in text:
            paths = text if isinstance(text, list) else [text]
            if name.endswith(("path", "files")) and any(
                path and _here(script, result, str(path)) for path in paths
            ):
                result.notes.append(f"extra.{name} is read on the nodes, and is not shipped; put it there")
            continue
        here = _here(script, result, text)
        if not here:
            if not text.startswith(("/", "~")) and not unresolved(name, text):
                result.notes.append(f"extra.{name} is {text}, which is not here; put it in working_dir")
            continue
        file = here.parent.resolve() / here.name
        folder = result.job.setdefault(
            "working_dir", "." if file.is_relative_to(Path.cwd()) else str(file.parent)
        )
        if file.is_relative_to(root := sources.user_path(folder).resolve()):
            extra[name] = str(file.relative_to(root))


def _keep_what_runs(result: Imported) -> None:
    """Removes the keys that the new engine refuses, and lists them as dropped."""
    while True:
        try:
            engine = engine_of(result.job, "")
            job = result.job | {
                "reward": result.job.get("reward") or {"rule": "math"}
            }  # if it is yet to come
            engine.prepare(validate(engine.model, job, ""), [Capacity("any", 64, 8)])
            return
        except BadInput as error:
            refusal = str(error).lstrip(": ").partition("\n")[0]
            refused_key = error.key if isinstance(error, BadSetting) else ""

        table, _, key = refused_key.partition(".")
        section: Any = result.job.get(table)
        if not isinstance(section, dict) or key not in section:
            return result.notes.append(f"the job is not yet valid: {refusal}")
        value = section.pop(key)
        result.dropped.append(f"{table}.{key} = {value}, which {result.job['engine']} cannot honour")
        if (table, key) == ("placement", "mode"):  # the counts were for roles on separate GPUs
            roles = [role for role in ("learners", "critics", "engines") if role in section]
            sizes = ", ".join(f"{section.pop(role)} {role}" for role in roles)
            result.dropped.append(f"{sizes}: the plan now chooses the GPUs that they share")
