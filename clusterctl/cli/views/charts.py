"""Draws the HTML report's charts as SVG. report.html gives series number i its colour by class `color-i`."""

import math
from xml.etree import ElementTree

import pygal

from clusterctl.control.runs.metrics import Curve, thin

MAX_POINTS = 300  # a longer curve is thinned to this many points
FEW_POINTS = 15  # a curve with at most this many points gets a dot on each

_CHART_OPTIONS = {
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
    """Returns an SVG chart of a metric by step, with one line for each run.

    A run that lacks the metric has an empty curve. With `shares`, the axis covers 0 to 100%.
    """
    series = [thin(curve, MAX_POINTS) for curve in curves]
    last = max(step for curve in curves for step in curve) or 1
    values = [value for points in series for _, value in points]
    if shares:
        values += [0, 1]

    chart = pygal.XY(
        **_CHART_OPTIONS, height=240, dots_size=2.5, x_value_formatter=lambda step: f"{step:.9g}"
    )
    chart.x_labels = [step for step in _ticks([0, last]) if step <= last and step == int(step)]
    chart.y_labels = _ticks(values)
    if shares:
        chart.config.value_formatter = lambda value: f"{value:.0%}"
    for points in series:
        chart.add("", points, show_dots=len(points) <= FEW_POINTS)
    return _svg(chart)


def bars(labels: list[str], series: list[list[float | None]]) -> str:
    """Returns an SVG chart of horizontal bars. Each label gets one bar for each run in `series`."""
    height = max(240, 30 + 5 * len(labels) * len(series))
    chart = pygal.HorizontalBar(**_CHART_OPTIONS, height=height, truncate_label=16)
    chart.x_labels = labels[::-1]
    chart.y_labels = _ticks([0, *(value or 0 for values in series for value in values)])
    for values in series:
        chart.add("", values[::-1])
    return _svg(chart)


def _ticks(values: list[float]) -> list[float]:
    """Returns round axis ticks that enclose `values`. pygal's own ticks can go in odd steps like 0.8."""
    low = min(values)
    high = max(values)
    if math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-30):
        margin = abs(low) / 10 if abs(low) > 1e-20 else 1
        low = low - margin
        high = high + margin

    unit = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    first = math.floor(low / gap)
    last = math.ceil(high / gap)
    return [index * gap for index in range(first, last + 1)]


def _svg(chart: pygal.Graph) -> str:
    """Renders a chart as SVG, without pygal's scripts and the elements that only those scripts read."""
    root = ElementTree.fromstring(chart.render())
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]  # drops the XML namespace
        element[:] = [child for child in element if not child.tag.endswith(("}defs", "}desc", "}title"))]
    return ElementTree.tostring(root, encoding="unicode")
