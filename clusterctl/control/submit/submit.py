"""Takes a job from its file to a started run: reads it, checks and plans it, ships its files,
and starts it.
"""

import contextlib
import hashlib
import itertools
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clusterctl.common.config.job import Job
from clusterctl.common.config.load import read_toml
from clusterctl.common.config.owner import current_owner
from clusterctl.common.runfolder import protocol, record
from clusterctl.common.runfolder.record import Record
from clusterctl.common.runfolder.spec import RunSpec, SmallerLayout
from clusterctl.control import console
from clusterctl.control.engines import placement
from clusterctl.control.engines.base import Launch
from clusterctl.control.jobs import load, packages, provenance, run_sources, stored_job, trial
from clusterctl.control.jobs import resume as resuming
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.control.jobs.provenance import Recorder
from clusterctl.control.plan import planner, render
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan
from clusterctl.control.plan.live_capacity import live
from clusterctl.control.ray import temp_space
from clusterctl.control.runs import accounts, backups, comparison, deletion, runs
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import SshStore
from clusterctl.control.runs.target import Target
from clusterctl.control.ssh.uploads import Uploader
from clusterctl.errors import BadInput, Error
from clusterctl.node.runs import ray_packages
from clusterctl.runner import secrets as job_secrets
from clusterctl.runner.launch.trial import SECONDS as TRIAL_SECONDS

RESUME_SECONDS = 1800  # the wait for a resumed run's runner; Ray may first install `pip` packages


@dataclass(frozen=True)
class Prepared:
    """A job that has passed every check, with its plan and the spec that its runner will receive."""

    loaded: LoadedJob
    plan: Plan
    spec: RunSpec


def read(
    path: Path, settings: Sequence[str] = (), inputs_dir: str | None = None, ship: bool = True
) -> LoadedJob:
    """Load a job file. With `inputs_dir`, large inputs will be sent to that folder over SSH."""
    return load.make(read_document(path), settings, path.parent, str(path), inputs_dir, ship, file=path)


def read_document(path: Path) -> dict[str, Any]:
    """Parses a job file. For a launch script or a YAML file, the error points to `clusterctl import`."""
    if path.suffix.lower() in (".sh", ".bash", ".yaml", ".yml"):
        raise BadInput(f"{path} is not a job file; make one with `clusterctl import {path} > job.toml`")
    return read_toml(path)


def new_id(name: str) -> str:
    """Returns a new ID for a run or a sweep: its name, the date and time, and four random hex digits."""
    return f"{name}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(2)}"


def prepare(
    target: Target, loaded: LoadedJob, recorder: Recorder, resume: Run | None, force: bool
) -> Prepared:
    """Runs every check that may refuse a job, plans it, and builds its run's spec. The cluster is not
    changed.
    """
    loaded = run_sources.resolve(target, loaded, resume)
    _check_temp_space(target, loaded)
    if resume:
        resuming.check_state(target, loaded, resume)

    earlier_id = resume.id if resume else loaded.like
    before = recorder.of_run(earlier_id) if earlier_id else None
    if earlier_id:
        kept = resuming.with_kept_defaults(target.store, earlier_id, loaded.job)
        loaded = loaded.with_job(kept)
    job = loaded.job
    now = recorder.of_job(loaded, before)
    if before and resume:
        resuming.check(target.store, resume, loaded, before, now.record, force)
    elif before:
        stored_job.check_repeat(target, loaded, before.record, now.record, force)

    missing = [name for name in job.secrets if name not in os.environ]
    if target.uploader and missing:
        raise BadInput(f"secrets names {missing[0]}, which is not set here; export it before you submit")

    plan, launch = _planned(live(target, resume), loaded, force, bool(resume))
    run_id = resume.id if resume else new_id(job.name[:40])
    spec = run_spec(loaded, launch, run_id, target.store.folder_of(run_id), target.cluster, now.record)
    spec["trial"] = trial.can_try(job) and not force and not (job.driver.bundle or job.driver.labels)
    if before and earlier_id:
        resuming.describe(loaded, before, replace(now, job=spec["job"]))
        spec["earlier_versions"] = comparison.stored_job(target.store, earlier_id).get("versions", {})
    if resume:
        spec |= {"resume": True, "submission": f"{run_id}-{secrets.token_hex(2)}", "after": resume.submission}
    if target.inventory:
        spec["readers"] = target.inventory.cluster.run_readers
        wanted = backups.spec_for(target.inventory, launch.job)
        if wanted:
            spec["copies"] = wanted
    return Prepared(loaded, plan, spec)


