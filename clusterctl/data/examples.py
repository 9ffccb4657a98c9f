"""Turns a row into an example for SFT: its tokens, and which of them are the assistant's."""

from dataclasses import dataclass, field
from typing import Any

from clusterctl.config.tasks import ChatData
from clusterctl.data import cells, templates
from clusterctl.data.cells import BadRow, Messages
from clusterctl.data.prompts import Prompt, whole_chat


@dataclass
class Example:
    tokens: list[int]
    places: list[int] = field(default_factory=list)  # the indices of the tokens that count in the loss


class ExampleBuilder:
    """Each reply follows exactly the text that would prompt for it, whatever a template does to history."""

    def __init__(self, data: ChatData, tokenizer: Any, stop_tokens: list[int]) -> None:
        self.data, self.tokenizer, self.stop_tokens = data, tokenizer, stop_tokens
        self.special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def build(self, prompt: Prompt) -> Example:
        chat = whole_chat(prompt.row, self.data)
        texts = self._turns(chat, prompt.row) if chat else [prompt.rendered, self._answer(prompt)]
        example = Example(list(prompt.tokens))
        for index in range(1, len(texts)):
            tokens = self._encode_after(texts[index - 1], texts[index])
            if index == len(texts) - 1 and not (tokens and tokens[-1] in self.stop_tokens):
                tokens.append(self.tokenizer.eos_token_id)  # or the model would never learn to stop
            if index % 2:
                example.places += range(len(example.tokens), len(example.tokens) + len(tokens))
            example.tokens += tokens
        return example

    def _answer(self, prompt: Prompt) -> str:
        """An answer that continues plain text keeps its leading space or indentation."""
        if self.tokenizer.chat_template and self.data.template in (None, "chat"):
            return prompt.answer or ""
        return cells.as_text(cells.find(prompt.row, self.data.answer), "the answer").rstrip()

    def _turns(self, chat: Messages, row: dict[str, Any]) -> list[str]:
        """Returns the first prompt, and then by turns a reply and the text up to the next reply."""
        if not self.tokenizer.chat_template:
            raise BadRow("it is a whole chat, but the model has no chat template; use two columns of text")
        tools = cells.as_tools(cells.find(row, "tools"))
        texts: list[str] = []
        end, ends = "", 0  # the special token that ended the last reply, and its count up to there
        for index in (index for index, message in enumerate(chat) if message["role"] == "assistant"):
            asking = templates.chat_text(self.data, chat[:index], tools, self.tokenizer)
            answered = templates.chat_text(self.data, chat[: index + 1], tools, self.tokenizer, asks=False)
            texts.append(asking.split(end, ends)[-1] if end else asking)
            reply, end = self._up_to_its_end(answered.removeprefix(asking), chat[index]["content"].strip())
            if not answered.startswith(asking) or not end:
                raise BadRow(
                    f"the model's chat template does not write message {index + 1} after the text that "
                    "prompts for it and close it with a special token, so its tokens cannot be told apart; "
                    "put the prompt and the answer in two columns"
                )
            texts.append(reply)
            ends = (asking + reply).count(end)
        return texts

    def _up_to_its_end(self, turn: str, content: str) -> tuple[str, str]:
        """A turn ends with the first stop token after its content, or else with its last special token."""
        start = turn.find(content) + len(content) if content in turn else 0
        stops = self.tokenizer.convert_ids_to_tokens(self.stop_tokens)
        firsts = [(at, token) for token in stops if token and (at := turn.find(token, start)) >= 0]
        lasts = [(at, token) for token in self.special if (at := turn.rfind(token, start)) >= 0]
        at, end = min(firsts, default=max(lasts, default=(0, "")))
        return turn[: at + len(end)], end

    def _encode_after(self, before: str, text: str) -> list[int]:
        """Alone, a text may gain a leading space. Joined, its first token may merge with the one before."""
        first, joined = (self._encode(part) for part in (before, before + text))
        return joined[len(first) :] if joined[: len(first)] == first else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
