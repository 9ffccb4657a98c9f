"""Reads a TOML file, applies --set and --sweep to it, and validates it against a model."""

import io
import itertools
import math
import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from clusterctl.common.config.base import InvalidKey
from clusterctl.common.config.nesting import MAX_DEPTH, TOO_DEEP, is_too_deep
from clusterctl.common.config.problems import describe_errors, shortened
from clusterctl.common.config.text import BOM, open_text
from clusterctl.errors import BadInput, BadSetting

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
# One value of a sweep. A comma within quotes or a list does not end it.
_SWEEP_VALUE = re.compile(r"""(?:"[^"]*"|'[^']*'|\[[^]]*]|[^,])+""")


def read_text(path: Path) -> str:
    """Reads a small text file, such as settings, a hostfile or a script."""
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
    """Reads a TOML file as it is, without checking its keys."""
    text = read_text(path)
    try:
        return _parse(text, path)
    except ValueError as error:
        raise BadInput(f"{path}: not valid TOML: {error}{_syntax_advice(text, str(error))}") from None


def _parse(text: str, place: object) -> dict[str, Any]:
    """Parses TOML within our limits of size and depth.

    The limits are checked first, since tomllib's time and memory are quadratic in a key's dots.
    """
    too_deep = BadInput(f"{place}: its lists or tables are {TOO_DEEP}")
    dots = 0
    marks = (token[1] for token in _TOKEN.finditer(text) if token[1])
    for count, mark in enumerate(marks):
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
    """Returns a fix for a syntax error, or "". The line itself is not shown, since it may hold a secret."""
    rest = ""  # of the faulty line, from the fault on
    position = re.search(r"line (\d+), column (\d+)", error)
    if position:
        line = text.split("\n")[int(position[1]) - 1]
        rest = line[int(position[2]) - 1 :]

    if rest and not rest[0].isascii():
        return f"; there stands a {unicodedata.name(rest[0], 'stray character')}, where plain ASCII belongs"
    if rest.startswith("```"):
        return "; remove the ``` lines around it"
    if "hex value" in error or "Unescaped" in error:
        return "; text with backslashes goes in 'single quotes'"
    if "Invalid value" in error:
        return '; text needs straight quotes, like key = "text"'
    return ""


def override(document: dict[str, Any], setting: str) -> None:
    """Applies one `--set KEY=VALUE` to the document, in place. A value that is not TOML is taken as text."""
    key, equals, text = setting.partition("=")
    *tables, last = key.strip().split(".")
    if not equals or not all([*tables, last]):
        raise BadInput(f"--set {setting}: write it as KEY=VALUE, like --set train.steps=10")
    if len(tables) >= MAX_DEPTH:
        raise BadInput(f"--set {shortened(key)}: its tables are {TOO_DEEP}")

    for table in tables:
        document = document.setdefault(table, {})
        if not isinstance(document, dict):
            raise BadInput(f"--set {setting}: {table} is a value, not a table; check the key")

    try:
        value = _parse(f"value = {text}", key)["value"]
    except (ValueError, BadInput):
        value = text
    if tables == ["env"] and not isinstance(value, str):
        value = text  # a variable is always text
    document[last] = value


def validate(model: type[ModelT], document: dict[str, Any], place: object) -> ModelT:
    """Returns the document as a `model`. Raises BadInput with one line for each problem, after `place`."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        errors = error.errors(include_url=False)

    lines = list(describe_errors(model, errors[:MAX_PROBLEMS]))
    if len(errors) > MAX_PROBLEMS:
        lines.append(f"and {len(errors) - MAX_PROBLEMS:,} more problems")
    message = "\n".join(f"{place}: {line}" for line in lines)
    raise BadSetting(message, key=_key_at_fault(errors[0]))


def _key_at_fault(error: Mapping[str, Any]) -> str:
    """Returns the dotted name of the known key whose value pydantic's error refuses, or else ""."""
    if error["type"] == "value_error":
        cause = error["ctx"]["error"]
        return cause.key if isinstance(cause, InvalidKey) else ""

    location = error["loc"]
    if error["type"] in ("extra_forbidden", "missing") or "env" in location or "[key]" in location:
        return ""
    return ".".join(map(str, location))


def sweep(options: Sequence[str]) -> list[list[str]]:
    """Expands `--sweep KEY=A,B` options into every combination, as settings for `override`."""
    axes = []
    for option in options:
        key, _, text = option.partition("=")
        values = _SWEEP_VALUE.findall(text)
        if not values:
            raise BadInput(f"--sweep {option}: write it as KEY=A,B, like --sweep train.lr=1e-6,3e-6")
        axes.append([f"{key}={value.strip()}" for value in values])

    size = math.prod(map(len, axes))
    if size > MAX_SWEEP:
        raise BadInput(f"--sweep makes {size} runs, above the limit of {MAX_SWEEP}; give fewer values")
    return [list(settings) for settings in itertools.product(*axes)]