@contextlib.contextmanager
def inputs_sent(target: Target, jobs: Sequence[Prepared]) -> Iterator[None]:
    """Puts the jobs' models and large inputs on the nodes, and protects them from `prune`
    during the block.
    """
    large_inputs = {}
    for ready in jobs:
        loaded = ready.loaded
        accounts.prepare(target, bool(loaded.origins or loaded.job_files.bulk))
        for origin in loaded.origins.values():
            run_sources.snapshot(target, origin)
        if target.uploader:
            target.uploader.supply(provenance.with_commits(loaded.job, ready.spec["record"]))
        if loaded.recalled and target.uploader and target.uploader.reachable:  # a node may have joined since
            backups.spread_inputs(ready.spec["job"], [*target.uploader.reachable()[0].values()])
        large_inputs.update(loaded.job_files.bulk)
    with target.uploader.sending(large_inputs) if target.uploader else contextlib.nullcontext():
        yield


def start(target: Target, ready: Prepared, sweep: str | None = None) -> Run:
    """Uploads a prepared job's package, submits it to Ray, and returns the run."""
    job = ready.loaded.job
    spec = ready.spec
    if sweep:
        spec["sweep"] = sweep
    if target.uploader:  # without SSH, a secret must be on the nodes already
        _send_secrets(target.uploader, job, spec)
    target.live_api.submit(protocol.job_request(spec, _upload(target, ready.loaded.package, spec)))

    run = Run(
        spec["id"],
        job.name,
        protocol.PENDING,
        "",
        time.time(),
        None,
        spec["submission"],
        spec["resume"],
        spec["settings"],
        sweep=sweep,
    )
    return _resumed(target, run) if spec["resume"] else run


def _upload(target: Target, package: bytes, spec: RunSpec) -> str:
    """Upload the package under a new name, and return its URI. With SSH, the same files are sent once."""
    api = target.live_api
    name = ray_packages.name_for(spec["id"])
    texts = protocol.package_texts(spec)
    if not isinstance(target.store, SshStore) or not target.cluster:
        return api.upload(ray_packages.with_texts(package, texts), name)
    publish = target.store.host.remote(ray_packages.publish)
    digest = hashlib.sha256(package).hexdigest()
    arguments = (target.cluster, api.address.url, digest, name, texts)
    if not publish(*arguments):  # the head does not have a package with this digest yet
        publish(*arguments, package)
    return f"gcs://{name}"


def _resumed(target: Target, run: Run) -> Run:
    """Waits until the new runner has taken a resumed run over, and returns the run.

    Until then the run is unchanged, so a failure here leaves it as it was.
    """
    api = target.live_api
    deadline = time.monotonic() + RESUME_SECONDS + TRIAL_SECONDS
    while True:
        job = api.job(run.submission)
        now = runs.refresh(target, run)
        if now.submission == run.submission:
            return now
        if not job:
            raise Error(
                f"the cluster went down, so {run.id} may not have been resumed; see `clusterctl jobs`"
            )
        if job["status"] not in protocol.LIVE:
            deletion.forget(api, run.submission)
            if protocol.REFUSED in job["message"]:
                raise BadInput(job["message"].partition(protocol.REFUSED)[2].strip())
            raise Error(f"{run.id} was not resumed, and is unchanged: {job['message']}")
        if time.monotonic() > deadline:
            api.stop(run.submission)
            raise Error(f"Ray did not start {run.id} again in time; look at its dashboard")
        time.sleep(0.2)


