"""Reads the tool calls in a reply, in the syntax in which the model's own chat template writes them.

The parsers of vLLM and transformers must be told the model's family, and need libraries that the laptop
lacks. Here the template renders a stand-in call, and the syntax that reads it back is taken.
"""

import contextlib
import re
from dataclasses import replace
from typing import Any

from clusterctl.chat import call_syntax
from clusterctl.chat.call_syntax import UNKNOWN, Syntax, ToolCall
from clusterctl.chat.literals import Unquoted, json_at, literal_at, whole_literal
from clusterctl.chat.markup import TAG
from clusterctl.chat.messages import Schema, tool_name
from clusterctl.chat.renderer import Renderer
from clusterctl.chat.replies import ModelReply, ReplyReader
from clusterctl.chat.template import QUESTION, REPLY, SAID, TOOL, TOOLS, calling
from clusterctl.errors import BadRow

_PYTHON_TAGS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")  # Llama may write these, or not
_BARE_CALL = r"""\{\s*["']|\[\s*[\w.-]+\("""
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class CallReader:
    """Its constructor raises BadRow if the template writes no calls, or in a syntax that is not known."""

    def __init__(self, renderer: Renderer, tools: list[Schema]) -> None:
        self.tools = {tool_name(tool): tool for tool in [*TOOLS, *tools]}
        self.replies = ReplyReader(renderer.markup)
        expected = ToolCall(TOOL, {"count": 2, "text": SAID})
        written = self._written(renderer, calling(expected.arguments))
        before_name = written[: written.rindex(TOOL)]
        in_any_reply = self._written(renderer, REPLY)
        tags = [
            tag for tag in TAG.findall(before_name) if tag not in (*_PYTHON_TAGS, *TAG.findall(in_any_reply))
        ]
        self.opening = tags[0] if tags else ""
        lead = _lead(before_name)
        self.call_start = re.compile(re.escape(self.opening) or rf"{re.escape(lead) or '(?!)'}|{_BARE_CALL}")
        for self.syntax in _syntaxes(lead):
            if self._calls(written) == [expected]:
                return
        raise BadRow(f"its chat template writes calls in a syntax that is not supported, {written!r}")

    def read(self, reply: ModelReply) -> list[ToolCall]:
        """What was meant as a call and cannot be read is a call with a `problem`."""
        text = self.replies.split(reply.whole, self.call_start).rest
        calls = self._calls(text)
        if not calls and (_PYTHON_TAGS[0] in text or self.replies.is_unaddressed(text)):
            return [self._unreadable(text)]
        return calls

    def _calls(self, text: str) -> list[ToolCall]:
        outside, *blocks = text.split(self.opening) if self.opening else [text]
        calls = self.syntax(outside)
        if self.opening:
            problem = f"a call must begin with {self.opening}"
            calls = [ToolCall(call.name, problem=problem) for call in calls if call.name in self.tools]
        else:  # nothing marks a call, so an answer may look a little like one
            calls = [call for call in calls if call.name in self.tools or self._is_surely_a_call(call)]
        for block in blocks:
            calls += self.syntax(self.opening + block) or [self._unreadable(block)]
        return [*map(self._typed, calls)]

    def _is_surely_a_call(self, call: ToolCall) -> bool:
        if self.syntax is call_syntax.python_calls:  # not `[len(x) for x in y]`
            return bool(call.arguments)
        return self.syntax is not call_syntax.json_objects or bool(call.arguments or call.problem)

    def _unreadable(self, text: str) -> ToolCall:
        is_json = self.syntax is call_syntax.json_objects
        fault = "is not valid JSON with a name and arguments" if is_json else "cannot be read"
        return ToolCall(UNKNOWN, problem=f"the call {fault}: {text.strip()[:80]!r}")

    def _typed(self, call: ToolCall) -> ToolCall:
        function = self.tools.get(call.name, {}).get("function", {})
        takes = function.get("parameters", {}).get("properties", {})
        arguments = {key: _as_declared(value, takes.get(key, {})) for key, value in call.arguments.items()}
        return replace(call, arguments=arguments)

    def _written(self, renderer: Renderer, reply: dict[str, Any]) -> str:
        """Return what the model would write for a stand-in reply, less any thinking."""
        context, written, *_ = renderer.example([QUESTION, reply], TOOLS)
        raw = renderer.markup.up_to_stop(written.text)
        return self.replies.split(self.replies.opening(context.text) + raw).rest


def _lead(before_name: str) -> str:
    """Return the text that leads up to a call's name, from its last tag on."""
    tags = list(TAG.finditer(before_name))
    return before_name[tags[-1].start() if tags else 0 :].strip()


def _syntaxes(lead: str) -> list[Syntax]:
    by_lead = [call_syntax.name_then_object(lead, read) for read in (json_at, literal_at)] if lead else []
    return [
        call_syntax.json_objects,
        call_syntax.json_by_name,
        call_syntax.tagged_parameters(padding=""),
        call_syntax.tagged_parameters(padding="\n"),
        call_syntax.tagged_keys,
        call_syntax.python_calls,
        *by_lead,
    ]


def _as_declared(value: Any, schema: Schema) -> Any:
    """Read text as the number, list or null that it spells, where the schema asks for that."""
    if not isinstance(value, str):
        return value
    kinds = _declared_types(schema)
    if isinstance(value, Unquoted) or (kinds and "string" not in kinds):
        with contextlib.suppress(ValueError):
            spelled = whole_literal(value)
            kind = "null" if spelled is None else _JSON_TYPES.get(type(spelled), "string")
            if "string" not in kinds or (kind in kinds and kind != "string" and not re.match(r"0\d", value)):
                return spelled
    return str(value)


def _declared_types(schema: Schema) -> set[str]:
    declared = schema.get("type", [])
    kinds = {declared} if isinstance(declared, str) else set(declared)
    for choice in schema.get("anyOf", []):
        kinds |= _declared_types(choice)
    if schema.get("nullable"):
        kinds.add("null")
    if "number" in kinds:
        kinds.add("integer")
    return kinds
