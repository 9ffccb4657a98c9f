"""Reads what the model wrote: tells its thinking from its answer, in the markup of its chat template."""

import re
from typing import NamedTuple

from clusterctl.chat.markup import THINK_TAGS, Markup
from clusterctl.chat.messages import END_THINK, THINK


class Reply(NamedTuple):
    text: str  # what a reward reads: all of it, with its thinking between tags and no special tokens
    answer: str  # what it says to the user
    action: str  # all but its thinking, with special tokens: calls are read from this


class ReplyReader:
    def __init__(self, markup: Markup) -> None:
        self.tags = markup.thinking or THINK_TAGS
        self.answer_header = markup.answer_header
        self.any_special = markup.vocabulary.any_special
        self.blocks = [
            re.compile(rf"{re.escape(opening)}(.*?)({re.escape(closing)}|\Z)", re.DOTALL)
            for opening, closing in dict.fromkeys([self.tags, THINK_TAGS])
        ]
        # Decoding drops special tokens, and with them the border between thinking and answer.
        self.has_special_markup = bool(self.any_special.search("".join([*self.tags, self.answer_header])))

    def opening(self, prompt: str) -> str:
        """Return the end of a prompt that has opened the reply's thinking, or else ""."""
        if not prompt.rstrip().endswith(self.tags.opening):
            return ""
        return prompt[prompt.rindex(self.tags.opening) :]

    def read(self, prompt: str, raw: str, decoded: str) -> Reply:
        """Read a reply, given with its special tokens and without. Only the end of its prompt is needed."""
        opening = "" if raw.lstrip().startswith(self.tags.opening) else self.opening(prompt)
        whole = opening + raw
        action = whole
        for block in self.blocks:
            action = block.sub("", action)
        action = action.rpartition(END_THINK)[2]  # thinking that was closed with no opening
        answer = self._answer(action)
        if not self.has_special_markup:
            return Reply(opening + decoded, (answer or "").strip(), action)
        return Reply(self._with_think_tags(whole, answer), (answer or "").strip(), action)

    def is_unaddressed(self, reply: Reply) -> bool:
        """Whether the model began a message that is neither its thinking nor its answer."""
        return self._answer(reply.action) is None

    def _answer(self, action: str) -> str | None:
        """Return None if the reply has headers, but not that of an answer."""
        if self.answer_header and self.answer_header in action:
            action = action.rpartition(self.answer_header)[2]
        elif self.answer_header and self.any_special.search(action):
            return None
        return self.any_special.sub("", action)

    def _with_think_tags(self, whole: str, answer: str | None) -> str:
        blocks = self.blocks[0].findall(whole)
        thinking = "".join(thought for thought, _ in blocks)
        is_closed = all(closing for _, closing in blocks)
        if not blocks and self.answer_header:  # a channel that the template never writes
            before, found, _ = whole.rpartition(self.answer_header)
            thinking = whole if answer is None else before
            is_closed = bool(found)
        if not blocks and not thinking.strip():
            return answer or ""
        thinking = self.any_special.sub(" ", thinking)
        return f"{THINK}{thinking}{END_THINK}{answer or ''}" if is_closed else THINK + thinking
