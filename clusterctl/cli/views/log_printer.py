"""Prints the lines of a run's log."""

from collections.abc import Iterable
from typing import Self

from rich.cells import set_cell_size

from clusterctl.control import console
from clusterctl.control.runs.logs import Line

ERASE_LINE = "\r\x1b[K"


class LogPrinter:
    """Prints log lines. On a terminal a progress bar is redrawn in place; elsewhere each update is a line.

    Leaving the `with` block ends the line of an unfinished progress bar.
    """

    def __init__(self) -> None:
        self._file = console.out.file  # rich would take 50 times as long for each line
        self._redraws = self._file.isatty() and not console.out.is_dumb_terminal
        self._in_bar = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._in_bar:
            print(file=self._file, flush=True)

    def show(self, lines: Iterable[Line]) -> None:
        width = console.out.width - 1  # an update that wrapped could not be erased
        for line in lines:
            text = console.plain(line.text)
            if self._redraws:
                erase = ERASE_LINE if self._in_bar else ""
                if line.progress:
                    self._file.write(erase + set_cell_size(text.expandtabs(), width).rstrip())
                else:
                    self._file.write(f"{erase}{text}\n")
                self._in_bar = line.progress
            elif not line.repeated:
                self._file.write(f"{text}\n")
        self._file.flush()
