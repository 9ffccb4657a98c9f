"""Finds the strings of `rollout.stop` in a response. Every back end and the reward read the same text."""

import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any

import transformers

from clusterctl.config.ppo import PpoJob
from clusterctl.trainer.model import loading


class StopStrings:
    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.strings = strings
        self.hidden = {  # special tokens are no part of the text, unless a stop string holds them
            index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special and not any(token.content in string for string in strings)
        }
        self.window = max(len(string.encode()) for string in strings) + 4  # a token is at least a byte
        self.outlines = [_outline(string) for string in strings]
        self._may_complete = functools.cache(self._holds_a_last_character)
        self._outline_of = functools.cache(lambda token: _outline(self._decode([token])))

    def completed_by_last(self, tokens: Sequence[int]) -> bool:
        """Whether a response's last token completes a stop string. Ask after each token, with no prompt.

        Decoding takes longer than all else that the host does for a token, so two cached tests come first.
        """
        if not self._may_complete(tokens[-1]):
            return False
        recent = self._recent(tokens)
        outline = "".join(map(self._outline_of, recent))
        if not any(map(outline.__contains__, self.outlines)):
            return False
        return bool(self._ends(self._decode(recent)) and self._ends(self._decode(tokens)))

    def text(self, tokens: Sequence[int]) -> str:
        """Returns the text up to the end of its first stop string, since the last token may hold more."""
        text = self._decode(tokens)
        return text[: min(self._ends(text), default=None)]

    def _recent(self, tokens: Sequence[int]) -> Sequence[int]:
        """Returns the last tokens that are part of the text, enough to hold any of the strings."""
        if self.hidden.isdisjoint(recent := tokens[-self.window :]):
            return recent
        return [*islice((token for token in reversed(tokens) if token not in self.hidden), self.window)][::-1]

    def _holds_a_last_character(self, token: int) -> bool:
        """Alone, a token may lose its leading space, or be only some bytes of a character."""
        piece = self._decode([token])
        lasts = ["\N{REPLACEMENT CHARACTER}", *(string[-1] for string in self.strings)]
        return any(last == " " or last in piece for last in lasts)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.hidden])

    def _ends(self, text: str) -> list[int]:
        return [text.index(string) + len(string) for string in self.strings if string in text]


def _outline(text: str) -> str:
    """Keeps the characters that a token gives alike alone and among others.

    Decoders add and drop spaces and WordPiece's "##", and a character beyond ASCII may span tokens.
    """
    return "".join(character for character in text if character.isascii() and character not in " #")


def stop_strings_of(job: PpoJob) -> StopStrings | None:
    if not job.rollout.stop:
        return None
    tokenizer = transformers.AutoTokenizer.from_pretrained(loading.folder_of(job.model.path))
    return StopStrings(tokenizer, job.rollout.stop)
