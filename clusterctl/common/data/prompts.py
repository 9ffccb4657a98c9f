"""Turns conversations into what a model is given: prompts to answer, or whole examples with a loss mask."""

import json
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from clusterctl.common.chat.messages import THINK, Messages, is_reply
from clusterctl.common.chat.renderer import Piece, Renderer
from clusterctl.common.chat.replies import ReplyReader
from clusterctl.common.chat.tokenizer import Tokenizer
from clusterctl.common.chat.vocabulary import SPLIT
from clusterctl.common.config.data import Data
from clusterctl.common.data import templates
from clusterctl.common.data.conversations import Conversation, check_characters, needs_chat_template
from clusterctl.errors import BadInput, BadRow

_TURN_MARK = re.compile(r"\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|\[INST\]|<start_of_turn>)")


@dataclass(frozen=True)
class Prompt:
    """A data row as text and as tokens.

    For SFT, the tokens cover the whole example, up to the last token that is in the loss.
    """

    conversation: Conversation
    pieces: list[Piece]
    tokens: Sequence[int]
    trained: Sequence[range] = ()  # the indices of the tokens in the loss

    @property
    def text(self) -> str:
        """The prompt as the data has it, without the template."""
        return self.conversation.text

    @property
    def rendered(self) -> str:
        """The full text that the model reads, with the template applied."""
        return "".join(piece.text for piece in self.shown_pieces)

    @property
    def shown_pieces(self) -> list[Piece]:
        """The pieces of the rendered text, without our internal split marks, for display."""
        return [Piece(text.replace(SPLIT, ""), trained) for text, trained in self.pieces]

    @property
    def prompt_length(self) -> int:
        """How many tokens come before the first that the model writes."""
        return self.trained[0].start if self.trained else len(self.tokens)


