"""One frame of `watch`. It needs 80 columns, and says nothing by colour alone."""

import re
import time
from dataclasses import dataclass, field
from statistics import fmean

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from clusterctl.cli.views import tables
from clusterctl.cli.views.time_left import time_left
from clusterctl.common.runfolder.protocol import RUNNING
from clusterctl.control import console
from clusterctl.control.cluster.status import ALIVE, NodeStatus
from clusterctl.control.cluster.usage import NodeUsage
from clusterctl.control.runs.forecast import Forecast
from clusterctl.control.runs.metrics import Curve, MetricsReader, SampleRecord, latest, thin
from clusterctl.control.runs.runs import Run

BLOCKS = " ▁▂▃▄▅▆▇█"
CURVES = {"reward/mean": "reward", "kl": "KL", "response/length": "length"}
COLOURS = ("green", "magenta", "blue")


@dataclass(frozen=True)
class Progress:
    run: Run
    metrics: MetricsReader
    samples: list[SampleRecord]
    forecast: Forecast = field(default_factory=Forecast)


@dataclass(frozen=True)
class Frame:
    cluster: str
    nodes: list[tuple[NodeStatus, NodeUsage | None]]
    queue: list[Run]
    runs: list[Progress]
    problem: str
    taken: float = field(default_factory=time.time)


@dataclass(frozen=True)
class LineLimits:
    """How many lines each part of a frame may take."""

    listed: int  # nodes, GPUs, and queued runs
    curve: int
    samples: int


ROOMS = [LineLimits(*row) for row in ((10_000, 5, 4), (8, 4, 3), (4, 3, 2), (3, 2, 1), (3, 1, 1), (2, 1, 0))]


def draw(frame: Frame, screen: Console, height: int | None = None) -> Group:
    """Draw the frame in as much detail as fits in `height` lines."""
    for limits in ROOMS:
        parts = [
            *_heading(frame),
            *_nodes(frame, limits),
            *_gpus(frame, limits),
            *_queue(frame.queue, limits),
        ]
        for progress in frame.runs:
            parts += _run(progress, limits, screen.width)
        if not frame.runs and not frame.queue:
            parts += ["", _line("No runs yet", "dim")]
        drawing = Group(*parts)
        if height is None or len(screen.render_lines(drawing, pad=False)) <= height:
            break
    return drawing


def _line(text: str, style: str = "") -> Text:
    return Text(" ".join(console.plain(text).split()), style, no_wrap=True, overflow="ellipsis")


def _heading(frame: Frame) -> list[RenderableType]:
    alive = sum(node.state == ALIVE for node, _ in frame.nodes)
    running = sum(one.run.status == RUNNING for one in frame.runs)
    counts = [f"{alive} of {console.count(len(frame.nodes), 'node')} alive"]
    counts += [
        f"{count} {word}" for count, word in ((running, "running"), (len(frame.queue), "queued")) if count
    ]
    line = Table.grid(expand=True)
    line.add_column()
    line.add_column(justify="right")
    line.add_row(
        Text.assemble((frame.cluster, "bold"), "  ", ", ".join(counts)),
        _line(time.strftime("%H:%M:%S", time.localtime(frame.taken)), "dim"),
    )
    return [line, _line(frame.problem, "red")] if frame.problem else [line]


def _nodes(frame: Frame, limits: LineLimits) -> list[RenderableType]:
    nodes = frame.nodes
    if len(nodes) > limits.listed:  # those in trouble must stay in sight
        nodes = sorted(nodes, key=lambda pair: pair[0].state == ALIVE)
    with_gpus = any(node.resources.get("GPU") or (used and used.gpus) for node, used in nodes)
    header = ["NODE", "STATE", "CPU", "MEMORY", "GPU USE", "GPU MEMORY"][: 6 if with_gpus else 4]
    table = Table(*header, box=None, pad_edge=False, header_style="dim")
    for node, used in nodes[: limits.listed]:
        name = _line(f"{node.name} (head)" if node.head else node.name)
        name.truncate(20, overflow="ellipsis")
        table.add_row(*[name, tables.state(node.state), *_usage(node, used)][: len(header)])
    return ["", table, *_more(len(nodes) - limits.listed)]


def _gpus(frame: Frame, limits: LineLimits) -> list[RenderableType]:
    lines = tables.gpu_lines([node for node, _ in frame.nodes])
    for line in lines:
        line.no_wrap = True
        line.overflow = "ellipsis"
    return ["", *lines[: limits.listed], *_more(len(lines) - limits.listed)] if lines else []


def _usage(node: NodeStatus, used: NodeUsage | None) -> list[Text]:
    cells = [Text()] * 2
    if used:
        cells = [Text(f"{used.cpu_percent:3.0f}%"), _share(used.memory_used, used.memory_total)]
    if not used or not used.gpus:
        count = node.resources.get("GPU")
        return [*cells, Text(f"{count:g}, not measured" if count else "", "dim")]
    bars = "".join("?" if gpu.percent is None else BLOCKS[1 + round(gpu.percent * 0.07)] for gpu in used.gpus)
    known = [gpu.percent for gpu in used.gpus if gpu.percent is not None]
    return [
        *cells,
        Text.assemble((bars, "cyan"), f" {fmean(known):3.0f}%" if known else ""),
        _share(sum(gpu.memory_used for gpu in used.gpus), sum(gpu.memory_total for gpu in used.gpus)),
    ]


def _share(used: int, total: int) -> Text:
    return Text(f"{used / 2**30:.0f}/{total / 2**30:.0f} GiB")


