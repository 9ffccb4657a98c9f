"""The report's charts, as SVG that report.html styles. Series i has the class `color-i`."""

from xml.etree import ElementTree

import pygal

from clusterctl.jobs.records import Curve, thin

MAX_POINTS = 300
FEW_POINTS = 15  # up to which a curve's points are marked

_LOOK = {
    "width": 440,
    "margin": 8,
    "margin_right": 16,
    "show_legend": False,
    "css": [],
    "js": [],
    "max_scale": 7,
    "min_scale": 3,
    "style": pygal.style.Style(label_font_size=11, major_label_font_size=11),
    "value_formatter": lambda value: f"{value:.6g}",
}


def lines(curves: list[Curve]) -> str:
    """One line for each run. A run without the metric has an empty curve."""
    steps = [step for curve in curves for step in curve]
    values = [value for curve in curves for value in curve.values()]
    chart = pygal.XY(**_LOOK, height=240, dots_size=2.5, x_value_formatter=lambda step: f"{step:.0f}")
    if max(steps) - min(steps) < _LOOK["max_scale"]:  # else ticks would fall between steps
        chart.x_labels = range(min(steps), max(steps) + 1)
    if min(values) == max(values):
        room = abs(values[0]) / 10 or 1
        chart.range = (values[0] - room, values[0] + room)
    for curve in curves:
        chart.add("", thin(curve, MAX_POINTS), show_dots=len(curve) <= FEW_POINTS)
    return _svg(chart)


def bars(labels: list[str], series: list[list[float | None]]) -> str:
    """For each label, one bar for each run."""
    chart = pygal.HorizontalBar(
        **_LOOK, height=max(240, 30 + 5 * len(labels) * len(series)), truncate_label=16
    )
    chart.x_labels = labels[::-1]
    for values in series:
        chart.add("", values[::-1])
    return _svg(chart)


def _svg(chart: pygal.Graph) -> str:
    """Without pygal's scripts, and the data that only they read."""
    root = ElementTree.fromstring(chart.render())
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element[:] = [child for child in element if not child.tag.endswith(("}defs", "}desc", "}title"))]
    return ElementTree.tostring(root, encoding="unicode")
