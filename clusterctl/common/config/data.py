"""A job's [model] and [data]."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, model_validator

from clusterctl.common.config.base import InvalidKey, Name, Section, Text, either, matching
from clusterctl.common.config.keys import Formerly, KeptOnResume, NamesInput
from clusterctl.common.config.tasks import RowKind

# These are arguments of transformers' apply_chat_template, or are set by it.
_CHAT_ARGUMENTS = {
    "messages",
    "conversation",
    "tokenize",
    "add_generation_prompt",
    "chat_template",
    "documents",
}
_TEMPLATE_FIELD = re.compile(r"\{[^\W\d][\w. -]*\}")  # such as {prompt}

Revision = Annotated[
    str,
    matching(r"(?!.*\.\.)\w[\w.+/-]{0,199}", 'is no branch, tag or commit; write it like "main" or "v1.0"'),
]


class Model(Section):
    """The model that a job starts from."""

    path: Annotated[Text, NamesInput("model")]
    revision: Revision | None = None  # of a hub's model; the submit fixes it to a commit
    quantization: Literal["nf4"] | None = None  # of the frozen linear layers, under LoRA


class Data(Section):
    """Where a job's rows are, and how a row becomes a prompt."""

    # These three are not keys. They tell the readers of rows what the job's task expects.
    rows: ClassVar[RowKind] = RowKind.PROMPTS
    drops_last_reply: ClassVar[bool] = False  # a chat may end with a reply, which is then not in the prompt
    trains_several_replies: ClassVar[bool] = False  # one example may have several replies to learn

    train: Annotated[
        Text | Annotated[list[Text], Field(min_length=1)],
        either("text, or a list of texts"),
        NamesInput("data"),
    ]
    eval: Annotated[
        Text | Annotated[dict[Name, Text], Field(min_length=1)] | None,
        either('text, or a table of named sets such as { gsm8k = "test.jsonl" }'),
        NamesInput("data"),
    ] = None
    subset: Text | None = None  # this and the splits are for hub data sets
    train_split: Text = "train"
    eval_split: Text = "test"
    prompt: Text = "prompt"
    answer: Text = "answer"
    template: Text | None = None
    system: Text | None = None
    chat_options: dict[str, JsonValue] = Field(default_factory=dict)
    max_prompt_tokens: Annotated[PositiveInt | None, KeptOnResume()] = None  # None: what fits the model
    overlong: Literal["skip", "error"] = "skip"
    max_eval_prompts: PositiveInt | None = None
    # What happens to training prompts that are also held out.
    overlap: Annotated[Literal["drop", "allow"], Formerly("allow"), KeptOnResume()] = "drop"

    @property
    def has_examples(self) -> bool:
        """Whether each row holds a reply to learn, and not only a prompt."""
        return self.rows is RowKind.EXAMPLES

    @property
    def max_example_tokens(self) -> int | None:
        """The limit on a prompt together with its reply, or None if there is no such limit."""
        return None

    @property
    def sources(self) -> list[str]:
        """The training sources."""
        return [self.train] if isinstance(self.train, str) else self.train

    @property
    def eval_sets(self) -> dict[str, str]:
        """The held-out sources by name. A single one is named `eval`."""
        if isinstance(self.eval, str):
            return {"eval": self.eval}
        return self.eval or {}

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        taken = _CHAT_ARGUMENTS & self.chat_options.keys()
        if taken:
            raise ValueError(f"data.chat_options.{min(taken)} is not an option of a template; remove it")

        if self.template not in (None, "chat") and not _TEMPLATE_FIELD.search(str(self.template)):
            raise InvalidKey(
                f'data.template is {self.template!r}, but must be "chat" or hold {{prompt}} or a column; '
                "put {prompt} where the prompt goes",
                key="data.template",
            )
        return self


class SftData(Data):
    """Where a job's rows are, and how a row becomes an example: a prompt with the reply to learn."""

    rows: ClassVar[RowKind] = RowKind.EXAMPLES

    # The limit on a whole example. None: the model's context.
    max_tokens: Annotated[Annotated[int, Field(ge=8)] | None, KeptOnResume()] = None

    @property
    def max_example_tokens(self) -> int | None:
        return self.max_tokens
