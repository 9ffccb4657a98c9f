"""Turns rows into prompts: picks the columns, applies the template and tokenizes the text."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from clusterctl.config.external import SftData
from clusterctl.config.ppo import Data
from clusterctl.config.sources import SHIPPED
from clusterctl.config.tasks import ChatData
from clusterctl.data import cells, templates
from clusterctl.data.cells import ABSENT, BadRow, Messages
from clusterctl.data.tables import read_table
from clusterctl.errors import BadInput
from clusterctl.runfolder.records import warn

DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),(\d{1,2}|\d{4,})")


@dataclass(frozen=True)
class Prompt:
    text: str  # as in the data, without the template: what a reward is given
    tokens: list[int]  # with the template: what the model is given
    answer: str | None
    rendered: str = field(default="", compare=False)  # the text of `tokens`
    messages: Messages | None = field(default=None, compare=False)  # if the data has a chat
    row: dict[str, Any] = field(default_factory=dict, compare=False)
    filled: str = field(default="", compare=False)  # with the text template, and without the chat template


def load_training_prompts(data: Data, tokenizer: Any, needs_answer: bool) -> list[Prompt]:
    """Return the prompts of all training sources, one source after the other."""
    return [p for source in data.sources for p in load_prompts(data, source, tokenizer, None, needs_answer)]


def load_prompts(
    data: Data,
    source: str,
    tokenizer: Any,
    split: str | None = None,
    needs_answer: bool = False,
    most: int | None = None,
) -> list[Prompt]:
    """Return the prompts that fit, from the first `most` rows. `split` defaults to `data.train_split`."""
    name, limit, key = source.removeprefix(SHIPPED), data.max_prompt_tokens, "data.max_prompt_tokens ="
    if isinstance(data, ChatData) and data.max_tokens <= limit:  # the answer needs a token at least
        limit, key = data.max_tokens - 1, "data.max_tokens less one,"
    notes = templates.check_model(data, tokenizer)
    table = list(itertools.islice(read_table(data, source, name, split or data.train_split), most))
    columns: set[str] = set()  # a row that lacks a column of the others gets an empty cell
    for place, row in table:
        with placed(name, place):
            columns |= templates.filled_columns(data, row)
    prompts, overlong = [], []
    for place, row in table:
        with placed(name, place):
            prompt = _prompt(row, data, needs_answer, columns, tokenizer)
        if prompt and len(prompt.tokens) <= limit:
            prompts.append(prompt)
        elif prompt:
            overlong.append((len(prompt.tokens), place))

    if overlong:
        longest, place = max(overlong, key=lambda found: found[0])
        report = (
            f"{name}: {len(overlong)} of {len(overlong) + len(prompts)} prompts are longer than "
            f"{key} {limit} (the longest, {place}, has {longest} tokens)"
        )
        if data.overlong == "error" or not (prompts or len(table) == most):
            raise BadInput(f"{report}; raise the limit, or remove them")
        warn(f"{report} and are left out; raise the limit to keep them")
    elif not prompts:
        raise BadInput(f"{name} has no rows; add at least one prompt")
    if needs_answer and (odd := [p.answer for p in prompts if DECIMAL_COMMA.fullmatch(p.answer or "")]):
        notes.append(
            f"{len(odd)} answers such as {odd[0]!r} are read as lists of two numbers; "
            "if these are decimal commas, write decimal points"
        )
    for note in notes + templates.warnings(data, columns):
        warn(f"{name}: {note}")
    return prompts


@contextlib.contextmanager
def placed(name: str, place: str) -> Iterator[None]:
    try:
        yield
    except BadRow as problem:
        raise BadInput(f"{name}, {place}: {problem}") from None


def check_row(
    row: dict[str, Any], data: Data, needs_answer: bool
) -> tuple[str, Messages | None, str | None] | None:
    """Return a row's prompt text, its messages if it is a chat, and its answer; None for a blank row."""
    if all(map(cells.is_blank, row.values())):
        return None
    if chat := whole_chat(row, data):  # its prompt is what comes before the first reply
        first = [message["role"] for message in chat].index("assistant")
        if not first or data.template not in (None, "chat"):
            fix = "remove data.template" if first else "begin it with a message of the user's"
            raise BadRow(
                f"the row is a whole chat, whose replies the model's chat template must prompt for; {fix}"
            )
        return (
            "\n\n".join(message["content"] for message in chat[:first]),
            chat[:first],
            chat[first]["content"],
        )
    text, messages = _text(row, data)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the prompt holds {text[error.start]!r}, half of a character; remove it") from None
    if "<image>" in text and not cells.is_blank(cells.find(row, "images")):
        raise BadRow("the prompt refers to its column 'images', and only text is read; remove such rows")
    return text, messages, _answer(row, data, needs_answer)


