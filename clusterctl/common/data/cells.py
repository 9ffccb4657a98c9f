"""Finds a row's cells, and reads them as text or as a list or an object."""

import ast
import contextlib
import json
import math
import re
from decimal import Decimal
from typing import Any

from clusterctl.common.config.nesting import TOO_DEEP, is_too_deep
from clusterctl.common.data.rows import fold
from clusterctl.errors import BadRow

ABSENT = object()  # stands for the cell of a column that the row does not have
_TEXT_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+\{""")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)")


def find(row: Any, column: str) -> Any:
    """Returns the row's cell in `column`, or ABSENT if the row has no such column.

    An exact match of the name wins over a match in another letter case. The name `a.b` also means the key `b`
    inside the column `a`.
    """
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
    if not dot:
        return ABSENT
    outer_cell = structure(find(row, outer))
    return find(outer_cell, inner)


def is_blank(cell: Any) -> bool:
    """Returns whether a cell is missing, None, NaN, an empty list or only whitespace."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is ABSENT or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any, subject: str) -> str:
    """Converts a cell to text: 18.0 becomes "18", as in a spreadsheet, and a list or object becomes JSON.

    Raises BadRow for a spreadsheet's error value, such as #N/A. `subject` names the cell in messages.
    """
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


def _python_literal(text: str) -> Any:
    """Parses a Python literal, after adding the commas that NumPy leaves out between a list's objects."""
    return ast.literal_eval(_TEXT_OR_GAP.sub(lambda found: found[1] or "}, {", text))


def structure(cell: Any) -> Any:
    """Parses a cell whose text is a list or an object, written as JSON or as pandas writes it.

    Any other cell is returned unchanged.
    """
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell
