"""Deletes runs, and checks beforehand that no other run still needs them."""

import contextlib
import time

from clusterctl.common.runfolder import protocol
from clusterctl.control import console
from clusterctl.control.ray.ray_api import RayApi
from clusterctl.control.runs import runs
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.errors import BadInput, Error
from clusterctl.node.files import file_io
from clusterctl.node.runs import run_state

DELETE_SECONDS = 3600  # for the head to delete a run folder
EXIT_SECONDS = 30  # for a runner to exit after its run has ended


def check_ended(chosen: list[Run]) -> None:
    """Raises an error if any of the runs has not ended."""
    for run in chosen:
        if run.live:
            name = run.sweep if run.sweep and len(chosen) > 1 else run.id
            raise BadInput(f"{run.id} is {run.status}; stop it first with `clusterctl stop {name}`")


def check_removable(target: Target, chosen: list[Run]) -> None:
    """Raises an error if any of the runs has not ended, or if another run still needs its model.

    A run needs the model while it is live or can be resumed. The runs of every cluster on this storage count.
    """
    check_ended(chosen)
    chosen_ids = {run.id for run in chosen}

    all_runs = runs.starting(target)
    states = target.store.remote(run_state.look_all)("", target.cluster)
    all_runs += [runs.from_state(run_id, state) for run_id, state in states.items()]

    for run in chosen:
        for dependent in all_runs:
            if run.id in dependent.sources:
                _check_dependent(target, run, dependent, is_removed_too=dependent.id in chosen_ids)


def _check_dependent(target: Target, source: Run, dependent: Run, is_removed_too: bool) -> None:
    """Raises an error if `dependent`, a run that reads the model of `source`, is live or can be resumed."""
    if dependent.live:
        raise BadInput(
            f"{dependent.id} is {dependent.status}, and uses the model of {source.id}; stop it, or wait"
        )
    if dependent.status == protocol.SUCCEEDED or is_removed_too:
        return

    checkpoints = target.store.remote(file_io.tree)(f"{dependent.id}/{protocol.CHECKPOINTS}")
    if checkpoints:
        raise BadInput(
            f"{dependent.id} is {dependent.status}, and could not be resumed without the model of "
            f"{source.id}; remove that run first"
        )


def remove(target: Target, run: Run) -> int:
    """Deletes a run's folder, its files on the other nodes and Ray's job records. Returns the bytes freed."""
    check_ended([run])

    folder = None
    if run.has_folder or (target.histories and run.cluster):
        folder = target.store.path(run.id)

    freed = 0
    if run.has_folder:
        freed = target.store.remote(run_state.remove, wait=DELETE_SECONDS)(run.id)

    if target.uploader and target.cluster and (run.has_folder or run.name):
        snapshots = f"{target.snapshots_dir}/{run.id}"
        failures = target.uploader.delete_run(target.cluster, run.id, folder, snapshots)
        for node, error in failures.items():
            console.warn(f"{node} keeps any secrets of {run.id} until `down`: {error}")

    for submission, job in runs.ray_jobs(target).items():
        if run.id in (job["metadata"].get(protocol.RUN), submission):
            forget(target.live_api, submission)
    return freed


def forget(api: RayApi, submission: str) -> None:
    """Deletes Ray's record of a job, and ignores a failure.

    Ray allows the deletion only once the runner has exited, which is just after the run has ended.
    """
    deadline = time.monotonic() + EXIT_SECONDS
    with contextlib.suppress(Error):
        while api.is_live(submission) and time.monotonic() < deadline:
            time.sleep(0.1)
        api.forget(submission)
