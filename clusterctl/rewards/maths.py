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

_ITEM = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"""
_LIST = re.compile(rf"\[\s*{_ITEM}(?:(?:\s*,\s*|\s+){_ITEM})*\s*\]")  # NumPy writes no commas


def math_reward(prompt: str, response: str, answer: str | None, finished: bool = True) -> float:
    """1.0 if the response's final answer equals `answer`, or one of a list of answers; else 0.0.

    `finished` is False for a response that was cut off at the limit of tokens.
    """
    return rule(response, answer, finished)


def rule(response: str, answer_cell: Any, finished: bool = True) -> float:
    """As `math_reward`, but a list of answers arrives as a list."""
    for answer in _accepted(answer_cell):
        expected = math_extract.expected_answer(answer)
        given = math_extract.final_answer(response, expected, finished)
        if expected and given and math_compare.equal(expected, given, SECONDS):
            return 1.0
    return 0.0


def _accepted(cell: Any) -> list[str]:
    """Return the answers in a cell: of a list, each item and all of them together."""
    items = cell if isinstance(cell, list) else _items(str(cell))
    if not items:
        return [] if cell is None or cell == [] else [str(cell)]
    texts = [text for item in items if item is not None and (text := str(item).strip())]
    together = ", ".join(texts)
    return [*dict.fromkeys([*texts, together, f"[{together}]"])] if texts else []


def _items(text: str) -> list[str]:
    """Read a list as JSON or pandas writes it. Several bare numbers are an interval or a vector instead."""
    items = re.findall(_ITEM, text) if _LIST.fullmatch(text.strip()) else []
    if len(items) > 1 and not any(item[0] in "'\"" for item in items):
        return []
    return [_unquoted(item) if item[0] in "'\"" else item for item in items]


def _unquoted(item: str) -> str:
    if not re.search(r"(?<!\\)\\(?:[bft][a-z]{2}|[^\\nrtux'\"/])", item):  # else it is LaTeX, not escaped
        with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    return item[1:-1]
