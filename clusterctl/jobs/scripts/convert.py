"""A launch script becomes a job. An option that has no key goes to [extra], or is listed as lost."""

import re
import shlex
from pathlib import Path
from typing import Any

from clusterctl.config import sources
from clusterctl.config.external import flatten
from clusterctl.config.load import validate
from clusterctl.engines import engine_of
from clusterctl.engines.base import Capacity
from clusterctl.errors import BadInput
from clusterctl.jobs import inputs
from clusterctl.jobs.draft import about
from clusterctl.jobs.model_files import hub_id
from clusterctl.jobs.scripts import from_openrlhf, from_verl
from clusterctl.jobs.scripts.imported import Imported
from clusterctl.jobs.scripts.launch import BOX, OTHER, PPO, SFT, VERL, Script, is_secret

ENGINES = {PPO: "openrlhf", SFT: "openrlhf", BOX: "builtin", VERL: "verl", OTHER: "command"}
READERS = {PPO: from_openrlhf.ppo, BOX: from_openrlhf.ppo, SFT: from_openrlhf.sft, VERL: from_verl.ppo}
RAYS_OWN = ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_UNKNOWN = re.compile(r"\$[\w{(]|`")


def convert(script: Script, engine: str | None) -> Imported:
    if engine and script.trainer in (SFT, OTHER) and engine != ENGINES[script.trainer]:
        raise BadInput(
            f"{script.path} starts {script.trainer}, which {engine} cannot run; leave --engine out"
        )
    result = Imported(notes=[*script.notes], dropped=[*script.dropped])
    result.name(script.path.stem)
    result.job |= {"engine": engine or ENGINES[script.trainer]} | script.submit
    _variables(script, result)
    if script.trainer == OTHER:
        result.set("command", " ".join(map(_quoted, script.start)))
        result.notes.append("add [needs], so that the plan and the queue know what it takes")
        return _with_unknowns(result)
    own = script.trainer != BOX and result.job["engine"] == ENGINES[script.trainer]
    options = script.options
    for name in [name for name in options if is_secret(name)]:
        result.dropped.append(f"{script.spelling(name)}, a secret; use [wandb] and `secrets`")
        del options[name]
    with about(str(script.path)):
        READERS[script.trainer](script, options, result, own)
    for name, value in options.items():
        known = not script.flat or name in script.flat.values() or "." in name
        if own and known and not _UNKNOWN.search(str(value)):
            result.job.setdefault("extra", {})[name] = value
        else:
            result.dropped.append(f"{script.spelling(name)}" + f" = {value}" * (value is not True))
    _sources(script, result)
    if not own:
        _keep_what_runs(result)
    return _with_unknowns(result)


def _quoted(word: str) -> str:
    """$HOME was read as ~, which a shell expands only outside quotes, and only at a word's start."""
    found = re.fullmatch(r"([\w.-]+=)?~(/.*)?", word, re.DOTALL)
    return (
        f'{found[1] or ""}"$HOME"{shlex.quote(found[2]) if found[2] else ""}' if found else shlex.quote(word)
    )


def _with_unknowns(result: Imported) -> Imported:
    for key, value in flatten(result.job):
        if _UNKNOWN.search(str(value).replace('"$HOME"', "")):
            result.notes.append(f"{key} is {value}, which only running the script can fill in; mend it")
    return result


def _variables(script: Script, result: Imported) -> None:
    for name, value in script.env.items():
        if is_secret(name):
            result.job.setdefault("secrets", []).append(name)
            result.notes.append(f"{name} is a secret, so its value is left out; export it before you submit")
        elif name in RAYS_OWN or _UNKNOWN.search(value):
            result.dropped.append(f"the variable {name}")
        else:
            result.set(f"env.{name}", value)
    folder = result.job.get("working_dir")
    if folder and not inputs.local(folder, Path()):
        result.dropped.append(
            f"the working folder {result.job.pop('working_dir')}, which is not on this machine"
        )
    if script.trainer != OTHER and result.job.pop("pip", None):
        result.dropped.append("pip of the runtime environment: the trainer's packages are the preset's")


def _sources(script: Script, result: Imported) -> None:
    """A script ran on the nodes, so a path of its that is not here lies there."""
    for table, key in (("model", "path"), ("data", "train"), ("data", "eval"), ("reward", "model")):
        if key not in result.job.get(table, {}):
            continue
        text = str(result.job[table][key])
        folders = [Path(), Path(result.job.get("working_dir", ".")), script.path.parent]
        here = next(filter(None, (inputs.local(text, folder) for folder in folders)), None)
        spelt = text
        if here:
            spelt = str(here)
        elif text.startswith(("/", "~")):
            spelt = sources.ON_NODE + text
        elif "models--" in text and (repo := hub_id(text)):
            spelt = repo
            result.notes.append(f"{table}.{key} is the hub's {repo}, whose cached copy the script named")
        elif text.count("/") > 1 or Path(text).suffix in (".json", ".jsonl", ".parquet"):
            result.notes.append(f"{table}.{key} is {text}, which is not here; mend it, or write node:/path")
        elif script.written.get("use_ms"):
            spelt = sources.MODELSCOPE + text
        result.job[table][key] = spelt
    result.job.get("extra", {}).pop("use_ms", None)


def _keep_what_runs(result: Imported) -> None:
    """Take out the keys that the other engine refuses, and say so."""
    while True:
        try:
            engine = engine_of(result.job, "")
            engine.prepare(validate(engine.model, result.job, ""), [Capacity("any", 64, 8)])
            return
        except BadInput as error:
            refusal = str(error).lstrip(": ").partition("\n")[0]
        table, _, key = refusal.partition(" ")[0].partition(".")
        section: Any = result.job.get(table)
        if not isinstance(section, dict) or key not in section:
            return result.notes.append(f"the job is not yet valid: {refusal}")
        result.dropped.append(
            f"{table}.{key} = {section.pop(key)}, which {result.job['engine']} cannot honour"
        )
        if (table, key) == ("placement", "mode"):  # the numbers were those of roles that are apart
            sizes = [
                f"{section.pop(role)} {role}"
                for role in ("learners", "critics", "engines")
                if role in section
            ]
            result.dropped.append(f"{', '.join(sizes)}: the plan now chooses the GPUs that they share")
