"""From a job file to a started run: read, plan, ship, start."""

import atexit
import contextlib
import hashlib
import itertools
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clusterctl import console
from clusterctl.config import sources
from clusterctl.config.job import Job
from clusterctl.config.load import read_toml
from clusterctl.config.owner import current_owner
from clusterctl.engines import placement
from clusterctl.engines.base import Launch
from clusterctl.errors import BadInput, Error
from clusterctl.jobs import inputs, load, pack, packages, run_sources, trial
from clusterctl.jobs import resume as resuming
from clusterctl.jobs.load import LoadedJob
from clusterctl.jobs.planning import plan, render
from clusterctl.jobs.planning.capacity import ClusterCapacity
from clusterctl.jobs.planning.live_capacity import live
from clusterctl.node import ray_packages, run_state
from clusterctl.remote import temp_space
from clusterctl.remote.uploads import Uploader
from clusterctl.runfolder import protocol
from clusterctl.runfolder.spec import RunSpec, SmallerLayout
from clusterctl.runner import secrets as job_secrets
from clusterctl.runner.trial import SECONDS as TRIAL_SECONDS
from clusterctl.runs import accounts, copies, fetch, history, runs
from clusterctl.runs.runs import Run, Target
from clusterctl.runs.store import SshStore

RESUME_SECONDS = 1800  # for its runner to start, before which Ray may install `pip` packages


def read(
    path: Path, settings: Sequence[str] = (), inputs_dir: str | None = None, ship: bool = True
) -> LoadedJob:
    """Load a job file. With `inputs_dir`, large inputs will be sent to that folder over SSH."""
    return load.make(read_document(path), settings, path.parent, str(path), inputs_dir, ship)


def read_document(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".sh", ".bash", ".yaml", ".yml"):
        raise BadInput(f"{path} is not a job file; make one with `clusterctl import {path} > job.toml`")
    return read_toml(path)


def recall(target: Target, run: Run, settings: Sequence[str] = ()) -> LoadedJob:
    """Load an earlier run's job as the user wrote it, with the files that were shipped then."""
    stored = history.stored_job(target.store, run.id)
    if "asked" not in stored and run.has_folder:
        raise BadInput(f"{run.id}'s {protocol.JOB} is missing or damaged; name the job file as well")
    if not stored:
        raise BadInput(f"{run.id} never started, so there is nothing to resume; submit its job again")
    if stored["job"].get("engine") == "serve":
        raise BadInput(
            f"{run.id} served a model, so there is nothing to resume; run `clusterctl serve` again"
        )
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # the plan reads from it too
    fetch.copy(target.store, f"{run.id}/{protocol.CODE}", folder, history.shipped_tree(target.store, run.id))
    loaded = load.make(stored["asked"], [*map(_from_here, settings)], folder, run.id)
    kept = resuming.kept_settings(target, run, settings)
    return replace(loaded, settings=kept + loaded.settings, recalled=folder)


def _from_here(setting: str) -> str:
    """With no job file to count from, a path in --set counts from the current folder."""
    key, _, value = setting.partition("=")
    if key in ("working_dir", "pip") or tuple(key.split(".")) in pack.SOURCE_KEYS:
        text = value.strip("\"'")
        if inputs.local(
            text.rpartition(":")[0] if key in ("reward.function", "agent.class") else text, Path()
        ):
            return f"{key}={sources.user_path(text).absolute()}"
    return setting


def new_id(name: str) -> str:
    return f"{name}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(2)}"


def submit(
    target: Target, draft: LoadedJob, resume: Run | None = None, force: bool = False, sweep: str | None = None
) -> Run:
    draft = run_sources.resolve(target, draft, resume)
    api, job = target.live_api, draft.shipment.job
    _check_temp_space(target, draft)
    if resume:
        resuming.check(target, draft, resume)
        job = resuming.with_kept_defaults(target.store, resume, job)
        draft = replace(draft, shipment=replace(draft.shipment, job=job))
    launch = _planned(live(target, resume), draft, force, bool(resume))
    run_id = resume.id if resume else new_id(job.name[:40])
    spec = run_spec(draft, launch, run_id, target.store.folder_of(run_id), target.cluster)
    spec["trial"] = trial.can_try(job) and not force and not (job.driver.bundle or job.driver.labels)
    if resume:
        resuming.describe(target.store, resume, draft, launch.job)
        spec |= {"resume": True, "submission": f"{run_id}-{secrets.token_hex(2)}", "after": resume.submission}
    if sweep:
        spec["sweep"] = sweep
    if target.inventory:
        spec["readers"] = target.inventory.cluster.run_readers
        if wanted := copies.spec_for(target.inventory, launch.job):
            spec["copies"] = wanted
    accounts.prepare(target, bool(draft.origins or draft.shipment.bulk))
    for origin in draft.origins.values():
        run_sources.snapshot(target, origin)
    if target.courier:  # without SSH, a secret must be on the nodes already
        target.courier.supply(job)
        _send_secrets(target.courier, job, spec)
    with target.courier.sending(draft.shipment.bulk) if target.courier else contextlib.nullcontext():
        api.submit(protocol.job_request(spec, _upload(target, draft.package, spec)))
    started = (protocol.PENDING, "", time.time(), None, spec["submission"], bool(resume), spec["settings"])
    run = Run(run_id, job.name, *started, sweep=sweep)
    return _resumed(target, run) if resume else run


