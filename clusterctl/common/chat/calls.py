"""Parses the tool calls in a model's reply, in the syntax that the model's own chat template uses.

The parsers of vLLM and transformers must be told the model's family, and need libraries that the laptop
lacks. Instead, this module has the template render a dummy call, and picks the parser that reads it back.
"""

import re
from dataclasses import replace
from typing import Any

from clusterctl.common.chat import call_syntax
from clusterctl.common.chat.call_syntax import UNKNOWN, Syntax, ToolCall
from clusterctl.common.chat.literals import Unquoted, json_at, literal_at, whole_literal
from clusterctl.common.chat.messages import Schema, tool_name
from clusterctl.common.chat.renderer import Renderer
from clusterctl.common.chat.replies import ModelReply, ReplyReader
from clusterctl.common.chat.tags import TAG
from clusterctl.common.chat.template import QUESTION, REPLY, SAID, TOOL, TOOLS, dummy_call_message
from clusterctl.errors import BadRow

_PYTHON_TAGS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")  # Llama may write these, or not
_BARE_CALL = r"""\{\s*["']|\[\s*[\w.-]+\("""
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class CallReader:
    """Parses the tool calls in one model's replies, after detecting their syntax from its chat template.

    The constructor raises BadRow if the template writes no tool calls, or writes them in an unknown syntax.
    """

    def __init__(self, renderer: Renderer, tools: list[Schema]) -> None:
        self.tools = {tool_name(tool): tool for tool in [*TOOLS, *tools]}
        self.replies = ReplyReader(renderer.markup)

        expected = ToolCall(TOOL, {"count": 2, "text": SAID})
        written = self._written(renderer, dummy_call_message(expected.arguments))
        before_name = written[: written.rindex(TOOL)]

        # The tag that opens a call is the first tag before the tool's name that a plain reply does not have.
        plain_reply = self._written(renderer, REPLY)
        other_tags = (*_PYTHON_TAGS, *TAG.findall(plain_reply))
        call_tags = [tag for tag in TAG.findall(before_name) if tag not in other_tags]
        self.opening = call_tags[0] if call_tags else ""

        lead = _lead(before_name)
        self.call_start = _call_start_pattern(self.opening, lead)
        for syntax in _syntaxes(lead):
            self.syntax = syntax
            if self._calls(written) == [expected]:
                return
        raise BadRow(f"its chat template writes tool calls in a syntax that is not supported: {written!r}")

    def read(self, reply: ModelReply) -> list[ToolCall]:
        """Returns the tool calls in a reply. A malformed call is returned too, with its `problem` set."""
        text = self.replies.split(reply.whole, self.call_start).rest
        calls = self._calls(text)
        if not calls and (_PYTHON_TAGS[0] in text or self.replies.is_unaddressed(text)):
            return [self._unreadable(text)]
        return calls

    def _calls(self, text: str) -> list[ToolCall]:
        """Parses the tool calls in a reply without its thinking, and converts their arguments' types."""
        outside, *blocks = text.split(self.opening) if self.opening else [text]
        calls = self.syntax(outside)
        if self.opening:
            problem = f"a call must begin with {self.opening}"
            calls = [ToolCall(call.name, problem=problem) for call in calls if call.name in self.tools]
        else:  # nothing marks a call, so an answer may look a little like one
            calls = [call for call in calls if call.name in self.tools or self._is_surely_a_call(call)]
        for block in blocks:
            calls += self.syntax(self.opening + block) or [self._unreadable(block)]
        return [self._typed(call) for call in calls]

    def _is_surely_a_call(self, call: ToolCall) -> bool:
        """Returns True if what parsed as a call to an unknown tool is a real call, and not an answer."""
        if self.syntax is call_syntax.python_calls:  # not `[len(x) for x in y]`
            return bool(call.arguments)
        if self.syntax is call_syntax.json_objects:  # not `{"name": "Ada"}`
            return bool(call.arguments or call.problem)
        return True

    def _unreadable(self, text: str) -> ToolCall:
        """Returns a `ToolCall` whose `problem` says that this text could not be parsed as a call."""
        is_json = self.syntax is call_syntax.json_objects
        fault = "is not valid JSON with a name and arguments" if is_json else "cannot be read"
        return ToolCall(UNKNOWN, problem=f"the call {fault}: {text.strip()[:80]!r}")

    def _typed(self, call: ToolCall) -> ToolCall:
        """Returns the tool call with each argument converted to the type that the tool's schema declares."""
        function = self.tools.get(call.name, {}).get("function", {})
        schemas = function.get("parameters", {}).get("properties", {})
        arguments = {key: _as_declared(value, schemas.get(key, {})) for key, value in call.arguments.items()}
        return replace(call, arguments=arguments)

    def _written(self, renderer: Renderer, reply: dict[str, Any]) -> str:
        """Returns the text that the model would generate for a dummy reply, without any thinking."""
        context, written, *_ = renderer.example([QUESTION, reply], TOOLS)
        raw = renderer.markup.up_to_stop(written.text)
        thinking_opening = self.replies.opening(context.text)
        return self.replies.split(thinking_opening + raw).rest


