"""Splits a model's generated reply into thinking and answer, using the markup of its chat template."""

import re
from typing import NamedTuple

from clusterctl.common.chat.markup import THINK_TAGS, Markup
from clusterctl.common.chat.messages import END_THINK, THINK, THINKING_TAGS
from clusterctl.common.chat.vocabulary import any_of


class ModelReply(NamedTuple):
    """A reply that the model generated, in three forms: for the reward, for the user, for parsing calls."""

    text: str  # what a reward reads: the thinking between tags and the answer, with no special tokens
    answer: str  # only what the model says to the user
    whole: str  # with special tokens and the tag that opens the thinking; tool calls are parsed from this


class Parts(NamedTuple):
    """A reply's text, split into its blocks of thinking and everything else."""

    thoughts: list[str]
    is_closed: bool  # False if the last block of thinking has no closing tag
    rest: str


class ReplyReader:
    """Separates the thinking from the answer in the replies of one model."""

    def __init__(self, markup: Markup) -> None:
        self.tags = markup.thinking or THINK_TAGS
        self.closings = dict([THINK_TAGS, *markup.thinking_tokens, self.tags])
        self.answer_header = markup.answer_header
        self.any_special = markup.vocabulary.any_special

        # Decoding drops special tokens, and with them the border between thinking and answer.
        written = "".join([*self.closings, *self.closings.values(), self.answer_header])
        is_unknown = self.tags.opening not in THINKING_TAGS  # the reward rule `math` would not know the tag
        self.needs_think_tags = is_unknown or bool(self.any_special.search(written))

        # gpt-oss closes its thinking as it closes any message, so that tag alone says nothing.
        lone_closings = [tag for tag in self.closings.values() if tag in THINKING_TAGS.values()]
        self.any_tag = any_of([*self.closings, *lone_closings])

    def opening(self, prompt: str) -> str:
        """Returns the tag that opens thinking, with trailing whitespace, if the prompt ends with it.

        Otherwise it returns "".
        """
        if not prompt.rstrip().endswith(self.tags.opening):
            return ""
        return prompt[prompt.rindex(self.tags.opening) :]

    def read(self, prompt: str, raw: str, decoded: str) -> ModelReply:
        """Builds a `ModelReply` from the text that the model generated.

        `raw` is that text with special tokens, and `decoded` is without them. Only the end of `prompt` is
        needed, to see whether the prompt has already opened the thinking.
        """
        opens_itself = raw.lstrip().startswith(self.tags.opening)
        opening = "" if opens_itself else self.opening(prompt)
        whole = opening + raw
        parts = self.split(whole)
        answer = self._answer(parts.rest)
        text = self._with_think_tags(parts, answer) if self.needs_think_tags else opening + decoded
        return ModelReply(text, (answer or "").strip(), whole)

    def split(self, text: str, call_start: re.Pattern[str] | None = None) -> Parts:
        """Splits a reply's text into its blocks of thinking and the rest.

        `call_start` matches the start of a tool call. Thinking tags after that point are left alone, since
        they are part of the call's arguments.
        """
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
        """Returns True if a reply without its thinking has a channel header other than that of an answer.

        In models with channels, such as gpt-oss, that is an attempt to call a tool.
        """
        return self._answer(rest) is None

    def _answer(self, rest: str) -> str | None:
        """Returns the answer to the user, without special tokens, from a reply whose thinking is removed.

        Returns None if the model uses channel headers, and the reply has some but not that of an answer.
        """
        if self.answer_header and self.answer_header in rest:
            rest = rest.rpartition(self.answer_header)[2]
        elif self.answer_header and self.any_special.search(rest):
            return None
        return self.any_special.sub("", rest)

    def _with_think_tags(self, parts: Parts, answer: str | None) -> str:
        """Returns a reply as `<think>thinking</think>answer`, whatever tags the model itself used."""
        thoughts, is_closed, rest = parts
        if not thoughts and self.answer_header:  # a channel that the template never writes
            is_closed = answer is not None
            other = rest.rpartition(self.answer_header)[0] if is_closed else rest
            thoughts = [other] if other.strip() else []
        if not thoughts:
            return answer or ""
        thinking = self.any_special.sub(" ", "".join(thoughts))
        if not is_closed:
            return THINK + thinking
        return THINK + thinking + END_THINK + (answer or "")
