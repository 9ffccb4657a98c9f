"""The syntaxes in which models write tool calls. Each function returns the calls that it finds in a text."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from clusterctl.chat.literals import Unquoted, json_at, literal_at, whole_literal

UNKNOWN = "unknown"
_NAME = r"[\w.-]+"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""  # why it cannot be read
    id: str | None = field(default=None, compare=False)  # if the model wrote one


Syntax = Callable[[str], list[ToolCall]]


def json_objects(text: str) -> list[ToolCall]:
    """{"name": ..., "arguments": {...}}, alone or in a list: Qwen, Llama, Mistral, Granite, Cohere."""
    calls: list[ToolCall] = []
    position = 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, position = json_at(text, start)
        except ValueError as error:
            if _CALL_START.match(text, start):
                return [*calls, ToolCall(UNKNOWN, problem=f"the call is not valid JSON: {error}")]
            position = start + 1
            continue
        if isinstance(inner := value.get("function"), dict):  # OpenAI's form
            value = inner
        name = value.get("name", value.get("tool_name"))
        key = next((key for key in _ARGUMENT_KEYS if key in value), None)
        if isinstance(name, str) and (key or len(value) == 1):
            call_id = value.get("id")
            calls.append(_call(name, value.get(key) or {}, call_id if isinstance(call_id, str) else None))
    return calls


_CALL_START = re.compile(
    r"""\{(?=[^{]{0,200}["'](?:tool_)?name["'])(?=[^{]{0,200}["'](?:arguments|parameters)["'])"""
)


def json_by_name(text: str) -> list[ToolCall]:
    """[{"NAME": {...}}]: Apertus."""
    start = text.find("[")
    if start < 0:
        return []
    try:
        items, _ = json_at(text, start)
    except ValueError as error:
        return [ToolCall(UNKNOWN, problem=f"the call is not valid JSON: {error}")]
    if not all(isinstance(item, dict) and len(item) == 1 for item in items):
        return []
    return [_call(name, arguments) for item in items for name, arguments in item.items()]


def name_then_object(lead: str, read: Callable[[str, int], tuple[Any, int]]) -> Syntax:
    """The name follows `lead`, and the arguments follow as an object: gpt-oss, DeepSeek, Kimi, Gemma 4."""
    named = re.compile(rf"{re.escape(lead)}\s*({_NAME})(:\d+)?")  # Kimi's name is within an id

    def calls_in(text: str) -> list[ToolCall]:
        calls = []
        position = 0
        while found := named.search(text, position):
            position = found.end()
            start = text.find("{", position)
            if start < 0 or named.search(text, position, start):
                calls.append(ToolCall(found[1], problem="the call has no object of arguments"))
                continue
            try:
                arguments, position = read(text, start)
            except ValueError as error:
                calls.append(ToolCall(found[1], problem=f"the arguments cannot be read: {error}"))
            else:
                call_id = f"functions.{found[1]}{found[2]}" if found[2] else None
                calls.append(_call(found[1], arguments, call_id))
        return calls

    return calls_in


def tagged_parameters(padding: str) -> Syntax:
    """<function=NAME><parameter=KEY>, or <invoke name="NAME">: Qwen3.5, Qwen3-Coder, Nemotron, MiniMax.

    `padding` is what the template puts on both sides of a value, and is no part of it.
    """
    pad = f"(?:{padding})?"
    key = r'<[^<>/\s]* ?param(?:eter)?(?:=| name=)"?([^<>"]+)"?[^<>]*>'
    pair = rf"{key}{pad}(.*?){pad}</[^<>\s]* ?param(?:eter)?>"
    end = r"</[^<>\s]* ?(?:function|invoke)>"

    def calls_in(text: str) -> list[ToolCall]:
        _, *parts = re.split(r'<[^<>/\s]* ?(?:function|invoke)(?:=| name=)"?([^<>"]+)"?>', text)
        return [_from_tags(name, body, pair, end) for name, body in zip(parts[::2], parts[1::2], strict=True)]

    return calls_in


def tagged_keys(text: str) -> list[ToolCall]:
    """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>: GLM."""
    found = re.match(rf"<tool_call>\s*({_NAME})", text)
    pair = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    return [_from_tags(found[1], text[found.end() :], pair, "</tool_call>")] if found else []


def _from_tags(name: str, body: str, pair: str, end: str) -> ToolCall:
    """Whatever stands in a call and is no pair of a key and a value would be an argument that is lost."""
    arguments = {}
    position = 0
    next_pair = re.compile(rf"\s*{pair}", re.DOTALL)
    while found := next_pair.match(body, position):
        if re.search(r"<parameter=[^<>]+>|<arg_key>", found[2]):
            return ToolCall(name, problem=f"the argument {found[1]} is not closed")
        quoted = re.fullmatch(r"<!\[CDATA\[(.*)\]\]>", found[2], re.DOTALL)  # as MiniCPM writes some text
        arguments[found[1].strip()] = quoted[1] if quoted else Unquoted(found[2])
        position = found.end()
    rest = body[position:].strip()
    if rest and not re.match(rf"{end}|</tool_call>", rest):
        return ToolCall(name, problem=f"the arguments cannot be read at {rest[:40]!r}")
    return ToolCall(name, arguments)


def python_calls(text: str) -> list[ToolCall]:
    """[NAME(KEY=VALUE), ...]: Llama 3.2 and 4, LFM2."""
    calls: list[ToolCall] = []
    position = 0
    pattern = _FIRST_CALL
    while found := pattern.search(text, position):
        try:
            arguments, position = _keywords(text, found.end())
        except ValueError as error:
            return [*calls, ToolCall(found[1], problem=f"the arguments cannot be read: {error}")]
        calls.append(ToolCall(found[1], arguments))
        pattern = _NEXT_CALL if text[position:].lstrip().startswith(",") else _FIRST_CALL
    return calls


_FIRST_CALL = re.compile(rf"\[\s*({_NAME})\(")
_NEXT_CALL = re.compile(rf",\s*({_NAME})\(")
_KEYWORD = re.compile(r"\s*,?\s*(?:(\w+)\s*=|\))")
_BARE_VALUE = re.compile(rf"[^\"'].*?(?=,\s*\w+=|\)\s*(?:\]|,\s*{_NAME}\())", re.DOTALL)


def _keywords(text: str, position: int) -> tuple[dict[str, Any], int]:
    """Read up to the closing bracket. Some templates teach text with no quotes, or no commas."""
    arguments: dict[str, Any] = {}
    while keyword := _KEYWORD.match(text, position):
        if not keyword[1]:
            return arguments, keyword.end()
        try:
            value, position = literal_at(text, keyword.end())
            is_number = type(value) in (int, float)  # 007 may be text
            arguments[keyword[1]] = Unquoted(text[keyword.end() : position].strip()) if is_number else value
            is_whole = bool(_KEYWORD.match(text, position))
        except ValueError:
            is_whole = False
        if not is_whole:
            bare = _BARE_VALUE.match(text, keyword.end())
            if not bare:
                raise ValueError(f"{keyword[1]} has no whole value")
            arguments[keyword[1]] = Unquoted(bare[0])
            position = bare.end()
    raise ValueError(f"expected NAME=VALUE at {text[position : position + 20]!r}")


def _call(name: str, arguments: Any, call_id: str | None = None) -> ToolCall:
    try:
        arguments = whole_literal(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        return ToolCall(name, problem=f"the arguments are not valid JSON: {error}")
    if not isinstance(arguments, dict):
        return ToolCall(name, problem="the arguments must be a JSON object")
    return ToolCall(name, arguments, id=call_id)
