"""Runs and their statuses. The folder is the record; Ray says whether its runner still lives."""

import json
import time
from dataclasses import dataclass, field, replace
from typing import Any

from clusterctl.config.inventory import Inventory
from clusterctl.errors import BadInput, Error
from clusterctl.jobs.api import RayApi
from clusterctl.jobs.courier import Courier
from clusterctl.jobs.store import HELPER, Store, read_json
from clusterctl.runner import protocol
from clusterctl.runner.protocol import RUN

LOST = "the cluster went down under it"
ORPHANED = "goes on when the head is back"


@dataclass(frozen=True)
class Target:
    """Where jobs go. While the cluster is down there is no API, and the run folders can still be read."""

    store: Store
    api: RayApi | None
    cluster: str | None = None  # its name; or its address, if somebody else started the head
    courier: Courier | None = None  # where there is SSH to every node
    inventory: Inventory | None = None  # for what the plan needs and Ray does not know, such as GPU memory

    @property
    def live_api(self) -> RayApi:
        if self.api is None:
            raise Error("the cluster is not up; start it with `clusterctl up`")
        return self.api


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

    @property
    def live(self) -> bool:
        return self.status in protocol.LIVE


def _supervised(cluster: str | None) -> bool:
    """Whether a supervisor of ours brings the head back, and its unfinished runs with it."""
    return cluster is not None and "://" not in cluster


def _merge(run_id: str, state: dict[str, Any], job: dict[str, Any] | None) -> Run:
    """`job` is Ray's record of the latest start. Read it first: the state is written before Ray's changes."""
    facts = dict(state)
    if job and job["submission_id"] != state.get("submission"):  # its runner has not taken the folder
        status = (
            protocol.PENDING
            if job["status"] == protocol.RUNNING and RUN in job["metadata"]
            else job["status"]
        )
        facts |= {
            "status": status,
            "submission": job["submission_id"],
            "ended": (job["end_time"] or 0) / 1000 or None,
        }
        facts |= {"message": job["message"] if status == protocol.FAILED else ""}
        facts = {"name": job["metadata"].get("name", ""), "started": job["start_time"] / 1000} | facts
    elif job and job["status"] in protocol.LIVE:
        facts["status"] = state["status"] if state["status"] in protocol.LIVE else protocol.RUNNING
    elif state["status"] in protocol.LIVE and job:  # the runner never wrote how it ended
        facts |= {"status": job["status"], "message": job["message"]}
    elif state["status"] in protocol.LIVE:
        revived = {"status": protocol.QUEUED, "message": ORPHANED}
        facts |= revived if _supervised(state["cluster"]) else {"status": protocol.FAILED, "message": LOST}
    keys = ("name", "status", "message", "started", "ended", "submission")
    return Run(
        run_id,
        **{key: facts[key] for key in keys},
        has_folder=bool(state),
        settings=state.get("settings", []),
        cluster=state.get("cluster"),
    )


def _submissions(api: RayApi | None) -> dict[str, dict[str, Any]]:
    """Ray's latest job for each run. Jobs that came from other clients count as runs without a folder."""
    listed = [job for job in (api.jobs() if api else []) if job["submission_id"]]
    jobs = sorted(listed, key=lambda job: job["start_time"])
    return {
        job["metadata"].get(RUN, job["submission_id"]): job for job in jobs if HELPER not in job["metadata"]
    }


def list_runs(target: Target) -> list[Run]:
    """Oldest first."""
    jobs = _submissions(target.api)
    states = target.store.call("documents", "", name=protocol.STATE)
    if newer := [run_id for run_id, state in states.items() if state.get("format", 1) > protocol.FORMAT]:
        raise Error(f"{target.store.root}/{newer[0]} was written by a newer clusterctl; upgrade this one")
    # Clusters that share `storage` see each other's runs once those have ended.
    states = {
        run_id: state
        for run_id, state in states.items()
        if state["status"] not in protocol.LIVE or state["cluster"] == target.cluster or run_id in jobs
    }
    if any(state["status"] in protocol.LIVE and run_id not in jobs for run_id, state in states.items()):
        jobs = _submissions(target.api) | jobs  # submitted between the two looks
    runs = [
        _merge(run_id, states.get(run_id, {}), jobs.get(run_id)) for run_id in states.keys() | jobs.keys()
    ]
    return sorted(runs, key=lambda run: run.started)


