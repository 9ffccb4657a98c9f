"""Turns a row, in whichever form it is, into a conversation. This needs nothing of the model."""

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
    messages: Messages  # all that the model reads; for SFT, with the replies
    text: str = ""  # the prompt as the data has it, which is what a reward gets
    answer: str | None = None
    row: Row = field(default_factory=dict)
    chat: Messages | None = None  # the prompt, if the data has it as messages
    tools: Tools = None
    options: dict[str, Any] = field(default_factory=dict)  # the row's own, for the chat template


def conversation_of(row: Row, data: Data, needs_answer: bool, filled: Collection[str]) -> Conversation | None:
    """Return None for a blank row. `filled` has the text template's fields that are columns of the source."""
    if all(map(cells.is_blank, row.values())):
        return None
    supervised = data.has_examples
    answer_column = _answer_column(row, data)
    text, chat = _prompt(row, data, filled, has_answer=cells.find(row, answer_column) is not ABSENT)
    _refuse_media(row, text)
    is_whole = supervised and chat is not None and _is_whole(chat, cells.find(row, answer_column))
    reference = None
    if data.drops_last_reply and chat and len(chat) > 1 and is_reply(chat[-1]):  # as in a file for SFT
        reference = chat[-1]["content"].strip()
        chat = chat[:-1]
        text = _joined(chat)
    if chat and is_reply(chat[-1]) and not is_whole:
        raise BadRow("the last message is the assistant's, which is the one to be sampled; remove it")

    turns = chat or [{"role": "user", "content": text}]
    if templates.is_text(data):
        turns = [{"role": "user", "content": _filled(text, turns, row, data, filled, is_whole)}]
    answer = None if is_whole else _answer(row, data, answer_column, needs_answer and not reference)
    answer = answer or reference
    if supervised and not is_whole:
        context = [turn | {"weight": 0} if is_reply(turn) else turn for turn in turns]
        turns = context + _replies(cells.find(row, answer_column))
    turns = _with_history_and_system(turns, row, data)
    if supervised:
        _check_replies(turns)
        answer = answer or next(turn["content"] for turn in turns if is_trained(turn))
    for turn in turns:
        check_characters(turn["content"])

    tools = _tools(row, turns[0]["content"] if turns[0]["role"] == "system" else "")
    options = cells.structure(cells.find(row, "chat_template_kwargs"))
    options = {k: v for k, v in options.items() if v is not None} if isinstance(options, dict) else {}
    return Conversation(turns, text, answer, row, chat, tools, options)


