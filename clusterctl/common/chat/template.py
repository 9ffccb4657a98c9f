"""Applies a model's chat template to messages, after converting them to the form that the template expects.

Templates differ in what they accept: content as text or as parts, arguments as an object or as JSON, and call
ids of a certain shape. Each difference is detected by rendering dummy messages (stand-ins), and not from the
model's name.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from clusterctl.common.chat import jinja
from clusterctl.common.chat.messages import REASONING, Message, Messages, Schema, Tools, tool_call
from clusterctl.common.chat.tokenizer import Tokenizer
from clusterctl.common.chat.vocabulary import SPLIT
from clusterctl.errors import BadRow

# The contents of the dummy messages. They are plain words, which no template escapes or trims.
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


def dummy_call_message(*arguments: dict[str, Any]) -> Message:
    """Returns a dummy assistant message that calls the dummy tool once for each dict of arguments."""
    return {"role": "assistant", "content": "", "tool_calls": [tool_call(TOOL, one) for one in arguments]}


@dataclass(frozen=True)
class CallForm:
    """The format in which one chat template needs to be given the tool calls of an assistant message."""

    ids: Literal["any", "nine characters", "named", "named in a reply"] = "any"
    arguments_as_json: bool = False
    null_content: bool = False  # an empty content must be None
    # For a template that takes calls only as text in the content: the key of the writer in `_WRITERS`.
    in_content: str = ""


class ChatTemplate:
    """A model's Jinja chat template, with what has been detected about the input that it accepts."""

    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any]) -> None:
        source = tokenizer.chat_template or ""
        self.sources = source if isinstance(source, dict) else {"default": source}
        self.source = "\n".join(self.sources.values())
        self.variables = {"documents": None} | tokenizer.named_tokens | options
        self.controls = tokenizer.vocabulary.controls
        self.no_tools: Tools = None
        self.content_as_parts = False

        # Find out how the template wants "no tools" and a message's content to be given.
        # The last choice is the first again, for a template that takes none of them.
        choices: list[tuple[Tools, bool]] = [(None, False), ([], False), (None, True), (None, False)]
        for no_tools, content_as_parts in choices:
            self.no_tools = no_tools
            self.content_as_parts = content_as_parts
            if ASKED in self.probe([QUESTION]):
                break

    def apply(self, messages: Messages, tools: Tools, add_generation_prompt: bool) -> str:
        """Renders messages as text. With `add_generation_prompt`, it ends with the generation prompt.

        The messages must have been through `with_ids`. Raises BadRow if the template refuses them.
        """
        if tools and self.call_form and not self.lists_tools:
            messages = _with_tools_in_system(messages, tools)
        return self._render(messages, tools, add_generation_prompt)

    def probe(
        self, messages: Messages, add_generation_prompt: bool = False, form: CallForm | None = None
    ) -> str:
        """Renders dummy messages to see what the template does with them. Returns "" if it refuses them.

        If the messages call the dummy tool, the template is given that tool's schema too.
        """
        has_calls = any("tool_calls" in message for message in messages)
        tools = TOOLS if has_calls else None
        try:
            return self._render(self.with_ids(messages, form), tools, add_generation_prompt, form)
        except BadRow:
            return ""

    @cached_property
    def call_form(self) -> CallForm | None:
        """The first input format in which the template renders a tool call, or None if it renders none."""
        reply = dummy_call_message({"text": SAID})
        reply["tool_calls"][0]["id"] = "call_with_a_long_id"

        choices: Any = itertools.product(["any", "nine characters", "named"], [False, True], [False, True])
        for ids, arguments_as_json, null_content in choices:
            form = CallForm(ids, arguments_as_json, null_content)
            written = self.probe([QUESTION, reply], form=form).rpartition(ASKED)[2]
            if form.ids == "any" and f"functions.{TOOL}:0" in written:  # it writes such ids by itself
                form = replace(form, ids="named in a reply")
            if TOOL in written and SAID in written:
                return self._with_json_arguments(form, reply, written)
        return self._form_in_content()

    def _form_in_content(self) -> CallForm | None:
        """Returns the `CallForm` for a template that needs tool calls written into the content, or None.

        Such a template, like LFM2's, lists the tools and shows their results, but ignores `tool_calls`.
        """
        try:
            text = self._render([QUESTION, REPLY, RESULT], TOOLS, True)
        except BadRow:
            return None
        if TOOL not in text or RETURNED not in text:
            return None
        if "<|tool_call_start|>" in self.controls:  # LFM2.5 has no tags around its list
            text += "<|tool_list_start|>"
        for marker in _WRITERS:
            if marker in text:
                return CallForm(in_content=marker)
        return None

    def _with_json_arguments(self, form: CallForm, reply: Message, written: str) -> CallForm:
        """Returns `form`, changed to pass a call's arguments as a JSON string if the template needs that.

        A template that prints the arguments as it gets them would write a Python dict where JSON is meant.
        `written` is the template's text for the dummy `reply` in the unchanged form.
        """
        arguments = reply["tool_calls"][0]["function"]["arguments"]
        if repr(arguments) not in written:
            return form

        as_json = replace(form, arguments_as_json=True)
        if json.dumps(arguments) in self.probe([QUESTION, reply], form=as_json):
            return as_json
        return form

    @cached_property
    def lists_tools(self) -> bool:
        """True if the template itself describes the tools in the prompt. If not, a system message must."""
        try:
            return TOOL in self._render([QUESTION], TOOLS, True)
        except BadRow:
            return True

    def normalized(self, message: Message) -> Message:
        """Adapts a data set's chat message to this template.

        The role "developer" becomes "system" if the template does not know it. A tool result loses its
        <tool_response> tags if the template would add them a second time.
        """
        role = message["role"]
        if role == "developer" and role not in self.source:
            return message | {"role": "system"}
        if role == "tool" and "<tool_response>" in self.source:
            wrapped = _WRAPPED_RESULT.fullmatch(message["content"])
            if wrapped:
                return message | {"content": wrapped[1]}
        return message

    def with_ids(self, messages: Messages, form: CallForm | None = None) -> Messages:
        """Returns the messages with an id that the template accepts on each tool call.

        Each tool result gets the id and the name of its call. Results are sorted into the order of their
        calls, since most templates write no ids.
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
                if form.ids == "named in a reply":  # such ids count from 0 in each reply
                    numbers = itertools.count()
                new_calls = [call | {"id": _call_id(call, next(numbers), form)} for call in calls]
                old_ids = [call.get("id") for call in calls]
                unanswered = list(zip(old_ids, new_calls, strict=True))
                message = message | {"tool_calls": new_calls}
            elif message["role"] == "tool" and unanswered:
                old_ids = [old_id for old_id, _ in unanswered]
                wanted = message.get("tool_call_id")
                index = old_ids.index(wanted) if wanted in old_ids else 0
                _, call = unanswered.pop(index)
                message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
            named.append(message)
        return _with_results_in_order(named)

    def _render(
        self, messages: Messages, tools: Tools, add_generation_prompt: bool, form: CallForm | None = None
    ) -> str:
        """Runs the Jinja template on the messages, and turns any error that it raises into BadRow."""
        name = "tool_use" if tools and "tool_use" in self.sources else "default"
        given = [self._as_expected(message, form) for message in messages]
        try:
            template = jinja.compiled(self.sources[name])
            text = template.render(
                self.variables,
                messages=given,
                tools=tools or self.no_tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the model's chat template refuses the messages ({error}); change them") from None

        # The template may have escaped our `SPLIT` character, as in a call's JSON arguments.
        for escaped in _ESCAPED_SPLITS:
            text = text.replace(escaped, SPLIT)
        return text

    def _as_expected(self, message: Message, form: CallForm | None) -> Message:
        """Returns a message with its tool calls, content and thinking in the form that the template reads."""
        if "tool_calls" in message:
            message = _with_calls_in(form or self.call_form or CallForm(), message)
        if self.content_as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if REASONING in message:
            message = message | dict.fromkeys(_REASONING_KEYS, message[REASONING])
        return message


def _with_calls_in(form: CallForm, message: Message) -> Message:
    """Returns an assistant message with its tool calls converted to the given `CallForm`."""
    if form.in_content:
        write_calls = _WRITERS[form.in_content]
        calls = write_calls([call["function"] for call in message["tool_calls"]])
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": message["content"] + calls}
    if form.null_content and not message["content"]:
        message = message | {"content": None}
    if form.arguments_as_json:
        converted = [_with_arguments_as_json(call) for call in message["tool_calls"]]
        message = message | {"tool_calls": converted}
    return message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_tagged_json(functions: list[dict[str, Any]]) -> str:
    """Writes each tool call as a JSON object between <tool_call> and </tool_call>."""
    return "\n".join(f"<tool_call>\n{_json(function)}\n</tool_call>" for function in functions)


def _as_json_list(functions: list[dict[str, Any]]) -> str:
    """Writes tool calls in Granite 3's syntax: <|tool_call|> and then a JSON list."""
    return f"<|tool_call|>{_json(functions)}"


