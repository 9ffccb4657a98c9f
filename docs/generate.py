"""Writes the reference of keys and verbs, and the JSON schemas, from the code. `make docs` runs it.

A key's text is the description of its field in clusterctl/common/config, and a verb's text is its help. Only
the part of a page between the two markers is replaced, so the rest of the page is written by hand.
"""

import inspect
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from clusterctl.cli import cli
from clusterctl.cli.schema import Schema, schema
from clusterctl.common.config import keys
from clusterctl.common.config.job import Job
from clusterctl.common.config.playbook import ACTIONS
from clusterctl.common.config.tasks import TASKS
from clusterctl.control.engines import engines_by_task, external
from clusterctl.control.engines.openrlhf import flags
from clusterctl.control.engines.verl import overrides

DOCS = Path(__file__).parent
REFERENCE = DOCS / "reference"
BEGIN = "<!-- `make docs` writes what follows from the code. Do not edit it here. -->"
END = "<!-- The generated part ends here. -->"

# The name in the reference of each pair of `engine` and `task`.
JOB_KINDS = {
    ("builtin", "ppo"): "ppo",
    ("builtin", "sft"): "sft",
    ("builtin", "eval"): "eval",
    ("openrlhf", "ppo"): "openrlhf",
    ("openrlhf", "sft"): "openrlhf-sft",
    ("verl", "ppo"): "verl",
    ("command", "ppo"): "command",
}
# The keys that each outside trainer takes, besides those that all of them take.
EXTERNAL_KEYS = {
    "openrlhf": {*flags.PPO_FLAGS, *flags.PPO_KEYS},
    "openrlhf-sft": {*flags.SFT_FLAGS, *flags.SFT_KEYS},
    "verl": {*overrides.OVERRIDES, *overrides.KEYS},
}
SHARED_EXTERNAL_KEYS = {*external.SHARED_KEYS, *external.CONVERTED_KEYS}
# The keys of which each outside trainer takes only some values, with those values.
EXTERNAL_VALUES: dict[str, dict[str, tuple[Any, ...]]] = {
    "openrlhf": {**external.SHARED_VALUES, **flags.PPO_VALUES},
    "openrlhf-sft": {**external.SHARED_VALUES},
    "verl": {**external.SHARED_VALUES, **overrides.VALUES},
}
# The kinds of job that use a key, where a check in the planner decides that, and no marker or table.
ONLY_FOR = {
    "recovery.shrink": {"ppo", "sft"},
    "rollout.lag": {"ppo"},
    "rollout.refill": {"ppo", "verl"},
    "rollout.refill_rounds": {"ppo"},
    "placement.on.learners": {"ppo", "sft", "eval"},
    "placement.on.engines": {"ppo", "eval"},
    "placement.on.critics": {"ppo"},
}

