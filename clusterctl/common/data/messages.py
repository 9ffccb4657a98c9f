"""Reads chat messages as data sets write them: in OpenAI's forms, old and new, TRL's or ShareGPT's."""

import json
import re
from typing import Any

from clusterctl.common.chat.messages import REASONING, Message, Messages, Tools, inline_thinking, tool_call
from clusterctl.common.config.nesting import TOO_DEEP, is_too_deep
from clusterctl.common.data.cells import is_blank, structure
from clusterctl.common.data.rows import fold
from clusterctl.errors import BadRow

ONLY_TEXT = "only text is trained on"

_CHAT_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*(["'])(role|content|from|value)\2\s*:""")
_WRITTEN_CALL = re.compile(r"<tool_call>\s*\{.*?</tool_call>\s*", re.DOTALL)
_PLAIN_ROLES = ("system", "user", "assistant")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
# The keys by which data sets take a reply out of the loss, each with the value that does so.
_LOSS_KEYS = dict.fromkeys(
    ("weight", "loss", "train", "training", "loss_weight", "loss_mask", "step_loss_mask"), 0
)
_LOSS_KEYS |= dict.fromkeys(("mask", "masked"), 1)
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")


def as_chat(cell: Any, subject: str = "the prompt") -> Messages | None:
    """Returns the chat messages in a cell, or None if the cell holds plain text."""
    if isinstance(cell, str) and (_CHAT_AS_TEXT.match(cell) or (cell.startswith("[") and '"role"' in cell)):
        parsed = structure(cell)
        if isinstance(parsed, str) and re.match(r"\s*\[\s*[\[{]", cell) and _names_a_role(cell):
            raise BadRow(f"{subject} {cell[:80]!r} begins as a chat, but is not whole JSON or is {TOO_DEEP}")
        if holds_messages(parsed) or (isinstance(parsed, list) and _names_a_role(cell)):
            cell = parsed
    if not isinstance(cell, list | dict):
        return None
    return [_message(item, subject) for item in (cell if isinstance(cell, list) else [cell])]


def holds_messages(cell: Any) -> bool:
    """Returns whether a parsed cell is a chat message or a list of messages, and not other JSON."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if not isinstance(first, dict):
        return False
    keys = {fold(str(key)) for key in first}
    if {"from", "value"} <= keys:  # ShareGPT's form
        return True
    return "role" in keys and bool(keys & {"content", "tool_calls", "function_call"})


def as_history(cell: Any) -> Messages:
    """Returns the earlier turns in a `history` cell, which holds messages or [question, reply] pairs.

    Returns an empty list if the cell holds anything else.
    """
    turns = structure(cell)
    if holds_messages(turns):
        return as_chat(turns, "the history") or []
    if not (isinstance(turns, list) and all(isinstance(pair, list | tuple) for pair in turns)):
        return []
    if not all(len(pair) == 2 and all(isinstance(text, str) for text in pair) for pair in turns):
        return []

    history: Messages = []
    for question, reply in turns:
        history.append({"role": "user", "content": question})
        history.append({"role": "assistant", "content": reply})
    return history


def as_tools(cell: Any) -> Tools:
    """Returns the tool schemas in a cell, in OpenAI's form, or None if the cell holds anything else."""
    tools = structure(cell)
    tools = [tools] if isinstance(tools, dict) else tools
    if not (isinstance(tools, list) and tools and not is_too_deep(tools)):
        return None
    tools = [_without_nulls(structure(tool)) for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        return None

    schemas = []
    for tool in tools:
        is_bare = "name" in tool and tool.get("type", "function") == "function" and "function" not in tool
        schemas.append({"type": "function", "function": tool} if is_bare else tool)
    return schemas


def _names_a_role(text: str) -> bool:
    """Returns whether unparsed text contains a quoted key of a chat message, such as "role"."""
    return bool(re.search(r"""(["'])(role|content)\1|(["'])from\3\s*:\s*["'](human|gpt|system)""", text))


def _message(item: Any, subject: str) -> Message:
    """Converts one message, in any supported form, to the form that chat templates expect."""
    is_plain = isinstance(item, dict) and len(item) == 2 and item.get("role") in _PLAIN_ROLES
    if is_plain and isinstance(item.get("content"), str):
        return item
    if is_too_deep([item]):
        raise BadRow(f"{subject} is {TOO_DEEP}")

    # Each key that we understand is popped from `given`. The others are passed on to the chat template.
    given = {}
    if isinstance(item, dict):
        given = {fold(str(key)): value for key, value in item.items() if value is not None}
    if "role" not in given and "from" in given:
        given = _from_sharegpt(given)
    role = given.pop("role", None)
    media = [key for key in _MEDIA_KEYS if not is_blank(given.pop(key, None))]
    if media:
        raise BadRow(f"a message of {subject} has {media[0]!r}, and {ONLY_TEXT}; remove such rows")
    calls = _calls(given.pop("tool_calls", None), given.pop("function_call", None))
    thoughts = [given.pop(key, None) for key in _REASONING_KEYS]
    content, thought_in_parts = _content(given.pop("content", None), role, subject)
    thoughts.append(thought_in_parts)
    thinking = next((text for text in thoughts if isinstance(text, str) and text.strip()), "")
    if content is None and (calls or thinking or role in ("system", "tool")):
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        raise BadRow(
            f"{subject} holds {repr(item)[:120]}; "
            'make it text, or a list of messages like {"role": "user", "content": "Hello"}'
        )

    message: Message = {"role": _role(role), "content": content}
    in_loss = _is_in_loss(given)
    if not in_loss and message["role"] == "assistant":
        message["weight"] = 0
    if calls:
        message["tool_calls"] = calls
        without_calls, count = _WRITTEN_CALL.subn("", content)
        if count == len(calls):  # the content repeats the calls as text
            message["content"] = without_calls.rstrip()
    if thinking and not _has_the_thinking(content, thinking):
        message[REASONING] = thinking
    return message | given


def _from_sharegpt(given: dict[str, Any]) -> dict[str, Any]:
    """Converts a ShareGPT message, with `from` and `value`, to OpenAI's keys and role names."""
    speaker = fold(str(given.pop("from")))
    said = given.pop("value", given.pop("content", None))
    key = "tool_calls" if speaker == "function_call" else "content"
    if key == "tool_calls" and isinstance(said, str):
        inline = inline_thinking(said)
        if inline:
            given[REASONING] = inline.thought
            said = inline.answer
    return given | {"role": _SHAREGPT_ROLES.get(speaker, speaker), key: said}


def _role(role: str) -> str:
    """Returns a message's role. Refuses an alias of a standard role, such as "human" for "user".

    A chat template would drop such a message, or write the alias as a separate role.
    """
    if role == "function":  # OpenAI's older name
        return "tool"
    usual = _SHAREGPT_ROLES.get(fold(role), fold(role))
    if usual != role and usual in _PLAIN_ROLES:
        raise BadRow(
            f'a message has the role "{role}", which a chat template drops or misreads; write "{usual}"'
        )
    return role


def _content(content: Any, role: Any, subject: str) -> tuple[Any, str]:
    """Returns a message's content, as text where possible, and the text of any thinking parts in it."""
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)
    if not is_parts:
        if role in ("tool", "function") and not isinstance(content, str | None):
            content = json.dumps(content, ensure_ascii=False, default=str)
        return content, ""

    texts = []
    thoughts = []
    for part in content:
        if part["type"] in ("text", "input_text", "output_text"):
            texts.append(_text_of(part))
        elif part["type"] in ("thinking", "reasoning"):
            thoughts.append(_text_of(part))
        else:
            raise BadRow(
                f"a message of {subject} has a part of the type {part['type']!r}, and {ONLY_TEXT}; "
                "make it text, or remove such rows"
            )
    return "".join(texts), "".join(thoughts)


def _text_of(part: dict[str, Any]) -> str:
    keys = ("thinking", "reasoning", "text", "value", "content")
    text = next((part[key] for key in keys if part.get(key) is not None), None)
    if not isinstance(text, str):
        raise BadRow(
            f'a message has the part {repr(part)[:120]}; write it like {{"type": "text", "text": "Hi"}}'
        )
    return text


def _has_the_thinking(content: str, thinking: str) -> bool:
    """Returns whether a reply's content starts with the same thinking as its reasoning field.

    Raises BadRow if the content starts with different thinking.
    """
    inline = inline_thinking(content)
    if inline and inline.thought.strip() != thinking.strip():
        raise BadRow(f"a reply's thinking in {REASONING} differs from that in its content; remove one")
    return bool(inline)


def _is_in_loss(given: dict[str, Any]) -> bool:
    """Returns whether a message is trained on, and removes the keys that say so (like `weight`)."""
    marks = {key: given.pop(key) for key in _LOSS_KEYS if key in given}
    for key, value in marks.items():
        if value not in (0, 1):
            raise BadRow(f"a message has {key} = {value!r}, but replies cannot be weighted; make it 0 or 1")
    return not any(value == _LOSS_KEYS[key] for key, value in marks.items())


def _calls(tool_calls: Any, function_call: Any) -> list[dict[str, Any]]:
    """Returns a message's tool calls, from `tool_calls` or from OpenAI's older `function_call`."""
    cell = function_call if is_blank(tool_calls) else tool_calls
    if is_blank(cell):
        return []
    calls = structure(cell)
    return [*map(_call, calls if isinstance(calls, list) else [calls])]


def _call(item: Any) -> dict[str, Any]:
    """Converts one tool call to the form that chat templates expect, with its arguments parsed.

    OpenAI's form has the arguments as JSON text, which a chat template would quote a second time.
    """
    call = structure(item)
    function = structure(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(
            f'a call is {repr(item)[:120]}; write it like {{"name": "add", "arguments": {{"a": 1}}}}'
        )
    given = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(given) else structure(given)
    if not isinstance(arguments, dict) or is_too_deep(arguments):
        raise BadRow(
            f"the arguments of a call of {function['name']} are {repr(given)[:120]}; make them a JSON object"
        )
    return tool_call(function["name"], arguments, call.get("id"))


def _without_nulls(value: Any) -> Any:
    """Returns a tool schema without its null values, except for a `default` of null.

    Parquet gives every tool the parameters of all other tools, as nulls.
    """
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"}
