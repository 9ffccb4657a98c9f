"""Renders a conversation as the text that the model reads, and marks which parts of it are in the loss.

A chat template may write a reply differently once other messages follow it: Qwen3's removes its thinking. So
each reply is rendered as if it were the last message. The text between two replies is rendered after a dummy
(a stand-in) for the earlier reply. That also keeps the work linear in the number of turns.
"""

import re
from functools import cached_property
from typing import Any, NamedTuple

from clusterctl.common.chat import check
from clusterctl.common.chat.markup import Markup
from clusterctl.common.chat.messages import REASONING, Message, Messages, Tools, is_reply, is_trained
from clusterctl.common.chat.template import QUESTION, REPLY, SAID, ChatTemplate
from clusterctl.common.chat.thinking import has_thinking, write_reply
from clusterctl.common.chat.tokenizer import Tokenizer
from clusterctl.common.chat.vocabulary import as_characters
from clusterctl.common.chat.window import Window
from clusterctl.errors import BadRow

EARLIER = "QzEarlier"  # the dummy content of the messages before the last stand-in reply


class Piece(NamedTuple):
    """A stretch of a rendered conversation's text. `trained` is True if its tokens count in the loss."""

    text: str
    trained: bool = False


class Renderer:
    """Renders chat messages as text with a model's chat template, for prompts and for training examples.

    Each method raises BadRow if the template refuses the messages, or would lose any part of them.
    """

    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any]) -> None:
        self.template = ChatTemplate(tokenizer, options)
        self.markup = Markup(self.template, tokenizer)

    def prompt(self, messages: Messages, tools: Tools = None) -> str:
        """Returns the messages as text that ends with the generation prompt, ready for the model's reply."""
        pieces = self._pieces(self._prepared(messages), tools, trains=False)
        return "".join(piece.text for piece in pieces)

    def example(self, messages: Messages, tools: Tools = None) -> list[Piece]:
        """Renders a whole conversation for training, as pieces that are in turn untrained and trained."""
        merged: list[Piece] = []
        for piece in self._pieces(self._prepared(messages), tools, trains=True):
            if merged and merged[-1].trained == piece.trained:
                merged[-1] = Piece(merged[-1].text + piece.text, piece.trained)
            elif piece.text:
                merged.append(piece)
        return merged

    def after_reply(self, messages: Messages, tools: Tools = None) -> tuple[str, str]:
        """Returns the text between a conversation's last reply and the start of the model's next reply.

        The text comes in two parts. The first closes the last reply, and corresponds to the stop token that
        the model sampled. The second holds the messages since then, and the generation prompt.
        """
        messages = self.template.with_ids(messages)
        last = max(index for index, message in enumerate(messages) if is_reply(message))
        window = self._window(messages, last, len(messages), tools)
        text = window.text(add_generation_prompt=True)
        window.check(text)
        end = self._end_of_reply(text)
        return end, text[len(end) :]

    def for_reward_model(self, messages: Messages, replies: Messages) -> str:
        """Renders a prompt and the policy's replies as one text, to be scored by a reward model.

        Unlike `example`, it applies the chat template once to the whole conversation.
        """
        if not self.markup.takes_system:  # a judge that refuses one must still know what was asked
            messages = _with_system_in_question(messages)
        if not self.template.call_form:
            replies = [reply if is_reply(reply) else reply | {"role": "user"} for reply in replies]

        whole = self._prepared([*messages, *replies])
        text = self.template.apply(whole, None, add_generation_prompt=False)
        asked = [message for message in whole[: len(messages)] if not is_reply(message)]
        check.check_messages(text, asked)
        return text

    def _pieces(self, messages: Messages, tools: Tools, trains: bool) -> list[Piece]:
        """Renders a conversation reply by reply, and returns its text as unmerged pieces.

        If `trains` is True, the replies are marked as trained. If it is False, no piece is trained, and the
        text ends with the generation prompt when a message follows the last reply.
        """
        replies = [index for index, message in enumerate(messages) if is_reply(message)]

        # Leading replies that are untrained and have no thinking lose nothing when the template writes them
        # as history, so they need not be rendered separately.
        while replies:
            first = messages[replies[0]]
            if (trains and is_trained(first)) or has_thinking(self.markup, first):
                break
            replies.pop(0)

        pieces: list[Piece] = []
        previous = None
        trained = False
        ending = ""
        for index in replies:
            window = self._window(messages, previous, index, tools)
            context, body, ending = self._turn(window, messages[index])
            follows_calls = previous is not None and "tool_calls" in messages[previous]
            if follows_calls and not self._end_of_reply(context):
                context = self.markup.call_end + context  # DeepSeek's template ends only a turn of two calls
            pieces += self._after(context, trained)
            previous = index
            trained = trains and is_trained(messages[index])
            pieces.append(Piece(body, trained))

        if previous != len(messages) - 1:
            window = self._window(messages, previous, len(messages), tools)
            ending = window.text(add_generation_prompt=not trains)
            window.check(ending)
        elif not ending:  # or the model would never learn to stop
            ending = self.markup.call_end if "tool_calls" in messages[-1] else self.markup.reply_end
        return pieces + self._after(ending, trained)

    def _after(self, text: str, trained: bool) -> list[Piece]:
        """Returns the text that follows a reply as pieces.

        If the reply is `trained`, a stop token at the start of the text is trained too, since the model
        writes it.
        """
        stop = self._leading_stop(text) if trained else ""
        if stop:
            return [Piece(stop, trained=True), Piece(text[len(stop) :])]
        return [Piece(text)]

    def _end_of_reply(self, text: str) -> str:
        """Returns the token that closes a reply, taken from the start of the text after that reply, or ""."""
        stop = self._leading_stop(text)
        if stop:
            return stop
        if text.startswith(self.markup.user_end):  # this token closes any turn
            return self.markup.user_end
        return ""

    def _leading_stop(self, text: str) -> str:
        """Returns the stop token at the start of the text, with any whitespace before it, or ""."""
        first_nonspace = len(text) - len(text.lstrip())
        stop = self.markup.any_stop.match(text, first_nonspace)
        return text[: stop.end()] if stop else ""

    def _turn(self, window: Window, reply: Message) -> tuple[str, str, str]:
        """Renders one reply after the messages in `window`, and returns the text in three parts.

        They are the text before the reply, the reply without its stop token, and the text from that token on.
        """
        asking = window.text(add_generation_prompt=True)
        window.check(asking)
        context, written = write_reply(self.markup, window, asking, reply)
        if not asking.startswith(context) and not _passes(window, context):
            context = asking  # Mistral's older templates drop the system message once a reply follows
        body = self.markup.up_to_stop(written)
        check.check_messages(body, [reply], window.first + len(window.messages))
        return context, body, written[len(body) :]

    def _window(self, messages: Messages, previous: int | None, end: int, tools: Tools) -> Window:
        """Returns a `Window` for rendering only the messages between the indexes `previous` and `end`.

        `previous` is the index of a reply, or None to start at the beginning. The messages up to that reply
        are replaced by dummies.
        """
        if previous is None:
            return Window(self.template, [], messages[:end], tools)

        markup = self.markup
        preamble = messages[:1] if messages[0]["role"] in ("system", "developer") else []
        earlier = [QUESTION]
        if markup.counts_turns:
            earlier = [_stand_in(message, EARLIER) for message in messages[len(preamble) : previous]]
        if preamble and markup.moves_system:  # the conversation has had it already
            preamble = []
        if tools and markup.moves_tools:
            tools = None

        last = _stand_in(messages[previous], SAID)
        closing = self._closing_of_text
        if "tool_calls" in last:
            if not markup.takes_parallel_calls:
                last["tool_calls"] = last["tool_calls"][-1:]
            closing = self._closing(self.template.apply([QUESTION, last], tools, add_generation_prompt=False))

        between = messages[previous + 1 : end]
        return Window(self.template, [*preamble, *earlier, last], between, tools, previous + 1, closing)

    @cached_property
    def _closing_of_text(self) -> str:
        """The text that the template writes between a plain reply's content and its stop token."""
        return self._closing(self.template.probe([QUESTION, REPLY]))

    def _closing(self, stand_in: str) -> str:
        """Returns the text between a rendered dummy reply's content and its stop token."""
        return self.markup.up_to_stop(stand_in.partition(SAID)[2])

    def _prepared(self, messages: Messages) -> Messages:
        """Returns the messages ready for the chat template: checked, normalized, and with ids on tool calls.

        Text in a message that spells a turn's start or end token is escaped, so that it cannot act as that
        token.
        """
        check.check_keys(self.template.source, messages)
        escaped = [self._as_text(self.template.normalized(message)) for message in messages]
        return self.template.with_ids(escaped)

    def _as_text(self, message: Message) -> Message:
        """Escapes any turn-separating control tokens in a message, so that they are encoded as plain text."""
        tokens = self.markup.any_turn_token
        has_only_role_and_content = len(message) == 2
        if has_only_role_and_content and not tokens.search(message["content"]):
            return message
        if is_reply(message):  # some data ends each reply with a stop token already
            content = re.sub(rf"(?:(?:{self.markup.any_stop.pattern})\s*)+\Z", "", message["content"])
            message = message | {"content": content}
        return _map_texts(message, tokens)


