"""Waits for a run to be ready, and says what it waits for or how it has ended."""

from collections.abc import Callable
from typing import TypeVar

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.runs.failures import first_cause
from clusterctl.control.runs.follow import follow
from clusterctl.control.runs.logs import LogReader
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.errors import Error

T = TypeVar("T")


class Queue:
    """Says what a run waits for, each time that changes."""

    _said = ""

    def show(self, run: Run) -> None:
        if run.status == protocol.QUEUED and run.message != self._said:
            self._said = run.message
            console.say(f"{run.status}: {run.message}", "yellow")


class _Found(Exception):
    pass


def follow_until(target: Target, run: Run, look: Callable[[Run], T | None]) -> T:
    """Returns the first true result of `look`. It is an error if the run ends before that."""

    def check(now: Run) -> None:
        found = look(now)
        if found:
            raise _Found(found)

    try:
        raise Error(ending(target, follow(target, run, check)))
    except _Found as found:
        return found.args[0]


def ending(target: Target, run: Run) -> str:
    """Describes how a run has ended, with the first error in its log if it has failed."""
    lines = (line.text for line in LogReader(target.store, run.id).new(to_end=True))
    cause = first_cause(lines) if run.status == protocol.FAILED else None
    text = f"{run.id} {run.status}" + (f": {run.message}" if run.message else "")
    return text + (f"\nThe first error: {cause.line}" if cause and cause.line not in text else "")