def _call_start_pattern(opening: str, lead: str) -> re.Pattern[str]:
    """Returns a regex for the start of a tool call.

    It matches the call's `opening` tag. If calls have none, it matches `lead`, the text before a tool's name,
    or the start of a bare JSON or Python call.
    """
    if opening:
        return re.compile(re.escape(opening))
    if lead:
        return re.compile(rf"{re.escape(lead)}|{_BARE_CALL}")
    return re.compile(_BARE_CALL)


def _lead(before_name: str) -> str:
    """Returns the text that introduces a tool's name in a call: `before_name` from its last tag on."""
    tags = list(TAG.finditer(before_name))
    start = tags[-1].start() if tags else 0
    return before_name[start:].strip()


def _syntaxes(lead: str) -> list[Syntax]:
    """Returns the tool-call parsers to try, in order. `lead` is the text before a tool's name in a call."""
    syntaxes = [
        call_syntax.json_objects,
        call_syntax.json_by_name,
        call_syntax.tagged_parameters(padding=""),
        call_syntax.tagged_parameters(padding="\n"),
        call_syntax.tagged_keys,
        call_syntax.python_calls,
    ]
    if lead:
        syntaxes.append(call_syntax.name_then_object(lead, json_at))
        syntaxes.append(call_syntax.name_then_object(lead, literal_at))
    return syntaxes


def _as_declared(value: Any, schema: Schema) -> Any:
    """Converts a tool call's string argument to the number, list, object or null that its schema asks for.

    The argument stays a string if it does not parse as a value, or if the schema allows a string and the text
    could well be one.
    """
    if not isinstance(value, str):
        return value

    kinds = _declared_types(schema)
    allows_text = "string" in kinds
    forbids_text = bool(kinds) and not allows_text
    if not (isinstance(value, Unquoted) or forbids_text):
        return str(value)

    try:
        parsed = whole_literal(value)
    except ValueError:
        return str(value)
    if not allows_text:
        return parsed

    kind = "null" if parsed is None else _JSON_TYPES.get(type(parsed), "string")
    has_leading_zero = re.match(r"0\d", value)  # such as a postal code
    if kind in kinds and kind != "string" and not has_leading_zero:
        return parsed
    return str(value)


def _declared_types(schema: Schema) -> set[str]:
    """Returns the names of all JSON types that a JSON schema allows, including those under `anyOf`."""
    declared = schema.get("type", [])
    kinds = {declared} if isinstance(declared, str) else set(declared)
    for choice in schema.get("anyOf", []):
        kinds |= _declared_types(choice)
    if schema.get("nullable"):
        kinds.add("null")
    if "number" in kinds:
        kinds.add("integer")
    return kinds
