"""Markers that say how a job's key is treated, and the functions that find the marked keys.

Every key also has a description in its `Field`, from which docs/generate.py writes the reference.

A marker goes in the key's annotation, as in `lr: Annotated[float, KeptOnResume()]`. A key without any:

- had its default in every run that was stored before the key existed;
- may be changed by a resume, which then prints the difference;
- is a plain value, and names no file that must travel with the job;
- is taken by every task that has its table, but is reset by `eval` if it is in [train] or [placement];
- is refused by OpenRLHF and verl, until their translation in `engines` takes it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

MarkerT = TypeVar("MarkerT")


@dataclass(frozen=True)
class Formerly:
    """The value that runs had before the key existed, where that is not the key's default."""

    value: Any


@dataclass(frozen=True)
class KeptOnResume:
    """A resume that leaves the key out keeps the run's value, because the default has changed over time."""


@dataclass(frozen=True)
class CountsSteps:
    """The number of steps in a run of `train.epochs` may depend on the key. All of [data] counts anyway."""


@dataclass(frozen=True)
class NamesInput:
    """The key names a model, data or code, which is shipped with the job or fetched on the nodes.

    Code is named as FILE:NAME. The runner cannot import the job classes, so `KINDS` in
    common/runfolder/record.py repeats these keys, and a test holds the two equal.
    """

    kind: Literal["model", "data", "code"]

    def path_in(self, source: str) -> str:
        """Returns the source without the name of its function or class."""
        if self.kind == "code":
            return source.rpartition(":")[0]
        return source


@dataclass(frozen=True)
class NeedsRole:
    """The key is about one role, so a task without that role refuses any value but the default."""

    role: str


@dataclass(frozen=True)
class UsedByEval:
    """An evaluation keeps this key of [train] or [placement]. It resets the others to their defaults."""


def table_class(field: FieldInfo) -> type[BaseModel] | None:
    """Returns the class of a field that is a table of fixed keys, or None for any other field."""
    members = get_args(field.annotation)
    if type(None) not in members:
        members = (field.annotation,)
    for member in members:
        if isinstance(member, type) and issubclass(member, BaseModel):
            return member
    return None


def marked(model: type[BaseModel], marker_class: type[MarkerT]) -> dict[str, MarkerT]:
    """Returns the markers of one class by dotted key, for the model and all of its tables."""
    found = {}
    for name, field in model.model_fields.items():
        marker = _marker_of(field, marker_class)
        if marker:
            found[name] = marker

        table = table_class(field)
        if table:
            for key, inner_marker in marked(table, marker_class).items():
                found[f"{name}.{key}"] = inner_marker
    return found


def _marker_of(field: FieldInfo, marker_class: type[MarkerT]) -> MarkerT | None:
    for item in field.metadata:
        if isinstance(item, marker_class):
            return item
    return None


def default_of(model: type[BaseModel], key: str) -> Any:
    """Returns the default that the model declares for a dotted key."""
    name, _, rest = key.partition(".")
    field = model.model_fields[name]
    table = table_class(field)
    if rest and table:
        return default_of(table, rest)
    return field.get_default(call_default_factory=True)


def value_at(holder: Any, key: str) -> Any:
    """Returns the value of a dotted key in a model or a document, or None if it or its table is missing."""
    for name in key.split("."):
        holder = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
    return holder


def set_value(model: BaseModel, key: str, value: Any) -> None:
    """Sets a dotted key of a model in place, without validation."""
    table, _, name = key.rpartition(".")
    holder = value_at(model, table) if table else model
    setattr(holder, name, value)


def input_sources(job: BaseModel) -> Iterator[tuple[str, NamesInput, str]]:
    """Yields the key, the marker and the source of each input of a job. One key may have several sources."""
    for key, marker in marked(type(job), NamesInput).items():
        value = value_at(job, key)
        if isinstance(value, dict):
            value = list(value.values())
        elif isinstance(value, str):
            value = [value]
        for source in value or []:
            yield key, marker, source


def with_added_keys(model: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored job or table, with the value that it implied for each key that was added since."""
    completed = dict(stored)
    for name, field in model.model_fields.items():
        if field.exclude:
            continue

        if name not in completed:
            formerly = _marker_of(field, Formerly)
            if formerly:
                completed[name] = formerly.value
            elif field.is_required():
                continue
            else:
                default = field.get_default(call_default_factory=True)
                completed[name] = {} if isinstance(default, BaseModel) else default

        table = table_class(field)
        if table and isinstance(completed[name], dict):
            completed[name] = with_added_keys(table, completed[name])
    return completed


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values of nested tables under dotted keys."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
