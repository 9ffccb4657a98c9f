"""Reads each run's latest step and score from the end of its metrics.jsonl."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..files import file_io
from . import accounts

SCORES = ("eval/reward", "reward/mean", "eval/loss", "loss")  # the first of these in a line is its score
WINDOW = 1 << 18  # the bytes to read from the end of the file


def latest(path: str, run_ids: list[str]) -> dict[str, dict[str, Any]]:
    """Returns the latest `step`, `steps`, `metric` and `score` of each of these runs in the folder of runs
    `path`.

    A key is missing if the run has not logged it.
    """
    runs = accounts.runs(path)
    return {run_id: _latest(runs[run_id] / "metrics.jsonl") if run_id in runs else {} for run_id in run_ids}


def _latest(file: Path) -> dict[str, Any]:
    """Reads a metrics file backwards until a line has a score. Returns that score and the latest step."""
    try:
        start = max(0, file.stat().st_size - WINDOW)
        tail = b"".join(file_io.read(file, start))
    except OSError:
        return {}

    complete_lines = tail.split(b"\n")[:-1]
    found: dict[str, Any] = {}
    for line in reversed(complete_lines):
        row = {name: value for name, value in file_io.json_object(line).items() if _is_finite_number(value)}
        counts: dict[str, int] = {name: int(row[name]) for name in ("step", "steps") if name in row}
        found = {**counts, **found}  # the values of later lines win
        for metric in SCORES:
            if metric in row:
                return {**found, "metric": metric, "score": row[metric]}
    return found


def _is_finite_number(value: Any) -> bool:
    """True for an int or float within the range of float32. NaN, infinity and booleans do not count."""
    return type(value) in (int, float) and abs(value) < 3e38