def run_spec(
    loaded: LoadedJob,
    launch: Launch,
    run_id: str,
    runs_dir: str,
    cluster: str | None,
    made_from: Record | None = None,
) -> RunSpec:
    """Builds the spec that tells the runner on the head what to run, and with which resources."""
    job = loaded.job
    asked = job.model_dump(mode="json", exclude_unset=True)
    for key, origin in loaded.origins.items():
        table, name = key.split(".")
        asked[table][name] = origin["source"]
    spec: RunSpec = {
        "id": run_id,
        "submission": run_id,
        "after": None,
        "runs": runs_dir,
        "owner": current_owner(),
        "readers": "owner",
        "set": loaded.settings,
        "asked": asked,
        "job": _document(launch),
        "command": launch.command,
        "bundles": launch.bundles,
        "resume": False,
        "resumes": loaded.engine.resumes,
        "cluster": cluster,
        "settings": [setting for setting in loaded.settings if not setting.startswith("env.")],
        "runtime_env": {"env_vars": dict(loaded.engine.variables)} | packages.runtime_env(job),
        "record": made_from or provenance.of_laptop(loaded).record,
    }
    record.show_commit(spec["job"], spec["record"])
    if loaded.origins:
        spec["sources"] = loaded.origins
    if launch.seating:
        spec["seating"] = launch.seating
    if launch.smaller:
        spec["smaller"] = [*map(_smaller_layout, launch.smaller)]
    return spec


def _document(launch: Launch) -> dict[str, Any]:
    """Returns the job's settings as the trainer will read them, with the planner's ZeRO stage filled in."""
    job = launch.job.model_dump(mode="json")
    if launch.zero_stage is not None:
        job["train"]["zero_stage"] = launch.zero_stage
    return job


def _smaller_layout(launch: Launch) -> SmallerLayout:
    """Describes one fallback layout of `recovery.shrink` for the runner."""
    bundles = [(len([*alike]), bundle) for bundle, alike in itertools.groupby(launch.bundles)]
    job = _document(launch)
    table = job["placement"]
    stage = job["train"]["zero_stage"]
    return {"placement": table, "zero_stage": stage, "bundles": bundles, "seating": launch.seating}


def _check_temp_space(target: Target, loaded: LoadedJob) -> None:
    """Refuse if the head's /tmp is full. A full worker only gets a warning: the job may not need it."""
    if isinstance(target.store, SshStore):
        head = target.store.host
        temp_space.require(head, f"the head {head.name}", 2 * len(loaded.package))
    for line in temp_space.full_nodes(target.live_api):
        console.warn(line)


def _planned(capacity: ClusterCapacity, loaded: LoadedJob, force: bool, resume: bool) -> tuple[Plan, Launch]:
    """Plans the job, prints the plan, and refuses a job that does not fit unless `force` is set."""
    has_devices = any(node.devices for node in capacity.nodes)
    plan = planner.for_job(loaded, capacity, online=has_devices, resume=resume)
    assert plan.launch

    for note in plan.notes:
        console.say(f"  {note}", "dim")
    if plan.devices:
        render.layout(plan)
    for warning in plan.warnings + (plan.problems if force else []):
        console.warn(warning)
    if not plan.fits and not force:
        raise BadInput(f"{loaded.place}: {render.refusal(plan)}\nTo submit it as it is, add --force")

    if plan.outcome.verdict == placement.NEVER:
        # A forced job that can never fit reserves nothing, or it would hold up the queue for ever.
        return plan, replace(plan.launch, bundles=[])
    return plan, plan.launch


def _send_secrets(uploader: Uploader, job: Job, spec: RunSpec) -> None:
    """Sends the job's secrets to the nodes over SSH, and makes its Ray workers load them."""
    if job.secrets:
        path = uploader.send_secrets(spec["submission"], {name: os.environ[name] for name in job.secrets})
        spec["runtime_env"]["env_vars"][job_secrets.FILE] = path
        spec["runtime_env"]["worker_process_setup_hook"] = f"{job_secrets.__name__}.load"
