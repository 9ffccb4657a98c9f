"""A playbook: steps that prepare nodes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from clusterctl.common.config.base import Env, Name, Section, SettingsFile, Text, matching
from clusterctl.common.config.inventory import Folder
from clusterctl.common.config.load import read_toml, validate
from clusterctl.errors import BadInput

# Each action, with the keys that it takes besides the common ones.
ACTIONS = {
    "run": {"creates", "unless", "cwd", "in_runtime", "timeout", "sudo"},
    "require": {"fix", "cwd", "in_runtime", "timeout", "sudo"},
    "copy": {"to", "mode", "sudo"},
    "sync": {"to", "mode", "sudo"},
    "content": {"to", "mode", "sudo"},
    "pip": {"python"},
    "system": {"timeout", "sudo"},
    "model": set(),
    "dataset": {"to"},
    "runtime": set(),
}
_COMMON = {"name", "nodes", "labels", "when", "env"}
_SHELL = {"run", "require", "unless", "when"}
_PLACEHOLDER = re.compile(r"\{\{ *(\w+) *\}\}")
_Mode = Annotated[str, matching("0?[1-7][0-7]{2}", 'is not a mode; write it like "644"')]
_Package = Annotated[
    str, matching(r"\w[\w.+:-]*[\w+]", "is not the name of a package; write one name in each pair of quotes")
]


def _requirement(text: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise ValueError(f'"{text}" is not a requirement; write it like "wandb>=0.20"') from None


class Step(Section):
    name: Text | None = None
    nodes: list[Text] = Field(default_factory=list)
    labels: dict[Name, Name] = Field(default_factory=dict)
    when: Text | None = None
    env: Env = Field(default_factory=dict)
    sudo: bool = False

    run: Text | None = None
    require: Text | None = None
    copy_: Text | None = Field(default=None, alias="copy")  # pydantic has a method of that name
    sync: Text | None = None
    content: str | None = None
    pip: list[Annotated[str, AfterValidator(_requirement)]] | None = None
    system: list[_Package] | None = None
    model: Text | None = None
    dataset: Text | None = None
    runtime: Literal[True] | None = None

    creates: Folder | None = None
    unless: Text | None = None
    cwd: Folder = "~"
    in_runtime: bool = False
    timeout: PositiveFloat = 3600
    fix: Text | None = None
    to: Folder | None = None
    mode: _Mode | None = None
    python: Folder | None = None

    @property
    def _given(self) -> set[str]:
        return {key.rstrip("_") for key in self.model_fields_set}

    @property
    def action(self) -> str:
        return next(action for action in ACTIONS if action in self._given)

    @property
    def title(self) -> str:
        value = self.model_dump(by_alias=True)[self.action]
        subject = self.to or (" ".join(value) if isinstance(value, list) else str(value).strip())
        return self.name or f"{self.action} {subject}".removesuffix(" True").partition("\n")[0][:80]

    @model_validator(mode="after")
    def _check_action(self) -> Self:
        actions = [action for action in ACTIONS if action in self._given]
        if len(actions) != 1:
            has = " and ".join(actions) or "no action"
            raise ValueError(f"has {has}; a step does exactly one of {', '.join(ACTIONS)}")
        stray = self._given - _COMMON - ACTIONS[self.action] - {self.action}
        if stray:
            raise ValueError(f"{self.action} takes no {', '.join(sorted(stray))}; remove that")
        if "to" in ACTIONS[self.action] and not self.to:
            raise ValueError(f'{self.action} needs a place on the nodes; add one, like to = "~/data"')
        if self.sudo and self.in_runtime:
            raise ValueError("the runtime is the user's, not root's; remove sudo or in_runtime")
        if self.system and not self.sudo:
            raise ValueError("system packages need root; add sudo = true to allow that")
        return self


class Playbook(SettingsFile):
    description: str = ""
    note: str = ""  # shown if anything changed
    vars: Env = Field(default_factory=dict)
    steps: list[Step] = Field(min_length=1)
    _path: Path = Path("playbook.toml")


def load_playbook(path: Path, settings: Sequence[str] = ()) -> Playbook:
    document = read_toml(path)
    variables = validate(_Variables, {"vars": document.get("vars", {})}, path).vars
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or name not in variables:
            known = ", ".join(variables) or "none"
            raise BadInput(f"--set {name}: write it as NAME=VALUE. The variables of {path.name}: {known}")
        variables[name] = value
    for name in [name for name, value in variables.items() if not value]:
        raise BadInput(f"{path.name} needs a value for {name}; give one with --set {name}=VALUE")
    if isinstance(document.get("steps"), list):
        document["steps"] = [
            _substitute(step, "", variables, f"{path}: steps.{number}")
            for number, step in enumerate(document["steps"], 1)
        ]
    playbook = validate(Playbook, document | {"vars": variables}, path)
    playbook._path = path
    return playbook


class _Variables(Section):
    vars: Env


def _substitute(value: Any, key: str, variables: dict[str, str], place: str) -> Any:
    """Replace `{{name}}` everywhere but in commands, where a value must never be read as code."""

    def replacement(match: re.Match[str]) -> str:
        name = match[1]
        if name in variables and key in _SHELL:
            raise BadInput(f'{place}.{key} has {match[0]}; a command gets it as a variable: write "${name}"')
        if name not in variables and key not in {*_SHELL, "content"}:
            raise BadInput(f"{place}.{key} has {match[0]}, but [vars] has no {name}; add it there")
        return variables.get(name, match[0])

    if isinstance(value, dict):
        return {name: _substitute(item, key or name, variables, place) for name, item in value.items()}
    if isinstance(value, list):
        return [_substitute(item, key, variables, place) for item in value]
    return _PLACEHOLDER.sub(replacement, value) if isinstance(value, str) else value
