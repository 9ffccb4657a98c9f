"""The terminal. Nobody's text is read as markup."""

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
    """`text` without the characters by which a log or a model could drive the terminal."""
    return _CONTROL.sub("", text)


def reserve_stdout() -> None:
    """Send all prose to stderr, so that stdout holds one document and nothing else."""
    out.stderr = True


def say(text: str, style: str = "") -> None:
    out.print(Text(plain(text), style))


def warn(text: str) -> None:
    err.print(Text.assemble(("warning: ", "yellow"), plain(text)))


def fail(text: str) -> None:
    err.print(Text.assemble(("error: ", "bold red"), plain(text)))


def table(header: list[str], rows: list[list[str | Text]]) -> None:
    grid = Table(*header, box=None, pad_edge=False, header_style="bold")
    for column in grid.columns:
        column.overflow = "fold"
    for row in rows:
        grid.add_row(*(Text(plain(cell)) if isinstance(cell, str) else cell for cell in row))
    (out if out.is_terminal else Console(width=10_000, stderr=out.stderr)).print(grid, soft_wrap=False)


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


@contextlib.contextmanager
def bytes_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A progress bar where there is a terminal. Yields the function that advances it."""
    from rich import progress

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    label = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(label, *columns, console=out, transient=True, disable=not out.is_terminal) as bar:
        task = bar.add_task(plain(title), total=total)
        yield lambda size: bar.advance(task, size)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
