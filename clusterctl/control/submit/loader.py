"""Loads the jobs to submit to a cluster, from a job file or from the job that an earlier run has stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from clusterctl.common.config.sources import user_path
from clusterctl.control import console
from clusterctl.control.jobs import run_sources, stored_job
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.control.jobs.resume import kept_settings, without_value
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.control.submit import evaluation, submit
from clusterctl.control.submit.overrides import Overrides, as_settings, combinations
from clusterctl.errors import BadInput


@dataclass(frozen=True)
class JobLoader:
    """Reads and checks jobs for one cluster.

    Both fields are functions, so that the cluster is contacted only when a job needs the answer.
    """

    target: Callable[[], Target]
    inputs_dir: Callable[[], str | None]  # the nodes' folder for large inputs; None if SSH cannot send any

    def load(
        self, job: str | Path | None, settings: Overrides, sweep: Overrides = (), resume: Run | None = None
    ) -> list[LoadedJob]:
        """Reads and checks a job file, once for each combination of the values in `sweep`.

        If `job` is None, this loads the job of the latest attempt of the run `resume`.
        """
        settings = as_settings(settings)
        if job is None:
            if resume is None:
                raise BadInput("name a job file, or a run to resume")
            loaded = stored_job.StoredJob(self.target(), resume).load(settings)
            return [self.resolve(loaded, resume)]

        if resume:
            settings = [*self._kept_settings(resume, settings, job), *settings]

        jobs = []
        for combination in combinations(sweep):
            loaded = submit.read(user_path(job), [*settings, *combination], self.inputs_dir())
            jobs.append(self.resolve(loaded, resume))
        return jobs

    def load_like(self, run: Run, settings: Overrides, sweep: Overrides = ()) -> list[LoadedJob]:
        """Loads the job that a run has stored, to repeat it once for each combination in `sweep`."""
        stored = stored_job.StoredJob(self.target(), run, "repeat")
        return [stored.repeated([*as_settings(settings), *swept]) for swept in combinations(sweep)]

    def load_evaluation(self, job: str | Path, model: str | None, settings: Overrides) -> LoadedJob:
        """Reads a job file as a job that only scores `model`, or the job's own model, on held-out data."""
        loaded = evaluation.read(user_path(job), model, as_settings(settings), self.inputs_dir())
        return self.resolve(loaded)

    def resolve(self, loaded: LoadedJob, resume: Run | None = None) -> LoadedJob:
        """Returns the job with each `run:ID` source resolved to the model that the named run has now."""
        if not run_sources.named(loaded.job):
            return loaded
        return run_sources.resolve(self.target(), loaded, resume)

    def _kept_settings(self, resume: Run, settings: Sequence[str], job: str | Path) -> Sequence[str]:
        """Returns the `--set` values that a resumed run keeps from its last attempt, and tells the user."""
        kept = kept_settings(self.target(), resume, settings, user_path(job))
        if kept:
            shown = " ".join(map(without_value, kept))
            console.say(f"Keeping the last attempt's --set {shown}; give another --set to change one")
        return kept
