"""Waits for a run to be ready, and tells the user why the run is queued or how it has ended."""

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
    """Prints the reason why a run is queued, each time that the reason changes."""

    _said = ""

    def show(self, run: Run) -> None:
        if run.status == protocol.QUEUED and run.message != self._said:
            self._said = run.message
            console.say(f"{run.status}: {run.message}", "yellow")


class _Found(Exception):
    """Carries the result of `follow_until` out of the polling loop."""


def follow_until(target: Target, run: Run, on_poll: Callable[[Run], T | None]) -> T:
    """Polls a run until `on_poll` returns a true value, and returns that value.

    Raises an error if the run ends first.
    """

    def check(now: Run) -> None:
        found = on_poll(now)
        if found:
            raise _Found(found)

    try:
        ended = follow(target, run, check)
    except _Found as found:
        return found.args[0]
    raise Error(ending(target, ended))


def ending(target: Target, run: Run) -> str:
    """Describes how a run has ended, with the first error in its log if it has failed."""
    lines = (line.text for line in LogReader(target.store, run.id).new(to_end=True))
    cause = first_cause(lines) if run.status == protocol.FAILED else None

    text = f"{run.id} {run.status}"
    if run.message:
        text += f": {run.message}"
    if cause and cause.line not in text:
        text += f"\nThe first error: {cause.line}"
    return text
