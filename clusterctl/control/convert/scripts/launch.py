"""Finds the command in a script that starts a trainer, and what `ray job submit` gives it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from clusterctl.common.config.load import read_text
from clusterctl.control.convert.scripts import folders, given_values
from clusterctl.control.convert.scripts.bash.state import ShellCommand
from clusterctl.control.convert.scripts.script import BOX, OTHER, PPO, SFT, VERL, Script
from clusterctl.control.convert.scripts.shell import Shell
from clusterctl.control.engines import dialects
from clusterctl.errors import BadInput

__all__ = ["BOX", "OTHER", "PPO", "SFT", "VERL", "Script", "address_advice", "is_secret", "read", "read_yaml"]

_ENTRY_POINTS = {"train_ppo_ray": PPO, "train_sft": SFT, "train_ppo_ray_box": BOX, "main_ppo": VERL}
_STARTERS = re.compile(r"python[\d.]*|deepspeed|torchrun")
_SECRET = re.compile(r"(_KEY|_?TOKEN|SECRET|PASSWORD)$|(use_wandb|wandb\.key|api_key)$")
MAX_DEPTH = 4  # of scripts that call scripts


def read(path: Path, settings: Sequence[str] = ()) -> Script:
    """Reads the script's first launch. `settings` give its variables, and override its options."""
    script = Script(path)
    given = given_values.variables(settings)
    shell = Shell(given_values.arguments(given), given)
    shell.is_launch = lambda words: _entry(words) is not None or _submit(words) is not None
    shell.read(read_text(path), path)
    command = _search(script, shell, 0)
    if not command:
        raise BadInput(f"{path}: {_why_no_launch(shell)}")
    overridden = given_values.apply(script, settings, shell)
    script.unknown = given_values.wanted(command, overridden)
    noted = given_values.already_noted(command, script.guessed)
    script.notes += [note for text, note in script.unknown.items() if text not in noted]
    folders.make_relative(script, command, " ".join([*shell.texts, *settings]))
    return script


def is_secret(name: str) -> bool:
    """Whether a variable or an option of this name holds a secret."""
    return bool(_SECRET.search(name))


def address_advice(address: object) -> list[str]:
    if not str(address).startswith("ray://"):
        return []
    host = re.split("[:/]", str(address).removeprefix("ray://").rpartition("@")[2])[0]
    return [
        f"ray://{host} is Ray Client's address, which takes no jobs; use the dashboard's, as "
        f'cluster.address = "http://{host}:8265" in the inventory'
    ]


def _why_no_launch(shell: Shell) -> str:
    if shell.exit and shell.exit.number and re.search("|".join(_ENTRY_POINTS), " ".join(shell.texts)):
        names = dict.fromkeys(re.findall(r"\$\{?(\w+)", shell.condition.replace("$#", "$1")))
        advice = " ".join(f"--set {name}=VALUE" for name in names) or "--set NAME=VALUE"
        return f"{shell.exit.where}: the script exits before it starts a trainer; try {advice}"
    return "; ".join(
        [
            "no command here starts OpenRLHF, simpleRL-reason or verl, or is `ray job submit`",
            *(note.text for note in shell.notes),
            *(f"{name}, which it calls, is not here" for name in shell.missing),
            'write a job file, with engine = "command" for any other program',
        ]
    )


def _search(script: Script, shell: Shell, depth: int) -> ShellCommand | None:
    """Returns the first launch; or, if that submits a script, the first launch in that."""
    launches = [command for command in shell.commands if _entry(command.words) is not None]
    launches = launches or [command for command in shell.commands if _submit(command.words) is not None]
    if not launches:
        return None
    first = launches[0]
    for note in shell.notes[: first.notes]:
        script.notes.append(note.text)
        if note.guessed:
            script.guessed.add(note.guessed)

    lost = [f"{_line(script, other)}: a later launch" for other in launches[1:]]
    script.unjudged += dict.fromkeys(lost)
    lost += [
        f"{_line(script, other)}: the command {other.words[0]}"
        for other in shell.commands
        if other not in launches
    ]
    script.dropped += dict.fromkeys(lost)
    return _take(script, first, shell, depth) or first


