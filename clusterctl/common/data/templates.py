"""Fills a job's text template from a row."""

import re
from collections.abc import Collection
from typing import Any

from clusterctl.common.config.data import Data
from clusterctl.common.data import cells
from clusterctl.common.data.rows import fold
from clusterctl.errors import BadRow

# The braces of a LaTeX command, as in \boxed{x}, name no column.
_FIELD = re.compile(
    r"\{(?P<prompt>prompt)\}|\\(?![ntr]\{)[a-zA-Z]+(?:\{(?!prompt\})[^{}]*\})+|\{(?P<name>[^\W\d][\w. -]*)\}"
)
_ANSWERS = ("answer", "answers", "final_answer", "ground_truth", "solution")
_TURN_MARKS = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|\[INST\]|<start_of_turn>")
_CHAT_COLUMNS = ("system", "system_prompt", "history")  # a chat template is given these


def is_text(data: Data) -> bool:
    """Returns whether `data.template` is a text template, and not "chat" or unset."""
    return data.template not in (None, "chat")


def wants_chat_template(data: Data) -> bool:
    """Returns whether the job's [data] settings call for the model's chat template."""
    return not is_text(data) or bool(data.system or data.chat_options)


def chat_template_warnings(data: Data) -> list[str]:
    """Returns a warning if the job's text template bypasses the model's chat template.

    There is no warning for `{prompt}` alone, or for a template that writes out chat markup, as both are
    deliberate.
    """
    if wants_chat_template(data) or data.template == "{prompt}" or _TURN_MARKS.search(str(data.template)):
        return []
    return [
        "data.template is text, so the model reads it without its chat template; "
        "set data.system to make it the user's message in that template"
    ]


def fields(data: Data) -> list[str]:
    """Returns the names in the text template's braces, other than {prompt}, each name once."""
    names = (field["name"] for field in _FIELD.finditer(data.template or ""))
    return list(dict.fromkeys(filter(None, names)))


def is_answer(name: str, data: Data) -> bool:
    """Returns whether a column is the answer, contains the answer, or is nested inside the answer."""
    paths = [f"{fold(answer)}." for answer in (data.answer, "reward_model.ground_truth")]
    named = any(part in _ANSWERS for part in fold(name).split("."))
    return named or any(path.startswith(f"{fold(name)}.") or fold(name).startswith(path) for path in paths)


def needs_prompt_column(data: Data) -> bool:
    """Returns whether rows need a prompt column. A text template without {prompt} needs none."""
    return not is_text(data) or "{prompt}" in str(data.template)


def main_column(data: Data) -> str:
    """Returns the name of the column by which a file's header and rows are recognized."""
    return data.prompt if needs_prompt_column(data) else next(iter(fields(data)), data.prompt)


def filled_columns(data: Data, row: dict[str, Any]) -> set[str]:
    """Returns the text template's fields that this row has a column for, except answer columns."""
    return {n for n in fields(data) if not is_answer(n, data) and cells.find(row, n) is not cells.ABSENT}


def warnings(data: Data, filled: Collection[str], columns: Collection[str]) -> list[str]:
    """Returns warnings about the text template: unfilled fields, ignored chat columns and a literal \\n.

    `filled` holds the template's fields that are filled in. `columns` holds all columns of the data source.
    """
    found = []
    for name in fields(data):
        if name not in filled:
            reason = (
                "an answer never goes into a prompt" if is_answer(name, data) else "no row has that column"
            )
            found.append(f"data.template keeps {{{name}}} as text, since {reason}")

    if is_text(data):
        read = {fold(name) for name in (*filled, data.prompt, data.answer)}
        for name in sorted(columns):
            if fold(name) in _CHAT_COLUMNS and fold(name) not in read:
                found.append(
                    f"the column {name!r} is not read; put {{{name}}} in data.template, or remove that key"
                )

    if re.search(r"\\n(?![a-z])", data.template or ""):
        found.append("data.template holds a backslash and an n; for a line break, write it in double quotes")
    return found


def fill(data: Data, text: str, row: dict[str, Any], columns: Collection[str]) -> str:
    """Fills the job's text template: {prompt} with `text`, and each field in `columns` from the row.

    All fields are replaced in one pass, so braces inside the cells are left as they are.
    """

    def value(field: re.Match[str]) -> str:
        if field["name"] not in columns:
            return text if field["prompt"] else field[0]
        cell = cells.find(row, field["name"])
        if isinstance(cell, dict):
            answer_keys = [key for key in cell if fold(str(key)) in _ANSWERS]
            if answer_keys:
                raise BadRow(
                    f"{field[0]} would put its {answer_keys[0]} into the prompt; name one of its other parts"
                )
        return "" if cells.is_blank(cell) else cells.as_text(cell, f"the column {field['name']!r}")

    return _FIELD.sub(value, str(data.template)) if is_text(data) else text
