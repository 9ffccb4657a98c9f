"""Draws a run's curves with block characters for `clusterctl watch`, and formats short texts and numbers."""

from rich.table import Table
from rich.text import Text

from clusterctl.control import console
from clusterctl.control.runs.metrics import Curve, latest, thin

BLOCKS = " ▁▂▃▄▅▆▇█"  # BLOCKS[n] fills n eighths of a line's height
CURVES = {"reward/mean": "reward", "kl": "KL", "response/length": "length"}  # PPO's main metrics, with titles
COLOURS = ("green", "magenta", "blue")


def one_line(text: str, style: str = "") -> Text:
    """Returns text as a single line without control characters. An ellipsis replaces what does not fit."""
    words = console.plain(text).split()
    return Text(" ".join(words), style, no_wrap=True, overflow="ellipsis")


def figure(value: float) -> str:
    """Formats a number in at most six characters."""
    if 100 <= abs(value) < 99_999:
        return f"{value:.0f}"

    for digits in (3, 2, 1):
        text = f"{value:.{digits}g}"
        if len(text) <= 6:
            return text
    return f"{value:.0e}"


def draw_curves(curves: dict[str, Curve], width: int, height: int) -> Table:
    """Draws up to three curves side by side: PPO's main metrics, or else the first that the job logged."""
    names = [name for name in CURVES if name in curves]
    names += [name for name in curves if name not in CURVES]
    names = names[: len(COLOURS)]

    gaps = 2 * (len(names) - 1)
    curve_width = (width - gaps) // len(names)
    drawings = []
    for name, colour in zip(names, COLOURS, strict=False):
        title = CURVES.get(name, name)
        drawings.append(_draw_curve(title, curves[name], colour, curve_width, height))

    grid = Table.grid(padding=(0, 2))
    grid.add_row(*drawings)
    return grid


def _draw_curve(title: str, curve: Curve, colour: str, width: int, height: int) -> Text:
    """Draws a curve as columns of blocks, with its lowest and highest values at the left."""
    columns = max(1, width - 7)  # the labels at the left take 7 characters
    points = [value for _, value in thin(curve, columns)]
    values = [points[column * len(points) // columns] for column in range(columns)]

    low = min(values)
    high = max(values)
    spread = (high - low) or 1
    # Each column's height in eighths of a line. The lowest value still gets one eighth.
    levels = [1 + round((value - low) / spread * (8 * height - 1)) for value in values]
    labels = {}
    if height > 1 and high > low:
        labels = {0: figure(low), height - 1: figure(high)}

    heading = one_line(title)
    heading.truncate(max(1, columns - 7), overflow="ellipsis")
    text = Text.assemble(" " * 7, heading, " ", (figure(latest(curve)), "bold"), no_wrap=True)

    for row in reversed(range(height)):
        eighths = [min(8, max(0, level - 8 * row)) for level in levels]
        text.append(f"\n{labels.get(row, ''):>6} ", "dim")
        text.append("".join(BLOCKS[count] for count in eighths), colour)
    return text
