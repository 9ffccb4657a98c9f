"""Finds the training rows whose prompts are also held out."""

import json
import unicodedata
from collections.abc import Callable, Sequence

from clusterctl.data.conversations import Conversation
from clusterctl.errors import BadInput
from clusterctl.runfolder.records import warn

Key = Callable[[Conversation], object]


class Overlap:
    """Compares rows by the user's words.

    Where most held-out rows share those, the task lies elsewhere: in the system message, or in the columns
    from which an agent's `reset` makes it. Rows are then compared by that too.
    """

    def __init__(self, held_out: Sequence[Conversation], whole_rows: bool) -> None:
        keys: list[Key] = [_questions, _all_but_replies]
        if whole_rows:
            keys.append(_whole_row)
        rows = len({*map(keys[-1], held_out)})
        for self.key in keys:
            self.held_out = {*map(self.key, held_out)}
            if len(self.held_out) == rows or (len(self.held_out) > 1 and 2 * len(self.held_out) >= rows):
                break
        self.seen = 0
        self.count = 0  # of the rows seen, those that are held out

    def holds(self, conversation: Conversation) -> bool:
        found = bool(self.held_out) and self.key(conversation) in self.held_out
        self.seen += 1
        self.count += found
        return found

    def report(self, step: int) -> None:
        """Refuse if what is left cannot fill a step. Rows that never could must keep half of their number."""
        if not self.count:
            return
        left = self.seen - self.count
        found = f"{self.count:,} of the {self.seen:,} training prompts are also in data.eval"
        if left < step and (self.seen >= step or 2 * left < self.seen):
            raise BadInput(
                f"{found}, which leaves {left:,} to train on, and a step takes {step:,}; hold out other "
                'prompts, or set data.overlap = "allow" to score the model on what it has trained on'
            )
        warn(f'{found}, and are left out of training (data.overlap = "drop")')


def _questions(conversation: Conversation) -> tuple[str, ...]:
    return tuple(_plain(one["content"]) for one in conversation.messages if one["role"] == "user")


def _all_but_replies(conversation: Conversation) -> tuple[str, ...]:
    return tuple(_plain(one["content"]) for one in conversation.messages if one["role"] != "assistant")


def _whole_row(conversation: Conversation) -> str:
    return json.dumps(conversation.row, sort_keys=True, default=str)


def _plain(text: str) -> str:
    """Spacing, letter case and the way in which a letter is composed make no other prompt."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