def _with_system_in_question(messages: Messages) -> Messages:
    """Merges a leading system message into the message after it, for templates with no system role."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, question, *others = messages
    return [question | {"content": f"{system['content']}\n\n{question['content']}"}, *others]


def _passes(window: Window, text: str) -> bool:
    """Returns True if the rendered text contains all the messages and tools of the window."""
    try:
        window.check(text)
    except BadRow:
        return False
    return True


def _stand_in(message: Message, word: str) -> Message:
    """Returns a dummy copy of a chat message, whose content is replaced by `word`.

    Tool calls keep their names and ids, and get dummy arguments. Only the last call's arguments hold `word`.
    """
    if "tool_calls" not in message:
        without_thinking = {key: value for key, value in message.items() if key != REASONING}
        return without_thinking | {"content": word}

    words = [EARLIER] * (len(message["tool_calls"]) - 1) + [word]
    calls = []
    for call, said in zip(message["tool_calls"], words, strict=True):
        function = {"name": call["function"]["name"], "arguments": {"text": said}}
        calls.append(call | {"function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _map_texts(value: Any, tokens: re.Pattern[str]) -> Any:
    """Escapes the control tokens that match `tokens` in every string of a nested value, keys included."""
    if isinstance(value, str):
        return as_characters(value, tokens) if tokens.search(value) else value
    if isinstance(value, dict):
        return {_map_texts(key, tokens): _map_texts(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, tokens) for item in value]
    return value
