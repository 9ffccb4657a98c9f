"""Checks that the text rendered by a chat template contains everything that the messages say.

Chat templates silently drop the roles, keys and tool calls that they do not know.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from clusterctl.common.chat.messages import END_THINK, REASONING, THINK, Message, Messages, Tools, tool_name
from clusterctl.errors import BadRow

# A template may trim a text or escape it as JSON, and it takes a switch such as /no_think out.
_CHANGEABLE = re.compile(rf"""{THINK}|{END_THINK}|/(?:no_)?think\b|[\s"'\\\x00-\x1f]+""")
_ROLES = ("system", "user", "assistant", "tool")
_OTHER_KEYS = {"function_calls", "functions", "tools", "tool_call", "tool_responses", "thought", "tool_plan"}
_CALLS_TOOLS = "use a model that can call tools"


def check_tools(text: str, tools: Tools) -> None:
    """Raises BadRow unless the name of every tool appears in the text that the chat template rendered."""
    if any(tool_name(tool) not in text for tool in tools or ()):
        raise BadRow(f"the model's chat template would drop its tools; {_CALLS_TOOLS}")


def check_keys(source: str, messages: Messages) -> None:
    """Raises BadRow if a message has calls, tools or thinking under a key that the template never reads.

    Some data sets use their own keys for these, such as `function_calls`. `source` is the template's Jinja
    text.
    """
    for number, message in enumerate(messages, 1):
        for key in _OTHER_KEYS & message.keys():
            if message[key] and not re.search(rf"""(\.|\[["']|get\(["']){key}\b""", source):
                raise BadRow(
                    f"the model's chat template would drop the {key} of message {number}; write calls as "
                    f"tool_calls, thinking as {REASONING}, and tools in a column `tools`"
                )


def check_messages(text: str, messages: Messages, first: int = 0) -> None:
    """Raises BadRow unless the rendered text contains the messages' content, thinking and calls, in order.

    `first` is the index of `messages[0]` in the whole conversation, and serves to number messages in errors.
    """
    position = 0
    for number, message in enumerate(messages, first + 1):
        # A system message may be moved, and so may the results of calls that were made together.
        in_order = message["role"] not in ("system", "developer", "tool")
        end = _end_of(message["content"], text, position if in_order else 0)
        if end < 0:
            raise _dropped(message, number)
        if REASONING in message and _end_of(message[REASONING], text, position) < 0:
            raise BadRow(
                f"the model's chat template would drop the thinking of message {number}; use a model that "
                f"thinks, or write it in the content, between {THINK} and {END_THINK}"
            )
        if "tool_calls" in message:
            _check_calls(message["tool_calls"], text, position, number)
        if in_order:
            position = end


def _dropped(message: Message, number: int) -> BadRow:
    """Returns the error, with a suggested fix, for a message that the chat template would drop."""
    role = message["role"]
    fix = "change the messages, or use another model"
    if role not in _ROLES:
        fix = f"give it one of the roles {', '.join(_ROLES)}"
    elif role == "tool":
        fix = _CALLS_TOOLS
    elif "tool_calls" in message:
        fix = "it takes no text beside a call, so remove that text"
    return BadRow(
        f"the model's chat template would drop all or part of message {number}, "
        f'whose role is "{role}"; {fix}'
    )


def _check_calls(calls: list[dict[str, Any]], text: str, position: int, number: int) -> None:
    """Raises BadRow unless the text from `position` on has each tool call's name and arguments.

    `number` is the number of the message that makes the calls, for the error.
    """
    start = position
    for index, call in enumerate(calls):
        name = call["function"]["name"]
        position = _end_of(name, text, position)
        said = _texts(call["function"]["arguments"])
        if position < 0 or any(_end_of(one, text, start) < 0 for one in said):
            fix = "put each call in a message of its own" if index else _CALLS_TOOLS
            raise BadRow(
                f"the model's chat template would drop its tool_calls "
                f"(that of {name}, in message {number}); {fix}"
            )


def _texts(value: Any) -> Iterator[str]:
    """Yields the keys, strings and integers in a tool call's arguments, to be looked for in rendered text.

    Floats, booleans and nulls are left out, since chat templates spell them in different ways.
    """
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif type(value) in (str, int):
        yield str(value)


def _end_of(said: str, text: str, start: int) -> int:
    """Returns the index at which `said` ends in `text`, searching from `start`, or -1 if it is not there.

    If there is no exact match, it looks for each word in turn, since a template may trim or escape a message.
    """
    at = text.find(said, start)
    if at >= 0:
        return at + len(said)

    for word in _CHANGEABLE.split(said):
        ends = []
        for spelling in (word, repr(word)[1:-1], json.dumps(word)[1:-1]):
            at = text.find(spelling, start)
            if at >= 0:
                ends.append(at + len(spelling))
        if not ends:
            return -1
        start = min(ends)
    return start
