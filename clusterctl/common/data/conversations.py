"""Converts a data row, in any supported form, into a conversation. No model or tokenizer is needed."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from clusterctl.common.chat.messages import (
    END_THINK,
    REASONING,
    THINK,
    Messages,
    Tools,
    is_reply,
    is_trained,
    tool_name,
)
from clusterctl.common.config.data import Data
from clusterctl.common.data import cells, messages, templates
from clusterctl.common.data.cells import ABSENT
from clusterctl.common.data.messages import ONLY_TEXT
from clusterctl.common.data.rows import CHAT_COLUMNS, fold
from clusterctl.errors import BadRow

Row = dict[str, Any]

SYSTEM_COLUMNS = ("system", "system_prompt")
_MEDIA_COLUMN = re.compile(
    r"(\w+_)?(image|img|picture|photo|video|audio)s?(_?(\d+|urls?|paths?|files?|base64))?"
)
_MEDIA = re.compile(
    r"https?://|data:|/9j/|iVBOR|.*\.(png|jpe?g|gif|bmp|webp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg)\s*$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Conversation:
    """A data row as chat messages, with the row's answer and tools, before any tokenization."""

    messages: Messages  # all that the model reads; for SFT, with the replies
    text: str = ""  # the prompt as the data has it, which is what a reward gets
    answer: str | None = None
    row: Row = field(default_factory=dict)
    chat: Messages | None = None  # the prompt, if the data has it as messages
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)  # the row's own, for the chat template


def conversation_of(row: Row, data: Data, needs_answer: bool, filled: Collection[str]) -> Conversation | None:
    """Converts one data row into a conversation. Returns None for a blank row; raises BadRow for a bad one.

    `filled` holds the fields of the job's text template that are columns of the data source.
    """
    if all(map(cells.is_blank, row.values())):
        return None

    supervised = data.has_examples
    answer_column = _answer_column(row, data)
    answer_cell = cells.find(row, answer_column)
    text, chat = _prompt(row, data, filled, has_answer=answer_cell is not ABSENT)
    _refuse_media(row, text)
    is_whole = supervised and chat is not None and _is_whole(chat, answer_cell)

    # A file written for SFT ends each chat with a reply. That reply becomes the reference answer.
    reference = None
    if data.drops_last_reply and chat and len(chat) > 1 and is_reply(chat[-1]):
        reference = chat[-1]["content"].strip()
        chat = chat[:-1]
        text = _joined(chat)
    if chat and is_reply(chat[-1]) and not is_whole:
        raise BadRow("the last message is the assistant's, but the model is to write that reply; remove it")

    turns = chat or [{"role": "user", "content": text}]
    if templates.is_text(data):
        turns = [{"role": "user", "content": _filled(text, turns, row, data, filled, is_whole)}]

    answer = None if is_whole else _answer(row, data, answer_column, needs_answer and not reference)
    answer = answer or reference
    if supervised and not is_whole:
        context = [turn | {"weight": 0} if is_reply(turn) else turn for turn in turns]
        turns = context + _replies(answer_cell)
    turns = _with_history_and_system(turns, row, data)

    if supervised:
        _check_replies(turns)
        if not answer:
            answer = next(turn["content"] for turn in turns if is_trained(turn))
    for turn in turns:
        check_characters(turn["content"])

    system = turns[0]["content"] if turns[0]["role"] == "system" else ""
    tools = _tools(row, system)
    options = {}
    row_options = cells.structure(cells.find(row, "chat_template_kwargs"))
    if isinstance(row_options, dict):
        options = {name: value for name, value in row_options.items() if value is not None}
    return Conversation(turns, text, answer, row, chat, tools, options)


