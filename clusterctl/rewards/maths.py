"""The rule `math`: `math_extract` finds a text's final answer, and `math_compare` says if two are equal.

A worker loads this file by its path, so its imports are absolute.
"""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from clusterctl.rewards import math_compare, math_extract

SECONDS = 5  # for math-verify to read or compare one formula; after that, the answer is wrong

# One item of a list that is written as text: a string in either kind of quotes, or a number.
_ITEM = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"""
_LIST = re.compile(rf"\[\s*{_ITEM}(?:(?:\s*,\s*|\s+){_ITEM})*\s*\]")  # NumPy writes no commas


def math_reward(prompt: str, response: str, answer: str | None, finished: bool = True) -> float:
    """Returns 1.0 if the response's final answer equals `answer`, or one of a list of answers; else 0.0.

    `finished` is False for a response that was cut off at the limit of tokens.
    """
    return rule(response, answer, finished)


def rule(response: str, answer_cell: Any, finished: bool = True) -> float:
    """Scores as `math_reward` does, but takes the answer as the data has it, which may be a list."""
    for answer in _accepted(answer_cell):
        expected = math_extract.expected_answer(answer)
        given = math_extract.final_answer(response, expected, finished)
        if expected and given and math_compare.equal(expected, given, SECONDS):
            return 1.0
    return 0.0


def _accepted(cell: Any) -> list[str]:
    """Returns the answers that a cell accepts. For a list, those are each item and all items together."""
    if cell is None or cell == []:
        return []
    items = cell if isinstance(cell, list) else _items(str(cell))
    if not items:
        return [str(cell)]

    stripped = [str(item).strip() for item in items if item is not None]
    texts = [text for text in stripped if text]
    if not texts:
        return []
    together = ", ".join(texts)
    return list(dict.fromkeys([*texts, together, f"[{together}]"]))


def _items(text: str) -> list[str]:
    """Returns the items of a list that JSON or pandas has written as text, or none for any other text.

    Several bare numbers are no list of answers, but an interval or a vector.
    """
    if not _LIST.fullmatch(text.strip()):
        return []
    items = re.findall(_ITEM, text)
    if len(items) > 1 and not any(map(_is_quoted, items)):
        return []
    return [_unquoted(item) if _is_quoted(item) else item for item in items]


def _is_quoted(item: str) -> bool:
    return item[0] in "'\""


def _unquoted(item: str) -> str:
    """Returns the text in a quoted item. Its backslashes are escapes, unless they look like LaTeX's."""
    has_latex = re.search(r"(?<!\\)\\(?:[bft][a-z]{2}|[^\\nrtux'\"/])", item)
    if not has_latex:
        with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    return item[1:-1]
