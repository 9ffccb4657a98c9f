"""Reads what the model wrote: tells its thinking from its answer, in the markup of its chat template."""

import re
from typing import NamedTuple

from clusterctl.chat.markup import THINK_TAGS, Markup
from clusterctl.chat.messages import END_THINK, THINK, THINKING_TAGS
from clusterctl.chat.vocabulary import any_of


class ModelReply(NamedTuple):
    text: str  # what a reward reads: all of it, with its thinking between tags and no special tokens
    answer: str  # what it says to the user
    whole: str  # with special tokens, and with the opening of its thinking: calls are read from this


class Parts(NamedTuple):
    thoughts: list[str]
    is_closed: bool  # the last of them
    rest: str


class ReplyReader:
    def __init__(self, markup: Markup) -> None:
        self.tags = markup.thinking or THINK_TAGS
        self.closings = dict([THINK_TAGS, *markup.thinking_tokens, self.tags])
        self.answer_header = markup.answer_header
        self.any_special = markup.vocabulary.any_special
        # Decoding drops special tokens, and with them the border between thinking and answer.
        written = "".join([*self.closings, *self.closings.values(), self.answer_header])
        is_unknown = self.tags.opening not in THINKING_TAGS  # to the rule `math`
        self.needs_think_tags = is_unknown or bool(self.any_special.search(written))
        # gpt-oss closes its thinking as it closes any message, so that tag alone says nothing.
        lone_closings = [tag for tag in self.closings.values() if tag in THINKING_TAGS.values()]
        self.any_tag = any_of([*self.closings, *lone_closings])

    def opening(self, prompt: str) -> str:
        """Return the end of a prompt that has opened the reply's thinking, or else ""."""
        if not prompt.rstrip().endswith(self.tags.opening):
            return ""
        return prompt[prompt.rindex(self.tags.opening) :]

    def read(self, prompt: str, raw: str, decoded: str) -> ModelReply:
        """Read a reply, given with its special tokens and without. Only the end of its prompt is needed."""
        opening = "" if raw.lstrip().startswith(self.tags.opening) else self.opening(prompt)
        whole = opening + raw
        parts = self.split(whole)
        answer = self._answer(parts.rest)
        text = self._with_think_tags(parts, answer) if self.needs_think_tags else opening + decoded
        return ModelReply(text, (answer or "").strip(), whole)

    def split(self, text: str, call_start: re.Pattern[str] | None = None) -> Parts:
        """Take the thinking out. Once a call has begun, a tag is part of its arguments."""
        thoughts = []
        rest = ""
        position = 0
        while tag := self.any_tag.search(text, position):
            if call_start and call_start.search(text, position, tag.start()):
                break
            rest += text[position : tag.start()]
            if tag[0] not in self.closings:  # thinking that was closed with no opening
                thoughts.append(rest)
                rest = ""
                position = tag.end()
                continue
            closing = self.closings[tag[0]]
            end = text.find(closing, tag.end())
            if end < 0:
                return Parts([*thoughts, text[tag.end() :]], False, rest)
            thoughts.append(text[tag.end() : end])
            position = end + len(closing)
        return Parts(thoughts, True, rest + text[position:])

    def is_unaddressed(self, rest: str) -> bool:
        """Whether the model began a message that is neither its thinking nor its answer."""
        return self._answer(rest) is None

    def _answer(self, rest: str) -> str | None:
        """Return None if the reply has headers, but not that of an answer."""
        if self.answer_header and self.answer_header in rest:
            rest = rest.rpartition(self.answer_header)[2]
        elif self.answer_header and self.any_special.search(rest):
            return None
        return self.any_special.sub("", rest)

    def _with_think_tags(self, parts: Parts, answer: str | None) -> str:
        thoughts, is_closed, rest = parts
        if not thoughts and self.answer_header:  # a channel that the template never writes
            is_closed = answer is not None
            other = rest.rpartition(self.answer_header)[0] if is_closed else rest
            thoughts = [other] if other.strip() else []
        if not thoughts:
            return answer or ""
        thinking = self.any_special.sub(" ", "".join(thoughts))
        return f"{THINK}{thinking}{END_THINK}{answer or ''}" if is_closed else THINK + thinking
