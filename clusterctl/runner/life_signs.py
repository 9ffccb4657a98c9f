"""A heartbeat between the runner and its helper processes, so that a frozen helper is noticed.

The helper prints an empty line each second, and the runner reads the helper's output with a time limit.
"""

import contextlib
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO

START_SECONDS = 60  # the time allowed for the helper's first output
SILENT_SECONDS = 15  # without further output, after which the helper counts as frozen
LOOK_SECONDS = 0.1


class Frozen(Exception):
    """Raised when a helper process has printed nothing, not even its heartbeat, for too long."""


def show() -> None:
    """Starts the heartbeat in a helper process: a thread that prints an empty line each second."""

    def beat() -> None:
        with contextlib.suppress(OSError):  # the runner has ended
            while os.write(sys.stdout.fileno(), b"\n"):
                time.sleep(1)

    threading.Thread(target=beat, daemon=True).start()


def lines(pipe: IO[bytes], patience: Callable[[], float] = lambda: SILENT_SECONDS) -> Iterator[str]:
    """Yields the non-empty lines of a helper's output until the helper ends. Raises Frozen if it goes silent.

    `patience` returns the allowed seconds of silence, and is called at each poll.
    """
    has_started = False
    silence = 0.0
    rest = b""
    while True:
        limit = patience()
        if not select.select([pipe], [], [], LOOK_SECONDS)[0]:
            silence += LOOK_SECONDS  # not clock time, which also passes while this process is frozen
            if silence > (limit if has_started else START_SECONDS):
                raise Frozen
            continue

        piece = os.read(pipe.fileno(), 1 << 16)
        if not piece:
            return

        *whole, rest = (rest + piece).split(b"\n")
        has_started = True
        silence = 0.0
        yield from (line.decode(errors="replace") for line in whole if line)
