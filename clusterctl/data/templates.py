"""Makes the text that the model reads: fills a text template from a row, and applies the chat template."""

import re
from collections.abc import Collection
from typing import Any

from clusterctl.config.ppo import Data
from clusterctl.data import cells
from clusterctl.data.cells import BadRow, Messages
from clusterctl.data.rows import fold
from clusterctl.errors import BadInput

# The braces of a LaTeX command, as in \boxed{x}, name no column.
_FIELD = re.compile(
    r"\{(?P<prompt>prompt)\}|\\(?![ntr]\{)[a-zA-Z]+(?:\{(?!prompt\})[^{}]*\})+|\{(?P<name>[^\W\d][\w. -]*)\}"
)
_ANSWERS = ("answer", "answers", "final_answer", "ground_truth", "solution")
_TURN_MARK = re.compile(r"\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|\[INST\]|<start_of_turn>)")


def fields(data: Data) -> list[str]:
    """Return the names in the text template's braces, other than {prompt}."""
    return list(
        dict.fromkeys(field["name"] for field in _FIELD.finditer(data.template or "") if field["name"])
    )


def is_answer(name: str, data: Data) -> bool:
    """Tell whether a column is the answer, or holds it, or is a part of it."""
    paths = [f"{fold(answer)}." for answer in (data.answer, "reward_model.ground_truth")]
    named = any(part in _ANSWERS for part in fold(name).split("."))
    return named or any(path.startswith(f"{fold(name)}.") or fold(name).startswith(path) for path in paths)


def needs_prompt_column(data: Data) -> bool:
    return data.template in (None, "chat") or "{prompt}" in str(data.template)


def main_column(data: Data) -> str:
    """Return the column by which a file's header and rows are recognized."""
    return data.prompt if needs_prompt_column(data) else next(iter(fields(data)), data.prompt)


def filled_columns(data: Data, row: dict[str, Any]) -> set[str]:
    """Return the template's fields that this row has a column for."""
    return {n for n in fields(data) if not is_answer(n, data) and cells.find(row, n) is not cells.ABSENT}


def warnings(data: Data, filled: Collection[str]) -> list[str]:
    """Describe each field that stays as it is, given those that some row has filled."""
    reasons = {True: "an answer never goes into a prompt", False: "no row has that column"}
    unfilled = [name for name in fields(data) if name not in filled]
    found = [f"data.template keeps {{{n}}} as text, since {reasons[is_answer(n, data)]}" for n in unfilled]
    if re.search(r"\\n(?![a-z])", data.template or ""):
        found.append("data.template holds a backslash and an n; for a line break, write it in double quotes")
    return found


def fill(data: Data, text: str, row: dict[str, Any], columns: Collection[str]) -> str:
    """Fill the text template in one pass, so that braces in the cells mean nothing."""

    def value(field: re.Match[str]) -> str:
        if field["name"] not in columns:
            return text if field["prompt"] else field[0]
        cell = cells.find(row, field["name"])
        if isinstance(cell, dict) and (held := [key for key in cell if fold(str(key)) in _ANSWERS]):
            raise BadRow(f"{field[0]} would put its {held[0]} into the prompt; name one of its other parts")
        return "" if cells.is_blank(cell) else cells.as_text(cell, f"the column {field['name']!r}")

    return text if data.template in (None, "chat") else _FIELD.sub(value, str(data.template))


def check_model(data: Data, tokenizer: Any) -> list[str]:
    """Refuse keys that need a chat template if the model has none. Returns warnings."""
    if not tokenizer.chat_template and (data.template == "chat" or data.chat_options):
        raise BadInput(
            f"""{'data.template is "chat"' if data.template == "chat" else "data.chat_options is set"}, """
            "but the model has no chat template; "
            'use an instruct model, or a text template such as "Question: {prompt}\\nAnswer:"'
        )
    unread = [name for name in data.chat_options if name not in str(tokenizer.chat_template)]
    return [
        f"data.chat_options.{name} does nothing: the model's chat template never reads it" for name in unread
    ]


def render(
    data: Data, text: str, messages: Messages | None, row: dict[str, Any], tokenizer: Any
) -> tuple[str, list[int]]:
    """Return the text and the tokens that the model is given. `text` has the text template filled in."""
    tools = cells.as_tools(cells.find(row, "tools"))
    several = messages is not None and len(messages) > 1
    as_is = data.template in (None, "chat")
    if tokenizer.chat_template and (as_is or ((data.system or data.chat_options) and not several)):
        chat = messages if messages and as_is else [{"role": "user", "content": text}]
        text = chat_text(data, chat, tools, tokenizer)
        return text, tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if several or tools:
        subject = "the row has tools" if tools else f"the prompt is a chat of {len(messages or ())} messages"
        raise BadRow(
            f"{subject}, which needs the model's chat template; "
            'use an instruct model with data.template = "chat"'
        )
    text = f"{data.system}\n\n{text}" if data.system else text
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return text, tokenizer.encode(text, add_special_tokens=not has_start, verbose=False)


def chat_text(
    data: Data, messages: Messages, tools: list[dict[str, Any]] | None, tokenizer: Any, asks: bool = True
) -> str:
    """Applies the chat template. If it `asks`, the text ends with the start of the assistant's turn."""
    template = str(tokenizer.chat_template)
    if (mark := _TURN_MARK.match(messages[0]["content"])) and mark[1] in template:
        raise BadRow(
            f"the prompt begins with {mark[1]}, so it is in the chat template already; "
            'set data.template = "{prompt}", or it would be applied twice'
        )
    for name, used in (("tools", tools), ("tool_calls", any("tool_calls" in one for one in messages))):
        if used and name not in template:
            raise BadRow(f"the model's chat template would drop its {name}; use a model that can call tools")
    if data.system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": data.system}, *messages]
    options = data.chat_options | ({"tools": tools} if tools else {})
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks, **options)
    except Exception as error:  # a template is a program, and may raise anything
        raise BadRow(f"the model's chat template refuses it ({error}); change the messages") from None
