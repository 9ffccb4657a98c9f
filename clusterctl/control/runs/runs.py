"""Lists, finds, stops and removes runs. Ray's record stands in for the state of a job with no folder."""

import contextlib
import time
from dataclasses import dataclass, field, replace
from typing import Any

from clusterctl.common.config.inventory import Inventory
from clusterctl.common.config.owner import current_owner
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.protocol import RUN
from clusterctl.control import console
from clusterctl.control.ray.ray_api import Denied, RayApi, RayJob
from clusterctl.control.runs import stopping
from clusterctl.control.runs.histories import Histories
from clusterctl.control.runs.store import HELPER, RayStore, Store
from clusterctl.control.ssh.uploads import Uploader
from clusterctl.errors import BadInput, Error
from clusterctl.node.files import file_io
from clusterctl.node.jobs import terminal
from clusterctl.node.runs import progress, run_models, run_state, unfinished

KILL_SECONDS = 180  # for a runner to end its processes, also on a node that has just gone silent
SHELL = "shell"  # the name of a run of `shell`


class Gone(Error):
    """The run no longer exists."""


class NoSuchRun(BadInput):
    pass


@dataclass(frozen=True)
class Target:
    """The cluster that jobs go to. While it is down there is no API, but run folders can still be read."""

    store: Store
    api: RayApi | None
    cluster: str | None = None  # its name; or its address, if somebody else started the head
    courier: Uploader | None = None  # where there is SSH to every node
    inventory: Inventory | None = None  # for what the plan needs and Ray does not know, such as GPU memory
    histories: Histories | None = None  # where a run may have gone on at another head

    @property
    def live_api(self) -> RayApi:
        if self.api is None:
            raise Error("the cluster is not up; start it with `clusterctl up`")
        return self.api

    @property
    def snapshots_dir(self) -> str:
        """For the models that jobs take from runs. It has the same path on every node."""
        return f"{self.courier.inputs_dir if self.courier else self.store.root}/{run_models.SNAPSHOTS}"


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    status: str
    message: str
    started: float
    ended: float | None
    submission: str  # Ray's ID for the latest start
    has_folder: bool
    settings: list[str] = field(default_factory=list)  # given with --set or --sweep
    cluster: str | None = None
    attempt: int = 1  # each resume is another
    first_step: int = 1  # of the latest attempt
    undone: bool = False  # the latest attempt failed and changed nothing, so the run stays SUCCEEDED
    lost_lines: int = 0  # of its output, for which the disk had no room
    sweep: str | None = None  # the ID of the sweep that it is part of
    sources: list[str] = field(default_factory=list)  # the runs whose models it reads
    owner: str | None = None  # who submitted or last resumed it; a run without one is everybody's
    queued: float = 0  # when its latest attempt began
    # Only `with_progress` fills these in.
    priority: int = 0  # of a run that has not ended
    step: int | None = None
    steps: int | None = None
    metric: str | None = None  # the name of its latest score
    score: float | None = None

    @property
    def live(self) -> bool:
        return self.status in protocol.LIVE

    @property
    def mine(self) -> bool:
        return self.owner in (None, current_owner())

    @property
    def is_shell(self) -> bool:
        """Until a run has a folder, only its name tells."""
        return terminal.is_shell(self.settings) if self.has_folder else self.name == SHELL


def _from_state(run_id: str, state: run_state.RunState) -> Run:
    facts = state["name"], state["status"], state["message"], state["started"], state.get("ended")
    optional = ("settings", "cluster", "attempt", "first_step", "undone", "lost_lines", "sweep", "sources")
    more: dict[str, Any] = {k: v for k, v in state.items() if k in (*optional, "owner", "queued") and v}
    return Run(run_id, *facts, state["submission"], has_folder=True, **more)


def _from_ray(job: RayJob) -> Run:
    """Describes another client's job, or a run whose runner has not made its folder yet."""
    status = protocol.PENDING if job["status"] in protocol.LIVE and RUN in job["metadata"] else job["status"]
    message = job["message"] if status == protocol.FAILED else ""
    times = job["start_time"] / 1000, (job["end_time"] or 0) / 1000 or None
    submission = job["submission_id"]
    ours = job["metadata"] if RUN in job["metadata"] else {}
    run = Run(submission, job["metadata"].get("name", ""), status, message, *times, submission, False)
    return replace(
        run, owner=ours.get("owner"), sweep=ours.get("sweep"), sources=ours.get("sources", "").split()
    )


