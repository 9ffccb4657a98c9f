"""Finds the training rows whose prompts are also in the held-out (evaluation) data."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence

from clusterctl.common.data.conversations import Conversation
from clusterctl.common.runfolder.records import warn
from clusterctl.errors import BadInput

Key = Callable[[Conversation], tuple[str, ...]]


class Overlap:
    """Detects and counts the training rows that repeat a held-out row.

    Rows are compared by their user messages: two chats overlap if all user messages of one chat appear
    consecutively in the other.

    If most held-out rows have the same user messages, the task must be stated elsewhere: in the system
    message, or in the columns that an agent's `reset` reads. Rows are then compared by those too.
    """

    def __init__(self, held_out: Sequence[Conversation], whole_rows: bool) -> None:
        keys: list[Key] = [_questions, _all_but_replies]
        if whole_rows:
            keys.append(_whole_row)

        # Use the coarsest key that still tells at least half of the held-out rows apart.
        distinct_rows = len(set(map(keys[-1], held_out)))
        for key in keys:
            self.key = key
            self.held_out = set(map(key, held_out))
            distinct_keys = len(self.held_out)
            if distinct_keys == distinct_rows or (distinct_keys > 1 and 2 * distinct_keys >= distinct_rows):
                break

        self.lengths = {*map(len, self.held_out)}
        self.held_out_parts = {part for questions in self.held_out for part in _shorter_runs(questions)}
        self.seen = 0
        self.count = 0  # of the rows seen, those that are held out

    def holds(self, conversation: Conversation) -> bool:
        """Returns whether a training row repeats a held-out row, and counts the row for `report`."""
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
        """Warns of the dropped training rows, or raises BadInput if too few rows remain.

        `step` is the number of rows in one training step, and that many must remain. If the data was smaller
        than one step to begin with, half of its rows must remain.
        """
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
    """Returns the parts of a chat that count as overlap: each single question, and each prefix."""
    return [part for at in range(len(questions)) for part in (questions[at : at + 1], questions[: at + 1])]


def _questions(conversation: Conversation) -> tuple[str, ...]:
    """Returns a conversation's user messages, normalized; if there are none, all but the replies."""
    asked = tuple(_plain(one["content"]) for one in conversation.messages if one["role"] == "user")
    return asked or _all_but_replies(conversation)


def _all_but_replies(conversation: Conversation) -> tuple[str, ...]:
    return tuple(_plain(one["content"]) for one in conversation.messages if one["role"] != "assistant")


def _whole_row(conversation: Conversation) -> tuple[str, ...]:
    return (json.dumps(conversation.row, sort_keys=True, default=str),)


def _plain(text: str) -> str:
    """Normalizes a prompt for comparison, so that spacing, letter case and Unicode form do not matter."""
    words = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return re.sub(r" (?=\W)|(?<=\W) ", "", words)
