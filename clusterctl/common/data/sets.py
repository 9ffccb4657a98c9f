"""Loads a job's training rows and held-out sets, for `clusterctl try` and for every trainer."""

import contextlib
import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from clusterctl.common.chat.renderer import Piece
from clusterctl.common.config.data import Data
from clusterctl.common.config.sources import SHIPPED
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.data import overlap, templates
from clusterctl.common.data.conversations import Conversation, conversation_of, unread_columns
from clusterctl.common.data.prompts import Prompt, PromptBuilder
from clusterctl.common.data.rows import Row
from clusterctl.common.data.tables import read_table
from clusterctl.common.runfolder.records import progress, warn
from clusterctl.errors import BadInput, BadRow

DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),(\d{1,2}|\d{4,})")
BATCH = 1024  # rows that are encoded together
# A batch ends early at this many characters, because the runner sees no progress while a batch is encoded.
BATCH_CHARACTERS = 1 << 20
PROGRESS_SECONDS = 0.2


@dataclass
class DataSets:
    """A job's tokenized training rows and held-out (evaluation) sets."""

    sources: list[list[Prompt]] = field(default_factory=list)  # the training rows of each source
    held_out: dict[str, list[Prompt]] = field(default_factory=dict)
    overlap: int = 0  # training rows that were left out, since they are held out

    @property
    def train(self) -> list[Prompt]:
        return [prompt for source in self.sources for prompt in source]

    @property
    def eval(self) -> list[Prompt]:
        return [prompt for prompts in self.held_out.values() for prompt in prompts]


class PlacedPrompt(NamedTuple):
    """A tokenized row with its place in its file, for messages."""

    place: str  # in its file, such as "line 7"
    prompt: Prompt


def needs_answer(job: TrainJob) -> bool:
    """Returns whether every row needs an answer: to train on, or for a reward rule to compare with."""
    return job.data.has_examples or bool(job.reward and job.reward.rule)


def fits(prompt: Prompt, data: Data) -> bool:
    """Returns whether a training row is within the job's token limits. Rows are never truncated."""
    whole_fits = len(prompt.tokens) <= (data.max_example_tokens or len(prompt.tokens))
    return whole_fits and prompt.prompt_length <= (data.max_prompt_tokens or prompt.prompt_length)


@contextlib.contextmanager
def placed(name: str, place: str) -> Iterator[None]:
    """Converts a BadRow into a BadInput whose message names the file and the row's place in the file."""
    try:
        yield
    except BadRow as problem:
        raise BadInput(f"{name}, {place}: {problem}") from None


def load_sets(job: TrainJob, builder: PromptBuilder, most: int | None = None) -> DataSets:
    """Reads, checks and tokenizes a job's training data and held-out sets.

    Every row is checked. With `most`, only that many rows of each training source are tokenized and returned.

    An SFT example whose prompt fits but whose reply is too long is kept, so that the order of the rows does
    not depend on the replies. The trainer skips such examples by calling `fits`.
    """
    for text in builder.warnings():
        warn(text)
    data = job.data
    sets = DataSets()

    held_out: list[Conversation] = []
    for name, source in data.eval_sets.items():
        rows = [*_conversations(job, source, data.eval_split)]
        held_out += [conversation for _, conversation in rows]
        encoded = _encoded(builder, source, iter(rows[: data.max_eval_prompts]))
        sets.held_out[name] = _all_held_out(job, builder, source, encoded)

    left_out = overlap.Overlap(held_out if data.overlap == "drop" else [], whole_rows=builder.for_agent)
    loaded = []
    for source in data.sources:
        read = _conversations(job, source, data.train_split)
        kept = (row for row in read if not left_out.holds(row[1]))
        loaded.append(_encoded(builder, source, kept, most))
    left_out.report(job.rows_per_step)
    sets.overlap = left_out.count
    for source, encoded in zip(data.sources, loaded, strict=True):
        sets.sources.append(_fitting(job, source, encoded, is_whole=len(encoded) != most))

    rows_left = left_out.seen - left_out.count
    if job.is_builtin and data.has_examples and not job.train.batch and rows_left < job.batch:
        warn(
            f"train.batch is {job.batch} and there are {rows_left} examples, so a step repeats them, and "
            "several epochs may make one step; set a smaller train.batch"
        )
    return sets


def _rows(data: Data, source: str, name: str, split: str) -> Iterator[Row]:
    """Yields a data source's rows, and regularly reports progress so that the run is not seen as stalled."""
    due = 0.0
    for row in read_table(data, source, name, split):
        if time.monotonic() >= due:
            progress()
            due = time.monotonic() + PROGRESS_SECONDS
        yield row


