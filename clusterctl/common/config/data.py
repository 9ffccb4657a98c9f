"""A job's [model] and [data]."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, model_validator

from clusterctl.common.config.base import InvalidKey, Name, Section, Text, either, matching
from clusterctl.common.config.keys import Formerly, KeptOnResume, NamesInput
from clusterctl.common.config.tasks import RowKind

DATA_DESCRIPTION = (
    "Where the job's rows are, and how a row becomes a prompt. See docs/guides/bring-data-and-rewards.md."
)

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

    path: Annotated[Text, NamesInput("model")] = Field(
        description=(
            "The model: a folder, `node:/path`, `run:ID`, a Hugging Face id or `modelscope:ID`. See "
            "docs/guides/bring-data-and-rewards.md."
        )
    )
    revision: Revision | None = Field(
        default=None,
        description=(
            "A branch, tag or commit of a hub's model. The default is the cached one. `submit` fixes it to "
            "a commit. See docs/guides/repeat-a-run.md."
        ),
    )
    quantization: Literal["nf4"] | None = Field(
        default=None,
        description=(
            "Holds the frozen linear layers in 4 bits. Training with it needs LoRA, and a "
            "`train.zero_stage` below 3. See docs/reference/models.md#qlora."
        ),
    )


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
    ] = Field(
        description=(
            "The training rows: a `.jsonl`, `.json`, `.csv`, `.tsv` or `.parquet` file, a data set's "
            "folder, or a hub id. The rows of a list of those are shuffled together."
        )
    )
    eval: Annotated[
        Text | Annotated[dict[Name, Text], Field(min_length=1)] | None,
        either('text, or a table of named sets such as { gsm8k = "test.jsonl" }'),
        NamesInput("data"),
    ] = Field(
        default=None,
        description=(
            "One source of held-out prompts, in the same forms as `train`, or a table of named sets. See "
            "docs/guides/evaluate.md."
        ),
    )
    subset: Text | None = Field(default=None, description='A data set\'s configuration, such as `"main"`.')
    train_split: Text = Field(default="train", description="The split of a data set to train on.")
    eval_split: Text = Field(default="test", description="The split of a data set to evaluate on.")
    prompt: Text = Field(
        default="prompt",
        description=(
            "The column with the prompt, which is text or a chat. A dot reaches into an object. See "
            "docs/reference/conversations.md."
        ),
    )
    answer: Text = Field(
        default="answer",
        description=(
            "The column that the reward gets as `answer`, or the reply that SFT learns. Of the rewards, "
            "only the rule `math` requires it."
        ),
    )
    template: Text | None = Field(
        default=None,
        description=(
            '`"chat"`, or text with `{prompt}` or other columns in braces. The default is `"chat"` if the '
            "model has a chat template."
        ),
    )
    system: Text | None = Field(
        default=None,
        description=(
            "A system message for rows that have none. Without a chat template, it goes before the text."
        ),
    )
    chat_options: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Variables for the model's chat template, such as `{ enable_thinking = false }`.",
    )
    max_prompt_tokens: Annotated[PositiveInt | None, KeptOnResume()] = Field(
        default=None,
        description=(
            "The longest training prompt, counted with its template. The default is the model's context "
            "less `rollout.max_new_tokens`, or 512 for OpenRLHF and verl. With an `[agent]` it is "
            "`agent.max_tokens` less 1. For SFT there is no default, and only `max_tokens` limits a row."
        ),
    )
    overlong: Literal["skip", "error"] = Field(
        default="skip",
        description=(
            'What happens to a row that is too long. `"skip"` leaves it out, with a warning that counts '
            'such rows, and `"error"` ends the job. No row is cut.'
        ),
    )
    max_eval_prompts: PositiveInt | None = Field(
        default=None,
        description=(
            "Evaluates on only this many prompts, from the start of each held-out set. The default is all."
        ),
    )
    overlap: Annotated[Literal["drop", "allow"], Formerly("allow"), KeptOnResume()] = Field(
        default="drop", description="Whether training rows whose prompt is also in `eval` are left out."
    )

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

    max_tokens: Annotated[Annotated[int, Field(ge=8)] | None, KeptOnResume()] = Field(
        default=None,
        description=(
            "The longest example, with its prompt. `overlong` says what happens to a longer one, but a "
            "held-out one is scored whole. The default is the model's context, or 2,048 for OpenRLHF."
        ),
    )

    @property
    def max_example_tokens(self) -> int | None:
        return self.max_tokens