def check_characters(text: str) -> None:
    """Raises BadRow if the text holds a lone surrogate, which cannot be encoded as UTF-8."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"the row holds {text[error.start]!r}, half of a character (a lone surrogate); remove it"
        ) from None


def _is_default(data: Data, key: str) -> bool:
    return getattr(data, key) == Data.model_fields[key].default


def _answer_column(row: Row, data: Data) -> str:
    """Returns the name of the answer's column: `data.answer`, or `completion` in a row of TRL's form."""
    lacks_answer = data.has_examples and _is_default(data, "answer") and cells.find(row, "answer") is ABSENT
    if lacks_answer and cells.find(row, "completion") is not ABSENT:
        return "completion"
    return data.answer


def _prompt(row: Row, data: Data, filled: Collection[str], has_answer: bool) -> tuple[str, Messages | None]:
    """Returns the text of a row's prompt, and the prompt's messages if the prompt is a chat."""
    if not templates.needs_prompt_column(data):
        if all(cells.is_blank(cells.find(row, name)) for name in filled):
            raise BadRow(
                f"nothing fills data.template: the row's columns are {', '.join(map(repr, row))}; "
                "name a column in braces that is not empty and is not the answer"
            )
        return templates.fill(data, "", row, filled), None
    column = _prompt_column(row, data, has_answer)
    cell = cells.find(row, column)
    if cell is ABSENT:
        raise _no_column(row, "prompt", column)
    if cells.is_blank(cell):
        raise BadRow(f"the prompt in column {column!r} is empty; fill it in, or remove the row")
    chat = messages.as_chat(cell)
    if chat:
        return _joined(chat), chat
    text = cells.as_text(cell, "the prompt")
    # In Alpaca's form, the instruction continues in the column `input`.
    if fold(column) == "instruction" and not templates.is_text(data):
        more = _other_cell(row, data, "input")
        if not cells.is_blank(more):
            text = f"{text}\n{cells.as_text(more, 'the input')}"
    return text, None


def _joined(chat: Messages) -> str:
    return "\n\n".join(message["content"] for message in chat)


def _prompt_column(row: Row, data: Data, has_answer: bool) -> str:
    """Returns the name of the column that holds the row's prompt.

    If the job does not set `data.prompt`, a column of whole chats with a usual name, such as `messages`, is
    accepted too.
    """
    if not _is_default(data, "prompt"):
        return data.prompt
    makes_an_example = has_answer or not data.has_examples
    if makes_an_example and cells.find(row, data.prompt) is not ABSENT:
        return data.prompt
    for name in CHAT_COLUMNS:
        if messages.holds_messages(cells.structure(cells.find(row, name))):
            return name
    return data.prompt


def _is_whole(chat: Messages, answer: Any) -> bool:
    """Returns whether the chat in an SFT row's prompt column already includes the replies to train on."""
    if cells.is_blank(answer):
        return any(map(is_reply, chat))
    if is_reply(chat[-1]) and messages.holds_messages(cells.structure(answer)):
        raise BadRow(
            "the prompt ends with a reply, and the answer has more messages; join them in one column"
        )
    return is_reply(chat[-1])


def _filled(text: str, turns: Messages, row: Row, data: Data, filled: Collection[str], is_whole: bool) -> str:
    """Returns the job's text template, filled in for the row. Refuses a chat of several messages."""
    if is_whole:
        raise BadRow(
            "the row is a whole chat with its replies, which only the model's chat template can render; "
            "remove data.template"
        )
    if len(turns) > 1:
        raise needs_chat_template(f"the prompt is a chat of {len(turns)} messages")
    return templates.fill(data, text, row, filled) if templates.needs_prompt_column(data) else text


def needs_chat_template(subject: str) -> BadRow:
    """Returns the error for a row that can only be rendered with the model's chat template."""
    return BadRow(
        f"{subject}, which needs the model's chat template; "
        'use an instruct model with data.template = "chat"'
    )


def _answer(row: Row, data: Data, column: str, needed: bool) -> str | None:
    """Returns the row's answer as text, or None if the answer is blank or is a list of messages.

    If the answer is `needed`, a missing or blank answer raises BadRow.
    """
    answer = cells.find(row, column)
    if answer is ABSENT and (needed or not _is_default(data, "answer")):
        raise _no_column(row, "answer", column)
    if cells.is_blank(answer):
        if needed:
            raise BadRow(f"the answer in column {column!r} is empty; fill it in, or remove the row")
        return None
    if data.has_examples and messages.holds_messages(cells.structure(answer)):
        return None
    text = cells.as_text(answer, "the answer").strip()
    if needed and not data.has_examples:
        _check_comparable(cells.structure(answer), column)
    return text


def _check_comparable(answer: Any, column: str) -> None:
    """Refuses an answer that the reward rule `math` could never match, such as an object or a chat."""
    first = answer[0] if isinstance(answer, list) and answer else answer
    if isinstance(first, dict) and first:
        key = "ground_truth" if "ground_truth" in first else next(iter(first))
        fix = f'name a part of it, like data.answer = "{column}.{key}"' if first is answer else "make it text"
        raise BadRow(f"the answer is {repr(answer)[:80]}, which is not a value to compare with; {fix}")


def _replies(answer: Any) -> Messages:
    """Converts the answer cell of an SFT row into the messages that follow the prompt."""
    parsed = cells.structure(answer)
    if messages.holds_messages(parsed):
        return messages.as_chat(parsed, "the answer") or []
    return [{"role": "assistant", "content": cells.as_text(answer, "the answer")}]


