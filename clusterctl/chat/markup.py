"""Finds out how a chat template opens a reply, marks its thinking and ends it, by rendering stand-ins."""

import itertools
import os
import re
from functools import cached_property
from typing import NamedTuple

from clusterctl.chat.messages import END_THINK, REASONING, THINK, THINKING_TAGS, Messages
from clusterctl.chat.template import (
    ASKED,
    ASKED_AGAIN,
    NEXT_QUESTION,
    QUESTION,
    REPLY,
    RESULT,
    RETURNED,
    RULES,
    SAID,
    SYSTEM,
    THOUGHT,
    TOOL,
    TOOLS,
    ChatTemplate,
    calling,
)
from clusterctl.chat.tokenizer import Tokenizer
from clusterctl.chat.vocabulary import any_of
from clusterctl.errors import BadRow

TAG = re.compile(
    r"<[^<>\s]+>|\[[A-Z/_]+\]|\[\|\w+\|\]"
)  # what looks like a control token, if it is one or not
LONGEST_TAG = 64
CALL = calling({"text": SAID})
TWO_CALLS = calling({"text": "first"}, {"text": SAID})


class ThinkingTags(NamedTuple):
    opening: str
    closing: str


THINK_TAGS = ThinkingTags(THINK, END_THINK)


class Markup:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer
        self.vocabulary = tokenizer.vocabulary
        controls = self.vocabulary.controls
        self.listed_stops = [text for text, token in controls.items() if token in tokenizer.stop_tokens]
        self.asking = template.probe([QUESTION], asks=True)
        self.generation_prompt = self.asking.rpartition(ASKED)[2]  # with the end of the user's turn

    @cached_property
    def user_end(self) -> str:
        """The control token that ends the user's turn, if there is one."""
        return next(iter(self._controls(self.template.probe([QUESTION]).rpartition(ASKED)[2])), "")

    @cached_property
    def reply_end(self) -> str:
        """The token with which the model ends its turn. In GLM, that is the header of the next message."""
        as_last = self._controls(self._after_said([QUESTION, REPLY]))
        followed = self._after_said([QUESTION, REPLY, NEXT_QUESTION])
        as_history = self._controls(followed.partition(ASKED_AGAIN)[0])
        in_both = [token for token in as_last if token in as_history]
        candidates = [
            *(token for token in in_both if token in self.listed_stops),
            *(token for token in in_both if token == self.user_end),
            *reversed(in_both),
            *(token for token in as_last if token in self.listed_stops),
            *reversed(as_last),
            *as_history,
        ]
        # Solar closes its thinking as it closes its answer, and to stop there would leave no answer.
        with_thinking = self.template.probe([QUESTION, REPLY | {REASONING: THOUGHT}])
        within = self._controls(with_thinking.partition(THOUGHT)[2].partition(SAID)[0])
        usable = (token for token in candidates if token in self.listed_stops or token not in within)
        return next(usable, self.tokenizer.end_of_text)

    @cached_property
    def call_end(self) -> str:
        """The token with which the model ends a turn that calls tools."""
        if not self.template.call_form:
            return self.reply_end
        reply = TWO_CALLS if self.takes_parallel_calls else CALL
        whole = self.template.probe([QUESTION, reply]).rpartition(ASKED)[2]
        as_last = self._controls(whole.rpartition(SAID)[2])
        as_history = self._controls(self._after_said([QUESTION, reply, RESULT]).partition(RETURNED)[0])
        candidates = [
            *(token for token in as_last + as_history if token in [*self.listed_stops, self.reply_end]),
            *(token for token in reversed(as_last) if whole.count(token) == 1),  # else it closes each call
            self.reply_end,
        ]
        if candidates == [self.reply_end] and self.reply_end not in self._after_said([QUESTION, REPLY]):
            return next((token for token in as_history if token not in as_last), self.reply_end)
        return candidates[0]

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The model's own stop tokens, and those with which the template ends a turn."""
        controls = self.vocabulary.controls
        ends = [controls[end] for end in (self.reply_end, self.call_end) if end in controls]
        return sorted({*self.tokenizer.stop_tokens, *ends})

    @cached_property
    def any_stop(self) -> re.Pattern[str]:
        return any_of([*self.listed_stops, self.reply_end, self.call_end])

    @cached_property
    def any_turn_token(self) -> re.Pattern[str]:
        """Matches the control tokens that divide a conversation into turns."""
        plain = [QUESTION, REPLY, NEXT_QUESTION, REPLY]
        written = self.template.probe(plain) + self.template.probe([SYSTEM, QUESTION], asks=True)
        thinking = self._controls("".join(itertools.chain(self.thinking or (), *self.thinking_tokens)))
        tokens = {*self._controls(written)} - {*thinking, THINK, END_THINK}
        return any_of({*tokens, *self.listed_stops, self.user_end, self.reply_end, self.call_end})

    @cached_property
    def _around_thinking(self) -> tuple[str, str] | None:
        """The text of a turn before and after its thinking, if the template writes a reply's own field."""
        for reply in [REPLY, CALL] if self.template.call_form else [REPLY]:
            turn = self.template.probe([QUESTION, reply | {REASONING: THOUGHT}]).rpartition(ASKED)[2]
            before, found, after = turn.partition(THOUGHT)
            closes = TAG.match(after.lstrip()) or (reply is REPLY and after.partition(SAID)[0].strip())
            if found and closes:
                return before, after
        return None

    @cached_property
    def thinking(self) -> ThinkingTags | None:
        """The tags around a reply's thinking, or None if the model knows no thinking."""
        if self._around_thinking:
            before, after = self._around_thinking
            tag = TAG.match(after.lstrip())
            closing = tag[0] if tag else after.partition(SAID)[0].strip()
            own = before[len(self.generation_prompt) :] if before.startswith(self.generation_prompt) else ""
            if not tag:  # Apriel opens its thinking in words, and only in the generation prompt
                own = own or self.generation_prompt.removeprefix(before)
            opening = own.strip() or _from_last_tag(before)
            return THINK_TAGS if closing == END_THINK else ThinkingTags(opening, closing)
        if END_THINK in self.template.source or THINK in self.generation_prompt:
            return THINK_TAGS
        return next((tags for tags in self.thinking_tokens if tags.closing in self.template.source), None)

    @cached_property
    def thinking_tokens(self) -> list[ThinkingTags]:
        """The known tags of thinking that are in the vocabulary."""
        known = itertools.starmap(ThinkingTags, THINKING_TAGS.items())
        return [tags for tags in known if tags.closing in self.vocabulary.controls]

    @cached_property
    def thinking_spaces(self) -> tuple[str, str, str]:
        """The whitespace after the opening tag, before the closing one, and after that."""
        if self.thinking == THINK_TAGS:
            return "\n", "\n", "\n\n"
        before, after = self._around_thinking or ("", "")
        return before[len(before.rstrip()) :], after[: len(after) - len(after.lstrip())], ""

    @cached_property
    def thinks(self) -> bool:
        """Whether the model may think first. A template turns that off by closing the thinking for it."""
        return bool(self.thinking and not self.generation_prompt.rstrip().endswith(self.thinking.closing))

    @cached_property
    def _empty_thinking(self) -> str:
        return rf"(?:(?:{any_of(self.thinking or THINK_TAGS).pattern})\s*)+"

    def without_last_thinking_tags(self, text: str) -> str:
        kept = max(0, len(text) - 4 * LONGEST_TAG)
        return text[:kept] + re.sub(rf"{self._empty_thinking}\Z", "", text[kept:])

    def without_first_thinking_tags(self, text: str) -> str:
        return re.sub(rf"\A\s*{self._empty_thinking}", "", text)

    @cached_property
    def header(self) -> str:
        """The text by which the generation prompt says that it is the assistant's turn."""
        return _from_last_tag(self.without_last_thinking_tags(self.generation_prompt))

    @cached_property
    def answer_header(self) -> str:
        """What the model writes before its answer, such as gpt-oss's <|channel|>final<|message|>."""
        try:
            _, reply = self.divide(self.asking, self.template.probe([QUESTION, REPLY]))
        except BadRow:
            return ""
        written = self.without_first_thinking_tags(reply.partition(SAID)[0]).strip()
        return written if self._controls(written) else ""

    @cached_property
    def takes_parallel_calls(self) -> bool:
        written = self.template.probe([QUESTION, TWO_CALLS]).rpartition(ASKED)[2]
        return "first" in written and SAID in written

    @cached_property
    def takes_system(self) -> bool:
        return RULES in self.template.probe([SYSTEM, QUESTION, REPLY])

    @cached_property
    def moves_system(self) -> bool:
        """Whether the system message goes with the last question, as in Mistral's older templates."""
        return RULES in self._after_said([SYSTEM, QUESTION, REPLY, NEXT_QUESTION], asks=True)

    @cached_property
    def moves_tools(self) -> bool:
        try:
            text = self.template.apply([QUESTION, REPLY, NEXT_QUESTION], TOOLS, asks=True)
        except BadRow:
            return False
        return TOOL in text.rpartition(SAID)[2]

    @cached_property
    def counts_turns(self) -> bool:
        """Whether a turn's text depends on how many came before, as where rounds or calls are numbered."""
        rounds: list[Messages] = [[REPLY, NEXT_QUESTION]]
        if self.template.call_form:
            rounds.append(self.template.with_ids([CALL, RESULT]))
        return any(
            self._after_said([QUESTION, *one], asks=True)
            != self._after_said([QUESTION, *one, *one], asks=True)
            for one in rounds
        )

    def divide(self, asking: str, answered: str) -> tuple[str, str]:
        """Split the text of a conversation where its last reply begins. `asking` prompts for that reply.

        The two may differ, most often because the generation prompt opens thinking that the reply lacks.
        """
        if answered.startswith(asking):
            return asking, answered[len(asking) :]
        start = shared_length(asking, answered)
        prompted = len(asking) - len(self.generation_prompt)
        if self.header and (last := asking.rfind(self.header)) >= prompted:
            *earlier, reply = answered.split(self.header, asking.count(self.header))
            if len(earlier) == asking.count(self.header):
                opened = asking[last + len(self.header) :]
                start = len(answered) - len(reply) + shared_length(opened, reply)
                return answered[:start], answered[start:]
        if start < prompted:
            start = _end_of_same_words(asking, answered)
        if start < 0:
            raise BadRow(
                "the model's chat template writes a conversation in another way once a reply follows, so the "
                "reply's tokens cannot be told apart; use a text template, or another model"
            )
        return answered[:start], answered[start:]

    def up_to_stop(self, reply: str) -> str:
        stop = self.any_stop.search(reply)
        return reply[: stop.start()] if stop else reply

    def _after_said(self, messages: Messages, asks: bool = False) -> str:
        return self.template.probe(messages, asks).rpartition(SAID)[2]

    def _controls(self, text: str) -> list[str]:
        return self.vocabulary.any_control.findall(text)


def shared_length(one: str, other: str) -> int:
    """Return the length of the texts' common start, short of any tag that it would cut in two."""
    length = len(os.path.commonprefix([one, other]))  # noqa: RUF071
    for text in (one, other):
        for tag in TAG.finditer(text, max(0, length - LONGEST_TAG), length + LONGEST_TAG):
            if tag.start() < length < tag.end():
                return tag.start()
    return length


def _end_of_same_words(first: str, text: str) -> int:
    """Return where `first` ends in a text that begins with it but for whitespace, or else -1."""
    wanted = "".join(first.split())
    if not "".join(text.split()).startswith(wanted):
        return -1
    ends = [0, *(character.end() for character in re.finditer(r"\S", text))]
    return ends[len(wanted)]


def _from_last_tag(text: str) -> str:
    """Return the text from its last tag on, or else its last word."""
    tags = list(TAG.finditer(text))
    return text[tags[-1].start() :].strip() if tags else "".join(text.split()[-1:])
