"""Reads tool calls from a turn's text, in each form that chat templates teach."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from clusterctl.agents.schemas import Schema
from clusterctl.config.nesting import is_too_deep


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""  # why it cannot be read

    def as_message_part(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


Parser = Callable[[str, list[Schema]], list[ToolCall]]


def tagged_json(text: str, tools: list[Schema]) -> list[ToolCall]:
    """Qwen2.5, Qwen3 and Hermes."""
    return [_from_json(block) for block in _blocks(text)]


def bare_json(text: str, tools: list[Schema]) -> list[ToolCall]:
    """Llama 3.1 and later. Other JSON is an answer."""
    text = text.strip().removeprefix("<|python_tag|>")
    is_call = text.startswith("{") and '"name"' in text and re.search('"(parameters|arguments)"', text)
    return [_from_json(text)] if is_call else []


def tagged_parameters(text: str, tools: list[Schema]) -> list[ToolCall]:
    """Qwen3.5 and Qwen3-Coder."""
    pair = r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
    return [_from_tags(block, r"\s*<function=([^>]+)>", pair, tools) for block in _blocks(text)]


def tagged_keys(text: str, tools: list[Schema]) -> list[ToolCall]:
    """GLM-4.5."""
    pair = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    return [_from_tags(block, r"\s*([\w.-]+)", pair, tools) for block in _blocks(text)]


PARSERS: tuple[Parser, ...] = (tagged_json, bare_json, tagged_parameters, tagged_keys)


def _blocks(text: str) -> list[str]:
    return re.findall(r"<tool_call>(.*?)(?:</tool_call>|\Z)", text, re.DOTALL)


def _json(text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=str)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # half a character, or 1e999
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if is_too_deep(value):
        raise ValueError("it is nested too deeply")
    return value


def _from_json(text: str) -> ToolCall:
    try:
        call = _json(text)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return ToolCall("unknown", problem="a call must be a JSON object with a name")
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = _json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        return ToolCall("unknown", problem=f"the call is not valid JSON: {error}")
    if not isinstance(arguments, dict):
        return ToolCall(call["name"], problem="the arguments must be a JSON object")
    return ToolCall(call["name"], arguments)


def _from_tags(text: str, opening: str, pair: str, tools: list[Schema]) -> ToolCall:
    """These forms do not quote text, so the tool's schema says which values are JSON."""
    if not (named := re.match(opening, text)):
        return ToolCall("unknown", problem="the call names no tool")
    takes = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}

    def value(key: str, written: str) -> Any:
        if "string" in takes.get(named[1], {}).get(key, {}).get("type", ""):
            return written
        try:
            return _json(written.lower() if written in ("True", "False") else written)
        except ValueError:
            return written

    return ToolCall(
        named[1], {key: value(key, written) for key, written in re.findall(pair, text, re.DOTALL)}
    )
