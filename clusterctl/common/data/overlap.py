"""Finds the training rows whose prompts are also held out."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence

from clusterctl.common.data.conversations import Conversation
from clusterctl.common.runfolder.records import warn
from clusterctl.errors import BadInput

Key = Callable[[Conversation], tuple[str, ...]]


class Overlap:
    """Compares rows by the user's words. Two chats overlap if one has all of the other's questions, in a row.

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
        self.lengths = {*map(len, self.held_out)}
        self.held_out_parts = {part for questions in self.held_out for part in _shorter_runs(questions)}
        self.seen = 0
        self.count = 0  # of the rows seen, those that are held out

    def holds(self, conversation: Conversation) -> bool:
        found = bool(self.held_out) and self._is_held_out(self.key(conversation))
        self.seen += 1
        self.count += found
        return found

    def _is_held_out(self, key: tuple[str, ...]) -> bool:
        if self.key is not _questions:
            return key in self.held_out
        runs = (key[at : at + length] for length in self.lengths for at in range(len(key) - length + 1))
        return key in self.held_out_parts or any(run in self.held_out for run in runs)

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


def _shorter_runs(questions: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return each question alone, and each start of the chat."""
    return [part for at in range(len(questions)) for part in (questions[at : at + 1], questions[: at + 1])]


def _questions(conversation: Conversation) -> tuple[str, ...]:
    asked = tuple(_plain(one["content"]) for one in conversation.messages if one["role"] == "user")
    return asked or _all_but_replies(conversation)


def _all_but_replies(conversation: Conversation) -> tuple[str, ...]:
    return tuple(_plain(one["content"]) for one in conversation.messages if one["role"] != "assistant")


def _whole_row(conversation: Conversation) -> tuple[str, ...]:
    return (json.dumps(conversation.row, sort_keys=True, default=str),)


def _plain(text: str) -> str:
    """Spacing, letter case and the way in which a letter is composed make no other prompt."""
    words = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return re.sub(r" (?=\W)|(?<=\W) ", "", words)