def _line(script: Script, command: ShellCommand) -> str:
    return f"line {command.line}" + f" of {command.place}" * (command.place != script.path)


def _take(script: Script, command: ShellCommand, shell: Shell, depth: int) -> ShellCommand | None:
    words = command.words
    script.env |= command.env
    script.notes += address_advice(command.env.get("RAY_ADDRESS"))
    at = _submit(words)
    if at is not None:
        words = _submit_options(script, words[at:], command.folder)
    at = _entry(words)
    if at is not None:
        script.trainer, script.start = _ENTRY_POINTS[_stem(words[at])], words[: at + 1]
        parse = dialects.overrides if script.trainer == VERL else dialects.flags
        script.written, stray = parse(words[at + 1 :])
        lost = [f"{_line(script, command)}: the argument {word}" for word in stray]
        script.strays += stray
        script.dropped += lost
        script.unjudged += lost
        return None
    script.start = words
    if not words or depth >= MAX_DEPTH:
        return None
    shell.submitted(command, len(words), script.env, script.submit.get("working_dir", command.folder))
    return _search(script, shell, depth + 1)


def _stem(word: str) -> str:
    return re.split(r"[./]", word.removesuffix(".py"))[-1]


def _entry(words: list[str]) -> int | None:
    started = False
    for at, word in enumerate(words if words[:1] != ["echo"] else ()):
        if started and _stem(word) in _ENTRY_POINTS:
            return at
        started = started or word.startswith("$") or bool(_STARTERS.fullmatch(word.rpartition("/")[2]))
    return None


def _submit(words: list[str]) -> int | None:
    names = [word.rpartition("/")[2] for word in words]
    return next((at + 3 for at in range(len(names)) if names[at : at + 3] == ["ray", "job", "submit"]), None)


def _submit_options(script: Script, words: list[str], folder: str) -> list[str]:
    """Records the options of `ray job submit`, and returns the entry point that follows them."""
    words = [*words]
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, equals, value = word.removeprefix("--").partition("=")
        if name in ("no-wait", "verbose", "-v"):
            continue
        value = value if equals or not words else words.pop(0)
        try:
            _submit_option(script, name, value, folder)
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            raise BadInput(
                f"{script.path}: the value of --{name} is not what Ray takes; correct it"
            ) from None
    if "working_dir" in script.submit:
        script.submit["working_dir"] = folders.from_here(str(script.submit["working_dir"]), folder)
    return words


def _submit_option(script: Script, name: str, value: str, folder: str) -> None:
    key = name.removeprefix("entrypoint-").removeprefix("num-").replace("label-selector", "labels")
    if name == "address":
        script.notes += address_advice(value)
    elif name == "working-dir":
        script.submit["working_dir"] = value
    elif name.startswith("entrypoint-") and key in ("cpus", "gpus", "resources", "labels"):
        script.submit.setdefault("driver", {})[key] = json.loads(value)
    elif name == "runtime-env-json":
        _runtime_env(script, json.loads(value))
    elif name == "runtime-env" and (file := folders.file(value, folder, script.path.parent)):
        _runtime_env(script, read_yaml(file))
    else:
        script.dropped.append(f"ray job submit --{name}")


def _runtime_env(script: Script, runtime_env: dict[str, Any]) -> None:
    for key, value in runtime_env.items():
        if key == "env_vars":
            script.env |= {name: str(text) for name, text in value.items()}
        elif key in ("working_dir", "pip") and not urlsplit(str(value)).scheme:
            script.submit[key] = value["packages"] if isinstance(value, dict) else value
        else:
            script.dropped.append(f"{key} of the runtime environment")


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{path}: not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise BadInput(f"{path}: holds no table of settings; check the path")
    return document
