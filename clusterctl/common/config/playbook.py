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
_SHELL = {"run", "require", "unless", "when"}  # the keys whose values a shell runs
MAX_TITLE = 80
_PLACEHOLDER = re.compile(r"\{\{ *(\w+) *\}\}")
_Mode = Annotated[str, matching("0?[1-7][0-7]{2}", 'is not a mode; write it like "644"')]
_Package = Annotated[
    str, matching(r"\w[\w.+:-]*[\w+]", "is not the name of a package; write one name in each pair of quotes")
]


def _requirement(text: str) -> str:
    """Returns a pip requirement in its normal spelling."""
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise ValueError(f'"{text}" is not a requirement; write it like "wandb>=0.20"') from None


class Step(Section):
    """One step of a playbook: one action, its options, and the nodes on which it runs."""

    name: Text | None = Field(
        default=None,
        description="The step's heading in the output. The default is its action and what that acts on.",
    )
    nodes: list[Text] = Field(
        default_factory=list,
        description="The names or patterns of the nodes on which the step runs. The default is all.",
    )
    labels: dict[Name, Name] = Field(
        default_factory=dict, description="The labels that a node must have for the step to run there."
    )
    when: Text | None = Field(
        default=None,
        description=(
            "A shell line that must succeed, or the step is skipped. It runs under `--check` too, so it "
            "should change nothing."
        ),
    )
    env: Env = Field(default_factory=dict, description="More variables for the step.")
    sudo: bool = Field(
        default=False,
        description=(
            "Runs the step as root, so that `~` is root's home. It cannot be combined with `in_runtime`."
        ),
    )

    run: Text | None = Field(
        default=None,
        description=(
            "Runs this shell line, unless `creates` exists or `unless` succeeds. With neither, it always "
            "runs."
        ),
    )
    require: Text | None = Field(
        default=None,
        description=(
            "A shell line that must succeed. It runs under `--check` too, so it should change nothing."
        ),
    )
    # The underscore is there because pydantic has a method named `copy`.
    copy_: Text | None = Field(
        default=None,
        alias="copy",
        description="Sends this file, or this folder's files. The path is relative to the playbook's folder.",
    )
    sync: Text | None = Field(
        default=None,
        description=(
            "Sends this folder's files, and deletes all else in `to`. It refuses home folders and "
            "top-level folders."
        ),
    )
    content: str | None = Field(default=None, description="Writes this text to a file.")
    pip: list[Annotated[str, AfterValidator(_requirement)]] | None = Field(
        default=None,
        description=(
            "Installs these requirements into the inventory's `runtime.python`, or into `python`. The "
            "nodes need no internet. For a preset, use `runtime.packages` instead."
        ),
    )
    system: list[_Package] | None = Field(
        default=None,
        description="Installs these packages with apt, dnf, yum or zypper. It needs `sudo = true`.",
    )
    model: Text | None = Field(
        default=None,
        description=(
            "Puts `ORG/NAME` or `modelscope:ORG/NAME` in the hub's cache. A node that cannot download it "
            "gets it from the laptop."
        ),
    )
    dataset: Text | None = Field(
        default=None,
        description=(
            "Downloads this data set from a hub on the laptop, and sends its files. A job then names them "
            "like `node:~/data/train.jsonl`."
        ),
    )
    runtime: Literal[True] | None = Field(default=None, description="Builds the runtime.")

    creates: Folder | None = Field(
        default=None, description="A path on the node. If it exists, the command does not run."
    )
    unless: Text | None = Field(
        default=None,
        description=(
            "A shell line. If it succeeds, the command does not run. It runs under `--check` too, so it "
            "should change nothing."
        ),
    )
    cwd: Folder = Field(default="~", description="The folder in which the command runs.")
    in_runtime: bool = Field(
        default=False,
        description=(
            "Runs the command in the environment that jobs get. See "
            "docs/guides/prepare-nodes.md#inside-the-runtime."
        ),
    )
    timeout: PositiveFloat = Field(default=3600, description="The seconds that the step may take.")
    fix: Text | None = Field(default=None, description="The advice to show if the requirement is not met.")
    to: Folder | None = Field(
        default=None,
        description="The whole new path on the nodes, which begins with `/` or `~/`. It is required.",
    )
    mode: _Mode | None = Field(default=None, description='The permissions of the files, such as `"644"`.')
    python: Folder | None = Field(
        default=None, description="The interpreter on the nodes into which the requirements are installed."
    )

    @property
    def _given(self) -> set[str]:
        """The keys that the playbook sets, as it spells them."""
        return {key.rstrip("_") for key in self.model_fields_set}

    @property
    def action(self) -> str:
        """The key that says what the step does, such as "run" or "copy"."""
        return next(action for action in ACTIONS if action in self._given)

    @property
    def title(self) -> str:
        """The step's heading in the output: its name, or else its action and what that acts on."""
        if self.name:
            return self.name

        value = self.model_dump(by_alias=True)[self.action]
        if self.to:
            subject = self.to
        elif isinstance(value, list):
            subject = " ".join(value)
        else:
            subject = str(value).strip()

        title = f"{self.action} {subject}".removesuffix(" True")  # `runtime = true` has no subject
        first_line = title.partition("\n")[0]
        return first_line[:MAX_TITLE]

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
    """A playbook file: steps that prepare nodes, and the variables that they use."""

    description: str = Field(default="", description="What the playbook does.")
    note: str = Field(default="", description="A text to show after a run that changed something.")
    vars: Env = Field(
        default_factory=dict,
        description=(
            "Variables with their defaults, which `--set NAME=VALUE` replaces. An empty default makes "
            "`--set` compulsory."
        ),
    )
    steps: list[Step] = Field(min_length=1, description="The steps, in order. Each has exactly one action.")
    _path: Path = Path("playbook.toml")


def load_playbook(path: Path, settings: Sequence[str] = ()) -> Playbook:
    """Reads and checks a playbook file. `settings` are NAME=VALUE pairs for its variables."""
    document = read_toml(path)
    variables = _variables_of(document, path, settings)
    if isinstance(document.get("steps"), list):
        document["steps"] = [
            _substitute(step, "", variables, f"{path}: steps.{number}")
            for number, step in enumerate(document["steps"], 1)
        ]

    playbook = validate(Playbook, document | {"vars": variables}, path)
    playbook._path = path
    return playbook


class _Variables(Section):
    """A playbook's [vars] alone, which must be checked before the steps can be."""

    vars: Env


def _variables_of(document: dict[str, Any], path: Path, settings: Sequence[str]) -> dict[str, str]:
    """Returns the playbook's [vars] with the --set options applied. Each must then have a value."""
    variables = validate(_Variables, {"vars": document.get("vars", {})}, path).vars
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or name not in variables:
            known = ", ".join(variables) or "none"
            raise BadInput(f"--set {name}: write it as NAME=VALUE. The variables of {path.name}: {known}")
        variables[name] = value

    for name, value in variables.items():
        if not value:
            raise BadInput(f"{path.name} needs a value for {name}; give one with --set {name}=VALUE")
    return variables


def _substitute(value: Any, key: str, variables: dict[str, str], place: str) -> Any:
    """Returns a step, or the value of its key `key`, with each `{{name}}` replaced by that variable.

    In a command that is refused, since a value must never be read as code.
    """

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
    if isinstance(value, str):
        return _PLACEHOLDER.sub(replacement, value)
    return value
