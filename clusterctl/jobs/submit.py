"""From a job file to a started run: read, plan, ship, start."""

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl import console
from clusterctl.config.job import Job
from clusterctl.config.load import override, read_toml, validate
from clusterctl.engines import Engine, engine_of
from clusterctl.engines.base import Capacity
from clusterctl.errors import BadInput
from clusterctl.jobs import fetch, pack
from clusterctl.jobs.api import RayApi
from clusterctl.jobs.runs import Run, Target
from clusterctl.jobs.store import read_json
from clusterctl.runner import protocol
from clusterctl.runner import secrets as job_secrets


@dataclass(frozen=True)
class Draft:
    """A job that has passed every check that needs no cluster."""

    place: str
    engine: Engine
    shipment: pack.Shipment
    package: bytes
    settings: list[str]


def read(path: Path, settings: Sequence[str] = (), inputs_dir: str | None = None) -> Draft:
    """Large inputs go to `inputs_dir` on the nodes, where a courier can take them there."""
    return _draft(read_toml(path), settings, path.parent, str(path), inputs_dir)


def recall(target: Target, run: Run, settings: Sequence[str] = ()) -> Draft:
    """The job of an earlier run as the user gave it, with the files that were shipped then."""
    stored = read_json(target.store, f"{run.id}/{protocol.JOB}")
    if not stored:
        raise BadInput(f"{run.id} never started, so there is nothing to resume; submit its job again")
    with tempfile.TemporaryDirectory() as folder:
        code = f"{run.id}/{protocol.CODE}"
        theirs = {
            name: facts
            for name, facts in target.store.call("tree", code).items()
            if not name.startswith("clusterctl/")
        }
        fetch.copy(target.store, code, Path(folder), theirs)
        return _draft(stored["asked"], settings, Path(folder), run.id)


def _draft(
    document: dict[str, Any], settings: Sequence[str], folder: Path, place: str, inputs_dir: str | None = None
) -> Draft:
    for setting in settings:
        override(document, setting)
    engine = engine_of(document, place)
    job = validate(engine.model, document, f"{place} with --set" if settings else place)
    with _about(place):
        shipment = pack.gather(job, folder, inputs_dir)
        return Draft(place, engine, shipment, pack.archive(shipment.files), list(settings))


@contextlib.contextmanager
def _about(place: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None
    except OSError as error:
        raise BadInput(f"{place}: cannot read {error.filename}: {error.strerror}") from None


def capacity(api: RayApi) -> list[Capacity]:
    nodes = [node for node in api.nodes() if node.alive]
    return [Capacity(node.name, node.resources.get("CPU", 0), node.resources.get("GPU", 0)) for node in nodes]


def submit(target: Target, draft: Draft, resume: Run | None = None, force: bool = False) -> Run:
    api, job = target.live_api, draft.shipment.job
    if resume:
        _check_resumable(target, draft, resume)
    with _about(draft.place):
        launch = draft.engine.prepare(job, capacity(api))
    for note in draft.shipment.notes + launch.notes:
        console.say(f"  {note}", "dim")
    run_id = resume.id if resume else f"{job.name[:40]}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(2)}"
    submission = f"{run_id}-{secrets.token_hex(2)}" if resume else run_id
    order: dict[str, Any] = {
        "id": run_id,
        "submission": submission,
        "runs": target.store.root,
        "asked": job.model_dump(mode="json", exclude_unset=True),
        "job": launch.job.model_dump(mode="json"),
        "command": launch.command,
        "bundles": launch.bundles,
        "resume": bool(resume),
        "resumes": draft.engine.resumes,
        "cluster": target.cluster,
        "settings": [setting for setting in draft.settings if not setting.startswith("env.")],
        "runtime_env": _runtime_env(target, job, run_id),
    }
    for remote, local in draft.shipment.bulk.items():
        assert target.courier
        target.courier.send_files(local, remote)
    api.submit(protocol.job_request(order, api.upload(draft.package)))
    return Run(
        run_id, job.name, protocol.PENDING, "", time.time(), None, submission, bool(resume), order["settings"]
    )


def _runtime_env(target: Target, job: Job, run_id: str) -> dict[str, Any]:
    variables = {name: _literal(value) for name, value in job.env.items()}
    if not job.secrets or not target.courier:  # without SSH, a secret must be on the nodes already
        return {"env_vars": variables}
    if missing := [name for name in job.secrets if name not in os.environ]:
        raise BadInput(f"secrets names {missing[0]}, which is not set here; export it before you submit")
    path = target.courier.send_secrets(run_id, {name: os.environ[name] for name in job.secrets})
    hook = f"{job_secrets.__name__}.load"
    return {"env_vars": variables | {job_secrets.FILE: path}, "worker_process_setup_hook": hook}


def _literal(value: str) -> str:
    """Ray expands $NAME in a job's variables, then drops any ${UNSET} that is left."""
    return value.replace("$", "$${CLUSTERCTL_UNSET}")


def _check_resumable(target: Target, draft: Draft, run: Run) -> None:
    if run.live:
        raise BadInput(f"{run.id} is {run.status}; only a run that has ended can be resumed")
    if draft.engine.resumes and not target.store.call("tree", f"{run.id}/{protocol.CHECKPOINTS}"):
        raise BadInput(
            f"{run.id} has no checkpoint to resume from; submit the job without --resume to start afresh"
        )