def check_characters(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the row holds {text[error.start]!r}, half of a character; remove it") from None


def _is_default(data: Data, key: str) -> bool:
    return getattr(data, key) == Data.model_fields[key].default


def _answer_column(row: Row, data: Data) -> str:
    """TRL's examples have their answers in `completion`."""
    lacks_it = data.has_examples and _is_default(data, "answer") and cells.find(row, "answer") is ABSENT
    return "completion" if lacks_it and cells.find(row, "completion") is not ABSENT else data.answer


def _prompt(row: Row, data: Data, filled: Collection[str], has_answer: bool) -> tuple[str, Messages | None]:
    """Return the prompt's text, and its messages if it is a chat."""
    if not templates.needs_prompt_column(data):
        if all(cells.is_blank(cells.find(row, name)) for name in filled):
            raise BadRow(
                f"nothing fills data.template: the row's columns are {', '.join(map(repr, row))}; "
                "put one that is not empty, and not the answer, in braces"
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
    if fold(column) == "instruction" and not templates.is_text(data):  # Alpaca's goes on in a second column
        more = _other_cell(row, data, "input")
        text = text if cells.is_blank(more) else f"{text}\n{cells.as_text(more, 'the input')}"
    return text, None


def _joined(chat: Messages) -> str:
    return "\n\n".join(message["content"] for message in chat)


def _prompt_column(row: Row, data: Data, has_answer: bool) -> str:
    """Where `data.prompt` is left out, a column of whole chats is found by its usual name."""
    if not _is_default(data, "prompt"):
        return data.prompt
    makes_an_example = has_answer or not data.has_examples
    if makes_an_example and cells.find(row, data.prompt) is not ABSENT:
        return data.prompt
    chats = (name for name in CHAT_COLUMNS if messages.holds_messages(cells.structure(cells.find(row, name))))
    return next(chats, data.prompt)


def _is_whole(chat: Messages, answer: Any) -> bool:
    """Whether an example's prompt column holds its replies too."""
    if cells.is_blank(answer):
        return any(map(is_reply, chat))
    if is_reply(chat[-1]) and messages.holds_messages(cells.structure(answer)):
        raise BadRow(
            "the prompt ends with a reply, and the answer has more messages; join them in one column"
        )
    return is_reply(chat[-1])


def _filled(text: str, turns: Messages, row: Row, data: Data, filled: Collection[str], is_whole: bool) -> str:
    if is_whole:
        raise BadRow(
            "the row is a whole chat, whose replies the model's chat template must prompt for; "
            "remove data.template"
        )
    if len(turns) > 1:
        raise needs_chat_template(f"the prompt is a chat of {len(turns)} messages")
    return templates.fill(data, text, row, filled) if templates.needs_prompt_column(data) else text


def needs_chat_template(subject: str) -> BadRow:
    return BadRow(
        f"{subject}, which needs the model's chat template; "
        'use an instruct model with data.template = "chat"'
    )


def _answer(row: Row, data: Data, column: str, needed: bool) -> str | None:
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
    """Refuse an answer that the rule `math` could never match, such as an object or a chat."""
    first = answer[0] if isinstance(answer, list) and answer else answer
    if isinstance(first, dict) and first:
        key = "ground_truth" if "ground_truth" in first else next(iter(first))
        fix = f'name a part of it, like data.answer = "{column}.{key}"' if first is answer else "make it text"
        raise BadRow(f"the answer is {repr(answer)[:80]}, which is not a value to compare with; {fix}")


def _replies(answer: Any) -> Messages:
    if messages.holds_messages(parsed := cells.structure(answer)):
        return messages.as_chat(parsed, "the answer") or []
    return [{"role": "assistant", "content": cells.as_text(answer, "the answer")}]


def _check_replies(turns: Messages) -> None:
    if is_reply(turns[0]):
        raise BadRow(
            "the chat begins with a reply, which nothing prompts; begin it with a message of the user's"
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
    """A text template names the columns that it reads, so only `data.system` is added to it."""
    own = turns[:1] if turns[0]["role"] == "system" else []
    system = data.system
    history: Messages = []
    if not templates.is_text(data):
        history = messages.as_history(_other_cell(row, data, "history"))
        if history and history[0]["role"] == "system" and not own:
            own = [history.pop(0)]
            turns = own + turns
        found = (_other_cell(row, data, name) for name in SYSTEM_COLUMNS)
        in_row = next((cell for cell in found if isinstance(cell, str) and cell.strip()), None)
        if in_row and own and in_row.strip() not in own[0]["content"]:
            raise BadRow("the row has one system message in a column and another in its chat; remove one")
        system = in_row or system
    first = own or ([{"role": "system", "content": system}] if system else [])
    rest = turns[len(own) :]
    if [turn["content"] for turn in rest[: len(history)]] == [turn["content"] for turn in history]:
        history = []  # the chat has it already
    return first + history + rest


def _other_cell(row: Row, data: Data, column: str) -> Any:
    """Return a cell, unless the job takes that column for its prompt or its answer."""
    cell = cells.find(row, column)
    return ABSENT if cell is ABSENT or column in (fold(data.prompt), fold(data.answer)) else cell


def _tools(row: Row, system: str) -> Tools:
    """`functions` is OpenAI's older name. Hermes' rows list their tools in the system message too."""
    tools = messages.as_tools(cells.find(row, "tools"))
    older = messages.as_tools(cells.find(row, "functions"))
    if not tools and older and all("parameters" in tool.get("function", {}) for tool in older):
        tools = older
    is_listed = "<tools>" in system and all(tool_name(tool) in system for tool in tools or ())
    return None if is_listed else tools


def unread_columns(data: Data, columns: Collection[str]) -> list[str]:
    """Describe the columns of an SFT source that look like a part of its examples, and are not read."""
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
    for column, cell in row.items():
        if not _MEDIA_COLUMN.fullmatch(fold(column)) or cells.is_blank(cell):
            continue
        if _is_media(cells.structure(cell)) or re.search("<(image|video|audio)>", text):
            raise BadRow(
                f"its column {column!r} holds images, video or sound, and {ONLY_TEXT}; "
                "remove such rows, or rename the column if the model need not see it"
            )


def _is_media(cell: Any) -> bool:
    """A column named `image` may also name a container's image."""
    if isinstance(cell, list):
        return any(map(_is_media, cell))
    if isinstance(cell, dict):
        return any(cell.get(key) for key in ("bytes", "path", "url", "src")) or any(
            map(_is_media, cell.values())
        )
    return isinstance(cell, bytes) or (isinstance(cell, str) and bool(_MEDIA.match(cell)))


def _no_column(row: Row, key: str, column: str) -> BadRow:
    return BadRow(
        f"there is no column {column!r}, only {', '.join(map(repr, row))}; "
        f"add it, or set data.{key} to one of those"
    )
