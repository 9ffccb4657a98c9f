"""Makes a failed write to stdout or stderr, such as on a full disk, one error wherever it happens."""

import io
import sys
from typing import Any, TextIO


class OutputFailed(Exception):
    """A failed write. Callers would take an OSError or an Error for a node's fault, and try again."""

    def __init__(self, stream: str, cause: OSError) -> None:
        super().__init__(f"cannot write to {stream}: {cause.strerror}. Any submitted run goes on")
        self.reader_left = isinstance(cause, BrokenPipeError)  # as `head` does


class _Output(io.FileIO):
    failed = False  # then the rest is dropped, so that the flush at exit cannot fail again

    def write(self, data: Any, /) -> int:
        try:
            return len(data) if self.failed else super().write(data)
        except OSError as error:
            self.failed = True
            raise OutputFailed(self.name, error) from None


def guard() -> None:
    sys.stdout = sys.stdout and _guarded(sys.stdout, "stdout")  # None if it was closed
    sys.stderr = sys.stderr and _guarded(sys.stderr, "stderr")


def _guarded(stream: Any, name: str) -> TextIO:
    raw = _Output(stream.fileno(), "w", closefd=False)
    raw.name = name
    by_line = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=by_line)
