"""Turns text into token ids and back."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers

SPLIT = "\U000f0f0f"  # a private-use character; the texts on its two sides are encoded separately
# An anchor is the end of the preceding text, which is encoded together with a piece and then removed, so that
# the piece gets the tokens that it has in context. This is an anchor's greatest length in characters.
ANCHOR = 48


class Vocabulary:
    """Converts between text and token ids with the `tokenizers` library, and lists the control tokens."""

    def __init__(self, backend: tokenizers.Tokenizer, exact: bool = True) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.exact = exact  # if False, only the control tokens are real, and token counts mean nothing
        self._index_added_tokens(backend.get_added_tokens_decoder())

    def _index_added_tokens(self, added: dict[int, Any]) -> None:
        """Records which of the tokenizer's added tokens are special tokens, and which are control tokens."""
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
        """True if this tokenizer encodes a text differently depending on the text that precedes it.

        A tokenizer that adds a space at the start does so. A piece of a conversation is then encoded behind
        its anchor, the end of the text before it. Tokens that span the two texts do not count.
        """
        return self._strips_spaces or self.encode("\na") != self.encode("\n") + self.encode("a")

    def encode_all(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """Returns the token ids of each text."""
        if len(texts) == 1:  # a batch wakes a pool of threads
            return [self.backend.encode(texts[0], add_special_tokens=add_special_tokens).ids]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_after(self, pairs: Sequence[tuple[str, str]]) -> list[list[int]]:
        """For each pair (before, text), returns the token ids that `text` has when it follows `before`.

        No token spans the two. Encoded alone, `text` might gain a leading space. Encoded joined to `before`,
        its first token might merge with the preceding one.
        """
        parts = []  # (the index of its pair, the end of the text before it, its text)
        for index, (before, text) in enumerate(pairs):
            for part in text.split(SPLIT):
                anchor = _anchor(before) if self._needs_anchors else ""
                parts.append((index, anchor, part))
                before = part

        encoded: list[list[int]] = [[] for _ in pairs]
        joined = self.encode_all([anchor + part for _, anchor, part in parts])
        for (index, anchor, part), tokens in zip(parts, joined, strict=True):
            own = self._without_anchor(anchor, tokens)
            encoded[index] += self._encode_apart(part) if own is None else own
        return encoded

    def _without_anchor(self, anchor: str, tokens: list[int]) -> list[int] | None:
        """Removes the tokens of the text `anchor` from the start of `tokens`, and returns the rest.

        Returns None if `tokens` does not start with them, because a token spans the anchor's end.
        """
        anchor_tokens = self._encode_anchor(anchor)
        if tokens[: len(anchor_tokens)] != anchor_tokens:
            return None
        return tokens[len(anchor_tokens) :]

    def _encode_apart(self, text: str) -> list[int]:
        """Encodes a text by itself, but without the leading space that SentencePiece would add.

        It encodes the text after a line break, where SentencePiece adds no space, and then removes the break.
        """
        own = self._without_anchor("\n", self.encode("\n" + text))
        return self.encode(text) if own is None else own


class PythonVocabulary(Vocabulary):
    """A `Vocabulary` for a tokenizer that transformers implements in Python, which has no tokenizer.json."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.exact = True
        self._index_added_tokens(tokenizer.added_tokens_decoder)

    def encode_all(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        return [self.tokenizer.encode(t, add_special_tokens=add_special_tokens, verbose=False) for t in texts]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a regex that matches any of the texts, the longest first. Single characters are left out."""
    ordered = sorted((text for text in texts if len(text) > 1), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


def as_characters(text: str, controls: re.Pattern[str]) -> str:
    """Escapes the control tokens in a text, so that each is encoded as ordinary characters.

    It inserts the `SPLIT` character after the first character of every match of `controls`.
    """
    while controls.search(text):  # one token may lie within another
        text = controls.sub(lambda token: token[0][0] + SPLIT + token[0][1:], text)
    return text


def _anchor(before: str) -> str:
    """Returns a short end of the text `before`, to serve as context when the text after it is encoded.

    The end starts at the last control token if there is one, because such ends repeat and their ids are
    cached.
    """
    end = before[-ANCHOR:].rpartition(SPLIT)[2]
    start = max(end.rfind("<"), end.rfind("["), 0)
    return end[start:]
