"""When a running run will end, and what would speed it up, as its folder tells."""

import time
from dataclasses import dataclass

from clusterctl.common.runfolder import protocol
from clusterctl.control.runs import comparison, pace
from clusterctl.control.runs.advice import Advice, advise
from clusterctl.control.runs.metrics import MetricsReader
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import Store
from clusterctl.node.files import file_io


@dataclass(frozen=True)
class Forecast:
    ends: float | None = None  # in seconds since the epoch
    advice: Advice | None = None


class Forecaster:
    """Follows one run. It reads the job once in each attempt, and notes when it first sees each step."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._attempt = 0

    def look(self, run: Run, metrics: MetricsReader) -> Forecast:
        if run.status != protocol.RUNNING or not metrics.steps:
            return Forecast()
        if run.attempt != self._attempt:
            self._job = comparison.ppo_job(comparison.stored_job(self._store, run.id))
            self._attempt = run.attempt
            self._step = -1
            self._seen = 0.0
        if self._step < 0 and not self._has_begun(run):
            return Forecast()
        now = time.time()
        if metrics.step != self._step:
            self._step = metrics.step
            self._seen = now
        left = pace.seconds_left(self._job, metrics.curves, metrics.step, metrics.steps, run.first_step)
        advice = advise(self._job, metrics.curves, metrics.steps, run.first_step) if self._job else None
        if not left:
            return Forecast(None, advice)
        under_way = min(now - self._seen, left / (metrics.steps - metrics.step))  # at most one step's worth
        return Forecast(now + left - under_way, advice)

    def _has_begun(self, run: Run) -> bool:
        """While a resumed run starts, the metrics still end with the last attempt's steps and total."""
        if run.attempt == 1:
            return True
        tree = self._store.remote(file_io.tree)(run.id)
        return tree.get(protocol.METRICS, [0, 0])[1] > tree.get(protocol.JOB, [0, 0])[1]
