"""The report's charts, as SVG that report.html styles. Series i has the class `color-i`."""

import math
from xml.etree import ElementTree

import pygal

from clusterctl.control.runs.metrics import Curve, thin

MAX_POINTS = 300
FEW_POINTS = 15  # up to which a curve's points are marked

_LOOK = {
    "width": 440,
    "margin": 8,
    "margin_right": 16,
    "show_legend": False,
    "css": [],
    "js": [],
    "style": pygal.style.Style(label_font_size=11, major_label_font_size=11),
    "value_formatter": lambda value: f"{value:.6g}",
}


def lines(curves: list[Curve], shares: bool = False) -> str:
    """One line for each run. A run without the metric has an empty curve. `shares` go from 0 to 100%."""
    series = [thin(curve, MAX_POINTS) for curve in curves]
    last = max(step for curve in curves for step in curve) or 1
    chart = pygal.XY(**_LOOK, height=240, dots_size=2.5, x_value_formatter=lambda step: f"{step:.9g}")
    chart.x_labels = [step for step in _ticks([0, last]) if step <= last and step == int(step)]
    chart.y_labels = _ticks([value for points in series for _, value in points] + [0, 1] * shares)
    if shares:
        chart.config.value_formatter = lambda value: f"{value:.0%}"
    for points in series:
        chart.add("", points, show_dots=len(points) <= FEW_POINTS)
    return _svg(chart)


def bars(labels: list[str], series: list[list[float | None]]) -> str:
    """For each label, one bar for each run."""
    height = max(240, 30 + 5 * len(labels) * len(series))
    chart = pygal.HorizontalBar(**_LOOK, height=height, truncate_label=16)
    chart.x_labels = labels[::-1]
    chart.y_labels = _ticks([0, *(value or 0 for values in series for value in values)])
    for values in series:
        chart.add("", values[::-1])
    return _svg(chart)


def _ticks(values: list[float]) -> list[float]:
    """Round numbers that enclose `values`. pygal's own go in steps like 0.8."""
    low = min(values)
    high = max(values)
    if math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-30):
        room = abs(low) / 10 if abs(low) > 1e-20 else 1
        low = low - room
        high = high + room
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _svg(chart: pygal.Graph) -> str:
    """Render the chart without pygal's scripts and the data that only they read."""
    root = ElementTree.fromstring(chart.render())
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element[:] = [child for child in element if not child.tag.endswith(("}defs", "}desc", "}title"))]
    return ElementTree.tostring(root, encoding="unicode")
