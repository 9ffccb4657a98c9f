"""Charts and frames, for numbers and sizes that no short run produces."""

import io
import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from clusterctl.cli.views import charts, watch_frame
from clusterctl.control.cluster.status import NodeStatus
from clusterctl.control.cluster.usage import Device, NodeUsage
from clusterctl.control.runs.metrics import MetricsReader, SampleRecord
from clusterctl.control.runs.runs import Run

numbers = st.floats(-1e38, 1e38) | st.integers(-(10**30), 10**30)
curves = st.dictionaries(st.integers(0, 10**12), numbers, min_size=1, max_size=5)


class OneFile:
    def __init__(self, rows):
        self.data = "".join(json.dumps(row) + "\n" for row in rows).encode()

    def read(self, path, offset):
        return [self.data[offset:]]


def drawn(curve, text, nodes, runs):
    rows = [
        dict.fromkeys(("reward/mean", "kl", "time/step"), v) | {"step": s, "steps": 9}
        for s, v in curve.items()
    ]
    used = NodeUsage(
        50, 1 << 40, 1 << 41, [Device(index, index * 14, 1 << 35, 1 << 36) for index in range(8)]
    )
    states = ["alive"] * (nodes - 1) + ["dead"]
    run = Run("a-1", "a", "RUNNING", text, 0, None, "a-1", True)
    progress = watch_frame.Progress(
        run, MetricsReader(OneFile(rows), "").update(), [SampleRecord(1, "train", text, text, 1)] * 8
    )
    listed = [(NodeStatus(f"node-{i}" * 5, None, state, not i), used) for i, state in enumerate(states)]
    screen = Console(file=io.StringIO(), width=80)
    screen.print(
        watch_frame.draw(watch_frame.Frame("lab", listed, [run] * nodes, [progress] * runs, ""), screen, 24)
    )
    return screen.file.getvalue()


@settings(max_examples=40)
@given(curves)
def test_a_chart_holds_every_point(curve):
    dots = re.findall(r'<circle cx="(.+?)" cy="(.+?)"', charts.lines([{}, curve]))
    assert len(dots) == len(curve)
    assert all(0 <= float(x) <= 440 and 0 <= float(y) <= 240 for x, y in dots)
    assert charts.bars(list(map(str, curve)), [list(curve.values())]).count('class="bar"') == len(curve)


@settings(max_examples=40)
@given(curves, st.text().map(lambda text: text * 9), st.integers(1, 64), st.integers(0, 2))
def test_a_frame_fits_80_by_24_and_shows_the_dead_node(curve, text, nodes, runs):
    shown = drawn(curve, text, nodes, runs)
    assert shown.count("\n") <= 24 and max(map(cell_len, shown.split("\n"))) <= 80
    assert " dead " in shown and "\x1b" not in shown


def test_a_rising_curve_rises():
    assert re.search(r"▁+▂+▃+▄+▅+▆+▇+█", drawn({step: step for step in range(500)}, "", 64, 3))
