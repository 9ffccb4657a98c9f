"""Turns text into token ids and back."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers

SPLIT = "\U000f0f0f"  # a private character; the text on its two sides is encoded apart
ANCHOR = 48  # the most characters of earlier text after which a piece is encoded


class Vocabulary:
    def __init__(self, backend: tokenizers.Tokenizer, exact: bool = True) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.exact = exact  # else it knows only the control tokens, and its counts of tokens mean nothing
        self._learn(backend.get_added_tokens_decoder())

    def _learn(self, added: dict[int, Any]) -> None:
        self.special = {token.content for token in added.values() if token.special}
        self.controls = {  # such as <|im_end|> or <think>, and not a run of spaces or a new word
            token.content: number
            for number, token in added.items()
            if token.content.strip() and (token.special or token.content[0] in "<[")
        }
        self.any_control = any_of(self.controls)
        self.any_special = any_of(self.special)
        self._encode_anchor = functools.lru_cache(1024)(self.encode)
        self._strips_spaces = any(token.lstrip or token.rstrip for token in added.values())

    @functools.cached_property
    def _needs_anchors(self) -> bool:
        """Whether a text's tokens depend on what precedes it, even where none spans the two."""
        return self._strips_spaces or self.encode("\na") != self.encode("\n") + self.encode("a")

    def encode_all(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        if len(texts) == 1:  # a batch wakes a pool of threads
            return [self.backend.encode(texts[0], add_special_tokens=add_special_tokens).ids]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_after(self, pairs: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Encode the second text of each pair as it continues the first, with no token across the two.

        Alone, a text may gain a leading space. Joined, its first token may merge with the one before.
        """
        parts = []  # (the index of its pair, the end of the text before it, its text)
        for index, (before, text) in enumerate(pairs):
            for part in text.split(SPLIT):
                parts.append((index, _anchor(before) if self._needs_anchors else "", part))
                before = part
        encoded: list[list[int]] = [[] for _ in pairs]
        joined = self.encode_all([anchor + part for _, anchor, part in parts])
        for (index, anchor, part), tokens in zip(parts, joined, strict=True):
            own = self._without_anchor(anchor, tokens)
            encoded[index] += self._encode_apart(part) if own is None else own
        return encoded

    def _without_anchor(self, anchor: str, tokens: list[int]) -> list[int] | None:
        """Return None if a token spans the anchor's end."""
        first = self._encode_anchor(anchor)
        return tokens[len(first) :] if tokens[: len(first)] == first else None

    def _encode_apart(self, text: str) -> list[int]:
        """After a line break, SentencePiece adds no space."""
        own = self._without_anchor("\n", self.encode("\n" + text))
        return self.encode(text) if own is None else own


class PythonVocabulary(Vocabulary):
    """That of a tokenizer which transformers implements in Python, with no tokenizer.json."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.exact = True
        self._learn(tokenizer.added_tokens_decoder)

    def encode_all(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        return [self.tokenizer.encode(t, add_special_tokens=add_special_tokens, verbose=False) for t in texts]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of the texts, which prefers the longer. Single characters are left out."""
    ordered = sorted((text for text in texts if len(text) > 1), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


def as_characters(text: str, controls: re.Pattern[str]) -> str:
    """Split each of the control tokens that the text spells, so that it is encoded as its characters."""
    while controls.search(text):  # one token may lie within another
        text = controls.sub(lambda token: token[0][0] + SPLIT + token[0][1:], text)
    return text


def _anchor(before: str) -> str:
    """Return the end of a text, from its last control token if it has one: such ends repeat."""
    end = before[-ANCHOR:].rpartition(SPLIT)[2]
    return end[max(end.rfind("<"), end.rfind("["), 0) :]