def _as_python(functions: list[dict[str, Any]]) -> str:
    """Writes tool calls in LFM2's syntax: a list of Python calls between two control tokens."""

    def call(name: str, arguments: dict[str, Any]) -> str:
        keywords = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        return f"{name}({keywords})"

    calls = ", ".join(call(**function) for function in functions)
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


# The functions that write tool calls as text, each under the token that identifies its syntax in a prompt.
_WRITERS: dict[str, Callable[[list[dict[str, Any]]], str]] = {
    "<tool_call>": _as_tagged_json,
    "<|tool_call|>": _as_json_list,
    "<|tool_list_start|>": _as_python,
}


def _with_arguments_as_json(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a tool call whose arguments are a JSON string instead of a dict."""
    arguments = _json(call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_results_in_order(messages: Messages) -> Messages:
    """Sorts each run of tool results into the order of the calls that they answer. Unmatched ones go last."""
    ordered: Messages = []
    places: dict[str, int] = {}
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            ordered += sorted(run, key=lambda result: places.get(result.get("tool_call_id", ""), len(places)))
        else:
            ordered += run
            calls = ordered[-1].get("tool_calls", ())
            places = {call["id"]: place for place, call in enumerate(calls)}
    return ordered


def _call_id(call: dict[str, Any], number: int, form: CallForm) -> str:
    """Returns an id for a tool call in the shape that the template needs, keeping the call's own if it fits.

    Mistral's ids are nine letters and digits. Kimi's must contain the tool's name, since its template writes
    the name nowhere else.
    """
    own = str(call.get("id") or "")
    name = call["function"]["name"]
    if form.ids.startswith("named"):
        return own if name in own else f"functions.{name}:{number}"
    if own and (form.ids == "any" or re.fullmatch(r"[a-zA-Z0-9]{9}", own)):
        return own
    return hashlib.sha256(ascii((number, call["function"])).encode()).hexdigest()[:9]


def _with_tools_in_system(messages: Messages, tools: list[Schema]) -> Messages:
    """Returns the messages with the tools' schemas listed in the system message, which is added if needed."""
    lines = [_json(tool) for tool in tools]
    listing = "\n".join(["You may call these tools:", *lines])
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{listing}"}, *others]
    return [{"role": "system", "content": listing}, *messages]
