"""Draws one screen of `clusterctl watch`. It needs 80 columns, and never shows a fact by colour alone."""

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
from clusterctl.cli.views.text_charts import BLOCKS, draw_curves, figure, one_line
from clusterctl.cli.views.time_left import time_left
from clusterctl.common.runfolder.protocol import RUNNING
from clusterctl.control import console
from clusterctl.control.cluster.status import ALIVE, NodeStatus
from clusterctl.control.cluster.usage import NodeUsage
from clusterctl.control.runs.forecast import Forecast
from clusterctl.control.runs.metrics import MetricsReader, SampleRecord
from clusterctl.control.runs.runs import Run


@dataclass(frozen=True)
class Progress:
    """What `watch` shows of one run: its metrics, its newest samples, and the forecast of its end."""

    run: Run
    metrics: MetricsReader
    samples: list[SampleRecord]
    forecast: Forecast = field(default_factory=Forecast)


@dataclass(frozen=True)
class Frame:
    """The state of the cluster and its runs at one poll of `watch`."""

    cluster: str
    nodes: list[tuple[NodeStatus, NodeUsage | None]]
    queue: list[Run]
    runs: list[Progress]
    problem: str
    taken: float = field(default_factory=time.time)


@dataclass(frozen=True)
class LineLimits:
    """The number of lines that each part of the screen of `watch` may take."""

    listed: int  # for each of the lists of nodes, GPUs and queued runs
    curve: int
    samples: int


# From the most detail to the least. `draw` uses the first level that fits the terminal.
DETAIL_LEVELS = [
    LineLimits(listed=10_000, curve=5, samples=4),
    LineLimits(listed=8, curve=4, samples=3),
    LineLimits(listed=4, curve=3, samples=2),
    LineLimits(listed=3, curve=2, samples=1),
    LineLimits(listed=3, curve=1, samples=1),
    LineLimits(listed=2, curve=1, samples=0),
]


def draw(frame: Frame, screen: Console, height: int | None = None) -> Group:
    """Draws the nodes, the queue and the runs in as much detail as fits in `height` lines."""
    for limits in DETAIL_LEVELS:
        parts = [
            *_heading(frame),
            *_nodes(frame, limits),
            *_gpus(frame, limits),
            *_queue(frame.queue, limits),
        ]
        for progress in frame.runs:
            parts += _run(progress, limits, screen.width)
        if not frame.runs and not frame.queue:
            parts += ["", one_line("No runs yet", "dim")]
        drawing = Group(*parts)
        if height is None or len(screen.render_lines(drawing, pad=False)) <= height:
            break
    return drawing


def _heading(frame: Frame) -> list[RenderableType]:
    """Draws the top line, with the cluster's name, its counts and the time, and then any problem."""
    alive = sum(node.state == ALIVE for node, _ in frame.nodes)
    running = sum(progress.run.status == RUNNING for progress in frame.runs)
    counts = [f"{alive} of {console.count(len(frame.nodes), 'node')} alive"]
    if running:
        counts.append(f"{running} running")
    if frame.queue:
        counts.append(f"{len(frame.queue)} queued")

    line = Table.grid(expand=True)
    line.add_column()
    line.add_column(justify="right")
    line.add_row(
        Text.assemble((frame.cluster, "bold"), "  ", ", ".join(counts)),
        one_line(time.strftime("%H:%M:%S", time.localtime(frame.taken)), "dim"),
    )
    return [line, one_line(frame.problem, "red")] if frame.problem else [line]


def _nodes(frame: Frame, limits: LineLimits) -> list[RenderableType]:
    """Draws the table of nodes, with each node's state and its use of CPU, memory and GPUs."""
    nodes = frame.nodes
    if len(nodes) > limits.listed:  # not all nodes fit, so list the nodes that are not alive first
        nodes = sorted(nodes, key=lambda pair: pair[0].state == ALIVE)

    with_gpus = any(node.resources.get("GPU") or (used and used.gpus) for node, used in nodes)
    header = ["NODE", "STATE", "CPU", "MEMORY"]
    if with_gpus:
        header += ["GPU USE", "GPU MEMORY"]

    table = Table(*header, box=None, pad_edge=False, header_style="dim")
    for node, used in nodes[: limits.listed]:
        name = one_line(f"{node.name} (head)" if node.head else node.name)
        name.truncate(20, overflow="ellipsis")
        cells = [name, tables.state(node.state), *_usage(node, used)]
        table.add_row(*cells[: len(header)])
    return ["", table, *_more(len(nodes) - limits.listed)]


def _gpus(frame: Frame, limits: LineLimits) -> list[RenderableType]:
    """Draws a line for each group of GPUs that are in the same state."""
    lines = tables.gpu_lines([node for node, _ in frame.nodes])
    if not lines:
        return []

    for line in lines:
        line.no_wrap = True
        line.overflow = "ellipsis"
    return ["", *lines[: limits.listed], *_more(len(lines) - limits.listed)]


