"""Reads a run's output. A progress bar ends its updates with a carriage return; each counts as a line."""

import base64
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from clusterctl.common.runfolder import protocol
from clusterctl.control.runs.follow import follow
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import Store
from clusterctl.control.runs.target import Target
from clusterctl.node.files import file_io

FIRST_WINDOW = 1 << 16  # bytes from the end in which `last` looks first
LARGEST_REPLY = 4 << 20  # more is streamed, which without SSH means reading the file from its start

_ENDING = re.compile(rb"(\r\n|\r|\n)")


class Line(NamedTuple):
    text: str
    progress: bool = False  # an update of a progress bar, which the next line replaces on a terminal
    repeated: bool = False  # the previous update again, because a newline now keeps it on the screen


Show = Callable[[Iterable[Line]], object]


class Splitter:
    """Cuts bytes, which arrive in pieces of any size, into lines."""

    def __init__(self) -> None:
        self._open = bytearray()  # the text that has no ending yet
        self._given = 0  # how much of it `pause` has given out
        self._after_return = False
        self._update = ""  # the last update since a newline

    def feed(self, piece: bytes) -> Iterator[Line]:
        *parts, rest = _ENDING.split(piece)
        for text, ending in zip(parts[::2], parts[1::2], strict=True):
            self._open += text
            yield from self._take(progress=ending == b"\r")
            self._open.clear()
            self._given = 0
            self._after_return = ending == b"\r"
        self._open += rest

    def pause(self) -> Iterator[Line]:
        """Yields a progress bar's latest update when the input runs out. tqdm ends it only with the next."""
        if self._after_return:
            yield from self._take(progress=True)

    def end(self) -> Iterator[Line]:
        if self._open:
            yield from self.feed(b"\n")

    def _take(self, progress: bool) -> Iterator[Line]:
        fresh = len(self._open) > self._given
        text = self._open.decode(errors="replace") if fresh else self._update
        self._given = len(self._open)
        self._update = text if progress else ""
        if fresh or not progress:
            yield Line(text, progress, repeated=bool(text) and not fresh)


class LogReader:
    """Reads each line of a run's log.txt once."""

    def __init__(self, store: Store, run_id: str, offset: int = 0) -> None:
        self._store = store
        self._path = f"{run_id}/{protocol.LOG}"
        self._offset = offset
        self._splitter = Splitter()

    def new(self, to_end: bool = False) -> Iterator[Line]:
        """Yields the lines added since the last call. With `to_end`, also a last line with no ending."""
        return self._lines(self._store.read(self._path, self._offset), to_end)

    def last(self, count: int, to_end: bool = False) -> Iterable[Line]:
        """Returns the last `count` lines. It reads ever larger windows at the end of the file."""
        window = FIRST_WINDOW
        size = 0
        while True:
            if window <= LARGEST_REPLY:
                size, encoded = self._store.remote(file_io.last_bytes)(self._path, window)
                pieces: Iterable[bytes] = [base64.b64decode(encoded)]
            else:
                pieces = self._store.read(self._path, max(0, size - window))
            self._offset, self._splitter = max(0, size - window), Splitter()
            lines = _last(self._lines(pieces, to_end), count + 1)  # the window may cut the first in two
            if len(lines) > count or window >= size:
                return _last(lines, count)
            window *= 8

    def _lines(self, pieces: Iterable[bytes], to_end: bool) -> Iterator[Line]:
        for piece in pieces:
            self._offset += len(piece)
            yield from self._splitter.feed(piece)
        yield from self._splitter.end() if to_end else self._splitter.pause()


def _last(lines: Iterable[Line], count: int) -> deque[Line]:
    kept: deque[Line] = deque()
    for line in lines:
        if line.repeated and kept:
            kept.pop()
        kept.append(line._replace(repeated=False) if line.repeated else line)
        if len(kept) > count:
            kept.popleft()
    return kept


def each_text(take: Callable[[str], object]) -> Show:
    """Returns a `Show` that calls `take` with the text of each line, once."""
    return lambda lines: [take(line.text) for line in lines if not line.repeated]


def read_lines(target: Target, run: Run, show: Show, to_the_end: bool, tail: int | None) -> None:
    """Call `show` with each batch of new lines. A job with no folder has only the log that Ray kept."""
    log = LogReader(target.store, run.id)
    shown_from_ray = 0

    def look(now: Run, count: int | None = None) -> None:
        nonlocal shown_from_ray
        if now.has_folder:
            to_end = not (to_the_end and now.live)
            show(log.new(to_end) if count is None else log.last(count, to_end))
        elif now.status != protocol.PENDING:
            texts = target.live_api.job_log(now.submission).splitlines()
            lines = map(Line, texts[shown_from_ray:])
            shown_from_ray = len(texts)
            show(lines if count is None else _last(lines, count))

    look(run, tail)
    if to_the_end and run.live:
        follow(target, run, look)
