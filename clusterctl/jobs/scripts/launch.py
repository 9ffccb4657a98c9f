"""Finds the command in a script that starts a trainer, and what `ray job submit` gives it."""

import difflib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from clusterctl.config.load import read_text
from clusterctl.engines.native import Options
from clusterctl.errors import BadInput
from clusterctl.jobs.scripts import dialects
from clusterctl.jobs.scripts.shell import Command, Shell

PPO, SFT, BOX, VERL, OTHER = "OpenRLHF", "OpenRLHF's SFT", "simpleRL-reason", "verl", "another program"
_ENTRY_POINTS = {"train_ppo_ray": PPO, "train_sft": SFT, "train_ppo_ray_box": BOX, "main_ppo": VERL}
_STARTERS = re.compile(r"python[\d.]*|deepspeed|torchrun")
_SECRET = re.compile(r"(_KEY|_?TOKEN|SECRET|PASSWORD)$|(use_wandb|wandb\.key|api_key)$")
MAX_DEPTH = 4  # of scripts that call scripts


@dataclass
class Script:
    path: Path
    trainer: str = OTHER
    start: list[str] = field(default_factory=list)  # the command, up to the trainer's own options
    written: Options = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    submit: dict[str, Any] = field(default_factory=dict)  # job keys for the options of `ray job submit`
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    @property
    def flat(self) -> dict[str, str]:
        """The dotted name of each flat flag, if the script is written in those."""
        if self.trainer == VERL or any("." in name for name in self.written):
            return {}
        return dialects.FLAT_SFT if self.trainer == SFT else dialects.FLAT_PPO

    @property
    def options(self) -> Options:
        """Under the names of the known version. A flat flag that it no longer has keeps its own."""
        options = {self.flat.get(name, name): value for name, value in self.written.items()}
        if self.trainer == BOX:
            options = {"prompt_max_len": 1024, "rollout.max_new_tokens": 1024} | options
        lengths = options.get("prompt_max_len"), options.get("rollout.max_new_tokens", 1024)
        if isinstance(lengths[0], int) and isinstance(lengths[1], int):
            options = {
                "data.max_len": lengths[0] + lengths[1],
                "rollout.max_new_tokens": lengths[1],
            } | options
        if isinstance(limit := options.get("data.max_samples"), float):
            options["data.max_samples"] = int(limit)
        return options

    def spelling(self, name: str) -> str:
        """An option's name as this script would write it."""
        names = [flat for flat, dotted in self.flat.items() if dotted == name]
        return next((flat for flat in names if flat in self.written), names[0] if names else name)

    def ranks(self) -> tuple[int, int | None]:
        """The nodes, and the processes on each, that DeepSpeed's launcher or torchrun is told to start."""
        told = {name.replace("-", "_"): value for name, value in dialects.flags(self.start)[0].items()}
        told = {name: value[0] if isinstance(value, list) else value for name, value in told.items()}
        visible = self.env.get("CUDA_VISIBLE_DEVICES") or self.env.get("ASCEND_RT_VISIBLE_DEVICES")
        slots = str(told.get("include", "")).split("@")[0].partition(":")[2] or visible
        each = told.get("num_gpus") or told.get("nproc_per_node") or (slots and slots.count(",") + 1)
        hosts = told.get("num_nodes") or told.get("nnodes") or str(told.get("include")).count("@") + 1
        return max(1, hosts) if isinstance(hosts, int) else 1, max(1, each) if isinstance(each, int) else None


def read(path: Path, settings: Sequence[str] = ()) -> Script:
    """`settings` override its options, by the names that it uses."""
    script = Script(path)
    if not _search(script, path, [], 0):
        raise BadInput(
            f"{path}: no command here starts OpenRLHF, simpleRL-reason or verl, or is `ray job submit`; "
            'write a job file, with engine = "command" for any other program'
        )
    for setting in settings:
        found, stray = dialects.overrides([setting.removeprefix("--")])
        if stray:
            raise BadInput(
                f"--set {setting}: write it as OPTION=VALUE, with the script's name for the option"
            )
        known = [*script.written, *dialects.FLAT_PPO.values(), *dialects.FLAT_SFT.values(), *script.flat]
        for name in found.keys() - known:
            for like in difflib.get_close_matches(name, known, 1, cutoff=0.92):
                script.notes.append(f"--set {name} adds an option to the script; did you mean {like}?")
        script.written |= {script.spelling(name): value for name, value in found.items()}
    return script


