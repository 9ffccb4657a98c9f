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
    """Return the messages that a cell holds, or None if it holds plain text."""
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
    """Whether a cell is a message or a list of them, and not some other JSON."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if not isinstance(first, dict):
        return False
    keys = {fold(str(key)) for key in first}
    return {"from", "value"} <= keys or (
        "role" in keys and bool(keys & {"content", "tool_calls", "function_call"})
    )


def as_history(cell: Any) -> Messages:
    """Return the earlier turns in a `history` cell. A column of that name may also hold something else."""
    turns = structure(cell)
    if holds_messages(turns):
        return as_chat(turns, "the history") or []
    if not (isinstance(turns, list) and all(isinstance(pair, list | tuple) for pair in turns)):
        return []
    if not all(len(pair) == 2 and all(isinstance(text, str) for text in pair) for pair in turns):
        return []
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]


def as_tools(cell: Any) -> Tools:
    """Return the tool schemas in a cell. A column named `tools` may also hold something else."""
    tools = structure(cell)
    tools = [tools] if isinstance(tools, dict) else tools
    if not (isinstance(tools, list) and tools and not is_too_deep(tools)):
        return None
    tools = [_without_nulls(structure(tool)) for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        return None
    is_bare = [("name" in tool and tool.get("type", "function") == "function") for tool in tools]
    return [
        {"type": "function", "function": tool} if bare and "function" not in tool else tool
        for tool, bare in zip(tools, is_bare, strict=True)
    ]


def _names_a_role(text: str) -> bool:
    return bool(re.search(r"""(["'])(role|content)\1|(["'])from\3\s*:\s*["'](human|gpt|system)""", text))


def _message(item: Any, subject: str) -> Message:
    is_plain = isinstance(item, dict) and len(item) == 2 and item.get("role") in _PLAIN_ROLES
    if is_plain and isinstance(item.get("content"), str):
        return item
    if is_too_deep([item]):
        raise BadRow(f"{subject} is {TOO_DEEP}")
    given = {fold(str(k)): v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    if "role" not in given and "from" in given:
        given = _from_sharegpt(given)
    role = given.pop("role", None)
    media = [key for key in _MEDIA_KEYS if not is_blank(given.pop(key, None))]
    if media:
        raise BadRow(f"a message of {subject} has {media[0]!r}, and {ONLY_TEXT}; remove such rows")
    calls = _calls(given.pop("tool_calls", None), given.pop("function_call", None))
    thoughts = [text for key in _REASONING_KEYS if isinstance(text := given.pop(key, None), str)]
    content, thinking = _content(given.pop("content", None), role, subject)
    thinking = next((text for text in [*thoughts, thinking] if text.strip()), "")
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
        if count == len(calls):  # the data has them twice
            message["content"] = without_calls.rstrip()
    if thinking and not _has_the_thinking(content, thinking):
        message[REASONING] = thinking
    return message | given


def _from_sharegpt(given: dict[str, Any]) -> dict[str, Any]:
    speaker = fold(str(given.pop("from")))
    said = given.pop("value", given.pop("content", None))
    key = "tool_calls" if speaker == "function_call" else "content"
    if key == "tool_calls" and isinstance(said, str) and (inline := inline_thinking(said)):
        given[REASONING] = inline.thought
        said = inline.answer
    return given | {"role": _SHAREGPT_ROLES.get(speaker, speaker), key: said}


def _role(role: str) -> str:
    """Refuse another name for a usual role, which a template would drop or write as a role of its own."""
    if role == "function":  # OpenAI's older name
        return "tool"
    usual = _SHAREGPT_ROLES.get(fold(role), fold(role))
    if usual != role and usual in _PLAIN_ROLES:
        raise BadRow(
            f'a message has the role "{role}", which a chat template drops or misreads; write "{usual}"'
        )
    return role


def _content(content: Any, role: Any, subject: str) -> tuple[Any, str]:
    """Return a message's content as text if it can be, and the thinking among its parts."""
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)
    if not is_parts:
        as_json = role in ("tool", "function") and not isinstance(content, str | None)
        return json.dumps(content, ensure_ascii=False, default=str) if as_json else content, ""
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
    """Some data sets have the thinking twice: in its field, and at the start of the content."""
    inline = inline_thinking(content)
    if inline and inline.thought.strip() != thinking.strip():
        raise BadRow(f"a reply has one thinking in {REASONING} and another in its content; remove one")
    return bool(inline)


def _is_in_loss(given: dict[str, Any]) -> bool:
    """Take the keys that mark a reply as outside the loss out of `given`."""
    marks = {key: given.pop(key) for key in _LOSS_KEYS if key in given}
    for key, value in marks.items():
        if value not in (0, 1):
            raise BadRow(
                f"a message has {key} = {value!r}, but a reply is in the loss or not; make it 0 or 1"
            )
    return not any(value == _LOSS_KEYS[key] for key, value in marks.items())


def _calls(tool_calls: Any, function_call: Any) -> list[dict[str, Any]]:
    cell = function_call if is_blank(tool_calls) else tool_calls
    if is_blank(cell):
        return []
    calls = structure(cell)
    return [*map(_call, calls if isinstance(calls, list) else [calls])]


def _call(item: Any) -> dict[str, Any]:
    """OpenAI's form has the arguments as JSON text, which a chat template would quote again."""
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
    """Parquet gives every tool the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "default"}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
