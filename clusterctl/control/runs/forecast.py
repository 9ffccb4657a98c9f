"""Predicts when a running run will end and what would speed it up, from the files in its folder."""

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
    """A run's expected end and the advice on its speed. Either is None if there is none to give."""

    ends: float | None = None  # in seconds since the epoch
    advice: Advice | None = None


class Forecaster:
    """Makes forecasts for one run while it is being watched.

    It reads the job once per attempt, and records when it first sees each step, to count down between steps.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._attempt = 0

    def look(self, run: Run, metrics: MetricsReader) -> Forecast:
        """Returns the forecast from the latest metrics. It is empty unless the run is training."""
        if run.status != protocol.RUNNING or not metrics.steps:
            return Forecast()

        if run.attempt != self._attempt:
            self._job = comparison.ppo_job(comparison.stored_job(self._store, run.id))
            self._attempt = run.attempt
            self._step = -1
            self._step_seen_at = 0.0
        if self._step < 0 and not self._has_begun(run):
            return Forecast()

        now = time.time()
        if metrics.step != self._step:
            self._step = metrics.step
            self._step_seen_at = now

        left = pace.seconds_left(self._job, metrics.curves, metrics.step, metrics.steps, run.first_step)
        advice = advise(self._job, metrics.curves, metrics.steps, run.first_step) if self._job else None
        if not left:
            return Forecast(None, advice)

        # Subtract the time that the current step has already taken, but no more than an average step.
        average_step = left / (metrics.steps - metrics.step)
        elapsed = min(now - self._step_seen_at, average_step)
        return Forecast(now + left - elapsed, advice)

    def _has_begun(self, run: Run) -> bool:
        """True if the run's metrics come from its current attempt.

        While a resumed run starts, its metrics still end with the previous attempt's steps and total.
        """
        if run.attempt == 1:
            return True

        tree = self._store.remote(file_io.tree)(run.id)
        _, metrics_written = tree.get(protocol.METRICS, [0, 0])
        _, job_written = tree.get(protocol.JOB, [0, 0])
        return metrics_written > job_written
