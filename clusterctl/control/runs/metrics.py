"""Reads a run's metrics, sampled responses and scores from its folder, also while the run adds to them."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.tail import Tail, is_number, measures
from clusterctl.control.runs.store import Store, read_json
from clusterctl.errors import BadInput
from clusterctl.node.files import file_io

Curve = dict[int, float]  # one metric's values, by step
INITIAL = "initial/"  # the prefix of the metrics of the evaluation before the first step


class MetricsReader:
    """Reads a run's metrics file incrementally, into one curve for each metric."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._tail = Tail(partial(store.read, f"{run_id}/{protocol.METRICS}"))
        self._clear()

    def _clear(self) -> None:
        self.curves: dict[str, Curve] = {}
        self._rows = 0
        self.step = 0  # the latest step that was read
        self.steps: int | None = None  # the step at which the run will end

    def update(self) -> "MetricsReader":
        """Reads the rows that were added since the last call, and returns this reader."""
        for row in self._tail.new():
            if row is None:  # the file was truncated, and is read again from its start
                self._clear()
                continue

            self._rows += 1
            self.step, numbers = measures(row, self._rows)
            if is_number(row.get("steps")):
                self.steps = int(row["steps"])
            for name, value in numbers.items():
                step = self.step
                if name.startswith(INITIAL):  # it is logged with the first step, but belongs at step 0
                    name = f"eval/{name.removeprefix(INITIAL)}"
                    step = 0
                self.curves.setdefault(name, {})[step] = value
        return self

    @property
    def seconds_left(self) -> float | None:
        """The run's remaining time, estimated from its last ten steps. `Forecaster` is more precise."""
        times = list(self.curves.get("time/step", {}).values())[-10:]
        if not self.steps or not times:
            return None
        return max(0, self.steps - self.step) * fmean(times)


def read_scores(store: Store, run_id: str) -> dict[str, dict[str, Any]]:
    """Returns the scores of a run of `eval`, by data set. Raises an error if the run has none."""
    document = read_json(store, f"{run_id}/{protocol.SCORES}", protocol.SCORES_FORMAT)
    scores = document.get("scores")
    if not scores:
        raise BadInput(f"{run_id} has no scores; name a run of `eval` that has succeeded")
    if document.get("format", 1) == 1:
        return {name: _from_format_1(of_set) for name, of_set in scores.items()}
    return scores


def _from_format_1(scores: dict[str, Any]) -> dict[str, Any]:
    """Converts one data set's scores from format 1 of the scores file to the current format.

    In format 1, `errors` held the standard errors. The shares of cut-off, failed and unscored responses were
    not recorded.
    """
    return scores | {"standard_errors": scores["errors"], "cut_off": None, "errors": None, "unscored": None}


def latest(curve: Curve) -> float:
    """Returns a metric's value at its highest step."""
    return curve[max(curve)]


def thin(curve: Curve, most: int) -> list[tuple[float, float]]:
    """Returns at most `most` points in the order of their steps, each the mean of a stretch of the curve."""
    points = sorted(curve.items())
    count = min(most, len(points))

    thinned = []
    for index in range(count):
        start = index * len(points) // count
        end = (index + 1) * len(points) // count
        mean_step = fmean(step for step, _ in points[start:end])
        mean_value = fmean(value for _, value in points[start:end])
        thinned.append((mean_step, mean_value))
    return thinned


@dataclass(frozen=True)
class SampleRecord:
    """One prompt and the model's response to it, as logged in a run's samples file."""

    step: int
    split: str
    prompt: str
    response: str
    reward: float | None


class SampleReader:
    """Reads a run's samples file incrementally.

    For each split, such as "train", it keeps the first few samples of the first step and of the latest step.
    """

    KEPT = 8

    def __init__(self, store: Store, run_id: str, last_bytes: int | None = None) -> None:
        """With `last_bytes`, reading starts that far from the end, since a long run's file is large."""
        offset = 0
        if last_bytes:
            tree = store.remote(file_io.tree)(run_id)
            size = tree.get(protocol.SAMPLES, [0])[0]
            offset = max(0, size - last_bytes)

        self._tail = Tail(partial(store.read, f"{run_id}/{protocol.SAMPLES}"), offset)
        self.first: dict[str, list[SampleRecord]] = {}
        self.last: dict[str, list[SampleRecord]] = {}

    def update(self) -> "SampleReader":
        """Reads the samples that were added since the last call, and returns this reader."""
        for row in self._tail.new():
            if row is None:  # the file was truncated, and is read again from its start
                self.first = {}
                self.last = {}
            elif "response" in row:
                step, _ = measures(row, 0)
                sample = SampleRecord(
                    step=step,
                    split=str(row.get("split", "train")),
                    prompt=str(row.get("prompt", "")),
                    response=str(row["response"]),
                    reward=row["reward"] if is_number(row.get("reward")) else None,
                )
                self._add(sample)
        return self

    def _add(self, sample: SampleRecord) -> None:
        group = self.last.get(sample.split)
        if not group or group[0].step != sample.step:
            group = []
            self.last[sample.split] = group
            self.first.setdefault(sample.split, group)
        if len(group) < self.KEPT:
            group.append(sample)

    @property
    def newest(self) -> list[SampleRecord]:
        """The kept samples of the latest step, of whichever split has it."""
        return max(self.last.values(), key=lambda group: group[0].step, default=[])