def _ray_jobs(target: Target) -> dict[str, RayJob]:
    """Returns Ray's jobs by submission. With SSH, Ray's silence is no error: the folders still answer."""
    try:
        return _submitted(target.api.jobs()) if target.api else {}
    except Error as error:
        if isinstance(error, Denied) or isinstance(target.store, RayStore):
            raise
        return {}


def _submitted(jobs: list[RayJob]) -> dict[str, RayJob]:
    """Leaves out drivers that bypassed the Jobs API, and a RayStore's own jobs."""
    submitted = (job for job in jobs if job["submission_id"])
    return {job["submission_id"]: job for job in submitted if HELPER not in job["metadata"]}


def _look(target: Target, run_id: str, job: RayJob | None = None) -> run_state.RunState:
    submission = job["submission_id"] if job else None
    return target.store.remote(run_state.look)(run_id, target.cluster, submission)


def list_runs(target: Target) -> list[Run]:
    """Returns all runs, oldest first. Clusters that share `storage` see each other's ended runs."""
    elsewhere = target.histories.elsewhere() if target.histories else {}
    listed = [run for run in _runs(target, _ray_jobs(target)) if run.id not in elsewhere]
    listed += [_from_state(run_id, history["state"]) for run_id, history in elsewhere.items()]
    return sorted(listed, key=lambda run: run.started)


def _runs(target: Target, jobs: dict[str, RayJob]) -> list[Run]:
    """`jobs` is read first, since a runner writes its state before Ray's record changes."""
    states = target.store.remote(run_state.look_all)("", target.cluster)
    runs = [
        _from_ray(job)
        for submission, job in jobs.items()
        if job["metadata"].get(RUN, submission) == submission and submission not in states
    ]
    for run_id, state in states.items():
        ours = state.get("cluster") == target.cluster
        job = jobs.get(state["submission"])
        if state["status"] in protocol.LIVE and job and not ours:
            state = _look(target, run_id, job)
        if state and (ours or job or state["status"] not in protocol.LIVE):
            runs.append(_from_state(run_id, state))
    return sorted(runs, key=lambda run: run.started)


def with_progress(target: Target, runs: list[Run]) -> list[Run]:
    """Adds each run's step and latest score, and a live one's priority."""
    ids = [run.id for run in runs if run.has_folder]
    found = target.store.remote(progress.latest)("", ids) if ids else {}
    for run_id in ids:
        if target.histories and (history := target.histories.named(run_id)):
            found[run_id] = {**history["progress"]}
    live = [run.id for run in runs if run.has_folder and run.live]
    if live:
        for run_id, priority in target.store.remote(unfinished.priorities)("", live).items():
            found[run_id]["priority"] = priority
    return [replace(run, **found.get(run.id, {})) for run in runs]


def unended(target: Target) -> dict[str, str]:
    """Returns the status of each job that runs or waits, whoever submitted it."""
    jobs = _ray_jobs(target)
    live = [job for job in jobs.values() if job["status"] in protocol.LIVE]
    if isinstance(target.store, RayStore) and not any(RUN in job["metadata"] for job in live):
        return {job["submission_id"]: job["status"] for job in live}  # spares a job on the head
    return {run.id: run.status for run in _runs(target, jobs) if run.live}


