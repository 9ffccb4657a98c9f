"""Renders a conversation as the text that the model reads, and says which parts of it are in the loss.

A template may write a reply in another way once it is history: Qwen3's removes its thinking. So each reply is
rendered as the last message, and the text between two replies after a stand-in for the earlier one. That also
keeps the work linear in the number of turns.
"""

import re
from functools import cached_property
from typing import Any, NamedTuple

from clusterctl.chat import check
from clusterctl.chat.markup import Markup
from clusterctl.chat.messages import REASONING, Message, Messages, Tools, is_reply, is_trained
from clusterctl.chat.template import QUESTION, REPLY, SAID, ChatTemplate
from clusterctl.chat.thinking import has_thinking, write_reply
from clusterctl.chat.tokenizer import Tokenizer
from clusterctl.chat.vocabulary import as_characters
from clusterctl.chat.window import Window
from clusterctl.errors import BadRow

EARLIER = "QzEarlier"  # stands for what was said before the last stand-in


class Piece(NamedTuple):
    text: str
    trained: bool = False


class Renderer:
    """Each method raises BadRow if the template refuses the messages, or would lose any part of them."""

    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any]) -> None:
        self.template = ChatTemplate(tokenizer, options)
        self.markup = Markup(self.template, tokenizer)

    def prompt(self, messages: Messages, tools: Tools = None) -> str:
        """Return the text that asks for a reply to the messages."""
        pieces = self._pieces(self._prepared(messages), tools, trains=False)
        return "".join(piece.text for piece in pieces)

    def example(self, messages: Messages, tools: Tools = None) -> list[Piece]:
        """Return the text of a whole conversation, in pieces that are by turns outside the loss and in it."""
        merged: list[Piece] = []
        for piece in self._pieces(self._prepared(messages), tools, trains=True):
            if merged and merged[-1].trained == piece.trained:
                merged[-1] = Piece(merged[-1].text + piece.text, piece.trained)
            elif piece.text:
                merged.append(piece)
        return merged

    def after_reply(self, messages: Messages, tools: Tools = None) -> tuple[str, str]:
        """Return the text from the end of the last reply to the start of the next.

        The first of the two parts ends that reply, and is what the model's own stop token stands for.
        """
        messages = self.template.with_ids(messages)
        last = max(index for index, message in enumerate(messages) if is_reply(message))
        window = self._window(messages, last, len(messages), tools)
        text = window.text(asks=True)
        window.check(text)
        end = self._end_of_reply(text)
        return end, text[len(end) :]

    def judged(self, messages: Messages, replies: Messages) -> str:
        """Return a prompt and what the policy made of it, as the template itself writes them for a judge."""
        if not self.markup.takes_system:  # a judge that refuses one must still know what was asked
            messages = _with_system_in_question(messages)
        if not self.template.call_form:
            replies = [reply if is_reply(reply) else reply | {"role": "user"} for reply in replies]
        whole = self._prepared([*messages, *replies])
        text = self.template.apply(whole, None, asks=False)
        asked = [message for message in whole[: len(messages)] if not is_reply(message)]
        check.check_messages(text, asked)
        return text

    def _pieces(self, messages: Messages, tools: Tools, trains: bool) -> list[Piece]:
        replies = [index for index, message in enumerate(messages) if is_reply(message)]
        while replies and not (trains and is_trained(messages[replies[0]])):
            if has_thinking(self.markup, messages[replies[0]]):
                break
            replies.pop(0)  # the template writes it as history, with no loss of anything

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
            ending = window.text(asks=not trains)
            window.check(ending)
        elif not ending:  # or the model would never learn to stop
            ending = self.markup.call_end if "tool_calls" in messages[-1] else self.markup.reply_end
        return pieces + self._after(ending, trained)

    def _after(self, text: str, trained: bool) -> list[Piece]:
        """Split the text after a reply. A stop token at its start is the model's to write."""
        stop = self._leading_stop(text) if trained else ""
        return [Piece(stop, True), Piece(text[len(stop) :])] if stop else [Piece(text)]

    def _end_of_reply(self, text: str) -> str:
        """Return the start of the text that follows a reply, as far as it closes that reply."""
        closes_any_turn = self.markup.user_end if text.startswith(self.markup.user_end) else ""
        return self._leading_stop(text) or closes_any_turn

    def _leading_stop(self, text: str) -> str:
        stop = self.markup.any_stop.match(text, len(text) - len(text.lstrip()))
        return text[: stop.end()] if stop else ""

    def _turn(self, window: Window, reply: Message) -> tuple[str, str, str]:
        """Return the text before a reply, the reply up to its stop token, and the text from there on."""
        asking = window.text(asks=True)
        window.check(asking)
        context, written = write_reply(self.markup, window, asking, reply)
        if not asking.startswith(context) and not _passes(window, context):
            context = asking  # Mistral's older templates drop the system message once a reply follows
        body = self.markup.up_to_stop(written)
        check.check_messages(body, [reply], window.first + len(window.messages))
        return context, body, written[len(body) :]

    def _window(self, messages: Messages, previous: int | None, end: int, tools: Tools) -> Window:
        """Return the window of the messages after the reply at `previous`, up to `end`."""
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
            closing = self._closing(self.template.apply([QUESTION, last], tools, asks=False))
        between = messages[previous + 1 : end]
        return Window(self.template, [*preamble, *earlier, last], between, tools, previous + 1, closing)

    @cached_property
    def _closing_of_text(self) -> str:
        return self._closing(self.template.probe([QUESTION, REPLY]))

    def _closing(self, stand_in: str) -> str:
        return self.markup.up_to_stop(stand_in.partition(SAID)[2])

    def _prepared(self, messages: Messages) -> Messages:
        """Give the calls ids, and keep any message from spelling the start or the end of a turn."""
        check.check_keys(self.template.source, messages)
        return self.template.with_ids([self._as_text(self.template.normalized(one)) for one in messages])

    def _as_text(self, message: Message) -> Message:
        tokens = self.markup.any_turn_token
        if len(message) == 2 and not tokens.search(message["content"]):
            return message
        if is_reply(message):  # some data ends each reply with a stop token already
            content = re.sub(rf"(?:(?:{self.markup.any_stop.pattern})\s*)+\Z", "", message["content"])
            message = message | {"content": content}
        return _map_texts(message, tokens)


def _with_system_in_question(messages: Messages) -> Messages:
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, question, *others = messages
    return [question | {"content": f"{system['content']}\n\n{question['content']}"}, *others]


def _passes(window: Window, text: str) -> bool:
    try:
        window.check(text)
    except BadRow:
        return False
    return True


def _stand_in(message: Message, word: str) -> Message:
    """Return the message with `word` in place of all that it says. Its calls keep their names and ids."""
    if "tool_calls" not in message:
        return {key: value for key, value in message.items() if key != REASONING} | {"content": word}
    words = [EARLIER] * (len(message["tool_calls"]) - 1) + [word]
    calls = [
        call | {"function": {"name": call["function"]["name"], "arguments": {"text": said}}}
        for call, said in zip(message["tool_calls"], words, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _map_texts(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return as_characters(value, tokens) if tokens.search(value) else value
    if isinstance(value, dict):
        return {_map_texts(key, tokens): _map_texts(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, tokens) for item in value]
    return value