def is_secret(name: str) -> bool:
    """Whether a variable or an option of this name holds one."""
    return bool(_SECRET.search(name))


def address_advice(address: object) -> list[str]:
    if not str(address).startswith("ray://"):
        return []
    host = re.split("[:/]", str(address).removeprefix("ray://").rpartition("@")[2])[0]
    return [
        f"ray://{host} is Ray Client's address, which takes no jobs; use the dashboard's, as "
        f'cluster.address = "http://{host}:8265" in the inventory'
    ]


def _search(script: Script, path: Path, arguments: list[str], depth: int) -> bool:
    shell = Shell(arguments)
    shell.read(read_text(path), path)
    for command in [command for command in shell.commands if command.words[-2:-1] == ["-c"]]:
        if _stem(command.words[max(0, len(command.words) - 3)]) in ("sh", "bash"):  # as under srun
            shell.read(command.words[-1], path)
    launches = [command for command in shell.commands if _entry(command.words) is not None]
    launches = launches or [command for command in shell.commands if _submit(command.words) is not None]
    if not launches:
        return False
    first = launches[0]
    script.notes += shell.notes
    script.dropped += [f"line {other.line}: a later launch" for other in launches[1:]]
    script.dropped += [
        f"line {other.line}: the command {other.words[0]}"
        for other in shell.commands
        if other not in launches and other.words[0] not in ("set", "echo", "export", ":", "[", "[[", "exit")
    ]
    _take(script, first, path, depth)
    return True


def _take(script: Script, command: Command, path: Path, depth: int) -> None:
    words = command.words
    script.env |= command.env
    script.notes += address_advice(command.env.get("RAY_ADDRESS"))
    if (at := _submit(words)) is not None:
        words = _submit_options(script, words[at:])
    if (at := _entry(words)) is not None:
        script.trainer, script.start = _ENTRY_POINTS[_stem(words[at])], words[: at + 1]
        parse = dialects.overrides if script.trainer == VERL else dialects.flags
        script.written, stray = parse(words[at + 1 :])
        script.dropped += [f"line {command.line}: the argument {word}" for word in stray]
        return
    script.start = words
    for at, word in enumerate(words[:2] if depth < MAX_DEPTH else ()):
        folders = [Path(script.submit.get("working_dir", ".")), path.parent]
        inner = next((folder / word for folder in folders if (folder / word).is_file()), None)
        if inner and word.endswith(".sh") and _search(script, inner, words[at + 1 :], depth + 1):
            return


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
    return next((at + 3 for at in range(len(words)) if words[at : at + 3] == ["ray", "job", "submit"]), None)


def _submit_options(script: Script, words: list[str]) -> list[str]:
    """Takes them off, and returns the entry point."""
    words = [*words]
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, equals, value = word.removeprefix("--").partition("=")
        if name in ("no-wait", "verbose", "-v"):
            continue
        value = value if equals or not words else words.pop(0)
        try:
            _submit_option(script, name, value)
        except (ValueError, TypeError, AttributeError, KeyError):
            raise BadInput(
                f"{script.path}: the value of --{name} is not what Ray takes; correct it"
            ) from None
    return words


def _submit_option(script: Script, name: str, value: str) -> None:
    key = name.removeprefix("entrypoint-").removeprefix("num-").replace("label-selector", "labels")
    if name == "address":
        script.notes += address_advice(value)
    elif name == "working-dir":
        script.submit["working_dir"] = value
    elif name.startswith("entrypoint-") and key in ("cpus", "gpus", "resources", "labels"):
        script.submit.setdefault("driver", {})[key] = json.loads(value)
    elif name == "runtime-env-json":
        _runtime_env(script, json.loads(value))
    elif name == "runtime-env" and (script.path.parent / value).is_file():
        _runtime_env(script, read_yaml(script.path.parent / value))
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
