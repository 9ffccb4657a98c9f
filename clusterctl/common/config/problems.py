"""Turns pydantic's validation errors into messages that give the key, the rule and the fix."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel

from clusterctl.common.config.base import PATTERN_RULES

Location = tuple[Any, ...]  # pydantic's path to a value: names of keys, and indices in lists

MAX_KEY_WIDTH = 200
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "string": "text in quotes",
    "bool": "true or false",
    "list": "a list, like [a, b]",
    "dict": "a table",
    "model": "a table",
}


def describe_errors(model: type[BaseModel], errors: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yields a message for each error. A key that is missing because it is misspelt gets only one."""
    unknown = [error["loc"] for error in errors if error["type"] == "extra_forbidden"]
    nearest_keys = {location: _nearest_key(model, location) for location in unknown}
    misspelt = {(*location[:-1], key) for location, key in nearest_keys.items()}

    for error in errors:
        location = error["loc"]
        key = _dotted(location)
        if location in nearest_keys:
            advice = _advice_for_unknown_key(model, location, error["input"], nearest_keys[location])
            yield f"unknown key {shortened(key, MAX_KEY_WIDTH)}; {advice}"
        elif error["type"] == "missing":
            if location not in misspelt:
                yield f"{key} is missing; add it"
        elif error["type"] == "value_error":  # from one of our validators
            text = str(error["ctx"]["error"])
            yield text if text.startswith(key) else f"{key}: {text}"
        elif "env" in location or "[key]" in location:  # a variable may hold a secret, so no value is shown
            yield f"{key}: {_broken_rule(error)}"
        else:
            value = json.dumps(error["input"], default=str, ensure_ascii=False)
            yield f"{key} = {shortened(value)}: {_broken_rule(error)}"


def shortened(text: str, width: int = 60) -> str:
    """Returns the text, cut to `width` characters with "..." at its end if it is longer."""
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def _dotted(location: Location) -> str:
    """Returns a location as a dotted key, in which the items of a list count from 1."""
    parts = []
    for part in location:
        if isinstance(part, int):
            parts.append(str(part + 1))
        elif part != "[key]":  # pydantic's mark for a fault in a key's name, and not in its value
            parts.append(str(part))
    return ".".join(parts)


def _advice_for_unknown_key(
    model: type[BaseModel], location: Location, value: object, nearest_key: str | None
) -> str:
    if location == ("command",):
        return 'to run it, add engine = "command"'

    is_table_in_node = location[0] == "nodes" and len(location) == 3 and isinstance(value, dict)
    if is_table_in_node and "." not in location[1] and not nearest_key:
        return 'a dot in a table\'s name nests it; name the node briefly, and give it host = "its.full.name"'

    table = location[:-1]
    known_keys = _keys_at(model, table)
    for name in known_keys:
        inner_table = (*table, name)
        if location[-1] in _keys_at(model, inner_table):
            return f"it belongs under [{'.'.join(map(str, inner_table))}]"

    if nearest_key:
        return f"did you mean {nearest_key}?"
    return f"the keys here are {', '.join(known_keys)}"


def _broken_rule(error: Mapping[str, Any]) -> str:
    """Returns the rule of type, range or pattern that a value breaks."""
    value = error["input"]
    if error["type"] == "list_type" and isinstance(value, dict):
        return f"must be a list of tables; begin each with [[{error['loc'][-1]}]]"

    type_name = _TYPE_NAMES.get(error["type"].removesuffix("_type"))
    if type_name:
        is_quoted_number = isinstance(value, str) and value.replace(".", "").lstrip("-").isdigit()
        fix = "; remove the quotes" if is_quoted_number else ""
        return f"must be {type_name}{fix}"

    if error["type"] == "string_pattern_mismatch" and error["ctx"]["pattern"] in PATTERN_RULES:
        return PATTERN_RULES[error["ctx"]["pattern"]]
    return error["msg"].replace("Input should", "must").replace("String should", "must")


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    """Returns the keys that the table at `location` takes. There are none if it is not a table."""
    annotation: Any = model
    for part in location:
        fields = getattr(annotation, "model_fields", {})
        if part in fields:
            annotation = fields[part].annotation
            if type(None) in get_args(annotation):  # an optional table
                annotation = get_args(annotation)[0]
        elif get_args(annotation):  # an item of a list, or a value of a dict
            annotation = get_args(annotation)[-1]

    fields = getattr(annotation, "model_fields", {})
    return [field.alias or name for name, field in fields.items()]


def _nearest_key(model: type[BaseModel], location: Location) -> str | None:
    """Returns the known key that is spelt most like an unknown one, if any is close."""
    written = shortened(str(location[-1])).lower()
    known_keys = _keys_at(model, location[:-1])
    matches = difflib.get_close_matches(written, known_keys, n=1, cutoff=0.7)
    return matches[0] if matches else None
