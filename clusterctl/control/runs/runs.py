"""Lists the runs of a cluster, and reads their current status.

A run's status comes from the state in its run folder. For a job with no folder, Ray's job record is used.
"""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from clusterctl.common.config.owner import current_owner
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.protocol import RUN
from clusterctl.control import console
from clusterctl.control.ray.ray_api import Denied, RayJob
from clusterctl.control.runs.store import HELPER, RayStore
from clusterctl.control.runs.target import Target
from clusterctl.errors import Error
from clusterctl.node.jobs import terminal
from clusterctl.node.runs import progress, run_state, unfinished

SHELL = "shell"  # the name of every run that `clusterctl shell` submits

# The keys of a run's state that are copied to the fields of `Run` with the same names, if they have a value.
_OPTIONAL_KEYS = (
    "settings",
    "cluster",
    "attempt",
    "first_step",
    "undone",
    "lost_lines",
    "sweep",
    "sources",
    "owner",
    "queued",
)


class Gone(Error):
    """The run no longer exists: it was deleted, or was lost before it started."""


@dataclass(frozen=True)
class Run:
    """A submitted job, with its status at the time when it was read from the cluster."""

    id: str
    name: str
    status: str
    message: str
    started: float
    ended: float | None
    submission: str  # the ID of the Ray job that last started the run
    has_folder: bool
    settings: list[str] = field(default_factory=list)  # given with --set or --sweep
    cluster: str | None = None
    attempt: int = 1  # each resume starts a new attempt
    first_step: int = 1  # of the latest attempt
    undone: bool = False  # the latest attempt failed and changed nothing, so the run stays SUCCEEDED
    lost_lines: int = 0  # how many lines of output could not be logged because the disk was full
    sweep: str | None = None  # the ID of the sweep that the run is part of
    sources: list[str] = field(default_factory=list)  # the IDs of the runs whose models this run reads
    owner: str | None = None  # who submitted or last resumed the run; with no owner, it belongs to everybody
    queued: float = 0  # when the latest attempt began
    # Only `with_progress` fills these in.
    priority: int = 0  # set only for a run that has not ended
    step: int | None = None
    steps: int | None = None
    metric: str | None = None  # the name of the metric that `score` comes from
    score: float | None = None

    @property
    def live(self) -> bool:
        """True if the run has not ended: it is pending, queued or running."""
        return self.status in protocol.LIVE

    @property
    def mine(self) -> bool:
        """True if the run belongs to the current user, or has no owner."""
        return self.owner in (None, current_owner())

    @property
    def is_shell(self) -> bool:
        """True if `clusterctl shell` submitted the run. Until the run has a folder, its name decides."""
        if self.has_folder:
            return terminal.is_shell(self.settings)
        return self.name == SHELL


def from_state(run_id: str, state: run_state.RunState) -> Run:
    """Builds a `Run` from the state that is stored in a run folder."""
    optional: dict[str, Any] = {key: value for key, value in state.items() if key in _OPTIONAL_KEYS and value}
    return Run(
        id=run_id,
        name=state["name"],
        status=state["status"],
        message=state["message"],
        started=state["started"],
        ended=state.get("ended"),
        submission=state["submission"],
        has_folder=True,
        **optional,
    )


def _from_ray(job: RayJob) -> Run:
    """Builds a `Run` from Ray's job record, for another client's job or a run that has no folder yet."""
    is_ours = RUN in job["metadata"]
    our_metadata = job["metadata"] if is_ours else {}

    status = job["status"]
    if is_ours and status in protocol.LIVE:
        status = protocol.PENDING

    return Run(
        id=job["submission_id"],
        name=job["metadata"].get("name", ""),
        status=status,
        message=job["message"] if status == protocol.FAILED else "",
        started=job["start_time"] / 1000,
        ended=job["end_time"] / 1000 if job["end_time"] else None,
        submission=job["submission_id"],
        has_folder=False,
        owner=our_metadata.get("owner"),
        sweep=our_metadata.get("sweep"),
        sources=our_metadata.get("sources", "").split(),
    )


def ray_jobs(target: Target) -> dict[str, RayJob]:
    """Returns Ray's job records by submission ID.

    If Ray does not answer but the run folders can be read over SSH, the result is empty and not an error.
    """
    try:
        return _by_submission(target.api.jobs()) if target.api else {}
    except Error as error:
        if isinstance(error, Denied) or isinstance(target.store, RayStore):
            raise
        return {}


def _by_submission(jobs: list[RayJob]) -> dict[str, RayJob]:
    """Indexes Ray jobs by submission ID, without drivers that bypassed the Jobs API or a RayStore's jobs."""
    submitted = (job for job in jobs if job["submission_id"])
    return {job["submission_id"]: job for job in submitted if HELPER not in job["metadata"]}


def _read_state(target: Target, run_id: str, job: RayJob | None = None) -> run_state.RunState:
    """Returns a run's state from the head, or {} if it has none. `job` is Ray's record of the run."""
    submission = job["submission_id"] if job else None
    return target.store.remote(run_state.look)(run_id, target.cluster, submission)


