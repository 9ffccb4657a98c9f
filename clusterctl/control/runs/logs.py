"""Reads a run's output line by line.

A progress bar ends each of its updates with a carriage return, and each update counts as a line.
"""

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

FIRST_WINDOW = 1 << 16  # how many bytes `LogReader.last` first reads from the end of the log
LARGEST_REPLY = 4 << 20  # more is streamed, which without SSH means reading the file from its start

_ENDING = re.compile(rb"(\r\n|\r|\n)")


class Line(NamedTuple):
    """One line of a run's output, or one update of a progress bar."""

    text: str
    progress: bool = False  # an update of a progress bar, which the next line replaces on a terminal
    repeated: bool = False  # the previous update again, because a newline now keeps it on the screen


Show = Callable[[Iterable[Line]], object]  # receives each batch of new lines


class Splitter:
    """Cuts bytes, which arrive in pieces of any size, into lines."""

    def __init__(self) -> None:
        self._pending = bytearray()  # the text that has no line ending yet
        self._yielded = 0  # how many of the pending bytes `pause` has already yielded
        self._after_return = False
        self._update = ""  # the latest update of a progress bar since the last newline

    def feed(self, piece: bytes) -> Iterator[Line]:
        """Adds the next bytes of the output, and yields the lines that they complete."""
        *parts, rest = _ENDING.split(piece)
        for text, ending in zip(parts[::2], parts[1::2], strict=True):
            self._pending += text
            yield from self._take(progress=ending == b"\r")
            self._pending.clear()
            self._yielded = 0
            self._after_return = ending == b"\r"
        self._pending += rest

    def pause(self) -> Iterator[Line]:
        """Yields a progress bar's unfinished update. Call this when there are no more bytes for now.

        tqdm writes the carriage return before an update, so an update ends only when the next one begins.
        """
        if self._after_return:
            yield from self._take(progress=True)

    def end(self) -> Iterator[Line]:
        """Yields the last line of the output, if that line has no ending."""
        if self._pending:
            yield from self.feed(b"\n")

    def _take(self, progress: bool) -> Iterator[Line]:
        """Yields the pending text as a line, unless it is a progress update that was already yielded."""
        fresh = len(self._pending) > self._yielded
        text = self._pending.decode(errors="replace") if fresh else self._update
        self._yielded = len(self._pending)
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
        """Returns the log's last `count` lines. It reads ever larger parts of the file's end."""
        window = FIRST_WINDOW
        size = 0
        while True:
            if window <= LARGEST_REPLY:
                size, encoded = self._store.remote(file_io.last_bytes)(self._path, window)
                pieces: Iterable[bytes] = [base64.b64decode(encoded)]
            else:
                pieces = self._store.read(self._path, max(0, size - window))

            self._offset = max(0, size - window)
            self._splitter = Splitter()
            lines = _last(self._lines(pieces, to_end), count + 1)  # the first line may be incomplete
            if len(lines) > count or window >= size:
                return _last(lines, count)
            window *= 8

    def _lines(self, pieces: Iterable[bytes], to_end: bool) -> Iterator[Line]:
        for piece in pieces:
            self._offset += len(piece)
            yield from self._splitter.feed(piece)

        if to_end:
            yield from self._splitter.end()
        else:
            yield from self._splitter.pause()


def _last(lines: Iterable[Line], count: int) -> deque[Line]:
    """Returns the last `count` lines. A repeated progress update replaces the line that it repeats."""
    kept: deque[Line] = deque()
    for line in lines:
        if line.repeated and kept:
            kept.pop()
        kept.append(line._replace(repeated=False) if line.repeated else line)
        if len(kept) > count:
            kept.popleft()
    return kept


def each_text(take: Callable[[str], object]) -> Show:
    """Returns a callback for `read_lines` that passes each line's text to `take`, except for repeats."""

    def show(lines: Iterable[Line]) -> None:
        for line in lines:
            if not line.repeated:
                take(line.text)

    return show


def read_lines(target: Target, run: Run, show: Show, to_the_end: bool, tail: int | None) -> None:
    """Passes a run's output to `show`, in batches of lines.

    With `tail`, it starts that many lines before the end. With `to_the_end`, it continues until the run ends.
    For a job that has no run folder, the log that Ray kept is read.
    """
    log = LogReader(target.store, run.id)
    shown_from_ray = 0

    def show_new(now: Run, count: int | None = None) -> None:
        nonlocal shown_from_ray
        if now.has_folder:
            to_end = not (to_the_end and now.live)
            show(log.new(to_end) if count is None else log.last(count, to_end))
        elif now.status != protocol.PENDING:
            texts = target.live_api.job_log(now.submission).splitlines()
            lines = map(Line, texts[shown_from_ray:])
            shown_from_ray = len(texts)
            show(lines if count is None else _last(lines, count))

    show_new(run, tail)
    if to_the_end and run.live:
        follow(target, run, show_new)
