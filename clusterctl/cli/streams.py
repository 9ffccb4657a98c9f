"""Turns any failed write to stdout or stderr, such as on a full disk, into the exception `OutputFailed`."""

import io
import sys
from typing import Any, TextIO


class OutputFailed(Exception):
    """A write to stdout or stderr has failed.

    This is neither an OSError nor an Error, because callers would take those for a node's failure and retry.
    """

    def __init__(self, stream: str, cause: OSError) -> None:
        super().__init__(f"cannot write to {stream}: {cause.strerror}. Any submitted run goes on")
        self.reader_left = isinstance(cause, BrokenPipeError)  # as when piped into `head`


class _Output(io.FileIO):
    """The file under stdout or stderr. Raises `OutputFailed` at the first write that fails."""

    failed = False  # after a failure, later output is dropped, so that the flush at exit cannot fail again

    def write(self, data: Any, /) -> int:
        if self.failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self.failed = True
            raise OutputFailed(self.name, error) from None


def guard() -> None:
    """Replaces sys.stdout and sys.stderr with streams that raise `OutputFailed` when a write fails."""
    # A stream is None if the process was started with it closed.
    if sys.stdout:
        sys.stdout = _guarded(sys.stdout, "stdout")
    if sys.stderr:
        sys.stderr = _guarded(sys.stderr, "stderr")


def _guarded(stream: Any, name: str) -> TextIO:
    raw = _Output(stream.fileno(), "w", closefd=False)
    raw.name = name
    by_line = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=by_line)