class PromptBuilder:
    """Renders and tokenizes conversations, using a job's [data] settings and a model's tokenizer.

    The prompts of an agent always use the model's chat template.
    """

    def __init__(self, data: Data, tokenizer: Tokenizer, for_agent: bool = False) -> None:
        if not tokenizer.chat_template and (data.template == "chat" or data.chat_options):
            setting = 'data.template is "chat"' if data.template == "chat" else "data.chat_options is set"
            raise BadInput(
                f"{setting}, but the model has no chat template; "
                'use an instruct model, or a text template such as "Question: {prompt}\\nAnswer:"'
            )
        self.data = data
        self.tokenizer = tokenizer
        self.vocabulary = tokenizer.vocabulary
        self.supervised = data.has_examples
        self.for_agent = for_agent
        self.in_chat = bool(tokenizer.chat_template) and (for_agent or templates.wants_chat_template(data))
        self._renderers: dict[str, Renderer] = {}

    def renderer(self, options: dict[str, Any] | None = None) -> Renderer:
        """Returns the chat renderer for the job's chat options, overridden by a row's `options`."""
        key = json.dumps(options, sort_keys=True, default=str) if options else ""
        if key not in self._renderers:
            self._renderers[key] = Renderer(self.tokenizer, self.data.chat_options | (options or {}))
        return self._renderers[key]

    @cached_property
    def replies(self) -> ReplyReader:
        return ReplyReader(self.renderer().markup)

    @property
    def stop_tokens(self) -> list[int]:
        return self.renderer().markup.stop_tokens if self.in_chat else self.tokenizer.stop_tokens

    @property
    def end_of_reply(self) -> str:
        return self.renderer().markup.reply_end if self.in_chat else self.tokenizer.end_of_text

    @property
    def thinks(self) -> bool:
        """Whether the template in use has thinking tags, such as <think>."""
        if self.in_chat:
            return self.renderer().markup.thinks
        return THINK in (self.data.template or "")

    def warnings(self) -> list[str]:
        """Returns warnings about chat options with no effect, and about a bypassed chat template."""
        source = str(self.tokenizer.chat_template)
        unread = [name for name in self.data.chat_options if name not in source]
        found = [
            f"data.chat_options.{n} does nothing: the model's chat template never reads it" for n in unread
        ]
        if self.tokenizer.chat_template and self.vocabulary.exact and not self.for_agent:
            found += templates.chat_template_warnings(self.data)
        return found

    def response(self, prompt: Prompt, raw: str, decoded: str) -> str:
        """Returns the text of a sampled response that a reward function is given.

        `raw` is the response decoded with special tokens, and `decoded` is the response without them.
        """
        return self.replies.read(prompt.pieces[-1].text, raw, decoded).text if self.in_chat else decoded

    def closing_of_thinking(self, prompt: Prompt) -> str:
        """Returns the closing tag, such as </think>, if the prompt leaves a thinking block open; else ""."""
        return self.replies.tags.closing if self.replies.opening(prompt.pieces[-1].text) else ""

    def render(self, conversation: Conversation) -> list[Piece]:
        """Applies the template to a conversation, and returns the text in trained and untrained pieces.

        Raises BadRow if any part of the conversation would be lost.
        """
        pieces = self._in_chat_template(conversation) if self.in_chat else self._as_plain_text(conversation)
        for piece in pieces:
            check_characters(piece.text)

        takes_one_reply = self.supervised and not self.data.trains_several_replies
        if takes_one_reply and sum(piece.trained for piece in pieces) > 1:
            raise BadRow(
                "the row has several replies in the loss, but OpenRLHF trains on only one; "
                'set engine = "builtin"'
            )
        return pieces

    def encode(self, rendered: list[tuple[Conversation, list[Piece]]]) -> list[Prompt]:
        """Tokenizes many rendered conversations in one call, which uses all CPU cores."""
        counted = []  # each conversation's pieces, without untrained text after the last reply
        pairs: list[tuple[str, str]] = []  # the text before a piece, and the piece's text
        for _, pieces in rendered:
            if len(pieces) > 1 and not pieces[-1].trained:
                pieces = pieces[:-1]
            counted.append(pieces)

            texts = [piece.text for piece in pieces]
            # The first piece of plain text is tokenized separately below, to get the start token.
            to_encode = texts if self.in_chat else ["", *texts[1:]]
            pairs += zip(["", *texts], to_encode, strict=False)
        encoded = iter(self.vocabulary.encode_after(pairs))

        prompts = []
        for (conversation, whole), pieces in zip(rendered, counted, strict=True):
            tokens = array("i", [] if self.in_chat else self._encode_plain(pieces[0].text))
            trained = []
            for piece in pieces:
                start = len(tokens)
                tokens.extend(next(encoded))
                if piece.trained:
                    trained.append(range(start, len(tokens)))
            prompts.append(Prompt(conversation, whole, tokens, trained))
        return prompts

    def _encode_plain(self, text: str) -> list[int]:
        """Tokenizes plain text, and adds the tokenizer's start token unless the text begins with it."""
        start = self.tokenizer.named_tokens.get("bos_token")
        has_start = start and text.startswith(start)
        return self.vocabulary.encode_all([text], add_special_tokens=not has_start)[0]

    def _in_chat_template(self, conversation: Conversation) -> list[Piece]:
        """Renders a conversation with the model's chat template. Refuses an already templated prompt."""
        renderer = self.renderer(conversation.options)
        mark = _TURN_MARK.match(conversation.text)
        if mark and mark[1] in renderer.template.source:
            raise BadRow(
                f"the prompt begins with {mark[1]}, so it is in the chat template already; "
                'set data.template = "{prompt}", or it would be applied twice'
            )
        if self.supervised:
            return renderer.example(conversation.messages, conversation.tools)
        tools = None if self.for_agent else conversation.tools  # an agent's are the methods of its class
        return [Piece(renderer.prompt(conversation.messages, tools))]

    def _as_plain_text(self, conversation: Conversation) -> list[Piece]:
        """Renders a conversation without a chat template. Refuses tools, and chats of several turns."""
        messages: Messages = [*conversation.messages]
        if conversation.tools:
            raise needs_chat_template("the row has tools")
        if self.supervised and conversation.chat and any(map(is_reply, conversation.chat)):
            raise BadRow(
                "the row is a whole chat, but the model has no chat template; use two columns of text"
            )
        reply = messages.pop() if self.supervised else None
        if reply and reply.keys() - {"role", "content"}:
            raise needs_chat_template("the answer has calls or thinking")
        turns = [message for message in messages if message["role"] != "system"]
        if len(turns) > 1 or len(conversation.chat or ()) > 1:
            raise needs_chat_template(f"the prompt is a chat of {len(messages)} messages")
        prompt = "\n\n".join(message["content"] for message in messages)
        if not reply:
            return [Piece(prompt)]
        return [Piece(prompt), Piece(self._continuation(prompt, reply["content"]), True)]

    def _continuation(self, prompt: str, answer: str) -> str:
        """Returns the text to train on after a plain-text prompt: the answer and the end-of-text token.

        The answer keeps its leading space or indentation. A <think> tag that the prompt already ends with is
        not repeated.
        """
        if prompt.rstrip().endswith(THINK) and answer.lstrip().startswith(THINK):
            answer = answer.lstrip().removeprefix(THINK)
        end = self.tokenizer.end_of_text
        return answer.rstrip().removesuffix(end) + end