def list_runs(target: Target) -> list[Run]:
    """Returns all runs, oldest first. Clusters that share `storage` see each other's ended runs."""
    elsewhere = target.histories.elsewhere() if target.histories else {}
    listed = [run for run in _runs_on_head(target, ray_jobs(target)) if run.id not in elsewhere]
    listed += [from_state(run_id, history["state"]) for run_id, history in elsewhere.items()]
    return sorted(listed, key=lambda run: run.started)


def _runs_on_head(target: Target, jobs: dict[str, RayJob]) -> list[Run]:
    """Merges the head's run folders with Ray's job records into one list of runs, oldest first.

    The caller reads `jobs` before the folders are read here, because a runner writes its state before Ray's
    record changes.
    """
    states = target.store.remote(run_state.look_all)("", target.cluster)

    runs = []
    for submission, job in jobs.items():
        is_first_submission = job["metadata"].get(RUN, submission) == submission
        if is_first_submission and submission not in states:
            runs.append(_from_ray(job))

    for run_id, state in states.items():
        in_this_cluster = state.get("cluster") == target.cluster
        ray_job = jobs.get(state["submission"])
        if state["status"] in protocol.LIVE and ray_job and not in_this_cluster:
            state = _read_state(target, run_id, ray_job)
        if state and (in_this_cluster or ray_job or state["status"] not in protocol.LIVE):
            runs.append(from_state(run_id, state))

    return sorted(runs, key=lambda run: run.started)


def with_progress(target: Target, runs: list[Run]) -> list[Run]:
    """Returns the runs with their step and latest score filled in, and the priority of each live run."""
    ids = [run.id for run in runs if run.has_folder]
    fields = target.store.remote(progress.latest)("", ids) if ids else {}

    for run_id in ids:
        history = target.histories.named(run_id) if target.histories else None
        if history:
            fields[run_id] = dict(history["progress"])

    live_ids = [run.id for run in runs if run.has_folder and run.live]
    if live_ids:
        priorities = target.store.remote(unfinished.priorities)("", live_ids)
        for run_id, priority in priorities.items():
            fields[run_id]["priority"] = priority

    return [replace(run, **fields.get(run.id, {})) for run in runs]


def unended(target: Target) -> dict[str, str]:
    """Returns the status of each job that is running or waiting, by its ID, whoever submitted it."""
    jobs = ray_jobs(target)
    live = [job for job in jobs.values() if job["status"] in protocol.LIVE]

    if isinstance(target.store, RayStore) and not any(RUN in job["metadata"] for job in live):
        # None of these jobs has a run folder, and reading the folders would cost a Ray job on the head.
        return {job["submission_id"]: job["status"] for job in live}
    return {run.id: run.status for run in _runs_on_head(target, jobs) if run.live}


def starting(target: Target) -> list[Run]:
    """Returns the runs that were just submitted or resumed, and whose runner has not taken a folder yet."""
    jobs = ray_jobs(target)
    states = target.store.remote(run_state.look_all)("", target.cluster)
    begun = {state["submission"] for state in states.values()}

    runs = [_from_ray(job) for name, job in jobs.items() if name not in begun and RUN in job["metadata"]]
    return [run for run in runs if run.live]


def refresh(target: Target, run: Run) -> Run:
    """Returns the run with its current status. Raises `Gone` if the run no longer exists."""
    store = target.store
    if isinstance(store, RayStore):
        # Without SSH a call on the head costs a Ray job, so first try to read the state's files directly.
        job = target.live_api.job(run.submission)
        if job and job["status"] in protocol.LIVE:
            contents = [b"".join(store.read(f"{run.id}/{name}")) for name in run_state.FILES]
            state = run_state.parse(run.id, contents)
            if state.get("status") != run_state.UNKNOWN:
                return from_state(run.id, state) if state else _from_ray(job)
    else:
        state = _read_state(target, run.id)
        if state and state["status"] != run_state.UNKNOWN:
            return from_state(run.id, state)
        job = target.api.job(run.submission) if target.api else None

    state = _read_state(target, run.id, job)
    is_missing = not state and run.has_folder
    is_damaged = bool(state) and state["status"] == run_state.UNKNOWN and not state.get("newer")
    if (is_missing or is_damaged) and run.live and job and job["status"] in protocol.LIVE:
        return run  # the job has emptied its folder, and its runner is about to write the state again

    if state:
        return from_state(run.id, state)
    if run.has_folder:
        raise Gone(f"{run.id} has been deleted")
    if not job:
        raise Gone(f"{run.id} is gone: the cluster went down before it started; submit it again")
    return _from_ray(job)


def wait(target: Target, run: Run, seconds: float, during: tuple[str, ...] = protocol.LIVE) -> Run:
    """Polls the run while its status is in `during`, for at most `seconds`, and returns it as last seen."""
    deadline = time.monotonic() + seconds
    while run.status in during and time.monotonic() < deadline:
        time.sleep(0.1)
        run = refresh(target, run)
    return run


def warn_of_lost_lines(run: Run) -> None:
    """Prints a warning if some of the run's output could not be written to its log."""
    if run.lost_lines:
        console.warn(f"{run.lost_lines} lines of {run.id}'s output were lost: its log could not be written")