TYPE_NAMES = {"string": "text", "boolean": "true or false", "object": "table"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
NO_REAL_BOUND = 1e30


@dataclass
class Key:
    """One key or table of a file. A job's key has a schema in each kind of job that declares it."""

    path: str  # such as "train.lr" or "nodes.NAME.ip"
    required: bool
    heading: str | None  # of a table, such as "[train]"; None for a plain key
    schemas: list[Schema] = field(default_factory=list)
    used_by: list[str] = field(default_factory=list)  # kinds of job, or a playbook's actions

    @property
    def table(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def description(self) -> str:
        return " ".join(_unique(one["description"] for one in self.schemas))


def _unique(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _definition(reference: Schema, definitions: Schema) -> Schema:
    """Returns the schema of the class that a `$ref` names."""
    class_name = reference["$ref"].rpartition("/")[2]
    return definitions[class_name]


def _walk(table: Schema, definitions: Schema, prefix: str = "") -> Iterator[Key]:
    """Yields the keys of a table's schema, and those of the tables in it."""
    for name, key_schema in table["properties"].items():
        path = prefix + name
        if "$ref" in key_schema:  # pydantic leaves out a description that equals the class's docstring
            class_description = _definition(key_schema, definitions).get("description")
            key_schema = {"description": class_description} | key_schema
        if not key_schema.get("description"):
            raise ValueError(f"the key {path} has no description; add one to its Field")

        inner = key_schema
        heading = f"[{path}]"
        named_tables = list(key_schema.get("patternProperties", {}).values())
        if "$ref" in key_schema.get("items", {}):
            inner = key_schema["items"]
            heading = f"[[{path}]]"
        elif named_tables and "$ref" in named_tables[0]:
            inner = named_tables[0]
            path = f"{path}.NAME"
            heading = f"[{path}]"

        required = name in table.get("required", [])
        if "$ref" not in inner:
            yield Key(path, required, None, [key_schema])
            continue

        yield Key(path, required, heading, [key_schema])
        yield from _walk(_definition(inner, definitions), definitions, f"{path}.")


def file_keys(kind: str) -> list[Key]:
    """Returns the keys of an inventory or a playbook."""
    document = schema(kind)
    return list(_walk(document, document["$defs"]))


def playbook_keys() -> list[Key]:
    """Returns the keys of a playbook, each key of a step with the actions that take it."""
    found = file_keys("playbook")
    for key in found:
        if key.table != "steps":
            continue
        if key.name in ACTIONS:
            key.used_by = ["an action"]
        else:
            takers = [f"`{action}`" for action, options in ACTIONS.items() if key.name in options]
            key.used_by = takers or ["all"]
    return found


def job_keys() -> list[Key]:
    """Returns the keys of all kinds of job, each with the kinds that use it."""
    definitions = schema("job")["$defs"]
    engines = engines_by_task()
    if engines.keys() != JOB_KINDS.keys():
        raise ValueError("JOB_KINDS must have a name for every pair of engine and task")

    found: dict[str, Key] = {}
    for pair, kind in JOB_KINDS.items():
        model = engines[pair].model
        for key in _walk(definitions[model.__name__], definitions):
            known = found.setdefault(key.path, key)
            known.schemas.append(key.schemas[0])
            only_values = EXTERNAL_VALUES.get(kind, {}).get(key.path)
            if only_values:
                choices = " or ".join(_value(value) for value in only_values if value is not None)
                known.used_by.append(f"{kind} (only {choices})")
            elif _uses(kind, model, key.path):
                known.used_by.append(kind)

    for key in found.values():
        if len(key.used_by) == len(JOB_KINDS):
            key.used_by = ["all"]
    return list(found.values())


def _uses(kind: str, model: type[Job], path: str) -> bool:
    """Whether a kind of job takes a key that its class declares, and does not refuse or reset it."""
    if path in ONLY_FOR:
        return kind in ONLY_FOR[path]

    table, _, name = path.partition(".")
    if not name or table in Job.model_fields or kind == "command":
        return True
    if kind in EXTERNAL_KEYS:
        return table == "reward" or path in EXTERNAL_KEYS[kind] | SHARED_EXTERNAL_KEYS

    task = TASKS[kind]
    if not task.trains:
        if table in ("train", "placement"):
            return path in keys.marked(model, keys.UsedByEval)
        return table not in ("algorithm", "checkpoint") and path != "data.train"

    needed = keys.marked(model, keys.NeedsRole).get(path)
    return needed is None or needed.role in task.roles


def _value(value: Any) -> str:
    """Returns a value as TOML writes it, in backticks."""
    text = json.dumps(value).replace("e-0", "e-")
    return f"`{text}`"


def _types(key_schema: Schema) -> list[str]:
    """Returns the types or the values that a key may have, in words."""
    if "anyOf" in key_schema:
        return [text for member in key_schema["anyOf"] for text in _types(member)]
    if "const" in key_schema:
        return [_value(key_schema["const"])]
    if "enum" in key_schema:
        return [_value(choice) for choice in key_schema["enum"]]
    if key_schema["type"] == "array":
        return ["list"]

    type_name: str = key_schema["type"]
    words = [TYPE_NAMES.get(type_name, type_name)]
    limits = []
    for bound, sign in BOUNDS.items():
        if abs(key_schema.get(bound, NO_REAL_BOUND)) < NO_REAL_BOUND:
            limits.append(f"{sign} {key_schema[bound]:g}")
    if limits:
        words.append(" and ".join(limits))
    return [" ".join(words)]


def _default(key: Key) -> str:
    if key.required:
        return "required"
    if key.schemas[0].get("default", "") == "":
        return ""
    return _value(key.schemas[0]["default"])


def _link(match: re.Match[str]) -> str:
    """Returns a link to the page that a description names, under the page's title."""
    page = DOCS / match["page"]
    title = page.read_text().partition("\n")[0].removeprefix("# ")
    return f"[{title}]({os.path.relpath(page, REFERENCE)}{match['anchor'] or ''})"


def _markdown(text: str) -> str:
    """Returns a description or a help text with links to pages, and with `<` kept from opening a tag."""
    pieces = text.split("`")
    for index in range(0, len(pieces), 2):  # the pieces outside backticks
        pieces[index] = pieces[index].replace("<", "&lt;").replace("*", r"\*")
    return re.sub(r"\bdocs/(?P<page>[\w/-]+\.md)(?P<anchor>#[\w-]+)?", _link, "`".join(pieces))


def _table(columns: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(columns) + " |", "|---" * len(columns) + "|"]
    for row in rows:
        cells = [cell.replace("|", r"\|") for cell in row]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def _table_of_keys(members: list[Key]) -> str:
    """Returns a Markdown table of keys. It has the column "For" only if the keys say what uses them."""
    says_users = any(key.used_by for key in members)
    columns = ["Key", "Type", "Default", "Meaning"]
    if says_users:
        columns.append("For")

    rows = []
    for key in members:
        types = _unique(text for one in key.schemas for text in _types(one))
        row = [f"`{key.name}`", ", ".join(types), _default(key), _markdown(key.description)]
        if says_users:
            row.append(", ".join(key.used_by))
        rows.append(row)
    return _table(columns, rows)


def keys_section(all_keys: list[Key]) -> str:
    """Returns the generated part of a page of keys: the top level, and then each table."""
    plain_keys = [key for key in all_keys if not key.heading]
    blocks = ["## The top level", _table_of_keys([key for key in plain_keys if not key.table])]
    for table in all_keys:
        if table.heading:
            blocks.append(f"## `{table.heading}`")
            blocks.append(_markdown(table.description))
            blocks.append(_table_of_keys([key for key in plain_keys if key.table == table.path]))
    return "\n\n".join(blocks)


def _options(command: click.Command, context: click.Context) -> list[list[str]]:
    """Returns a row for each option that the verb's help shows."""
    rows = []
    for option in command.params:
        if not isinstance(option, click.Option):
            continue
        record = option.get_help_record(context)
        if record is None:  # a hidden option
            continue
        if not option.help:
            raise ValueError(f"the option {option.opts[0]} of {command.name} has no help; add one")

        spelling, text = record
        rows.append([f"`{spelling}`", _markdown(" ".join(text.split()))])
    return rows


def _help(command: click.Command) -> list[str]:
    """Returns the paragraphs of a verb's help. One that click would not wrap becomes a block of text."""
    if not command.help:
        raise ValueError(f"the verb {command.name} has no help; give it a docstring")

    shown = inspect.cleandoc(command.help).partition("\f")[0]
    paragraphs = shown.strip().split("\n\n")
    if command.epilog:
        paragraphs += inspect.cleandoc(command.epilog).split("\n\n")

    blocks = []
    for paragraph in paragraphs:
        if paragraph.startswith("\b\n"):
            lines = inspect.cleandoc(paragraph.removeprefix("\b"))
            blocks.append(f"```text\n{lines}\n```")
        else:
            blocks.append(_markdown(" ".join(paragraph.split())))
    return blocks


def commands_section() -> str:
    """Returns the generated part of the page of verbs: a list of them, and then each one's help."""
    summaries = []
    blocks = []
    for name, command in cli.commands.items():
        summaries.append([f"[`{name}`](#{name})", _markdown(command.get_short_help_str(limit=200))])

        context = click.Context(command, info_name=name)
        usage = " ".join(["clusterctl", name, *command.collect_usage_pieces(context)])
        blocks += [f"## `{name}`", f"```text\n{usage}\n```", *_help(command)]
        options = _options(command, context)
        if options:
            blocks.append(_table(["Option", "Meaning"], options))
    return "\n\n".join([_table(["Verb", "Does"], summaries), *blocks])


def _with_section(page: Path, section: str) -> str:
    """Returns the page's text with `section` between its markers."""
    before, rest = page.read_text().split(BEGIN)
    after = rest.split(END)[1]
    return f"{before}{BEGIN}\n\n{section}\n\n{END}{after}"


def generated_files() -> dict[Path, str]:
    """Returns the text that each generated file should have."""
    sections = {
        REFERENCE / "inventory.md": keys_section(file_keys("inventory")),
        REFERENCE / "job.md": keys_section(job_keys()),
        REFERENCE / "playbook.md": keys_section(playbook_keys()),
        REFERENCE / "commands.md": commands_section(),
    }
    files = {page: _with_section(page, section) for page, section in sections.items()}
    for kind in ("inventory", "job", "playbook"):
        files[DOCS / f"schemas/{kind}.json"] = json.dumps(schema(kind), indent=2) + "\n"
    return files


if __name__ == "__main__":
    for file, content in generated_files().items():
        file.write_text(content)
