"""Separates a text's reply from the thinking before it."""

import re

from clusterctl.common.chat.messages import THINKING_TAGS

MARKS = {opening.lower(): closing.lower() for opening, closing in THINKING_TAGS.items()}  # case is ignored

_MARK = re.compile("|".join(map(re.escape, [*MARKS, *MARKS.values()])), re.IGNORECASE | re.ASCII)


def after_thinking(text: str) -> str:
    """Returns what follows the last block of thinking, or an empty text if a block never ends.

    A closing mark needs no opening one, since a chat template may have written that.
    """
    start = 0
    awaited = None  # the closing mark of the block that is open
    for found in _MARK.finditer(text):
        mark = found[0].lower()
        if awaited is None and mark in MARKS:
            awaited = MARKS[mark]
        elif awaited in (None, mark):
            awaited = None
            start = found.end()
    return "" if awaited else text[start:]
