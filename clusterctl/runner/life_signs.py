"""A helper process of the runner prints an empty line each second, so that one that is frozen is noticed."""

import contextlib
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO

START_SECONDS = 60  # for the first sign
SILENT_SECONDS = 15  # without another, after which the process counts as frozen
LOOK_SECONDS = 0.1


class Frozen(Exception):
    pass


def show() -> None:
    """The helper's side."""

    def beat() -> None:
        with contextlib.suppress(OSError):  # the runner has ended
            while os.write(sys.stdout.fileno(), b"\n"):
                time.sleep(1)

    threading.Thread(target=beat, daemon=True).start()


def lines(pipe: IO[bytes], patience: Callable[[], float] = lambda: SILENT_SECONDS) -> Iterator[str]:
    """Yields the helper's other lines until it ends, or raises Frozen. `patience` is asked at each look."""
    has_started = False
    silence = 0.0
    rest = b""
    while True:
        limit = patience()
        if not select.select([pipe], [], [], LOOK_SECONDS)[0]:
            silence += LOOK_SECONDS  # not by the clock, which also runs while this process is frozen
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
