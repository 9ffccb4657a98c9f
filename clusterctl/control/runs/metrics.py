"""A run's curves and samples, read from its folder as they grow."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.tail import Tail, is_number, measures
from clusterctl.control.runs.store import Store, read_json
from clusterctl.errors import BadInput
from clusterctl.node.files import file_io

Curve = dict[int, float]  # by step


class MetricsReader:
    def __init__(self, store: Store, run_id: str) -> None:
        self._tail = Tail(partial(store.read, f"{run_id}/{protocol.METRICS}"))
        self._clear()

    def _clear(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.step = self._rows = 0
        self.steps: int | None = None  # at which the run will end

    def update(self) -> "MetricsReader":
        for row in self._tail.new():
            if row is None:
                self._clear()
                continue
            self._rows += 1
            self.step, numbers = measures(row, self._rows)
            if is_number(row.get("steps")):
                self.steps = int(row["steps"])
            for name, value in numbers.items():
                # The evaluation before the first step comes with that step, under another name.
                name, step = (f"eval/{name[8:]}", 0) if name.startswith("initial/") else (name, self.step)
                self.curves.setdefault(name, {})[step] = value
        return self

    @property
    def seconds_left(self) -> float | None:
        """Estimates the remaining time from the last ten steps. `Forecaster` also knows the job."""
        times = list(self.curves.get("time/step", {}).values())[-10:]
        return max(0, self.steps - self.step) * fmean(times) if self.steps and times else None


def read_scores(store: Store, run_id: str) -> dict[str, dict[str, Any]]:
    document = read_json(store, f"{run_id}/{protocol.SCORES}", protocol.SCORES_FORMAT)
    scores = document.get("scores")
    if not scores:
        raise BadInput(f"{run_id} has no scores; name a run of `eval` that has succeeded")
    if document.get("format", 1) == 1:
        return {name: _from_format_1(one) for name, one in scores.items()}
    return scores


def _from_format_1(scores: dict[str, Any]) -> dict[str, Any]:
    """Its `errors` are the standard errors, and it has no shares."""
    return scores | {"standard_errors": scores["errors"], "cut_off": None, "errors": None, "unscored": None}


def latest(curve: Curve) -> float:
    return curve[max(curve)]


def thin(curve: Curve, most: int) -> list[tuple[float, float]]:
    """Returns at most `most` points in the order of their steps, each the mean of a stretch of the curve."""
    points = sorted(curve.items())
    count = min(most, len(points))
    stretches = (points[i * len(points) // count : (i + 1) * len(points) // count] for i in range(count))
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in stretches]


@dataclass(frozen=True)
class SampleRecord:
    step: int
    split: str
    prompt: str
    response: str
    reward: float | None


class SampleReader:
    """Keeps, for each split, the first few samples of its first step and of its latest step."""

    KEPT = 8

    def __init__(self, store: Store, run_id: str, last_bytes: int | None = None) -> None:
        """With `last_bytes`, begin that far from the end: the file of a long run is large."""
        size = store.remote(file_io.tree)(run_id).get(protocol.SAMPLES, [0])[0] if last_bytes else 0
        offset = max(0, size - (last_bytes or 0))
        self._tail = Tail(partial(store.read, f"{run_id}/{protocol.SAMPLES}"), offset)
        self.first: dict[str, list[SampleRecord]] = {}
        self.last: dict[str, list[SampleRecord]] = {}

    def update(self) -> "SampleReader":
        for row in self._tail.new():
            if row is None:
                self.first = {}
                self.last = {}
            elif "response" in row:
                reward = row["reward"] if is_number(row.get("reward")) else None
                texts = str(row.get("split", "train")), str(row.get("prompt", "")), str(row["response"])
                self._add(SampleRecord(measures(row, 0)[0], *texts, reward))
        return self

    def _add(self, sample: SampleRecord) -> None:
        group = self.last.get(sample.split)
        if not group or group[0].step != sample.step:
            group = self.last[sample.split] = []
            self.first.setdefault(sample.split, group)
        if len(group) < self.KEPT:
            group.append(sample)

    @property
    def newest(self) -> list[SampleRecord]:
        return max(self.last.values(), key=lambda group: group[0].step, default=[])