def _upload(target: Target, package: bytes, spec: RunSpec) -> str:
    """Upload the package under a new name, and return its URI. With SSH, the same files are sent once."""
    api, name = target.live_api, ray_packages.name_for(spec["id"])
    texts = protocol.package_texts(spec)
    if not isinstance(target.store, SshStore) or not target.cluster:
        return api.upload(ray_packages.with_texts(package, texts), name)
    publish = target.store.host.remote(ray_packages.publish)
    where = target.cluster, api.address.url, hashlib.sha256(package).hexdigest(), name, texts
    if not publish(*where):
        publish(*where, package)
    return f"gcs://{name}"


def _resumed(target: Target, run: Run) -> Run:
    """Returns the run once the new runner has taken it over. Until then the run is unchanged."""
    api, deadline = target.live_api, time.monotonic() + RESUME_SECONDS + TRIAL_SECONDS
    while True:
        job, now = api.job(run.submission), runs.refresh(target, run)
        if now.submission == run.submission:
            return now
        if not job:
            raise Error(f"{run_state.LOST}, so {run.id} may not have been resumed; see `clusterctl jobs`")
        if job["status"] not in protocol.LIVE:
            runs.forget(api, run.submission)
            if protocol.REFUSED in job["message"]:
                raise BadInput(job["message"].partition(protocol.REFUSED)[2].strip())
            raise Error(f"{run.id} was not resumed, and is as it was: {job['message']}")
        if time.monotonic() > deadline:
            api.stop(run.submission)
            raise Error(f"Ray did not start {run.id} again in time; look at its dashboard")
        time.sleep(0.2)


def run_spec(draft: LoadedJob, launch: Launch, run_id: str, runs_dir: str, cluster: str | None) -> RunSpec:
    job = draft.shipment.job
    asked = job.model_dump(mode="json", exclude_unset=True)
    for key, origin in draft.origins.items():
        table, name = key.split(".")
        asked[table][name] = origin["source"]
    spec: RunSpec = {
        "id": run_id,
        "submission": run_id,
        "after": None,
        "runs": runs_dir,
        "owner": current_owner(),
        "readers": "owner",
        "set": draft.settings,
        "asked": asked,
        "job": launch.job.model_dump(mode="json"),
        "command": launch.command,
        "bundles": launch.bundles,
        "resume": False,
        "resumes": draft.engine.resumes,
        "cluster": cluster,
        "settings": [setting for setting in draft.settings if not setting.startswith("env.")],
        "runtime_env": {"env_vars": dict(draft.engine.variables)} | packages.runtime_env(job),
    }
    if draft.origins:
        spec["sources"] = draft.origins
    if launch.smaller:
        spec["smaller"] = [*map(_smaller_layout, launch.smaller)]
    return spec


def _smaller_layout(launch: Launch) -> SmallerLayout:
    bundles = [(len([*alike]), bundle) for bundle, alike in itertools.groupby(launch.bundles)]
    return {"placement": launch.job.model_dump(mode="json")["placement"], "bundles": bundles}


def _check_temp_space(target: Target, loaded: LoadedJob) -> None:
    """Refuse if the head's /tmp is full. A full worker only gets a warning: the job may not need it."""
    if isinstance(target.store, SshStore):
        head = target.store.host
        temp_space.require(head, f"the head {head.name}", 2 * len(loaded.package))
    for line in temp_space.full_nodes(target.live_api):
        console.warn(line)


def _planned(cluster: ClusterCapacity, loaded: LoadedJob, force: bool, resume: bool) -> Launch:
    found = plan.for_job(loaded, cluster, any(node.devices for node in cluster.nodes), resume)
    assert found.launch
    for note in found.notes:
        console.say(f"  {note}", "dim")
    if found.devices:
        render.layout(found)
    for warning in found.warnings + (found.problems if force else []):
        console.warn(warning)
    if not found.fits and not force:
        raise BadInput(f"{loaded.place}: {render.refusal(found)}\nTo submit it as it is, add --force")
    # What can never fit would hold up the queue for ever.
    return replace(found.launch, bundles=[]) if found.outcome.verdict == placement.NEVER else found.launch


def _send_secrets(uploader: Uploader, job: Job, spec: RunSpec) -> None:
    if missing := [name for name in job.secrets if name not in os.environ]:
        raise BadInput(f"secrets names {missing[0]}, which is not set here; export it before you submit")
    if job.secrets:
        path = uploader.send_secrets(spec["submission"], {name: os.environ[name] for name in job.secrets})
        spec["runtime_env"]["env_vars"][job_secrets.FILE] = path
        spec["runtime_env"]["worker_process_setup_hook"] = f"{job_secrets.__name__}.load"
