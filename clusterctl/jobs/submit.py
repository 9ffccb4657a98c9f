"""From a job file to a started run: read, plan, ship, start."""

import atexit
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
from clusterctl.engines import placement
from clusterctl.engines.base import Launch
from clusterctl.errors import BadInput
from clusterctl.jobs import draft as drafts
from clusterctl.jobs import drawing, fetch, inputs, pack, plan
from clusterctl.jobs.courier import Courier
from clusterctl.jobs.draft import Draft
from clusterctl.jobs.live_survey import live
from clusterctl.jobs.runs import Run, Target
from clusterctl.jobs.store import read_json
from clusterctl.jobs.survey import Survey
from clusterctl.runner import protocol
from clusterctl.runner import secrets as job_secrets


def read(path: Path, settings: Sequence[str] = (), inputs_dir: str | None = None) -> Draft:
    """Large inputs go to `inputs_dir` on the nodes, where a courier can take them there."""
    if path.suffix.lower() in (".sh", ".bash", ".yaml", ".yml"):
        raise BadInput(f"{path} is not a job file; make one with `clusterctl import {path} > job.toml`")
    return drafts.make(read_toml(path), settings, path.parent, str(path), inputs_dir)


def recall(target: Target, run: Run, settings: Sequence[str] = ()) -> Draft:
    """The job of an earlier run as the user gave it, with the files that were shipped then."""
    stored = read_json(target.store, f"{run.id}/{protocol.JOB}")
    if not stored:
        raise BadInput(f"{run.id} never started, so there is nothing to resume; submit its job again")
    folder, code = Path(tempfile.mkdtemp()), f"{run.id}/{protocol.CODE}"
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # the plan reads from it too
    shipped = target.store.call("tree", code)
    theirs = {name: facts for name, facts in shipped.items() if not name.startswith("clusterctl/")}
    fetch.copy(target.store, code, folder, theirs)
    return drafts.make(stored["asked"], [*map(_from_here, settings)], folder, run.id)


def _from_here(setting: str) -> str:
    """With no job file to count from, a path in --set counts from the current folder."""
    key, _, value = setting.partition("=")
    if key in ("working_dir", "pip") or tuple(key.split(".")) in pack.SOURCE_KEYS:
        text = value.strip("\"'")
        if inputs.local(text.rpartition(":")[0] if key == "reward.function" else text, Path()):
            return f"{key}={sources.user_path(text).absolute()}"
    return setting


def submit(target: Target, draft: Draft, resume: Run | None = None, force: bool = False) -> Run:
    api, job = target.live_api, draft.shipment.job
    if resume:
        _check_resumable(target, draft, resume)
    launch = _planned(live(target, resume), draft, force)
    run_id = resume.id if resume else f"{job.name[:40]}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(2)}"
    order = order_for(draft, launch, run_id, target.store.root, target.cluster)
    if resume:
        order |= {"resume": True, "submission": f"{run_id}-{secrets.token_hex(2)}"}
    if target.courier:  # without SSH, a secret must be on the nodes already
        target.courier.supply(job)
        _send_secrets(target.courier, job, order)
        for remote, local in draft.shipment.bulk.items():
            target.courier.send_files(local, remote)
    api.submit(protocol.job_request(order, api.upload(draft.package)))
    started = (protocol.PENDING, "", time.time(), None, order["submission"], bool(resume), order["settings"])
    return Run(run_id, job.name, *started)


def order_for(
    draft: Draft, launch: Launch, run_id: str, runs_dir: str, cluster: str | None
) -> dict[str, Any]:
    """What the runner is told, for a new run."""
    job = draft.shipment.job
    variables = {name: _literal(value) for name, value in job.env.items()}
    return {
        "id": run_id,
        "submission": run_id,
        "runs": runs_dir,
        "asked": job.model_dump(mode="json", exclude_unset=True),
        "job": launch.job.model_dump(mode="json"),
        "command": launch.command,
        "bundles": launch.bundles,
        "resume": False,
        "resumes": draft.engine.resumes,
        "cluster": cluster,
        "settings": [setting for setting in draft.settings if not setting.startswith("env.")],
        "runtime_env": {"env_vars": variables} | ({"pip": job.pip} if job.pip else {}),
    }


def _planned(cluster: Survey, draft: Draft, force: bool) -> Launch:
    found = plan.for_job(draft, cluster, online=any(node.devices for node in cluster.nodes))
    assert found.launch
    for note in found.notes:
        console.say(f"  {note}", "dim")
    if found.devices:
        drawing.layout(found)
    for warning in found.warnings + (found.problems if force else []):
        console.warn(warning)
    if not found.fits and not force:
        raise BadInput(f"{draft.place}: {drawing.refusal(found)}\nTo submit it as it is, add --force")
    # What can never fit would hold up the queue for ever.
    return replace(found.launch, bundles=[]) if found.outcome.verdict == placement.NEVER else found.launch


def _send_secrets(courier: Courier, job: Job, order: dict[str, Any]) -> None:
    if missing := [name for name in job.secrets if name not in os.environ]:
        raise BadInput(f"secrets names {missing[0]}, which is not set here; export it before you submit")
    if job.secrets:
        path = courier.send_secrets(order["id"], {name: os.environ[name] for name in job.secrets})
        order["runtime_env"]["env_vars"][job_secrets.FILE] = path
        order["runtime_env"]["worker_process_setup_hook"] = f"{job_secrets.__name__}.load"


def _literal(value: str) -> str:
    """Ray expands $NAME in a job's variables, then drops any ${UNSET} that is left."""
    return value.replace("$", "$${CLUSTERCTL_UNSET}")


def _check_resumable(target: Target, draft: Draft, run: Run) -> None:
    if run.live:
        raise BadInput(f"{run.id} is {run.status}; only a run that has ended can be resumed")
    earlier = read_json(target.store, f"{run.id}/{protocol.JOB}").get("job")
    was, now = earlier and _identity(earlier), _identity(draft.shipment.job.model_dump())
    if was and was != now:
        raise BadInput(f"{run.id} is a run of {was}, but {draft.place} is for {now}; name that run's own job")
    if draft.engine.resumes and not target.store.call("tree", f"{run.id}/{protocol.CHECKPOINTS}"):
        raise BadInput(
            f"{run.id} has no checkpoint to resume from; submit the job without --resume to start afresh"
        )


def _identity(job: dict[str, Any]) -> str:
    """What a checkpoint belongs to. The model may have moved, so its name alone counts."""
    model = job.get("model", {}).get("path", "").rstrip("/").rpartition("/")[2]
    return f"the engine {job['engine']}" + f" on {model}" * bool(model)