def whole_chat(row: dict[str, Any], data: Data) -> Messages | None:
    """Return the row's chat, if the job trains on whole chats and this one ends with a reply."""
    chat = cells.as_chat(cells.find(row, data.prompt), True) if isinstance(data, ChatData) else None
    return chat if chat and chat[-1]["role"] == "assistant" else None


def _prompt(
    row: dict[str, Any], data: Data, needs_answer: bool, columns: Collection[str], tokenizer: Any
) -> Prompt | None:
    if not (found := check_row(row, data, needs_answer)):
        return None
    text, messages, answer = found
    filled = templates.fill(data, text, row, columns)
    rendered, tokens = templates.render(data, filled, messages, row, tokenizer)
    text = text if templates.needs_prompt_column(data) else filled
    return Prompt(text, tokens, answer, rendered, messages, row, filled)


def _text(row: dict[str, Any], data: Data) -> tuple[str, Messages | None]:
    if not templates.needs_prompt_column(data):
        columns = templates.filled_columns(data, row)
        if all(cells.is_blank(cells.find(row, name)) for name in columns):
            raise BadRow(
                f"nothing fills data.template: the row's columns are {', '.join(map(repr, row))}; "
                "put one that is not empty, and not the answer, in braces"
            )
        return templates.fill(data, "", row, columns), None
    if (cell := cells.find(row, data.prompt)) is ABSENT:
        raise _no_column(row, "prompt", data.prompt)
    if cells.is_blank(cell):
        raise BadRow(f"the prompt in column {data.prompt!r} is empty; fill it in, or remove the row")
    if messages := cells.as_chat(cell):
        return "\n\n".join(message["content"] for message in messages), messages
    return cells.as_text(cell, "the prompt"), None


def _answer(row: dict[str, Any], data: Data, needed: bool) -> str | None:
    answer = cells.find(row, data.answer)
    if answer is ABSENT and (needed or data.answer != Data.model_fields["answer"].default):
        raise _no_column(row, "answer", data.answer)
    if cells.is_blank(answer) and needed:
        raise BadRow(f"the answer in column {data.answer!r} is empty; fill it in, or remove the row")
    text = None if cells.is_blank(answer) else cells.as_text(answer, "the answer").strip()
    if needed and not isinstance(data, SftData):
        _check_comparable(cells.structure(answer), data.answer)
    return text


def _check_comparable(answer: Any, column: str) -> None:
    """Refuse an answer that the rule `math` could never match, such as an object or a chat."""
    first = answer[0] if isinstance(answer, list) and answer else answer
    if isinstance(first, dict) and first:
        key = "ground_truth" if "ground_truth" in first else next(iter(first))
        fix = f'name a part of it, like data.answer = "{column}.{key}"' if first is answer else "make it text"
        raise BadRow(f"the answer is {repr(answer)[:80]}, which is not a value to compare with; {fix}")


def _no_column(row: dict[str, Any], key: str, column: str) -> BadRow:
    return BadRow(
        f"there is no column {column!r}, only {', '.join(map(repr, row))}; "
        f"add it, or set data.{key} to one of those"
    )
