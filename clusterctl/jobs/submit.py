"""From a job file to a started run: read, plan, ship, start."""

import contextlib
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterctl import console
from clusterctl.config.load import override, read_toml, validate
from clusterctl.engines import Engine, engine_of
from clusterctl.engines.base import Capacity
from clusterctl.errors import BadInput
from clusterctl.jobs import fetch, pack
from clusterctl.jobs.api import RayApi, encode
from clusterctl.jobs.runs import RUN, Run, Target
from clusterctl.jobs.store import read_json
from clusterctl.runner import protocol


@dataclass(frozen=True)
class Draft:
    """A job that has passed every check that needs no cluster."""

    place: str
    engine: Engine
    shipment: pack.Shipment
    package: bytes


def read(path: Path, settings: Sequence[str] = ()) -> Draft:
    return _draft(read_toml(path), settings, path.parent, str(path))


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


def _draft(document: dict[str, Any], settings: Sequence[str], folder: Path, place: str) -> Draft:
    for setting in settings:
        override(document, setting)
    engine = engine_of(document, place)
    job = validate(engine.model, document, f"{place} with --set" if settings else place)
    with _about(place):
        shipment = pack.gather(job, folder)
        return Draft(place, engine, shipment, pack.archive(shipment.files))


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


def submit(target: Target, draft: Draft, resume: Run | None = None) -> Run:
    api, job = target.live_api, draft.shipment.job
    if resume:
        _check_resumable(target, draft, resume)
    with _about(draft.place):
        launch = draft.engine.prepare(job, capacity(api))
    for note in draft.shipment.notes + launch.notes:
        console.say(f"  {note}", "dim")
    run_id = resume.id if resume else f"{job.name[:40]}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(2)}"
    submission = f"{run_id}-{secrets.token_hex(2)}" if resume else run_id
    order = {
        "id": run_id,
        "submission": submission,
        "runs": target.store.root,
        "asked": job.model_dump(mode="json", exclude_unset=True),
        "job": launch.job.model_dump(mode="json"),
        "command": launch.command,
        "bundles": launch.bundles,
        "resume": bool(resume),
        "resumes": draft.engine.resumes,
    }
    variables = {name: _literal(value) for name, value in job.env.items()} | {protocol.ORDER: encode(order)}
    runtime_env = {"working_dir": api.upload(draft.package), "env_vars": variables}
    api.submit(submission, "-m clusterctl.runner", runtime_env, {RUN: run_id, "name": job.name})
    return Run(run_id, job.name, protocol.PENDING, "", time.time(), None, submission, bool(resume))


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
