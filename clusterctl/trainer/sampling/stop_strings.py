"""Finds the stop strings of `rollout.stop` in a response's tokens.

All sampling back ends and the reward decode the tokens here, so they all see the same text.
"""

import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any

import transformers

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.trainer.model import loading


class StopStrings:
    """Detects when a response has produced one of the job's stop strings, and cuts its text there."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.strings = strings
        self.hidden = {  # special tokens are no part of the text, unless a stop string holds them
            index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special and not any(token.content in string for string in strings)
        }
        # This many tokens can hold any stop string, since a token is at least one byte.
        self.window = max(len(string.encode()) for string in strings) + 4
        self.outlines = [_outline(string) for string in strings]
        self._may_complete = functools.cache(self._holds_a_last_character)
        self._outline_of = functools.cache(lambda token: _outline(self._decode([token])))

    def completed_by_last(self, tokens: Sequence[int]) -> bool:
        """Returns True if the last of a response's tokens completes a stop string.

        Call it after each new token, and leave the prompt out of `tokens`. Decoding tokens to text costs more
        than all other CPU work for a token, so two cached tests rule out most tokens first.
        """
        if not self._may_complete(tokens[-1]):
            return False

        recent = self._recent(tokens)
        outline = "".join(map(self._outline_of, recent))
        if not any(map(outline.__contains__, self.outlines)):
            return False

        return bool(self._ends(self._decode(recent)) and self._ends(self._decode(tokens)))

    def text(self, tokens: Sequence[int]) -> str:
        """Decodes a response, and cuts the text after its first stop string.

        The cut is needed because the last token may hold more characters than the stop string.
        """
        text = self._decode(tokens)
        return text[: min(self._ends(text), default=None)]

    def _recent(self, tokens: Sequence[int]) -> Sequence[int]:
        """Returns enough of a response's last tokens to hold any stop string, without the hidden ones."""
        recent = tokens[-self.window :]
        if self.hidden.isdisjoint(recent):
            return recent

        newest_first = (token for token in reversed(tokens) if token not in self.hidden)
        return list(islice(newest_first, self.window))[::-1]

    def _holds_a_last_character(self, token: int) -> bool:
        """Returns True if this token's text might contain the last character of a stop string.

        A token that is decoded alone may lose its leading space, or be only some bytes of a character. Both
        cases count as a possible match.
        """
        piece = self._decode([token])
        last_characters = ["\N{REPLACEMENT CHARACTER}", *(string[-1] for string in self.strings)]
        return any(last == " " or last in piece for last in last_characters)

    def _decode(self, tokens: Sequence[int]) -> str:
        """Decodes tokens to text, without the special tokens that no stop string contains."""
        return self.tokenizer.decode([token for token in tokens if token not in self.hidden])

    def _ends(self, text: str) -> list[int]:
        """Returns, for each stop string found in the text, the index just after its first occurrence."""
        return [text.index(string) + len(string) for string in self.strings if string in text]


def _outline(text: str) -> str:
    """Returns the text without spaces, "#" and non-ASCII characters, for a cheap first match of stop strings.

    The remaining characters are the same whether a token is decoded alone or among others. The rest are not:
    decoders add and drop spaces and WordPiece's "##", and a non-ASCII character may span tokens.
    """
    return "".join(character for character in text if character.isascii() and character not in " #")


def stop_strings_of(job: SamplingJob) -> StopStrings | None:
    """Returns the detector for the job's `rollout.stop` strings, or None if the job has none."""
    if not job.rollout.stop:
        return None
    tokenizer = transformers.AutoTokenizer.from_pretrained(loading.folder_of(job.model.path))
    return StopStrings(tokenizer, job.rollout.stop)
