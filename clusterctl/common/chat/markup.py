"""Detects how a chat template marks the start of a reply, its thinking and its end.

It renders small dummy conversations (stand-ins) with the template, and looks at the text around their words.
"""

import itertools
import re
from functools import cached_property
from typing import NamedTuple

from clusterctl.common.chat.messages import END_THINK, REASONING, THINK, THINKING_TAGS, Messages
from clusterctl.common.chat.tags import LONGEST_TAG, TAG, end_of_same_words, from_last_tag, shared_length
from clusterctl.common.chat.template import (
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
    dummy_call_message,
)
from clusterctl.common.chat.tokenizer import Tokenizer
from clusterctl.common.chat.vocabulary import any_of
from clusterctl.errors import BadRow

CALL = dummy_call_message({"text": SAID})
TWO_CALLS = dummy_call_message({"text": "first"}, {"text": SAID})


class ThinkingTags(NamedTuple):
    """The pair of tags that a model writes around its thinking, such as <think> and </think>."""

    opening: str
    closing: str


THINK_TAGS = ThinkingTags(THINK, END_THINK)


class Markup:
    """The tokens and habits of one chat template, such as its stop tokens and its thinking tags.

    Each is detected on first use, by rendering dummy conversations.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer
        self.vocabulary = tokenizer.vocabulary
        controls = self.vocabulary.controls
        self.listed_stops = [text for text, token in controls.items() if token in tokenizer.stop_tokens]
        self.asking = template.probe([QUESTION], add_generation_prompt=True)
        self.generation_prompt = self.asking.rpartition(ASKED)[2]  # with the end of the user's turn

    @cached_property
    def user_end(self) -> str:
        """The control token that the chat template writes at the end of a user's turn, or "" if none."""
        after_question = self.template.probe([QUESTION]).rpartition(ASKED)[2]
        tokens = self._controls(after_question)
        return tokens[0] if tokens else ""

    @cached_property
    def reply_end(self) -> str:
        """The token with which the model ends a reply. In GLM, that is the header of the next message."""
        # The control tokens after a reply, when it is the last message and when another message follows.
        as_last = self._controls(self._text_after_reply([QUESTION, REPLY]))
        followed = self._text_after_reply([QUESTION, REPLY, NEXT_QUESTION])
        as_history = self._controls(followed.partition(ASKED_AGAIN)[0])
        in_both = [token for token in as_last if token in as_history]

        # The likeliest come first.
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
        after_thought = with_thinking.partition(THOUGHT)[2]
        before_answer = self._controls(after_thought.partition(SAID)[0])
        for token in candidates:
            if token in self.listed_stops or token not in before_answer:
                return token
        return self.tokenizer.end_of_text

    @cached_property
    def call_end(self) -> str:
        """The token with which the model ends a turn that calls tools."""
        if not self.template.call_form:
            return self.reply_end

        # The control tokens after the calls, when the reply is the last message and when a result follows.
        reply = TWO_CALLS if self.takes_parallel_calls else CALL
        whole = self.template.probe([QUESTION, reply]).rpartition(ASKED)[2]
        as_last = self._controls(whole.rpartition(SAID)[2])
        followed = self._text_after_reply([QUESTION, reply, RESULT])
        as_history = self._controls(followed.partition(RETURNED)[0])

        for token in as_last + as_history:
            if token in self.listed_stops or token == self.reply_end:
                return token
        for token in reversed(as_last):
            if whole.count(token) == 1:  # a token that comes more often closes each call, and not the turn
                return token

        if self.reply_end not in self._text_after_reply([QUESTION, REPLY]):
            # The template does not close a last reply, so the header of the result ends the turn.
            for token in as_history:
                if token not in as_last:
                    return token
        return self.reply_end

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The ids of the tokens that end a reply: those in the model's config, and those of its template."""
        controls = self.vocabulary.controls
        ends = [controls[end] for end in (self.reply_end, self.call_end) if end in controls]
        return sorted({*self.tokenizer.stop_tokens, *ends})

    @cached_property
    def any_stop(self) -> re.Pattern[str]:
        """A regex that matches the text of any token that ends a reply."""
        return any_of([*self.listed_stops, self.reply_end, self.call_end])

    @cached_property
    def any_turn_token(self) -> re.Pattern[str]:
        """A regex that matches any control token with which the template separates turns."""
        plain = [QUESTION, REPLY, NEXT_QUESTION, REPLY]
        written = self.template.probe(plain) + self.template.probe(
            [SYSTEM, QUESTION], add_generation_prompt=True
        )
        thinking_tags = itertools.chain(self.thinking or (), *self.thinking_tokens)
        thinking = self._controls("".join(thinking_tags))
        tokens = set(self._controls(written)) - {*thinking, THINK, END_THINK}
        return any_of({*tokens, *self.listed_stops, self.user_end, self.reply_end, self.call_end})

    @cached_property
    def _around_thinking(self) -> tuple[str, str] | None:
        """The text that the template writes before and after a reply's `reasoning_content`.

        It is None if the template does not write that field, or does not mark where the thinking ends.
        """
        replies = [REPLY, CALL] if self.template.call_form else [REPLY]
        for reply in replies:
            turn = self.template.probe([QUESTION, reply | {REASONING: THOUGHT}]).rpartition(ASKED)[2]
            before, found, after = turn.partition(THOUGHT)
            closed_by_tag = TAG.match(after.lstrip())
            closed_by_words = reply is REPLY and after.partition(SAID)[0].strip()
            if found and (closed_by_tag or closed_by_words):
                return before, after
        return None

    @cached_property
    def thinking(self) -> ThinkingTags | None:
        """The tags around a reply's thinking, or None if the chat template has no notion of thinking."""
        if self._around_thinking:
            return self._tags_around(*self._around_thinking)
        if END_THINK in self.template.source or THINK in self.generation_prompt:
            return THINK_TAGS
        for tags in self.thinking_tokens:
            if tags.closing in self.template.source:
                return tags
        return None

    def _tags_around(self, before: str, after: str) -> ThinkingTags:
        """Extracts the thinking tags from the text that the template writes before and after the thinking."""
        closing_tag = TAG.match(after.lstrip())
        closing = closing_tag[0] if closing_tag else after.partition(SAID)[0].strip()
        if closing == END_THINK:
            return THINK_TAGS

        opening = ""
        if before.startswith(self.generation_prompt):
            opening = before[len(self.generation_prompt) :]
        if not opening and not closing_tag:
            # Apriel opens its thinking in words, and only in the generation prompt.
            opening = self.generation_prompt.removeprefix(before)
        return ThinkingTags(opening.strip() or from_last_tag(before), closing)

    @cached_property
    def thinking_tokens(self) -> list[ThinkingTags]:
        """The well-known pairs of thinking tags whose closing tag is a token in this model's vocabulary."""
        known = itertools.starmap(ThinkingTags, THINKING_TAGS.items())
        return [tags for tags in known if tags.closing in self.vocabulary.controls]

    @cached_property
    def thinking_spaces(self) -> tuple[str, str, str]:
        """The whitespace after the opening tag of thinking, before its closing tag, and after that tag."""
        if self.thinking == THINK_TAGS:
            return "\n", "\n", "\n\n"
        before, after = self._around_thinking or ("", "")
        after_opening = before[len(before.rstrip()) :]
        before_closing = after[: len(after) - len(after.lstrip())]
        return after_opening, before_closing, ""

    @cached_property
    def thinks(self) -> bool:
        """True if the model may think before it answers.

        A chat template turns thinking off by ending the generation prompt with the closing tag of thinking.
        """
        if not self.thinking:
            return False
        return not self.generation_prompt.rstrip().endswith(self.thinking.closing)

    @cached_property
    def _empty_thinking(self) -> str:
        """The source of a regex for one or more thinking tags that have only whitespace between them."""
        any_tag = any_of(self.thinking or THINK_TAGS).pattern
        return rf"(?:(?:{any_tag})\s*)+"

    def without_last_thinking_tags(self, text: str) -> str:
        """Returns the text without any thinking tags at its very end, such as an empty <think></think>."""
        kept = max(0, len(text) - 4 * LONGEST_TAG)
        return text[:kept] + re.sub(rf"{self._empty_thinking}\Z", "", text[kept:])

    def without_first_thinking_tags(self, text: str) -> str:
        """Returns the text without any thinking tags at its very start, such as an empty <think></think>."""
        return re.sub(rf"\A\s*{self._empty_thinking}", "", text)

    @cached_property
    def header(self) -> str:
        """The text that starts the assistant's turn in a prompt, such as <|im_start|>assistant."""
        return from_last_tag(self.without_last_thinking_tags(self.generation_prompt))

    @cached_property
    def answer_header(self) -> str:
        """The control text that the model writes before its answer, or "" if there is none.

        An example is gpt-oss's <|channel|>final<|message|>.
        """
        try:
            _, reply = self.divide(self.asking, self.template.probe([QUESTION, REPLY]))
        except BadRow:
            return ""
        written = self.without_first_thinking_tags(reply.partition(SAID)[0]).strip()
        return written if self._controls(written) else ""

    @cached_property
    def takes_parallel_calls(self) -> bool:
        """True if the chat template can write two tool calls in one reply."""
        written = self.template.probe([QUESTION, TWO_CALLS]).rpartition(ASKED)[2]
        return "first" in written and SAID in written

    @cached_property
    def takes_system(self) -> bool:
        """True if the chat template writes a system message, and does not refuse or drop it."""
        return RULES in self.template.probe([SYSTEM, QUESTION, REPLY])

    @cached_property
    def moves_system(self) -> bool:
        """True if the template moves the system message to the last question, as older Mistral ones do."""
        return RULES in self._text_after_reply(
            [SYSTEM, QUESTION, REPLY, NEXT_QUESTION], add_generation_prompt=True
        )

    @cached_property
    def moves_tools(self) -> bool:
        """True if the chat template lists the tools at the last question, and not at the start."""
        try:
            text = self.template.apply([QUESTION, REPLY, NEXT_QUESTION], TOOLS, add_generation_prompt=True)
        except BadRow:
            return False
        return TOOL in text.rpartition(SAID)[2]

    @cached_property
    def counts_turns(self) -> bool:
        """True if a turn's text depends on the number of earlier turns, as when calls are numbered."""
        rounds: list[Messages] = [[REPLY, NEXT_QUESTION]]
        if self.template.call_form:
            rounds.append(self.template.with_ids([CALL, RESULT]))

        for messages in rounds:
            after_one = self._text_after_reply([QUESTION, *messages], add_generation_prompt=True)
            after_two = self._text_after_reply([QUESTION, *messages, *messages], add_generation_prompt=True)
            if after_one != after_two:
                return True
        return False

    def divide(self, asking: str, answered: str) -> tuple[str, str]:
        """Splits a rendered conversation into the text before its last reply, and the text from there on.

        `answered` is the conversation with that reply. `asking` is the conversation without it, and ends with
        the generation prompt. `asking` need not be a prefix of `answered`, most often because the generation
        prompt opens thinking that the reply lacks. Raises BadRow if the reply's start cannot be found.
        """
        if answered.startswith(asking):
            return asking, answered[len(asking) :]

        # Look for the reply's header, if the generation prompt has one.
        prompt_start = len(asking) - len(self.generation_prompt)
        last_header = asking.rfind(self.header)
        if self.header and last_header >= prompt_start:
            header_count = asking.count(self.header)
            *earlier, reply = answered.split(self.header, header_count)
            if len(earlier) == header_count:
                after_header = asking[last_header + len(self.header) :]
                start = len(answered) - len(reply) + shared_length(after_header, reply)
                return answered[:start], answered[start:]

        # Otherwise the reply starts where the two texts begin to differ.
        start = shared_length(asking, answered)
        if start < prompt_start:
            start = end_of_same_words(asking, answered)
        if start < 0:
            raise BadRow(
                "the model's chat template writes a conversation in another way once a reply follows, so the "
                "reply's tokens cannot be told apart; use a text template, or another model"
            )
        return answered[:start], answered[start:]

    def up_to_stop(self, reply: str) -> str:
        """Returns a reply's text up to, and without, its first stop token."""
        stop = self.any_stop.search(reply)
        return reply[: stop.start()] if stop else reply

    def _text_after_reply(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        """Renders dummy messages, and returns the text that follows the words of the last dummy reply."""
        return self.template.probe(messages, add_generation_prompt).rpartition(SAID)[2]

    def _controls(self, text: str) -> list[str]:
        """Returns the control tokens that occur in the text, in order."""
        return self.vocabulary.any_control.findall(text)