def busy(api: RayApi) -> dict[str, str]:
    """The status of each job that runs or waits, whoever submitted it."""
    return {
        run_id: job["status"] for run_id, job in _submissions(api).items() if job["status"] in protocol.LIVE
    }


def refresh(target: Target, run: Run) -> Run:
    job = target.api and target.api.job(run.submission)
    state = read_json(target.store, f"{run.id}/{protocol.STATE}")
    if not job and not state:
        raise Error(f"{run.id} is gone: {LOST} before it started; submit it again")
    if not job and state["submission"] != run.submission:  # a new head took it up
        return refresh(target, replace(run, submission=state["submission"]))
    return _merge(run.id, state, job or None)


def find(target: Target, text: str) -> Run:
    """By its ID, the start of its ID, its name (the latest of that name) or `last`."""
    runs = list_runs(target)
    ours = [run for run in runs if run.name and run.cluster in (None, target.cluster)]
    exact = [run for run in runs if run.id == text] or [run for run in ours if text in (run.name, "last")]
    matches = exact[-1:] or [run for run in runs if text and run.id.startswith(text)]
    if len(matches) > 1:
        raise BadInput(
            f"{text!r} could be any of {', '.join(run.id for run in matches[-8:])}; give more of the ID"
        )
    if not matches:
        raise BadInput(f"there is no run {text!r}; `clusterctl jobs` lists them")
    return matches[0]


def wait(target: Target, run: Run, seconds: float, during: tuple[str, ...] = protocol.LIVE) -> Run:
    """The run once its status is none of `during`, or as it is after `seconds`."""
    deadline = time.monotonic() + seconds
    while run.status in during and time.monotonic() < deadline:
        time.sleep(0.1)
        run = refresh(target, run)
    return run


def stop(target: Target, run: Run, seconds: float) -> Run:
    """Ask the run to save and leave. After `seconds`, Ray ends it."""
    run = wait(target, run, 30, during=(protocol.PENDING,))
    if run.live and run.has_folder and run.message != ORPHANED:
        target.store.call("write", f"{run.id}/{protocol.STOP}")
        run = wait(target, run, seconds)
    if run.live and run.message != ORPHANED:
        target.live_api.stop(run.submission)
        if (run := wait(target, run, 60)).live:
            raise Error(f"Ray has not ended {run.id} after 60 s; `clusterctl down --force` will")
    path = f"{run.id}/{protocol.STATE}"
    if (
        _supervised(target.cluster)
        and (state := read_json(target.store, path)).get("status") in protocol.LIVE
    ):
        # Its runner could not record the end, and the next head would take it up again.
        ending = (protocol.STOPPED, "it was ended without saving") if run.live else (run.status, run.message)
        state |= {"status": ending[0], "message": ending[1], "ended": time.time()}
        target.store.call("write", path, data=json.dumps(state).encode())
        run = refresh(target, run)
    return run


def remove(target: Target, run: Run) -> int:
    """Delete the run's folder and Ray's record of it, and return the bytes freed."""
    if run.live:
        raise BadInput(f"{run.id} is {run.status}; stop it first with `clusterctl stop {run.id}`")
    size = sum(facts[0] for facts in target.store.call("tree", run.id).values()) if run.has_folder else 0
    if run.has_folder:
        target.store.call("delete", run.id)
    for job in target.api.jobs() if target.api else []:
        if run.id in (job["metadata"].get(RUN), job["submission_id"]):
            target.live_api.forget(job["submission_id"])
    return size
