"""Parsers for the syntaxes in which different model families write tool calls.

Each parser takes the text of a reply, and returns the tool calls that it finds there.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from clusterctl.common.chat.literals import Unquoted, json_at, literal_at, whole_literal

UNKNOWN = "unknown"
_NAME = r"[\w.-]+"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class ToolCall:
    """One tool call parsed from a model's reply. If the call is malformed, `problem` says why."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""  # why it cannot be read
    id: str | None = field(default=None, compare=False)  # if the model wrote one


Syntax = Callable[[str], list[ToolCall]]


def json_objects(text: str) -> list[ToolCall]:
    """Parses tool calls written as `{"name": ..., "arguments": {...}}`, alone or in a list.

    Qwen, Llama, Mistral, Granite and Cohere models write this syntax.
    """
    calls: list[ToolCall] = []
    position = 0
    while True:
        start = text.find("{", position)
        if start < 0:
            return calls

        try:
            value, position = json_at(text, start)
        except ValueError as error:
            if _CALL_START.match(text, start):
                return [*calls, ToolCall(UNKNOWN, problem=f"the call is not valid JSON: {error}")]
            position = start + 1
            continue

        call = _call_in_object(value)
        if call:
            calls.append(call)


def _call_in_object(value: dict[str, Any]) -> ToolCall | None:
    """Returns the tool call that a parsed JSON object describes, or None if the object is not a call."""
    if isinstance(value.get("function"), dict):  # OpenAI's form
        value = value["function"]

    name = value.get("name", value.get("tool_name"))
    arguments_key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    has_only_a_name = len(value) == 1
    if not isinstance(name, str) or not (arguments_key or has_only_a_name):
        return None

    arguments = value[arguments_key] if arguments_key else None
    call_id = value.get("id")
    if not isinstance(call_id, str):
        call_id = None
    return _call(name, arguments or {}, call_id)


# Matches a "{" that is soon followed by the keys of a tool call, even if the object is not valid JSON.
_CALL_START = re.compile(
    r"""\{(?=[^{]{0,200}["'](?:tool_)?name["'])(?=[^{]{0,200}["'](?:arguments|parameters)["'])"""
)


def json_by_name(text: str) -> list[ToolCall]:
    """Parses tool calls written as `[{"NAME": {...}}]`, which is the syntax of Apertus models."""
    start = text.find("[")
    if start < 0:
        return []
    try:
        items, _ = json_at(text, start)
    except ValueError as error:
        return [ToolCall(UNKNOWN, problem=f"the call is not valid JSON: {error}")]
    if not all(isinstance(item, dict) and len(item) == 1 for item in items):
        return []

    calls = []
    for item in items:
        [(name, arguments)] = item.items()
        calls.append(_call(name, arguments))
    return calls


def name_then_object(lead: str, read: Callable[[str, int], tuple[Any, int]]) -> Syntax:
    """Returns a parser for tool calls written as the text `lead`, the tool's name, and an arguments object.

    `read(text, start)` parses that object. gpt-oss, DeepSeek, Kimi and Gemma 4 models write this syntax.
    """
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
    """Returns a parser for tool calls written as `<function=NAME><parameter=KEY>` or `<invoke name="NAME">`.

    Qwen3.5, Qwen3-Coder, Nemotron and MiniMax models write this syntax. `padding` is the text that the chat
    template puts on both sides of a value, which the parser strips.
    """
    pad = f"(?:{padding})?"
    key = r'<[^<>/\s]* ?param(?:eter)?(?:=| name=)"?([^<>"]+)"?[^<>]*>'
    pair = rf"{key}{pad}(.*?){pad}</[^<>\s]* ?param(?:eter)?>"
    end = r"</[^<>\s]* ?(?:function|invoke)>"

    def calls_in(text: str) -> list[ToolCall]:
        _, *parts = re.split(r'<[^<>/\s]* ?(?:function|invoke)(?:=| name=)"?([^<>"]+)"?>', text)
        names = parts[::2]
        bodies = parts[1::2]
        return [_from_tags(name, body, pair, end) for name, body in zip(names, bodies, strict=True)]

    return calls_in


def tagged_keys(text: str) -> list[ToolCall]:
    """Parses a tool call in GLM's syntax: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>...`."""
    found = re.match(rf"<tool_call>\s*({_NAME})", text)
    if not found:
        return []
    pair = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    return [_from_tags(found[1], text[found.end() :], pair, "</tool_call>")]


def _from_tags(name: str, body: str, pair: str, end: str) -> ToolCall:
    """Builds a `ToolCall` from a `body` of XML-like tags that hold the call's arguments.

    The regex `pair` matches one key and value, and the regex `end` matches the call's closing tag. Any other
    text in the body is reported as a problem, since it could be an argument that would be lost.
    """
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
    """Parses tool calls written as `[NAME(KEY=VALUE), ...]`, the syntax of Llama 3.2, Llama 4 and LFM2."""
    calls: list[ToolCall] = []
    position = 0
    pattern = _FIRST_CALL
    while found := pattern.search(text, position):
        try:
            arguments, position = _keywords(text, found.end())
        except ValueError as error:
            return [*calls, ToolCall(found[1], problem=f"the arguments cannot be read: {error}")]
        calls.append(ToolCall(found[1], arguments))
        list_goes_on = text[position:].lstrip().startswith(",")
        pattern = _NEXT_CALL if list_goes_on else _FIRST_CALL
    return calls


_FIRST_CALL = re.compile(rf"\[\s*({_NAME})\(")
_NEXT_CALL = re.compile(rf",\s*({_NAME})\(")
_KEYWORD = re.compile(r"\s*,?\s*(?:(\w+)\s*=|\))")
_BARE_VALUE = re.compile(rf"[^\"'].*?(?=,\s*\w+=|\)\s*(?:\]|,\s*{_NAME}\())", re.DOTALL)


def _keywords(text: str, position: int) -> tuple[dict[str, Any], int]:
    """Parses the `KEY=VALUE` arguments of a Python-style tool call, from `position` to the closing bracket.

    Returns the arguments and the position after the bracket, or raises ValueError. It accepts strings without
    quotes and arguments without commas, since some chat templates teach the model to write those.
    """
    arguments: dict[str, Any] = {}
    while keyword := _KEYWORD.match(text, position):
        if not keyword[1]:
            return arguments, keyword.end()
        try:
            value, position = literal_at(text, keyword.end())
            if type(value) in (int, float):  # 007 may be text, so the tool's schema decides later
                value = Unquoted(text[keyword.end() : position].strip())
            arguments[keyword[1]] = value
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
    """Builds a `ToolCall` from arguments that are a dict or a JSON string. Others give it a `problem`."""
    try:
        if isinstance(arguments, str):
            arguments = whole_literal(arguments)
    except ValueError as error:
        return ToolCall(name, problem=f"the arguments are not valid JSON: {error}")
    if not isinstance(arguments, dict):
        return ToolCall(name, problem="the arguments must be a JSON object")
    return ToolCall(name, arguments, id=call_id)