def refresh(target: Target, run: Run) -> Run:
    store = target.store
    if isinstance(store, RayStore):  # there a call costs a Ray job, and reading a file does not
        job = target.live_api.job(run.submission)
        if job and job["status"] in protocol.LIVE:
            contents = [b"".join(store.read(f"{run.id}/{name}")) for name in run_state.FILES]
            state = run_state.parse(run.id, contents)
            if state.get("status") != run_state.UNKNOWN:
                return _from_state(run.id, state) if state else _from_ray(job)
    else:
        state = _look(target, run.id)
        if state and state["status"] != run_state.UNKNOWN:
            return _from_state(run.id, state)
        job = target.api.job(run.submission) if target.api else None
    state = _look(target, run.id, job)
    unreadable = state["status"] == run_state.UNKNOWN and not state.get("newer") if state else run.has_folder
    if unreadable and run.live and job and job["status"] in protocol.LIVE:
        return run  # the job has emptied its folder, and its runner is about to write the state again
    if state:
        return _from_state(run.id, state)
    if run.has_folder:
        raise Gone(f"{run.id} has been deleted")
    if not job:
        raise Gone(f"{run.id} is gone: {run_state.LOST} before it started; submit it again")
    return _from_ray(job)


def find(target: Target, text: str) -> Run:
    """Finds a run by its ID or the start of that; or the user's own latest, by its name or as `last`."""
    if target.histories and "@" in text and (history := target.histories.named(text)):
        return _from_state(text, history["state"])
    try:
        return _one(target, list_runs(target), text)
    except NoSuchRun:
        if not target.histories:
            raise
    target.histories.survey()  # the head may have lost the run since it last asked for backups
    return _one(target, list_runs(target), text)


def find_all(target: Target, text: str) -> list[Run]:
    """Like `find`, but a sweep's ID means all its runs. So does a job's name, if its latest run is in one."""
    if "@" in text:
        return [find(target, text)]
    runs = list_runs(target)
    members = [run for run in runs if run.sweep == text]
    if members:
        return members
    run = _one(target, runs, text)
    if run.sweep and text == run.name:
        return [other for other in runs if (other.sweep, other.name) == (run.sweep, run.name) and other.mine]
    return [run]


def _one(target: Target, runs: list[Run], text: str) -> Run:
    members = [run.id for run in runs if run.sweep == text]
    if members:
        raise BadInput(f"{text} is a sweep; name one of its runs: {', '.join(members)}")
    ours = [run for run in runs if run.name and run.cluster in (None, target.cluster)]
    named = [run for run in ours if text == run.name or (text == "last" and not run.is_shell)]
    exact = [run for run in runs if run.id == text] or [run for run in named if run.mine]
    # The start of an ID that goes no further than the name is as good as a name.
    begun = [run for run in runs if text and run.id.startswith(text) and not named]
    matches = exact[-1:] or [run for run in begun if run.mine or not f"{run.name}-".startswith(text)]
    if not matches and (others := named or begun):
        raise BadInput(
            f"{text!r} means your own runs, and {current_owner()} has no such run; "
            f"for {others[-1].owner}'s, give its ID: {others[-1].id}"
        )
    if len(matches) > 1:
        ids = ", ".join(run.id for run in matches[-8:])
        raise BadInput(f"{text!r} could be any of {ids}; give more of the ID")
    if not matches:
        raise NoSuchRun(f"there is no run {text!r}; `clusterctl jobs` lists them")
    return matches[0]


def check_owner(runs: list[Run], action: str, force: bool) -> None:
    for run in runs:
        if not (run.mine or force):
            raise BadInput(
                f"{run.id} is {run.owner}'s, and you are {current_owner()}; to {action} it, add --force"
            )


def wait(target: Target, run: Run, seconds: float, during: tuple[str, ...] = protocol.LIVE) -> Run:
    """Returns the run once its status is none of `during`, or as it is after `seconds`."""
    deadline = time.monotonic() + seconds
    while run.status in during and time.monotonic() < deadline:
        time.sleep(0.1)
        run = refresh(target, run)
    return run


def warn_of_lost_lines(run: Run) -> None:
    if run.lost_lines:
        console.warn(f"{run.lost_lines} lines of {run.id}'s output were lost: its log could not be written")


