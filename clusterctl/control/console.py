"""Prints messages, tables and progress bars to the terminal. No text is interpreted as Rich markup."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

if isinstance(sys.stdout, io.TextIOWrapper):  # a log or a model may print what the locale cannot
    sys.stdout.reconfigure(errors="replace")

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Returns `text` without the control characters with which a log or a model could drive the terminal."""
    return _CONTROL.sub("", text)


def reserve_stdout() -> None:
    """Sends all later messages to stderr, so that stdout holds one document and nothing else."""
    out.stderr = True


def say(text: str, style: str = "") -> None:
    out.print(Text(plain(text), style))


def warn(text: str) -> None:
    err.print(Text.assemble(("warning: ", "yellow"), plain(text)))


def fail(text: str) -> None:
    err.print(Text.assemble(("error: ", "bold red"), plain(text)))


def table(header: list[str], rows: list[list[str | Text]]) -> None:
    """Prints a table. Long cells are folded at a terminal, but not in output that is piped."""
    grid = Table(*header, box=None, pad_edge=False, header_style="bold")
    for column in grid.columns:
        column.overflow = "fold"
    for row in rows:
        cells = [Text(plain(cell)) if isinstance(cell, str) else cell for cell in row]
        grid.add_row(*cells)

    output = out if out.is_terminal else Console(width=10_000, stderr=out.stderr)
    output.print(grid, soft_wrap=False)


def count(number: float, noun: str) -> str:
    """Returns the number with the noun in singular or plural, such as "1 job" or "2 jobs"."""
    ending = "" if number == 1 else "s"
    return f"{number:g} {noun}{ending}"


def can_ask() -> bool:
    """True if stdin and stderr are terminals, so that the user can be prompted."""
    return sys.stdin.isatty() and sys.stderr.isatty()


@contextlib.contextmanager
def bytes_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar if the output is a terminal.

    Yields a function that advances the bar by some bytes.
    """
    from rich import progress

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    label = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(label, *columns, console=out, transient=True, disable=not out.is_terminal) as bar:
        task = bar.add_task(plain(title), total=total)
        yield lambda size: bar.advance(task, size)


def duration(seconds: float) -> str:
    """Formats a duration in its two largest units, such as "2h05m", "3m20s" or "7s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    if minutes:
        return f"{minutes}m{seconds:02}s"
    return f"{seconds}s"
