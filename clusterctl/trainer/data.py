"""Rows become prompts: columns are picked, the template is applied, and the text is tokenized."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from clusterctl.config.ppo import Data
from clusterctl.config.sources import SHIPPED
from clusterctl.errors import BadInput
from clusterctl.runner.protocol import WARNING
from clusterctl.trainer.rows import fold
from clusterctl.trainer.tables import read_table

Messages = list[dict[str, str]]
ABSENT = object()
DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),(\d{1,2}|\d{4,})")


@dataclass(frozen=True)
class Prompt:
    text: str  # as in the data, without the template: what a reward is given
    tokens: list[int]  # with the template: what the model is given
    answer: str | None


class BadRow(Exception):
    """What is wrong with a row, and the fix. The caller knows the place."""


def load_prompts(
    data: Data, source: str, tokenizer: Any, split: str | None = None, needs_answer: bool = False
) -> list[Prompt]:
    """The prompts of `source` that fit, in order. A data set's `split` is by default `data.train_split`."""
    if data.template == "chat" and not tokenizer.chat_template:
        raise BadInput(
            'data.template is "chat", but the model has no chat template; '
            'use an instruct model, or a text template such as "Question: {prompt}\\nAnswer:"'
        )
    name, limit = source.removeprefix(SHIPPED), data.max_prompt_tokens
    prompts, overlong = [], []
    for place, row in read_table(data, source, name, split or data.train_split):
        try:
            if not (found := check_row(row, data, needs_answer)):
                continue
            text, messages, answer = found
            prompt = Prompt(text, _tokens(text, messages, data.template, tokenizer), answer)
        except BadRow as problem:
            raise BadInput(f"{name}, {place}: {problem}") from None
        if len(prompt.tokens) <= limit:
            prompts.append(prompt)
        else:
            overlong.append((len(prompt.tokens), place))

    if overlong:
        longest, place = max(overlong, key=lambda found: found[0])
        report = (
            f"{name}: {len(overlong)} of {len(overlong) + len(prompts)} prompts are longer than "
            f"data.max_prompt_tokens = {limit} (the longest, {place}, has {longest} tokens)"
        )
        if data.overlong == "error" or not prompts:
            raise BadInput(f"{report}; raise the limit, or remove them")
        print(f"{WARNING}{report} and are left out; raise the limit to keep them", flush=True)
    if not prompts:
        raise BadInput(f"{name} has no rows; add at least one prompt")
    if needs_answer and (odd := [p.answer for p in prompts if DECIMAL_COMMA.fullmatch(p.answer or "")]):
        print(
            f"{WARNING}{name}: {len(odd)} answers such as {odd[0]!r} are read as lists of two numbers; "
            "if these are decimal commas, write decimal points",
            flush=True,
        )
    return prompts


def check_row(
    row: dict[str, Any], data: Data, needs_answer: bool
) -> tuple[str, Messages | None, str | None] | None:
    """The text, the chat if it is one, and the answer; None for a blank row. It needs no tokenizer."""
    if all(map(_blank, row.values())):
        return None
    cell, answer = _cell(row, data.prompt), _cell(row, data.answer)
    if cell is ABSENT:
        raise _no_column(row, "prompt", data.prompt)
    if answer is ABSENT and (needs_answer or data.answer != Data.model_fields["answer"].default):
        raise _no_column(row, "answer", data.answer)
    if _blank(cell):
        raise BadRow(f"the prompt in column {data.prompt!r} is empty; fill it in, or remove the row")
    if _blank(answer) and needs_answer:
        raise BadRow(f"the answer in column {data.answer!r} is empty; fill it in, or remove the row")

    messages = _messages(cell)
    text = "\n\n".join(message["content"] for message in messages) if messages else _text(cell)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the prompt holds {text[error.start]!r}, half of a character; remove it") from None
    return (text, messages, None if _blank(answer) else _text(answer).strip())


def _cell(row: Any, column: str) -> Any:
    """By its exact name, or in another letter case; `a.b` also means b within a."""
    if not isinstance(row, dict):
        return ABSENT
    if column in row:
        return row[column]
    alike = [key for key in row if fold(key) == fold(column)]
    if len(alike) > 1:
        raise BadRow(f"both {alike[0]!r} and {alike[1]!r} could be the column {column!r}; rename one")
    if alike:
        return row[alike[0]]
    outer, dot, inner = column.partition(".")
    return _cell(_cell(row, outer), inner) if dot else ABSENT


def _no_column(row: dict[str, Any], key: str, column: str) -> BadRow:
    return BadRow(
        f"there is no column {column!r}, only {', '.join(map(repr, row))}; "
        f"add it, or set data.{key} to one of those"
    )


def _blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is ABSENT or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def _text(cell: Any) -> str:
    """18.0 is "18", as a spreadsheet shows it; a list or an object is JSON."""
    if isinstance(cell, float) and math.isfinite(cell):
        return f"{Decimal(repr(cell)).normalize():f}"
    if isinstance(cell, list | dict | bool):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else str(cell)


def _messages(cell: Any) -> Messages | None:
    """The chat that a cell holds, also as JSON text, or None for a plain prompt."""
    if isinstance(cell, str) and cell.startswith("[") and '"role"' in cell:
        try:
            cell = json.loads(cell)
        except ValueError:
            return None
    if not isinstance(cell, list | dict):
        return None
    messages = cell if isinstance(cell, list) else [cell]
    for message in messages:
        if not all(isinstance(_cell(message, key), str) for key in ("role", "content")):
            raise BadRow(
                f"the prompt holds {repr(message)[:120]}; "
                'make it text, or a list of messages like {"role": "user", "content": "Hello"}'
            )
    messages = [{key: _cell(message, key) for key in ("role", "content")} for message in messages]
    if messages[-1]["role"] == "assistant":
        raise BadRow("the last message is the assistant's, which is the one to be sampled; remove it")
    return messages


def _tokens(text: str, messages: Messages | None, template: str | None, tokenizer: Any) -> list[int]:
    if template in (None, "chat") and tokenizer.chat_template:
        try:
            text = tokenizer.apply_chat_template(
                messages or [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the model's chat template refuses it ({error}); change the messages") from None
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if messages and len(messages) > 1:
        raise BadRow(
            f"the prompt is a chat of {len(messages)} messages, which needs the model's chat template; "
            'use an instruct model with data.template = "chat"'
        )
    text = (template or "{prompt}").replace("{prompt}", text)  # other braces mean nothing
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(text, add_special_tokens=not has_start, verbose=False)