def stop(target: Target, run: Run, seconds: float, asked: float | None = None) -> Run:
    """Ask the run to save and end. Once `StopTimeout` has passed its runner kills it; failing that, Ray does.

    `asked` is the time of an earlier request, from which the time-out then counts.
    """
    run = run if run.has_folder else wait(target, run, 30, during=(protocol.PENDING,))
    attempt = run.attempt
    if run.live and run.has_folder:
        if target.store.remote(run_state.stop)(run.id, attempt, run_state.ASK):
            timeout = stopping.StopTimeout(target.store, run.id, attempt, seconds, asked or time.monotonic())
            while run.live and run.attempt == attempt and not timeout.has_passed():
                run = wait(target, run, stopping.LOOK_SECONDS)
        run = refresh(target, run)
    if run.live and run.has_folder and run.attempt == attempt:
        if target.store.remote(run_state.stop)(run.id, attempt, run_state.KILL):
            if seconds:
                console.warn(f"{run.id} has not ended in time, and is killed; what it has not saved is lost")
            run = wait(target, run, KILL_SECONDS)
        run = refresh(target, run)
    if run.live and run.attempt == attempt:
        target.live_api.stop(run.submission)
        run = wait(target, run, 60)
        if run.live:
            raise Error(f"Ray has not ended {run.id} after 60 s; `clusterctl down --force` will")
    return run


def stop_all(target: Target, runs: list[Run], seconds: float) -> list[Run]:
    """All save at once. The last is asked first, so that none starts on what an earlier one frees."""
    for run in reversed(runs):
        run = run if run.has_folder else wait(target, run, 30, during=(protocol.PENDING,))
        if run.live and run.has_folder:
            target.store.remote(run_state.stop)(run.id, run.attempt, run_state.ASK)
    asked = time.monotonic()
    return [stop(target, run, seconds, asked) for run in runs]


def starting(target: Target) -> list[Run]:
    """Returns the submits and resumes whose runner has not taken a folder yet."""
    jobs = _ray_jobs(target)
    states = target.store.remote(run_state.look_all)("", target.cluster)
    begun = {state["submission"] for state in states.values()}
    ours = (_from_ray(job) for name, job in jobs.items() if name not in begun and RUN in job["metadata"])
    return [run for run in ours if run.live]


def check_ended(runs: list[Run]) -> None:
    for run in runs:
        if run.live:
            name = run.sweep if run.sweep and len(runs) > 1 else run.id
            raise BadInput(f"{run.id} is {run.status}; stop it first with `clusterctl stop {name}`")


def check_removable(target: Target, runs: list[Run]) -> None:
    """Refuse if one is live, or is the source of an unfinished run of any cluster on this storage."""
    check_ended(runs)
    others = starting(target)
    states = target.store.remote(run_state.look_all)("", target.cluster)
    others += [_from_state(*found) for found in states.items()]
    for run, user in ((run, other) for run in runs for other in others if run.id in other.sources):
        if user.live:
            raise BadInput(f"{user.id} is {user.status}, and uses the model of {run.id}; stop it, or wait")
        resumable = user.status != protocol.SUCCEEDED and user.id not in {one.id for one in runs}
        if resumable and target.store.remote(file_io.tree)(f"{user.id}/{protocol.CHECKPOINTS}"):
            raise BadInput(
                f"{user.id} is {user.status}, and could not be resumed without the model of {run.id}; "
                "remove that run first"
            )


def remove(target: Target, run: Run) -> int:
    """Delete the run's folder, what it left on the nodes and Ray's record of it. Returns the bytes freed."""
    check_ended([run])
    copy = target.store.path(run.id) if run.has_folder or (target.histories and run.cluster) else None
    size = target.store.remote(run_state.remove, wait=3600)(run.id) if run.has_folder else 0
    if target.courier and target.cluster and (run.has_folder or run.name):
        snapshots = f"{target.snapshots_dir}/{run.id}"
        for name, error in target.courier.delete_run(target.cluster, run.id, copy, snapshots).items():
            console.warn(f"{name} keeps any secrets of {run.id} until `down`: {error}")
    for submission, job in _ray_jobs(target).items():
        if run.id in (job["metadata"].get(RUN), submission):
            forget(target.live_api, submission)
    return size


def forget(api: RayApi, submission: str) -> None:
    """Delete Ray's record of a job. Ray allows that once the runner has exited, just after the run's end."""
    deadline = time.monotonic() + 30
    with contextlib.suppress(Error):
        while api.is_live(submission) and time.monotonic() < deadline:
            time.sleep(0.1)
        api.forget(submission)
