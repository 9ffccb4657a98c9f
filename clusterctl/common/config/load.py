"""Reads a TOML file into a model, and turns its faults into messages."""

import difflib
import io
import itertools
import json
import math
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from clusterctl.common.config.base import PATTERN_RULES
from clusterctl.common.config.nesting import MAX_DEPTH, TOO_DEEP, is_too_deep
from clusterctl.common.config.text import BOM, open_text
from clusterctl.errors import BadInput

MAX_BYTES = 4 << 20
MAX_PARTS = 50_000  # keys, values and tables; tomllib reads that many in half a second
MAX_PROBLEMS = 20  # shown for one file
MAX_SWEEP = 64  # each waiting run keeps a few processes on the head
ModelT = TypeVar("ModelT", bound=BaseModel)

# A string, a comment, or else a mark of TOML's structure. No branch can fail once begun, so none backtracks.
_TOKEN = re.compile(
    r'''"""(?:[^"\\]+|\\.|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.)*"?'''
    r"""|'''(?:[^']+|'(?!''))*'{0,5}|'[^'\n]*'?|#[^\n]*|([.=,\[])""",
    re.DOTALL,
)
_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "string": "text in quotes",
    "bool": "true or false",
    "list": "a list, like [a, b]",
    "dict": "a table",
    "model": "a table",
}


