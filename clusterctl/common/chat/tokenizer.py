"""Holds what a model's tokenizer files define: the vocabulary, the chat template and the stop tokens."""

from dataclasses import dataclass

from clusterctl.common.chat.vocabulary import Vocabulary


@dataclass(frozen=True)
class Tokenizer:
    """A model's vocabulary, chat template, special tokens and context length, without transformers."""

    vocabulary: Vocabulary
    chat_template: str | dict[str, str] | None  # one text, or texts by name
    named_tokens: dict[str, str]  # `bos_token`, `eos_token` and the like
    stop_tokens: list[int]  # as the model's config and generation config list them
    context: int | None = None  # how many tokens the model reads

    @property
    def end_of_text(self) -> str:
        """The end-of-sequence token as a string, which ends a text that uses no chat template."""
        return self.named_tokens.get("eos_token") or self.vocabulary.decode(self.stop_tokens[:1])