def _conversations(job: TrainJob, source: str, split: str) -> Iterator[tuple[str, Conversation]]:
    """Yields each row of a data source as its place and its conversation.

    After the last row, warns of likely mistakes in the data, and refuses a source with no rows.
    """
    data = job.data
    name = source.removeprefix(SHIPPED)
    filled: set[str] = set()  # a row that lacks a column of the others gets an empty cell
    if templates.fields(data):
        for place, row in _rows(data, source, name, split):
            with placed(name, place):
                filled |= templates.filled_columns(data, row)

    needed = needs_answer(job)
    layouts: set[tuple[str, ...]] = set()  # the columns that rows have
    decimal_commas = []
    for place, row in _rows(data, source, name, split):
        with placed(name, place):
            conversation = conversation_of(row, data, needed, filled)
        if conversation:
            layouts.add(tuple(row))
            if needed and not data.has_examples and DECIMAL_COMMA.fullmatch(conversation.answer or ""):
                decimal_commas.append(conversation.answer)
            yield place, conversation

    if not layouts:
        raise BadInput(f"{name} has no rows; add at least one prompt")
    if decimal_commas:
        warn(
            f"{name}: {len(decimal_commas)} answers such as {decimal_commas[0]!r} are read as lists of two "
            "numbers; if these are decimal commas, write decimal points"
        )
    unread = sorted({text for columns in layouts for text in unread_columns(data, columns)})
    for text in templates.warnings(data, filled, set().union(*layouts)) + unread:
        warn(f"{name}: {text}")


def _encoded(
    builder: PromptBuilder, source: str, rows: Iterator[tuple[str, Conversation]], most: int | None = None
) -> list[PlacedPrompt]:
    """Renders every row to check it, and tokenizes the first `most` rows (by default all) in batches."""
    name = source.removeprefix(SHIPPED)
    places: list[str] = []
    prompts: list[Prompt] = []
    batch: list[tuple[Conversation, list[Piece]]] = []
    characters = 0
    for place, conversation in rows:
        with placed(name, place):
            pieces = builder.render(conversation)
        if len(places) != most:
            places.append(place)
            batch.append((conversation, pieces))
            characters += sum(len(piece.text) for piece in pieces)
        if len(batch) == BATCH or characters >= BATCH_CHARACTERS:
            prompts += builder.encode(batch)
            batch = []
            characters = 0
            progress()
    prompts += builder.encode(batch)
    return [*map(PlacedPrompt, places, prompts)]


def _fitting(job: TrainJob, source: str, encoded: list[PlacedPrompt], is_whole: bool) -> list[Prompt]:
    """Returns the training rows whose prompts fit the token limits, and reports the rows that are too long.

    Raises BadInput if `data.overlong` is "error", or if no row of the source fits. `is_whole` says that
    `encoded` holds all of the source's rows.
    """
    data = job.data
    too_long = [one for one in encoded if not fits(one.prompt, data)]
    if too_long:
        place, longest = max(too_long, key=lambda one: len(one.prompt.tokens))
        key = "max_prompt_tokens"
        limit = data.max_prompt_tokens
        if data.max_example_tokens and len(longest.tokens) > data.max_example_tokens:
            key = "max_tokens"
            limit = data.max_example_tokens
        fix = _way_to_fit(job, key)
        report = (
            f"{source.removeprefix(SHIPPED)}: {len(too_long)} of {len(encoded)} "
            f"{'examples' if data.has_examples else 'prompts'} are longer than data.{key} = {limit} "
            f"(the longest, {place}, has {len(longest.tokens)} tokens)"
        )
        if data.overlong == "error" or (is_whole and len(too_long) == len(encoded)):
            raise BadInput(f"{report}; {fix}, or remove them")
        warn(f"{report} and are left out; {fix} to keep them")

    limits = [data.max_prompt_tokens]
    if data.max_example_tokens:
        limits.append(data.max_example_tokens - 1)
    longest_prompt = min(filter(None, limits), default=math.inf)
    return [prompt for _, prompt in encoded if prompt.prompt_length <= longest_prompt]


def _way_to_fit(job: TrainJob, key: str) -> str:
    """Returns advice for the user on rows that are longer than the limit `data.<key>`."""
    if not job.is_builtin or not job.data.leaves_out(key):
        return "raise the limit"
    if job.kind.samples:
        rollout = job.sampling.rollout
        if job.agent and not job.agent.leaves_out("max_tokens"):
            return f"agent.max_tokens is {job.agent.max_tokens}, so raise it"
        if not job.agent and not rollout.leaves_out("max_new_tokens"):
            response = rollout.max_new_tokens
            return f"the model has no more room beside rollout.max_new_tokens = {response}, so lower that"
    return "the model's context allows no higher limit, so shorten them"


def _all_held_out(
    job: TrainJob, builder: PromptBuilder, source: str, encoded: list[PlacedPrompt]
) -> list[Prompt]:
    """Returns all prompts of a held-out set, or raises BadInput if any prompt is too long.

    Long prompts are not dropped, because a score on only the short prompts would measure something else.
    """
    context = builder.tokenizer.context
    if not job.is_builtin and job.data.has_examples:
        limit = job.data.max_example_tokens
        cause = f"data.max_tokens is {limit}; raise it"
    elif not job.is_builtin:
        limit = job.data.max_prompt_tokens
        cause = f"data.max_prompt_tokens is {limit}; raise it"
    elif job.agent:
        limit = job.length - 1
        cause = f"agent.max_tokens is {job.length}; raise it"
    else:
        limit = context
        if context and not builder.supervised:
            limit = context - 1  # leaves room for one sampled token
        cause = f"the model reads {context}; use a model that reads more"
    for place, prompt in encoded:
        if limit and len(prompt.tokens) > limit:
            raise BadInput(
                f"{source.removeprefix(SHIPPED)}, {place}: this held-out row has {len(prompt.tokens)} "
                f"tokens, but {cause}, or remove the row"
            )
    return [one.prompt for one in encoded]
