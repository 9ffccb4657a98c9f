"""A job's [model] and [data]."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PositiveInt,
    model_validator,
)

from clusterctl.common.config.base import Name, Section, Text, either, matching

# These are arguments of transformers' apply_chat_template, or are set by it.
_CHAT_ARGUMENTS = {
    "messages",
    "conversation",
    "tokenize",
    "add_generation_prompt",
    "chat_template",
    "documents",
}

Revision = Annotated[
    str,
    matching(r"(?!.*\.\.)\w[\w.+/-]{0,199}", 'is no branch, tag or commit; write it like "main" or "v1.0"'),
]


class Model(Section):
    path: Text
    revision: Revision | None = None  # of a hub's model; the submit fixes it to a commit
    quantization: Literal["nf4"] | None = None  # of the frozen linear layers, under LoRA


class Data(Section):
    train: Annotated[Text | Annotated[list[Text], Field(min_length=1)], either("text, or a list of texts")]
    eval: Annotated[
        Text | Annotated[dict[Name, Text], Field(min_length=1)] | None,
        either('text, or a table of named sets such as { gsm8k = "test.jsonl" }'),
    ] = None
    subset: Text | None = None  # this and the splits are for hub data sets
    train_split: Text = "train"
    eval_split: Text = "test"
    prompt: Text = "prompt"
    answer: Text = "answer"
    template: Text | None = None
    system: Text | None = None
    chat_options: dict[str, JsonValue] = Field(default_factory=dict)
    max_prompt_tokens: PositiveInt | None = None  # None: what fits the model
    overlong: Literal["skip", "error"] = "skip"
    max_eval_prompts: PositiveInt | None = None
    overlap: Literal["drop", "allow"] = "drop"  # of training prompts that are also held out

    @property
    def sources(self) -> list[str]:
        """The training sources."""
        return [self.train] if isinstance(self.train, str) else self.train

    @property
    def eval_sets(self) -> dict[str, str]:
        """The held-out sources by name. A single one is named `eval`."""
        return {"eval": self.eval} if isinstance(self.eval, str) else self.eval or {}

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        taken = _CHAT_ARGUMENTS & self.chat_options.keys()
        if taken:
            raise ValueError(f"data.chat_options.{min(taken)} is not an option of a template; remove it")
        if self.template not in (None, "chat") and not re.search(r"\{[^\W\d][\w. -]*\}", str(self.template)):
            raise ValueError(
                f'data.template is {self.template!r}, but must be "chat" or hold {{prompt}} or a column; '
                "put {prompt} where the prompt goes"
            )
        return self