def _usage(node: NodeStatus, used: NodeUsage | None) -> list[Text]:
    """Returns a node's table cells for its use of CPU, memory, GPUs and GPU memory."""
    cells = [Text()] * 2
    if used:
        cells = [Text(f"{used.cpu_percent:3.0f}%"), _memory_cell(used.memory_used, used.memory_total)]
    if not used or not used.gpus:
        count = node.resources.get("GPU")
        return [*cells, Text(f"{count:g}, not measured" if count else "", "dim")]

    bars = "".join(_utilization_bar(gpu.percent) for gpu in used.gpus)
    known = [gpu.percent for gpu in used.gpus if gpu.percent is not None]
    mean = f" {fmean(known):3.0f}%" if known else ""
    memory_used = sum(gpu.memory_used for gpu in used.gpus)
    memory_total = sum(gpu.memory_total for gpu in used.gpus)
    return [*cells, Text.assemble((bars, "cyan"), mean), _memory_cell(memory_used, memory_total)]


def _utilization_bar(percent: float | None) -> str:
    """Returns a block character whose height shows how busy a GPU is, or "?" if that is unknown."""
    if percent is None:
        return "?"
    return BLOCKS[1 + round(percent * 0.07)]


def _memory_cell(used: int, total: int) -> Text:
    return Text(f"{used / 2**30:.0f}/{total / 2**30:.0f} GiB")


def _more(count: int) -> list[RenderableType]:
    """Returns the line "and N more" for a list that was cut short, or no line if nothing was cut."""
    return [one_line(f"and {count} more", "dim")] if count > 0 else []


def _queue(queue: list[Run], limits: LineLimits) -> list[RenderableType]:
    """Draws a line for each waiting run, with its status, its ID and the reason why it waits."""
    if not queue:
        return []

    separator = Text("  ", no_wrap=True, overflow="ellipsis")
    lines = []
    for run in queue[: limits.listed]:
        lines.append(
            separator.join([tables.state(run.status), one_line(run.id), one_line(run.message, "dim")])
        )
    return ["", *lines, *_more(len(queue) - limits.listed)]


def _run(progress: Progress, limits: LineLimits, width: int) -> list[RenderableType]:
    """Draws one run: a title with its status and step, any advice, its curves, and its newest samples."""
    run = progress.run
    metrics = progress.metrics
    title = Text.assemble(one_line(run.id, "bold"), "  ", tables.state(run.status), _step_and_time(progress))
    parts: list[RenderableType] = ["", Rule(title, align="left", style="dim")]

    remark = run.message.partition("\n")[0] or " ".join(run.settings)
    if remark:
        parts.append(one_line(remark, "dim"))
    if progress.forecast.advice and limits.samples:
        parts.append(Text(str(progress.forecast.advice), "cyan"))

    if metrics.curves:
        parts.append(draw_curves(metrics.curves, width, limits.curve))
    else:
        parts.append(one_line(f"No metrics{' yet' if run.live else ''}", "dim"))

    if progress.samples and limits.samples:
        if limits.samples > 2:
            parts.append("")
        if "agent/turns" in metrics.curves:
            parts += _conversation(progress.samples[0], limits)
        else:
            parts.append(_samples(progress.samples[: limits.samples], width))
    return parts


def _step_and_time(progress: Progress) -> str:
    """Returns the end of a run's title: its step, and the time left or else the time taken so far."""
    run = progress.run
    metrics = progress.metrics
    text = ""
    if metrics.curves:
        text = f"  step {metrics.step}"
        if metrics.steps:
            text += f"/{metrics.steps}"

    if progress.forecast.ends:
        return f"{text}  {time_left(progress.forecast.ends)}"
    ended = time.time() if run.live else run.ended
    return f"{text}  {console.duration(max(0, ended - run.started))}" if ended else text


def _conversation(sample: SampleRecord, limits: LineLimits) -> list[RenderableType]:
    """Draws an agent's episode: in full at the highest level of detail, and else only its last messages."""
    reward = "" if sample.reward is None else f", reward {figure(sample.reward)}"
    heading = one_line(f"EPISODE (step {sample.step}{reward})", "dim")
    messages = [f"[prompt] {sample.prompt}", *re.split(r"\n(?! )", sample.response)]
    lines = [one_line(text, "" if text.startswith("[assistant]") else "dim") for text in messages]
    if limits is DETAIL_LEVELS[0]:
        return [heading, *(Text(line.plain, line.style) for line in lines)]

    shown = lines[-3 * limits.samples :]
    left_out = len(lines) - len(shown)
    if left_out:
        return [heading, one_line(f"{left_out} earlier messages", "dim"), *shown]
    return [heading, *shown]


def _samples(samples: list[SampleRecord], width: int) -> Table:
    """Draws a table of samples: each reward, the end of the prompt, and the start of the response.

    The end of a prompt is shown because prompts usually differ there.
    """
    table = Table(box=None, pad_edge=False, header_style="dim")
    heading = f"PROMPT (step {samples[0].step})"
    longest = max(len(heading), *(one_line(sample.prompt).cell_len for sample in samples))
    prompt_width = max(1, min(longest, (width - 10) * 2 // 5))

    table.add_column("REWARD", justify="right", width=6)
    table.add_column(heading, max_width=prompt_width)
    table.add_column("RESPONSE", max_width=width - 10 - prompt_width, no_wrap=True)

    for sample in samples:
        prompt = one_line(sample.prompt).plain
        table.add_row(
            "" if sample.reward is None else figure(sample.reward),
            one_line(_end(prompt, prompt_width), "dim"),
            one_line(sample.response),
        )
    return table


def _end(text: str, width: int) -> str:
    """Returns as much of the end of `text` as fits in `width` columns, after an ellipsis if it was cut."""
    end = text[-width - 1 :]
    while cell_len(end) > width:
        end = "…" + end[2:]
    return end
