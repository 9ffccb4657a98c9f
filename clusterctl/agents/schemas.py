"""Makes a tool's JSON schema as transformers does. The laptop lacks transformers, and it loads slowly."""

import contextlib
import inspect
import json
import re
from collections.abc import Callable
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from clusterctl.common.chat.messages import Schema
from clusterctl.common.user_code import InvalidFunction

_TYPES = {
    int: "integer",
    float: "number",
    str: "string",
    bool: "boolean",
    NoneType: "null",
    list: "array",
    tuple: "array",
    dict: "object",
}


def tool_schema(name: str, method: Callable[..., Any]) -> Schema:
    """Returns a tool's schema, from its type hints and a docstring in Google's style."""
    doc = inspect.getdoc(method)
    if not doc:
        raise InvalidFunction(
            f"has no docstring for its tool {name}; describe it to the model, or begin its name with _"
        )
    summary, *rest = re.split(r"\s*(Args|Returns|Raises):", doc)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    hints = get_type_hints(method)
    descriptions = _argument_descriptions(sections.get("Args", ""))

    function = {
        "name": name,
        "description": summary.strip(),
        "parameters": _parameters_schema(name, method, hints, descriptions),
    }
    with contextlib.suppress(KeyError):  # the result has no hint, or a type that JSON lacks
        result = _of_hint(hints["return"])
        if "Returns" in sections:
            result["description"] = sections["Returns"].strip()
        function["return"] = result
    return {"type": "function", "function": function}


def _parameters_schema(
    name: str, method: Callable[..., Any], hints: dict[str, Any], descriptions: dict[str, str]
) -> Schema:
    parameters = inspect.signature(method).parameters
    properties = {}
    for key in parameters:
        try:
            properties[key] = _of_hint(hints[key]) | _described(descriptions.get(key, ""))
        except (KeyError, ValueError):
            raise InvalidFunction(
                f"gives {name}'s parameter {key} no type that JSON has; write a hint such as `{key}: str`"
            ) from None

    schema: Schema = {"type": "object", "properties": properties}
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    if required:
        schema["required"] = required
    return schema


def _argument_descriptions(section: str) -> dict[str, str]:
    """Parses a docstring's `Args:` section. An entry continues through the lines that are indented deeper."""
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
    """Returns a parameter's description, and its allowed values if the text ends in `(choices: [...])`."""
    choices = re.search(r"\(choices:\s*(.*?)\)\s*$", text, re.IGNORECASE)
    if choices:
        return {"enum": json.loads(choices[1]), "description": text[: choices.start()].strip()}
    return {"description": text} if text else {}


def _of_hint(hint: Any) -> Schema:
    """Returns the schema of a type hint. Raises KeyError for a type that JSON lacks."""
    origin = get_origin(hint)
    inner = get_args(hint)
    if origin is Literal:
        return _of_values(list(inner))
    if origin is None and inspect.isclass(hint) and issubclass(hint, Enum):
        return _of_values([member.value for member in hint])
    if origin in (Union, UnionType):
        return _of_union(inner)

    schema: Schema = {} if hint is Any else {"type": _TYPES[origin or hint]}
    if not inner:
        return schema
    if origin is tuple and ... not in inner:
        schema["prefixItems"] = [_of_hint(item) for item in inner]
    elif origin is dict:
        schema["additionalProperties"] = _of_hint(inner[1])
    else:
        schema["items"] = _of_hint(inner[0])
    return schema


def _of_values(values: list[Any]) -> Schema:
    """Returns the schema that allows only these values."""
    kinds = list(dict.fromkeys(_TYPES[type(value)] for value in values))
    return {"type": _one_or_all(kinds), "enum": values}


def _of_union(hints: tuple[Any, ...]) -> Schema:
    members = [_of_hint(hint) for hint in hints if hint is not NoneType]
    if len(members) == 1:
        schema = members[0]
    elif all(map(_is_only_a_type, members)):
        schema = {"type": _one_or_all(sorted({member["type"] for member in members}))}
    else:
        schema = {"anyOf": members}

    if NoneType in hints:
        schema["nullable"] = True
    return schema


def _is_only_a_type(schema: Schema) -> bool:
    return list(schema) == ["type"] and isinstance(schema["type"], str)


def _one_or_all(kinds: list[str]) -> str | list[str]:
    """Returns a single type as itself, and several as a list, as JSON schemas write them."""
    return kinds if len(kinds) > 1 else kinds[0]