def _more(count: int) -> list[RenderableType]:
    return [_line(f"and {count} more", "dim")] if count > 0 else []


def _queue(queue: list[Run], limits: LineLimits) -> list[RenderableType]:
    rows = ([tables.state(run.status), _line(run.id), _line(run.message, "dim")] for run in queue)
    lines = [Text("  ", no_wrap=True, overflow="ellipsis").join(row) for row in rows][: limits.listed]
    return ["", *lines, *_more(len(queue) - limits.listed)] if queue else []


def _run(progress: Progress, limits: LineLimits, width: int) -> list[RenderableType]:
    run = progress.run
    metrics = progress.metrics
    title = Text.assemble(_line(run.id, "bold"), "  ", tables.state(run.status), _pace(progress))
    parts: list[RenderableType] = ["", Rule(title, align="left", style="dim")]
    remark = run.message.partition("\n")[0] or " ".join(run.settings)
    if remark:
        parts.append(_line(remark, "dim"))
    if progress.forecast.advice and limits.samples:
        parts.append(Text(str(progress.forecast.advice), "cyan"))
    if metrics.curves:
        parts.append(_curves(metrics.curves, width, limits.curve))
    else:
        parts.append(_line(f"No metrics{' yet' if run.live else ''}", "dim"))
    if progress.samples and limits.samples and "agent/turns" in metrics.curves:
        parts += [""] * (limits.samples > 2) + _conversation(progress.samples[0], limits)
    elif progress.samples and limits.samples:
        parts += [""] * (limits.samples > 2) + [_samples(progress.samples[: limits.samples], width)]
    return parts


def _pace(progress: Progress) -> str:
    run = progress.run
    metrics = progress.metrics
    text = f"  step {metrics.step}" + (f"/{metrics.steps}" if metrics.steps else "") if metrics.curves else ""
    if progress.forecast.ends:
        return f"{text}  {time_left(progress.forecast.ends)}"
    ended = time.time() if run.live else run.ended
    return f"{text}  {console.duration(max(0, ended - run.started))}" if ended else text


def _curves(curves: dict[str, Curve], width: int, height: int) -> Table:
    """Draw PPO's main curves, or else the first metrics that the job wrote."""
    names = sorted(curves, key=lambda name: [*CURVES, name].index(name))[: len(COLOURS)]
    each = (width - 2 * (len(names) - 1)) // len(names)
    grid = Table.grid(padding=(0, 2))
    shown = zip(names, COLOURS, strict=False)
    grid.add_row(*(_curve(CURVES.get(n, n), curves[n], colour, each, height) for n, colour in shown))
    return grid


def _curve(title: str, curve: Curve, colour: str, width: int, height: int) -> Text:
    """Draw a curve as columns of blocks, with its least and greatest value at the left."""
    span = max(1, width - 7)
    points = [value for _, value in thin(curve, span)]
    values = [points[column * len(points) // span] for column in range(span)]
    low = min(values)
    high = max(values)
    levels = [1 + round((value - low) / ((high - low) or 1) * (8 * height - 1)) for value in values]
    labels = {0: figure(low), height - 1: figure(high)} if height > 1 and high > low else {}
    heading = _line(title)
    heading.truncate(max(1, span - 7), overflow="ellipsis")
    text = Text.assemble(" " * 7, heading, " ", (figure(latest(curve)), "bold"), no_wrap=True)
    for row in reversed(range(height)):
        text.append(f"\n{labels.get(row, ''):>6} ", "dim")
        text.append("".join(BLOCKS[min(8, max(0, level - 8 * row))] for level in levels), colour)
    return text


def figure(value: float) -> str:
    """Format a number in at most six characters."""
    if 100 <= abs(value) < 99_999:
        return f"{value:.0f}"
    texts = (f"{value:.{digits}g}" for digits in (3, 2, 1))
    return next((text for text in texts if len(text) <= 6), f"{value:.0e}")


def _conversation(sample: SampleRecord, limits: LineLimits) -> list[RenderableType]:
    """An agent's episode: whole where there is room, and else a line for each of its last messages."""
    reward = "" if sample.reward is None else f", reward {figure(sample.reward)}"
    heading = _line(f"EPISODE (step {sample.step}{reward})", "dim")
    messages = [f"[prompt] {sample.prompt}", *re.split(r"\n(?! )", sample.response)]
    lines = [_line(text, "" if text.startswith("[assistant]") else "dim") for text in messages]
    if limits is ROOMS[0]:
        return [heading, *(Text(line.plain, line.style) for line in lines)]
    shown = lines[-3 * limits.samples :]
    return [
        heading,
        *[_line(f"{len(lines) - len(shown)} earlier messages", "dim")] * (shown != lines),
        *shown,
    ]


def _samples(samples: list[SampleRecord], width: int) -> Table:
    """The end of each prompt, which is where prompts differ, and the start of its response."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    heading = f"PROMPT (step {samples[0].step})"
    longest = max(len(heading), *(_line(sample.prompt).cell_len for sample in samples))
    prompt_width = max(1, min(longest, (width - 10) * 2 // 5))
    table.add_column("REWARD", justify="right", width=6)
    table.add_column(heading, max_width=prompt_width)
    table.add_column("RESPONSE", max_width=width - 10 - prompt_width, no_wrap=True)
    for sample in samples:
        table.add_row(
            "" if sample.reward is None else figure(sample.reward),
            _line(_end(_line(sample.prompt).plain, prompt_width), "dim"),
            _line(sample.response),
        )
    return table


def _end(text: str, width: int) -> str:
    end = text[-width - 1 :]
    while cell_len(end) > width:
        end = "…" + end[2:]
    return end
