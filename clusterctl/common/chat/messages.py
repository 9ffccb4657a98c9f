"""Defines the format of chat messages that all of clusterctl uses, with small helpers for it.

A message is a dict with `role` and `content`, which is text. A reply may also have `reasoning_content`,
`tool_calls` in OpenAI's form with an object as `arguments`, and `weight = 0` if it is outside the loss.
"""

import re
from typing import Any, NamedTuple

Message = dict[str, Any]
Messages = list[Message]
Schema = dict[str, Any]  # of a tool: {"type": "function", "function": {"name": ..., "parameters": ...}}
Tools = list[Schema] | None

THINK = "<think>"
END_THINK = "</think>"
REASONING = "reasoning_content"
# The tag that opens each family's thinking, and the one that closes it.
THINKING_TAGS = {
    THINK: END_THINK,
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
}

_INLINE_THINKING = re.compile(rf"(?:\s*{THINK})?(.*?){END_THINK}(\s*)(.*)", re.DOTALL)


class InlineThinking(NamedTuple):
    """A reply's text, split into its thinking and the answer that follows </think>."""

    thought: str
    gap: str  # the whitespace between the end of the thinking and the answer
    answer: str


def inline_thinking(content: str) -> InlineThinking | None:
    """Splits a reply of the form `<think>...</think>answer`. Returns None for any other reply.

    The opening tag may be missing, since some chat templates put it in the prompt.
    """
    if END_THINK not in content:
        return None
    found = _INLINE_THINKING.fullmatch(content)
    if not found or THINK in found[1]:
        return None
    return InlineThinking(*found.groups())


def is_reply(message: Message) -> bool:
    """Returns True if the chat message is the assistant's."""
    return message["role"] == "assistant"


def is_trained(message: Message) -> bool:
    """Returns True if a chat message counts in the loss: it is the assistant's, and its weight is not 0."""
    return is_reply(message) and message.get("weight", 1) != 0


def tool_call(name: str, arguments: dict[str, Any], call_id: str | None = None) -> dict[str, Any]:
    """Returns an entry for a message's `tool_calls`, in OpenAI's format but with a dict as `arguments`."""
    call: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if call_id:
        call["id"] = call_id
    return call


def tool_name(tool: Schema) -> str:
    """Returns the name in a tool's JSON schema, with or without OpenAI's `function` wrapper."""
    return str(tool.get("function", tool).get("name", ""))
