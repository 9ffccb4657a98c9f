"""Applies a model's chat template to messages, each in the form that this template expects.

Templates differ in what they take: content as text or as parts, arguments as an object or as JSON, ids of a
certain shape. Each difference is found by rendering stand-ins, and not from the model's name.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from clusterctl.chat import jinja
from clusterctl.chat.messages import REASONING, Message, Messages, Schema, Tools, tool_call
from clusterctl.chat.tokenizer import Tokenizer
from clusterctl.chat.vocabulary import SPLIT
from clusterctl.errors import BadRow

# Stand-ins for what is said. They are plain words, which no template escapes or trims.
RULES = "QzRules"
ASKED = "QzAsked"
ASKED_AGAIN = "QzAgain"
SAID = "QzSaid"
THOUGHT = "QzThought"
RETURNED = "QzReturned"
TOOL = "qz_tool"

SYSTEM: Message = {"role": "system", "content": RULES}
QUESTION: Message = {"role": "user", "content": ASKED}
NEXT_QUESTION: Message = {"role": "user", "content": ASKED_AGAIN}
REPLY: Message = {"role": "assistant", "content": SAID}
RESULT: Message = {"role": "tool", "content": RETURNED}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number."},
        "text": {"type": "string", "description": "A text."},
    },
    "required": ["text"],
}
TOOLS: list[Schema] = [
    {"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}
]

_REASONING_KEYS = (REASONING, "thinking", "reasoning", "tool_plan")
_WRAPPED_RESULT = re.compile(r"\s*<tool_response>\s*((?:(?!<tool_response>).)*?)\s*</tool_response>\s*", re.S)
_ESCAPED_SPLITS = (ascii(SPLIT)[1:-1], json.dumps(SPLIT)[1:-1])


def calling(*arguments: dict[str, Any]) -> Message:
    """Return a stand-in reply, with one call for each set of arguments."""
    return {"role": "assistant", "content": "", "tool_calls": [tool_call(TOOL, one) for one in arguments]}


@dataclass(frozen=True)
class CallForm:
    """How a template must be given a reply that calls tools."""

    ids: Literal["any", "nine characters", "named", "named in a reply"] = "any"
    arguments_as_json: bool = False
    null_content: bool = False  # an empty content must be None
    in_content: str = ""  # if it takes calls only as text: the key of `_WRITERS` that its prompt holds


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any]) -> None:
        source = tokenizer.chat_template or ""
        self.sources = source if isinstance(source, dict) else {"default": source}
        self.source = "\n".join(self.sources.values())
        self.variables = {"documents": None} | tokenizer.named_tokens | options
        self.controls = tokenizer.vocabulary.controls
        self.no_tools: Tools = None
        self.content_as_parts = False
        # The last choice is the first again, for a template that takes none of them.
        for self.no_tools, self.content_as_parts in [(None, False), ([], False), (None, True), (None, False)]:
            if ASKED in self.probe([QUESTION]):
                break

    def apply(self, messages: Messages, tools: Tools, asks: bool) -> str:
        """Render messages that `with_ids` has seen. If it `asks`, the text ends where a reply begins."""
        if tools and self.call_form and not self.lists_tools:
            messages = _with_tools_in_system(messages, tools)
        return self._render(messages, tools, asks)

    def probe(self, messages: Messages, asks: bool = False, form: CallForm | None = None) -> str:
        """Render stand-ins, with a tool if they call it. Returns "" if it refuses them."""
        has_calls = any("tool_calls" in message for message in messages)
        try:
            return self._render(self.with_ids(messages, form), TOOLS if has_calls else None, asks, form)
        except BadRow:
            return ""

    @cached_property
    def call_form(self) -> CallForm | None:
        """The first form in which the template writes a call, or None if it writes none."""
        reply = calling({"text": SAID})
        reply["tool_calls"][0]["id"] = "call_with_a_long_id"
        choices: Any = itertools.product(["any", "nine characters", "named"], [False, True], [False, True])
        for form in itertools.starmap(CallForm, choices):
            written = self.probe([QUESTION, reply], form=form).rpartition(ASKED)[2]
            if form.ids == "any" and f"functions.{TOOL}:0" in written:  # it writes such ids by itself
                form = replace(form, ids="named in a reply")
            if TOOL in written and SAID in written:
                return self._with_json_arguments(form, reply, written)
        return self._form_in_content()

    def _form_in_content(self) -> CallForm | None:
        """LFM2's template lists tools and shows results, and leaves the calls to the reply's own text."""
        try:
            text = self._render([QUESTION, REPLY, RESULT], TOOLS, True)
        except BadRow:
            return None
        if TOOL not in text or RETURNED not in text:
            return None
        if "<|tool_call_start|>" in self.controls:  # LFM2.5 has no tags around its list
            text += "<|tool_list_start|>"
        return next((CallForm(in_content=sign) for sign in _WRITERS if sign in text), None)

    def _with_json_arguments(self, form: CallForm, reply: Message, written: str) -> CallForm:
        """A template that prints the arguments as it gets them would write Python where JSON is meant."""
        as_json = replace(form, arguments_as_json=True)
        arguments = reply["tool_calls"][0]["function"]["arguments"]
        if repr(arguments) in written and json.dumps(arguments) in self.probe(
            [QUESTION, reply], form=as_json
        ):
            return as_json
        return form

    @cached_property
    def lists_tools(self) -> bool:
        """False for a template that leaves it to the system message to describe the tools."""
        try:
            return TOOL in self._render([QUESTION], TOOLS, True)
        except BadRow:
            return True

    def normalized(self, message: Message) -> Message:
        """Undo what a data set has done that this template does not know, or would do a second time."""
        role = message["role"]
        if role == "developer" and role not in self.source:
            return message | {"role": "system"}
        wrapped = _WRAPPED_RESULT.fullmatch(message["content"]) if role == "tool" else None
        if wrapped and "<tool_response>" in self.source:
            return message | {"content": wrapped[1]}
        return message

    def with_ids(self, messages: Messages, form: CallForm | None = None) -> Messages:
        """Give each call an id that the template takes, and each result the id and the name of its call.

        Results are put in the order of their calls, since most templates write no ids.
        """
        if not any("tool_calls" in message for message in messages):
            return messages
        form = form or self.call_form or CallForm()
        numbers = itertools.count()
        unanswered: list[tuple[Any, dict[str, Any]]] = []  # each call, with the id that it came with
        named = []
        for message in messages:
            calls = message.get("tool_calls")
            if calls:
                numbers = itertools.count() if form.ids == "named in a reply" else numbers
                new = [call | {"id": _call_id(call, next(numbers), form)} for call in calls]
                unanswered = [(call.get("id"), one) for call, one in zip(calls, new, strict=True)]
                message = message | {"tool_calls": new}
            elif message["role"] == "tool" and unanswered:
                ids = [old for old, _ in unanswered]
                wanted = message.get("tool_call_id")
                _, call = unanswered.pop(ids.index(wanted) if wanted in ids else 0)
                message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
            named.append(message)
        return _with_results_in_order(named)

    def _render(self, messages: Messages, tools: Tools, asks: bool, form: CallForm | None = None) -> str:
        name = "tool_use" if tools and "tool_use" in self.sources else "default"
        given = [self._as_expected(message, form) for message in messages]
        try:
            template = jinja.compiled(self.sources[name])
            text = template.render(
                self.variables, messages=given, tools=tools or self.no_tools, add_generation_prompt=asks
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the model's chat template refuses it ({error}); change the messages") from None
        for escaped in _ESCAPED_SPLITS:
            text = text.replace(escaped, SPLIT)
        return text

    def _as_expected(self, message: Message, form: CallForm | None) -> Message:
        if "tool_calls" in message:
            message = _with_calls_in(form or self.call_form or CallForm(), message)
        if self.content_as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if REASONING in message:
            message = message | dict.fromkeys(_REASONING_KEYS, message[REASONING])
        return message


def _with_calls_in(form: CallForm, message: Message) -> Message:
    if form.in_content:
        calls = _WRITERS[form.in_content]([call["function"] for call in message["tool_calls"]])
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": message["content"] + calls}
    if form.null_content and not message["content"]:
        message = message | {"content": None}
    if form.arguments_as_json:
        message = message | {"tool_calls": [*map(_with_arguments_as_json, message["tool_calls"])]}
    return message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_python(functions: list[dict[str, Any]]) -> str:
    def call(name: str, arguments: dict[str, Any]) -> str:
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"

    return f"<|tool_call_start|>[{', '.join(call(**one) for one in functions)}]<|tool_call_end|>"


_WRITERS: dict[str, Callable[[list[dict[str, Any]]], str]] = {
    "<tool_call>": lambda calls: "\n".join(f"<tool_call>\n{_json(one)}\n</tool_call>" for one in calls),
    "<|tool_call|>": lambda calls: f"<|tool_call|>{_json(calls)}",  # Granite 3
    "<|tool_list_start|>": _as_python,
}


def _with_arguments_as_json(call: dict[str, Any]) -> dict[str, Any]:
    arguments = _json(call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_results_in_order(messages: Messages) -> Messages:
    ordered: Messages = []
    places: dict[str, int] = {}
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            ordered += sorted(run, key=lambda result: places.get(result.get("tool_call_id", ""), len(places)))
        else:
            ordered += run
            places = {call["id"]: place for place, call in enumerate(ordered[-1].get("tool_calls", ()))}
    return ordered


def _call_id(call: dict[str, Any], number: int, form: CallForm) -> str:
    """Mistral's ids are nine letters and digits. Kimi's template writes no name but that in the id."""
    own = str(call.get("id") or "")
    name = call["function"]["name"]
    if form.ids.startswith("named"):
        return own if name in own else f"functions.{name}:{number}"
    if own and (form.ids == "any" or re.fullmatch(r"[a-zA-Z0-9]{9}", own)):
        return own
    return hashlib.sha256(ascii((number, call["function"])).encode()).hexdigest()[:9]


def _with_tools_in_system(messages: Messages, tools: list[Schema]) -> Messages:
    lines = [*map(_json, tools)]
    listing = "\n".join(["You may call these tools:", *lines])
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{listing}"}, *others]
    return [{"role": "system", "content": listing}, *messages]
