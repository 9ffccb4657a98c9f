"""Finds a row's cells, and reads them as text, as a chat or as a list of tools."""

import ast
import contextlib
import json
import math
import re
from decimal import Decimal
from typing import Any

from clusterctl.config.nesting import TOO_DEEP, is_too_deep
from clusterctl.data.rows import fold

Messages = list[dict[str, Any]]
ABSENT = object()
_CHAT_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*(["'])(role|content)\2\s*:""")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)")


class BadRow(Exception):
    """A fault in a row, with its fix. The caller adds the row's place in the file."""


def find(row: Any, column: str) -> Any:
    """Find a column by its exact name, or in another letter case. `a.b` also means b within a."""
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
    return find(structure(find(row, outer)), inner) if dot else ABSENT


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is ABSENT or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any, subject: str) -> str:
    """Render a cell: 18.0 as "18", like a spreadsheet, and a list or an object as JSON."""
    if isinstance(cell, float) and math.isfinite(cell):
        return f"{Decimal(repr(cell)).normalize():f}"
    if isinstance(cell, list | dict | bool):
        if is_too_deep(cell):
            raise BadRow(f"{subject} is {TOO_DEEP}")
        return json.dumps(cell, ensure_ascii=False, default=str)
    text = cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else str(cell)
    if _SPREADSHEET_ERROR.fullmatch(text.strip()):
        raise BadRow(f"{subject} is {text.strip()}, a spreadsheet's error; correct it, or remove the row")
    return text


def structure(cell: Any) -> Any:
    """Return the list or object that a cell holds as JSON, or as pandas writes it. Else return the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def as_chat(cell: Any, may_be_whole: bool = False) -> Messages | None:
    """Return the chat that a prompt's cell holds, or None for a plain prompt."""
    if isinstance(cell, str) and (_CHAT_AS_TEXT.match(cell) or (cell.startswith("[") and '"role"' in cell)):
        parsed = structure(cell)
        if isinstance(parsed, str) and re.match(r"\s*\[\s*[\[{]", cell):
            raise BadRow(f"the prompt {cell[:80]!r} begins as a chat, but is not whole JSON or is {TOO_DEEP}")
        cell = cell if isinstance(parsed, dict) and not {"role", "content"} <= parsed.keys() else parsed
    if not isinstance(cell, list | dict):
        return None
    if is_too_deep(cell):
        raise BadRow(f"the prompt is {TOO_DEEP}")
    messages = [_message(message) for message in (cell if isinstance(cell, list) else [cell])]
    if messages[-1]["role"] == "assistant" and not may_be_whole:
        raise BadRow("the last message is the assistant's, which is the one to be sampled; remove it")
    return messages


def as_tools(cell: Any) -> list[dict[str, Any]] | None:
    """Return the tool schemas in a `tools` cell. A column of that name may also hold something else."""
    tools = structure(cell)
    tools = [tools] if isinstance(tools, dict) else tools
    if not (isinstance(tools, list) and tools and not is_too_deep(tools)):
        return None
    tools = [structure(tool) for tool in tools]
    return _without_nulls(tools) if all(isinstance(tool, dict) for tool in tools) else None


def _message(message: Any) -> dict[str, Any]:
    role, content, calls = (find(message, key) for key in ("role", "content", "tool_calls"))
    if isinstance(content, list) and all(find(part, "type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    calls = [] if is_blank(calls) else structure(calls)
    content = "" if calls and is_blank(content) else content
    if not (isinstance(role, str) and isinstance(content, str) and isinstance(calls, list)):
        raise BadRow(
            f"the prompt holds {repr(message)[:120]}; "
            'make it text, or a list of messages like {"role": "user", "content": "Hello"}'
        )
    others = {k: v for k, v in message.items() if v is not None and fold(k) not in _MESSAGE_KEYS}
    return {"role": role, "content": content, **others} | ({"tool_calls": _calls(calls)} if calls else {})


_MESSAGE_KEYS = ("role", "content", "tool_calls")


def _calls(value: Any) -> Any:
    """OpenAI's format has a call's arguments as JSON text. Chat templates would quote that again."""
    if isinstance(value, dict):
        return {k: structure(v) if k == "arguments" else _calls(v) for k, v in value.items() if v is not None}
    return [*map(_calls, value)] if isinstance(value, list) else value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every tool the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "default"}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
