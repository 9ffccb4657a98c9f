"""How far runs have come, from the end of their metrics."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..files import file_io
from . import accounts

SCORES = ("eval/reward", "reward/mean", "eval/loss", "loss")  # a line's score is the first that it has
WINDOW = 1 << 18  # bytes


def latest(path: str, run_ids: list[str]) -> dict[str, dict[str, Any]]:
    """Returns the `step`, `steps`, `metric` and `score` of each run below `path`, as far as it has them."""
    runs = accounts.runs(path)
    return {run_id: _latest(runs[run_id] / "metrics.jsonl") if run_id in runs else {} for run_id in run_ids}


def _latest(file: Path) -> dict[str, Any]:
    try:
        lines = b"".join(file_io.read(file, max(0, file.stat().st_size - WINDOW))).split(b"\n")[:-1]
    except OSError:
        return {}
    found: dict[str, Any] = {}
    for line in reversed(lines):
        row = {
            k: v for k, v in file_io.json_object(line).items() if type(v) in (int, float) and abs(v) < 3e38
        }
        found = {**{key: int(row[key]) for key in ("step", "steps") if key in row}, **found}
        metric = next((name for name in SCORES if name in row), None)
        if metric:
            return {**found, "metric": metric, "score": row[metric]}
    return found
