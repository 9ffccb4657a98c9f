"""Finds the command in a shell script that starts a trainer, and reads its options.

It also reads the options of a `ray job submit` around that command.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from clusterctl.common.config.load import read_text
from clusterctl.control.convert.scripts import folders, given_values
from clusterctl.control.convert.scripts.bash.state import ShellCommand
from clusterctl.control.convert.scripts.script import PPO, SFT, SIMPLE_RL, VERL, Script
from clusterctl.control.convert.scripts.shell import Shell
from clusterctl.control.engines import dialects
from clusterctl.errors import BadInput

_ENTRY_POINTS = {"train_ppo_ray": PPO, "train_sft": SFT, "train_ppo_ray_box": SIMPLE_RL, "main_ppo": VERL}
_STARTERS = re.compile(r"python[\d.]*|deepspeed|torchrun")
_SECRET = re.compile(r"(_KEY|_?TOKEN|SECRET|PASSWORD)$|(use_wandb|wandb\.key|api_key)$")
MAX_DEPTH = 4  # of scripts that call scripts


def read(path: Path, settings: Sequence[str] = ()) -> Script:
    """Reads the first command in a shell script that starts a trainer or submits a Ray job.

    `settings` are the --set values, which give the script's variables or override the trainer's options.
    """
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
    """True if the name of a variable or an option suggests a secret, such as HF_TOKEN."""
    return bool(_SECRET.search(name))


def address_advice(address: object) -> list[str]:
    """Returns a note for the user if an address is Ray Client's (ray://), and otherwise no notes."""
    if not str(address).startswith("ray://"):
        return []
    host = re.split("[:/]", str(address).removeprefix("ray://").rpartition("@")[2])[0]
    return [
        f"ray://{host} is Ray Client's address, which accepts no jobs; use the dashboard's, as "
        f'cluster.address = "http://{host}:8265" in the inventory'
    ]


def _why_no_launch(shell: Shell) -> str:
    """Returns the error message for a script in which no trainer launch was found."""
    if shell.exit and shell.exit.number and re.search("|".join(_ENTRY_POINTS), " ".join(shell.texts)):
        names = dict.fromkeys(re.findall(r"\$\{?(\w+)", shell.condition.replace("$#", "$1")))
        advice = " ".join(f"--set {name}=VALUE" for name in names) or "--set NAME=VALUE"
        return f"{shell.exit.where}: the script exits before it starts a trainer; try {advice}"
    return "; ".join(
        [
            "no command here starts OpenRLHF, simpleRL-reason or verl, or is `ray job submit`",
            *(note.text for note in shell.notes),
            *(f"{name}, which it calls, is not on this machine" for name in shell.missing),
            'write a job file, with engine = "command" for any other program',
        ]
    )


def _search(script: Script, shell: Shell, depth: int) -> ShellCommand | None:
    """Finds the first trainer launch or `ray job submit` among the shell's commands, and reads it.

    If it submits another script, the first launch in that script is returned. All other commands are listed
    as dropped.
    """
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
    """Returns a command's position for a message: "line 3", or "line 3 of FILE" in a called script."""
    if command.place == script.path:
        return f"line {command.line}"
    return f"line {command.line} of {command.place}"


def _take(script: Script, command: ShellCommand, shell: Shell, depth: int) -> ShellCommand | None:
    """Reads a launch command's trainer, options and environment into `script`.

    If the command submits another shell script, returns the launch in that script. Otherwise returns None.
    """
    words = command.words
    script.env |= command.env
    script.notes += address_advice(command.env.get("RAY_ADDRESS"))
    at = _submit(words)
    if at is not None:
        words = _submit_options(script, words[at:], command.folder)
    at = _entry(words)
    if at is not None:
        script.trainer = _ENTRY_POINTS[_stem(words[at])]
        script.start = words[: at + 1]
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
    """Returns the last part of a module name or a Python file's path: "main_ppo" for a/main_ppo.py."""
    return re.split(r"[./]", word.removesuffix(".py"))[-1]


def _entry(words: list[str]) -> int | None:
    """Returns the index of the word in a command that names a trainer's entry point, or None.

    It must come after a launcher such as python or torchrun, or after an unknown word that may be one.
    """
    if words[:1] == ["echo"]:
        return None

    after_launcher = False
    for index, word in enumerate(words):
        if after_launcher and _stem(word) in _ENTRY_POINTS:
            return index
        if word.startswith("$") or _STARTERS.fullmatch(word.rpartition("/")[2]):
            after_launcher = True
    return None


def _submit(words: list[str]) -> int | None:
    """Returns the index of the word after `ray job submit` in a command, or None if it has none."""
    names = [word.rpartition("/")[2] for word in words]
    for index in range(len(names)):
        if names[index : index + 3] == ["ray", "job", "submit"]:
            return index + 3
    return None


def _submit_options(script: Script, words: list[str], folder: str) -> list[str]:
    """Records the options of `ray job submit`, and returns the entry point that follows them."""
    words = [*words]
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            break
        name, equals, value = word.removeprefix("--").partition("=")
        if name in ("no-wait", "verbose", "-v"):
            continue
        if words and not equals:
            value = words.pop(0)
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
    """Records one option of `ray job submit` as a job key, or lists it as dropped."""
    key = name.removeprefix("entrypoint-").removeprefix("num-").replace("label-selector", "labels")
    if name == "address":
        script.notes += address_advice(value)
    elif name == "working-dir":
        script.submit["working_dir"] = value
    elif name.startswith("entrypoint-") and key in ("cpus", "gpus", "resources", "labels"):
        script.submit.setdefault("driver", {})[key] = json.loads(value)
    elif name == "runtime-env-json":
        _runtime_env(script, json.loads(value))
    elif name == "runtime-env":
        file = folders.file(value, folder, script.path.parent)
        if file:
            _runtime_env(script, read_yaml(file))
        else:
            script.dropped.append("ray job submit --runtime-env")
    else:
        script.dropped.append(f"ray job submit --{name}")


def _runtime_env(script: Script, runtime_env: dict[str, Any]) -> None:
    """Records env_vars, working_dir and pip of a Ray runtime_env, and lists the rest as dropped."""
    for key, value in runtime_env.items():
        if key == "env_vars":
            script.env |= {name: str(text) for name, text in value.items()}
        elif key in ("working_dir", "pip") and not urlsplit(str(value)).scheme:
            script.submit[key] = value["packages"] if isinstance(value, dict) else value
        else:
            script.dropped.append(f"{key} of the runtime environment")


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a YAML file whose top level is a mapping, and raises BadInput for any other file."""
    import yaml

    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{path}: not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise BadInput(f"{path}: holds no table of settings; check the path")
    return document
