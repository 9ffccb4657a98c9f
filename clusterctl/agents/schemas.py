"""Describes a tool to the model as transformers does, which the laptop lacks and which loads slowly."""

import inspect
import json
import re
from collections.abc import Callable
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from clusterctl.common.chat.messages import Schema
from clusterctl.common.user_code import InvalidFunction

_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", NoneType: "null"}
_TYPES |= {list: "array", tuple: "array", dict: "object"}


def tool_schema(name: str, method: Callable[..., Any]) -> Schema:
    """Reads the type hints, and a docstring in Google's style."""
    doc = inspect.getdoc(method)
    if not doc:
        raise InvalidFunction(
            f"has no docstring for its tool {name}; describe it to the model, or begin its name with _"
        )
    summary, *rest = re.split(r"\s*(Args|Returns|Raises):", doc)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    hints = get_type_hints(method)
    texts = _arguments(sections.get("Args", ""))
    parameters = inspect.signature(method).parameters
    properties = {}
    for key in parameters:
        try:
            properties[key] = _of_hint(hints[key]) | _described(texts.get(key, ""))
        except (KeyError, ValueError):
            raise InvalidFunction(
                f"gives {name}'s parameter {key} no type that JSON has; write a hint such as `{key}: str`"
            ) from None
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    takes = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    function = {"name": name, "description": summary.strip(), "parameters": takes}
    try:
        described = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        return {"type": "function", "function": function | {"return": _of_hint(hints["return"]) | described}}
    except KeyError:
        return {"type": "function", "function": function}


def _arguments(section: str) -> dict[str, str]:
    """An entry goes on through the lines that are indented deeper."""
    texts: dict[str, str] = {}
    name = ""
    depth = len(section)
    for line in filter(str.strip, section.splitlines()):
        entry = re.match(r"(\s*)(\w+)(?:\s*\([^()]*\))?:(.*)", line)
        if entry and len(entry[1]) <= depth:
            depth = len(entry[1])
            name = entry[2]
            line = entry[3]
        texts[name] = f"{texts.get(name, '')} {line.strip()}".strip()
    return texts


def _described(text: str) -> Schema:
    choices = re.search(r"\(choices:\s*(.*?)\)\s*$", text, re.IGNORECASE)
    if choices:
        return {"enum": json.loads(choices[1]), "description": text[: choices.start()].strip()}
    return {"description": text} if text else {}


def _of_hint(hint: Any) -> Schema:
    """Raises KeyError for a type that JSON lacks."""
    origin = get_origin(hint)
    inner = get_args(hint)
    if origin is Literal or (origin is None and inspect.isclass(hint) and issubclass(hint, Enum)):
        values = [*inner] or [member.value for member in hint]
        kinds = [*dict.fromkeys(_TYPES[type(value)] for value in values)]
        return {"type": kinds if kinds[1:] else kinds[0], "enum": values}
    if origin in (Union, UnionType):
        members = [_of_hint(one) for one in inner if one is not NoneType]
        schema: Schema = {"anyOf": members} if members[1:] else members[0]
        if members[1:] and all([*one] == ["type"] and isinstance(one["type"], str) for one in members):
            kinds = sorted({one["type"] for one in members})
            schema = {"type": kinds if kinds[1:] else kinds[0]}
        return schema | ({"nullable": True} if NoneType in inner else {})
    schema = {} if hint is Any else {"type": _TYPES[origin or hint]}
    if origin is tuple and inner and ... not in inner:
        return schema | {"prefixItems": [*map(_of_hint, inner)]}
    if origin is dict and inner:
        return schema | {"additionalProperties": _of_hint(inner[1])}
    return schema | ({"items": _of_hint(inner[0])} if inner else {})