def _check_replies(turns: Messages) -> None:
    """Refuses an SFT chat that starts with a reply, or whose trained replies are absent or incomplete."""
    if is_reply(turns[0]):
        raise BadRow(
            "the chat begins with a reply, with no prompt before it; begin the chat with a user message"
        )
    trained = [turn for turn in turns if is_trained(turn)]
    if not trained:
        raise BadRow("no message of the assistant's is in the loss; add one, or remove the row")
    for reply in trained:
        content = reply["content"].lstrip()
        if not (content or "tool_calls" in reply or REASONING in reply):
            raise BadRow("a reply is empty; fill it in, give it weight = 0, or remove the row")
        if content.startswith(THINK) and END_THINK not in content:
            raise BadRow(f"a reply opens {THINK} and never closes it; complete it, or remove the row")


def _with_history_and_system(turns: Messages, row: Row, data: Data) -> Messages:
    """Returns the chat with the system message and the row's `history` column put in front.

    A job with a text template gets only `data.system`, because such a template names the columns that it
    reads.
    """
    system_turns = turns[:1] if turns[0]["role"] == "system" else []
    system = data.system
    history: Messages = []
    if not templates.is_text(data):
        history = messages.as_history(_other_cell(row, data, "history"))
        if history and history[0]["role"] == "system" and not system_turns:
            system_turns = [history.pop(0)]
            turns = system_turns + turns
        found = (_other_cell(row, data, name) for name in SYSTEM_COLUMNS)
        in_row = next((cell for cell in found if isinstance(cell, str) and cell.strip()), None)
        if in_row and system_turns and in_row.strip() not in system_turns[0]["content"]:
            raise BadRow("the row has one system message in a column and another in its chat; remove one")
        system = in_row or system

    first = system_turns
    if not system_turns and system:
        first = [{"role": "system", "content": system}]
    rest = turns[len(system_turns) :]
    if [turn["content"] for turn in rest[: len(history)]] == [turn["content"] for turn in history]:
        history = []  # the chat already begins with the history
    return first + history + rest


def _other_cell(row: Row, data: Data, column: str) -> Any:
    """Returns the row's cell in `column`, or ABSENT if the job uses that column as prompt or answer."""
    cell = cells.find(row, column)
    return ABSENT if cell is ABSENT or column in (fold(data.prompt), fold(data.answer)) else cell


def _tools(row: Row, system: str) -> Tools:
    """Returns the tool schemas in the row's column `tools`, or in `functions`, OpenAI's older name.

    Returns None if the system message already lists the tools, as in Hermes' data sets.
    """
    tools = messages.as_tools(cells.find(row, "tools"))
    older = messages.as_tools(cells.find(row, "functions"))
    if not tools and older and all("parameters" in tool.get("function", {}) for tool in older):
        tools = older
    is_listed = "<tools>" in system and all(tool_name(tool) in system for tool in tools or ())
    return None if is_listed else tools


def unread_columns(data: Data, columns: Collection[str]) -> list[str]:
    """Returns a warning for each ignored column of SFT data that looks like a part of the examples."""
    if not data.has_examples or templates.is_text(data):
        return []
    present = {fold(column) for column in columns}
    fixes = dict.fromkeys(("context", "documents", "input"), "name it in data.template")
    fixes |= dict.fromkeys((REASONING, "reasoning", "thinking"), f"put it in the answer, after {THINK}")
    if fold(data.prompt) == "instruction":
        del fixes["input"]
    if {fold(data.prompt), fold(data.answer)} <= present:
        fixes["completion"] = "name it in data.answer"
        fixes |= dict.fromkeys(CHAT_COLUMNS, "name it in data.prompt")
    unread = sorted((fixes.keys() & present) - {fold(data.prompt), fold(data.answer)})
    return [f"the column {name!r} is not read; to train on it, {fixes[name]}" for name in unread]


def _refuse_media(row: Row, text: str) -> None:
    """Raises BadRow if the row has a column of images, video or audio."""
    for column, cell in row.items():
        if not _MEDIA_COLUMN.fullmatch(fold(column)) or cells.is_blank(cell):
            continue
        if _is_media(cells.structure(cell)) or re.search("<(image|video|audio)>", text):
            raise BadRow(
                f"its column {column!r} holds images, video or sound, and {ONLY_TEXT}; "
                "remove such rows, or rename the column if the model need not see it"
            )


def _is_media(cell: Any) -> bool:
    """Returns whether a cell holds media as bytes, base64, a URL or a file name.

    The column's name alone does not tell: a column called `image` may hold the name of a container image.
    """
    if isinstance(cell, list):
        return any(map(_is_media, cell))
    if isinstance(cell, dict):
        if any(cell.get(key) for key in ("bytes", "path", "url", "src")):
            return True
        return any(map(_is_media, cell.values()))
    return isinstance(cell, bytes) or (isinstance(cell, str) and bool(_MEDIA.match(cell)))


def _no_column(row: Row, key: str, column: str) -> BadRow:
    return BadRow(
        f"there is no column {column!r}, only {', '.join(map(repr, row))}; "
        f"add it, or set data.{key} to one of those"
    )
