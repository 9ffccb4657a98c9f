"""Lets a job start from another run's model: turns `run:ID` into the path of a snapshot of that model.

A snapshot is a plain folder on the nodes, so every trainer can read it.
"""

import atexit
import hashlib
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from clusterctl.common.config import keys, sources
from clusterctl.common.config.job import Job
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.spec import Origin
from clusterctl.control.jobs.load import LoadedJob, about
from clusterctl.control.runs import backups, comparison, lookup
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.target import Target
from clusterctl.errors import BadInput
from clusterctl.node.runs import run_models
from clusterctl.node.runs.run_models import SavedModel

SNAPSHOT_SECONDS = 3600


def named(job: Job) -> dict[str, str]:
    """Returns the job's `run:` sources by key."""
    return {
        key: source
        for key, marker, source in keys.input_sources(job)
        if marker.kind == "model" and source.startswith(sources.RUN)
    }


def resolve(target: Target, loaded: LoadedJob, resume: Run | None = None) -> LoadedJob:
    """Returns the job with each `run:ID` replaced by the path that its model's snapshot will have.

    Nothing on the cluster is changed. A resumed run keeps the weights that it began with, even if the same
    name means another model by now.
    """
    if not named(loaded.job):
        return loaded

    job = loaded.job.model_copy(deep=True)
    notes = list(loaded.job_files.notes)
    stored = comparison.stored_job(target.store, resume.id) if resume else {}
    earlier: dict[str, Origin] = stored.get("sources", {})
    origins = {}
    model = loaded.model
    for key, text in named(job).items():
        with about(f'{loaded.place}: {key} is "{text}"'):
            origin, settings_folder = _origin(target, key, text, earlier.get(key))
        origins[key] = origin
        keys.set_value(job, key, sources.ON_NODE + origin["path"])

        if key == "model.path":
            model = (origin["source"], settings_folder)
            was_quantized = run_models.NF4_BASE in origin["model"]["files"]
            if was_quantized and isinstance(job, TrainJob) and not job.kind.trains:
                job.model.quantization = "nf4"  # so that the model fits the GPUs on which it was trained

        step = origin["model"]["step"]
        after = f" after step {step}" if step else ""
        notes.append(f"{key}: the model of {origin['run']}{after}")

    job_files = replace(loaded.job_files, job=job, notes=notes)
    return replace(loaded, job_files=job_files, model=model, origins=origins)


def _origin(target: Target, key: str, text: str, before: Origin | None) -> tuple[Origin, Path]:
    """Returns the model that one `run:` source means, and a local folder with that model's config files.

    `before` is what the key meant in the last attempt, if the run is being resumed.
    """
    if before and text in (before["asked"], before["source"]):
        return before, _settings(target, before["run"], before["path"])

    origin = _find(target, text)
    if before and key == "model.path" and origin["path"] != before["path"]:
        raise BadInput(f"the run began from {before['source']}; resume it with that model")
    return origin, _settings(target, origin["run"], origin["model"]["folder"])


def snapshot(target: Target, origin: Origin) -> None:
    """Makes the snapshot of a run's model on the cluster, so that it outlasts changes to that run.

    Files of the built-in trainer are hard-linked, since it never rewrites a file. Those of other trainers are
    copied.
    """
    engine = comparison.stored_job(target.store, origin["run"]).get("job", {}).get("engine")
    keep = target.store.remote(run_models.snapshot, SNAPSHOT_SECONDS)
    keep(origin["run"], origin["model"], origin["path"], engine == "builtin")
    backups.bring_snapshot(target, origin["run"], origin["path"])


def _find(target: Target, text: str) -> Origin:
    """Looks up the saved model that `run:ID`, `run:ID@best` or `run:ID@STEP` means, and names
    its snapshot.
    """
    name, at, which = text.removeprefix(sources.RUN).partition("@")
    is_step = which.isascii() and which.isdecimal() and len(which) < 19
    if not name or (at and which != "best" and not is_step):
        raise BadInput("write it as run:ID, run:ID@best or run:ID@STEP")
    run = lookup.find(target, name)
    job = comparison.stored_job(target.store, run.id).get("job", {})
    models = target.store.remote(run_models.saved)(run.id) if run.has_folder else []
    model = choose(run, models, which, job.get("checkpoint", {}).get("order", "max"))
    if "adapter_config.json" in model["files"]:
        raise BadInput(
            f"{run.id} left a LoRA adapter with no model; fetch it, merge it into its base with peft in "
            "fp32, and name that folder"
        )
    version = hashlib.sha256(json.dumps(model, sort_keys=True).encode()).hexdigest()[:12]
    source = sources.RUN + run.id
    if at:
        source += f"@{model['step']}"
    return {
        "asked": text,
        "source": source,
        "run": run.id,
        "model": model,
        "path": f"{target.snapshots_dir}/{run.id}/step-{model['step'] or 0}-{version}",
    }


def choose(run: Run, models: list[SavedModel], which: str, order: str) -> SavedModel:
    """Picks one of a run's saved models. `which` is "" for the final model, "best", or a step number.

    The final model counts only once the run has succeeded, since until then `model/` may be partial or stale.
    `order` is "max" if a higher score is better.
    """
    ranked = [model for model in models if model["folder"] != run_models.FINAL]
    final = [model for model in models if model not in ranked and run.status == protocol.SUCCEEDED]
    if which == "best":
        sign = 1 if order == "max" else -1
        found = sorted(ranked, key=lambda model: (sign * (model["score"] or 0), model["step"]))
        lack = (
            "has kept no best checkpoint, which the built-in trainer does with data.eval or checkpoint.keep"
        )
    elif which:
        found = [model for model in ranked + final if model["step"] == int(which)]
        lack = f"has no model of step {which}: only a finished run and checkpoint.keep leave one"
    else:
        found = final
        lack = (
            "left no model"
            if run.status == protocol.SUCCEEDED
            else f"is {run.status}, and has no final model"
        )
    if found:
        return found[-1]
    others = [f"@{step}" for step in sorted({model["step"] for model in ranked + final if model["step"]})]
    if others:
        fix = f"it has {', '.join(others)}"
    elif run.status == protocol.SUCCEEDED:
        fix = "name a run that has trained one"
    else:
        fix = "let it finish, with `submit --resume` if it has ended, or name another run"
    raise BadInput(f"{run.id} {lack}; {fix}")


def _settings(target: Target, run_id: str, model: str) -> Path:
    """Downloads a saved model's small config files, which the planner reads, into a temporary folder."""
    texts = target.store.remote(run_models.settings)(run_id, model)
    if not texts:
        raise BadInput(f"the model of {run_id} has been deleted; submit a new run from another model")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name in texts.keys() & run_models.SETTINGS:
        (folder / name).write_text(texts[name], "utf-8")
    return folder