def read_text(path: Path) -> str:
    """Read a small text file, such as settings, a hostfile or a script."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise BadInput(f"{path}: no such file (looked for {path.absolute()}); check the path") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise BadInput(f"{path}: larger than {MAX_BYTES >> 20} MiB, the limit for settings; check the path")
    try:
        text = open_text(io.BytesIO(raw)).read().lstrip(BOM)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise BadInput(f"{path}: holds NUL bytes, so it is not text that can be read; save the file as UTF-8")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return _parse(text, path)
    except ValueError as error:
        raise BadInput(f"{path}: not valid TOML: {error}{_syntax_advice(text, str(error))}") from None


def _parse(text: str, place: object) -> dict[str, Any]:
    """Check the limits before parsing, since tomllib's time and memory are quadratic in a key's dots."""
    too_deep = BadInput(f"{place}: its lists or tables are {TOO_DEEP}")
    dots = 0
    for count, mark in enumerate(token[1] for token in _TOKEN.finditer(text) if token[1]):
        dots = dots + 1 if mark == "." else 0
        if dots > MAX_DEPTH:
            raise too_deep
        if count == MAX_PARTS:
            raise BadInput(
                f"{place}: holds more than {MAX_PARTS:,} keys and values, the limit for settings; "
                "check the path, or move data to a file of its own"
            )
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    if is_too_deep(document):
        raise too_deep
    return document


def _syntax_advice(text: str, error: str) -> str:
    """Suggest a fix for a syntax error. The line itself is not shown, since it may hold a secret."""
    place = re.search(r"line (\d+), column (\d+)", error)
    rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :] if place else ""
    if rest and not rest[0].isascii():
        return f"; there stands a {unicodedata.name(rest[0], 'stray character')}, where plain ASCII belongs"
    if rest.startswith("```"):
        return "; remove the ``` lines around it"
    if "hex value" in error or "Unescaped" in error:
        return "; text with backslashes goes in 'single quotes'"
    return '; text needs straight quotes, like key = "text"' if "Invalid value" in error else ""


def override(document: dict[str, Any], setting: str) -> None:
    """Apply one `--set KEY=VALUE`. A value that is not TOML is text."""
    key, equals, text = setting.partition("=")
    *tables, last = key.strip().split(".")
    if not equals or not all([*tables, last]):
        raise BadInput(f"--set {setting}: write it as KEY=VALUE, like --set train.steps=10")
    if len(tables) >= MAX_DEPTH:
        raise BadInput(f"--set {_short(key)}: its tables are {TOO_DEEP}")
    for table in tables:
        document = document.setdefault(table, {})
        if not isinstance(document, dict):
            raise BadInput(f"--set {setting}: {table} is a value, not a table; check the key")
    try:
        value = _parse(f"value = {text}", key)["value"]
    except (ValueError, BadInput):
        value = text
    document[last] = text if tables == ["env"] and not isinstance(value, str) else value


def validate(model: type[ModelT], document: dict[str, Any], place: object) -> ModelT:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        errors = error.errors(include_url=False)
    lines = [*_problems(model, errors[:MAX_PROBLEMS])]
    if len(errors) > MAX_PROBLEMS:
        lines.append(f"and {len(errors) - MAX_PROBLEMS:,} more problems")
    raise BadInput("\n".join(f"{place}: {line}" for line in lines))


def _problems(model: type[BaseModel], errors: list[Any]) -> Iterator[str]:
    unknown = [error["loc"] for error in errors if error["type"] == "extra_forbidden"]
    meant = {loc: _nearest(model, loc) for loc in unknown}
    misspelt = {(*loc[:-1], key) for loc, key in meant.items()}
    for error in errors:
        loc = error["loc"]
        key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in loc if part != "[key]")
        if loc in meant:
            yield f"unknown key {_short(key, 200)}; {_advice(model, loc, error['input'], meant[loc])}"
        elif error["type"] == "missing":
            if loc not in misspelt:
                yield f"{key} is missing; add it"
        elif error["type"] == "value_error":
            text = str(error["ctx"]["error"])
            yield text if text.startswith(key) else f"{key}: {text}"
        else:
            value = _short(json.dumps(error["input"], default=str, ensure_ascii=False))
            hidden = "env" in loc or "[key]" in loc  # a variable may hold a secret
            yield f"{key}: {_rule(error)}" if hidden else f"{key} = {value}: {_rule(error)}"


def _advice(model: type[BaseModel], loc: tuple[Any, ...], value: object, nearest: str | None) -> str:
    here = _keys(model, loc[:-1])
    if loc == ("command",):
        return 'to run it, add engine = "command"'
    if loc[0] == "nodes" and len(loc) == 3 and isinstance(value, dict) and "." not in loc[1] and not nearest:
        return 'a dot in a table\'s name nests it; name the node briefly, and give it host = "its.full.name"'
    table = next((table for table in here if loc[-1] in _keys(model, (*loc[:-1], table))), None)
    if table:
        return f"it belongs under [{'.'.join(map(str, (*loc[:-1], table)))}]"
    return f"did you mean {nearest}?" if nearest else f"the keys here are {', '.join(here)}"


def _short(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _rule(error: Mapping[str, Any]) -> str:
    if error["type"] == "list_type" and isinstance(error["input"], dict):
        return f"must be a list of tables; begin each with [[{error['loc'][-1]}]]"
    kind = _KINDS.get(error["type"].removesuffix("_type"))
    if kind:
        quoted = isinstance(error["input"], str) and error["input"].replace(".", "").lstrip("-").isdigit()
        return f"must be {kind}{'; remove the quotes' if quoted else ''}"
    if error["type"] == "string_pattern_mismatch" and error["ctx"]["pattern"] in PATTERN_RULES:
        return PATTERN_RULES[error["ctx"]["pattern"]]
    return error["msg"].replace("Input should", "must").replace("String should", "must")


def _keys(model: Any, loc: tuple[Any, ...]) -> list[str]:
    """Return the keys that the table at `loc` takes."""
    for part in loc:
        if part in getattr(model, "model_fields", {}):
            model = model.model_fields[part].annotation
            model = get_args(model)[0] if type(None) in get_args(model) else model
        elif get_args(model):
            model = get_args(model)[-1]
    return [field.alias or name for name, field in getattr(model, "model_fields", {}).items()]


def _nearest(model: type[BaseModel], loc: tuple[Any, ...]) -> str | None:
    matches = difflib.get_close_matches(_short(str(loc[-1])).lower(), _keys(model, loc[:-1]), 1, 0.7)
    return matches[0] if matches else None


def sweep(options: Sequence[str]) -> list[list[str]]:
    """Expand `--sweep KEY=A,B` options into every combination, as settings for `override`."""
    axes = []
    for option in options:
        key, _, text = option.partition("=")
        values = re.findall(r"""(?:"[^"]*"|'[^']*'|\[[^]]*]|[^,])+""", text)  # commas in quotes or lists stay
        if not values:
            raise BadInput(f"--sweep {option}: write it as KEY=A,B, like --sweep train.lr=1e-6,3e-6")
        axes.append([f"{key}={value.strip()}" for value in values])
    size = math.prod(map(len, axes))
    if size > MAX_SWEEP:
        raise BadInput(f"--sweep makes {size} runs, above the limit of {MAX_SWEEP}; give fewer values")
    return [list(settings) for settings in itertools.product(*axes)]
