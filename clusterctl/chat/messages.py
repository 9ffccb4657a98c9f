"""The one form in which a conversation's messages are passed around.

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
    thought: str
    gap: str  # the whitespace between the end of the thinking and the answer
    answer: str


def inline_thinking(content: str) -> InlineThinking | None:
    """Split a reply that begins with thinking. The opening tag may be missing, as a template can write it."""
    found = _INLINE_THINKING.fullmatch(content) if END_THINK in content else None
    if not found or THINK in found[1]:
        return None
    return InlineThinking(*found.groups())


def is_reply(message: Message) -> bool:
    return message["role"] == "assistant"


def is_trained(message: Message) -> bool:
    return is_reply(message) and message.get("weight", 1) != 0


def tool_call(name: str, arguments: dict[str, Any], call_id: str | None = None) -> dict[str, Any]:
    call: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if call_id:
        call["id"] = call_id
    return call


def tool_name(tool: Schema) -> str:
    return str(tool.get("function", tool).get("name", ""))
