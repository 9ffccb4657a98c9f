"""Prepares a resume: keeps the last attempt's settings, prints what differs, refuses what cannot work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clusterctl import console
from clusterctl.config import sources
from clusterctl.config.external import SftJob
from clusterctl.config.job import Job
from clusterctl.config.load import read_toml
from clusterctl.config.ppo import PpoJob
from clusterctl.errors import BadInput
from clusterctl.jobs.load import LoadedJob
from clusterctl.node import files, run_state
from clusterctl.runfolder import protocol
from clusterctl.runner import attempts
from clusterctl.runs import history
from clusterctl.runs.runs import Run, Target
from clusterctl.runs.store import Store, read_json

FILES_SHOWN = 10
CHECKPOINT_FORMATS = (1, 2)
CHANGED_DEFAULTS = {
    "data": ("overlap", "max_prompt_tokens", "max_tokens"),
    "rollout": ("max_new_tokens",),
    "train": ("lr", "critic_lr"),
    "agent": ("max_tokens", "max_observation_tokens"),
}


def kept_settings(
    target: Target, run: Run, settings: Sequence[str], job_file: Path | None = None
) -> list[str]:
    """Returns the last attempt's --set values, except for the keys that `settings` set again."""
    stored = history.stored_job(target.store, run.id)
    earlier = stored.get("set", run.settings)
    if job_file and stored and "engine" not in map(_key, [*earlier, *settings]):
        engine = read_toml(job_file).get("engine", "builtin")
        earlier = earlier if engine == stored["job"].get("engine") else []  # `check` refuses another engine
    keys = [f"{_key(setting)}." for setting in settings]
    return [setting for setting in earlier if not f"{_key(setting)}.".startswith(tuple(keys))]


def with_kept_defaults(store: Store, run: Run, job: Job) -> Job:
    """Returns the job with the defaults that the run has had so far, wherever they have changed since.

    That holds for a key that neither the job nor the last attempt sets.
    """
    stored = history.stored_job(store, run.id)
    earlier = stored.get("job", {})
    if not isinstance(job, PpoJob | SftJob) or not isinstance(earlier.get("data"), dict):
        return job
    earlier["data"].setdefault("overlap", "allow")  # a run from before that key trains on all of its rows
    asked = stored.get("asked", {})
    job = job.model_copy()
    for table, keys in CHANGED_DEFAULTS.items():
        had = earlier.get(table) or {}
        kept = {key: had[key] for key in keys if key in had and key not in (asked.get(table) or {})}
        if kept and getattr(job, table, None):
            job.fill_in(table, **kept)
    return job


def without_value(setting: str) -> str:
    """Returns the setting for display. An `env` value is left out, since it may be a password."""
    return _key(setting) if _key(setting).partition(".")[0] == "env" else setting


def _key(setting: str) -> str:
    return setting.partition("=")[0].strip()


def check(target: Target, loaded: LoadedJob, run: Run) -> None:
    if run.live:
        raise BadInput(f"{run.id} is {run.status}; only a run that has ended can be resumed")
    if run.status == run_state.UNKNOWN:
        raise BadInput(f"{run.id} cannot be resumed: {run.message}")
    if not run.has_folder:
        raise BadInput(f"{run.id} never started, so there is nothing to resume; submit its job again")
    job, earlier = loaded.shipment.job, history.stored_job(target.store, run.id).get("job", {})
    was, now = earlier and _identity(earlier), _identity(job.model_dump())
    if was and was != now:
        raise BadInput(
            f"{run.id} is a run of {was}, but {loaded.place} is for {now}; name that run's own job"
        )
    if not loaded.engine.resumes:
        return
    checkpoints = f"{run.id}/{protocol.CHECKPOINTS}"
    saved = target.store.remote(files.tree)(checkpoints)
    step = attempts.checkpoint_step(saved)
    builtin = getattr(job, "engine", None) == "builtin"
    if not saved or (step is None and builtin):
        raise BadInput(
            f"{run.id} has no checkpoint to resume from; submit the job without --resume to start afresh"
        )
    steps = getattr(getattr(job, "train", None), "steps", None)
    if step and steps and steps < step:
        raise BadInput(f"train.steps is {steps}, but {run.id} has a checkpoint of step {step}; raise it")
    if builtin and isinstance(job, PpoJob):
        _check_checkpoint(target.store, f"{checkpoints}/step-{step:06d}", job, earlier)


def _check_checkpoint(store: Store, folder: str, job: PpoJob, earlier: dict[str, Any]) -> None:
    """Refuse a checkpoint of the built-in trainer that is incomplete or does not match the job."""
    manifest = read_json(store, f"{folder}/checkpoint.json", max(CHECKPOINT_FORMATS))
    present = store.remote(files.tree)(folder)
    roles = manifest.get("crc32", {})
    known = manifest.get("format") in CHECKPOINT_FORMATS
    if not known or any(f"{role}.safetensors" not in present for role in roles):
        raise BadInput(f"{store.root}/{folder} is not whole; put back a good copy, or start a new run")
    if job.has_critic and "critic" not in roles:
        raise BadInput(
            f'algorithm.advantage is "{job.algorithm.advantage}", which needs a critic, but the checkpoint '
            "holds none; resume with the advantage that it was trained with"
        )
    if (rank := earlier.get("train", {}).get("lora_rank", job.train.lora_rank)) != job.train.lora_rank:
        raise BadInput(
            f"train.lora_rank is {job.train.lora_rank}, but the checkpoint was trained with {rank}; keep that"
        )


def _identity(job: dict[str, Any]) -> str:
    """Names the engine and model that a checkpoint belongs to. The model's folder may have moved."""
    model = job.get("model", {}).get("path", "").rstrip("/").rpartition("/")[2]
    task = job.get("task", "ppo")
    return f"the engine {job.get('engine')}" + f" for {task}" * (task != "ppo") + f" on {model}" * bool(model)


def describe(store: Store, run: Run, loaded: LoadedJob, job: Job) -> None:
    """Say what differs from the last attempt, and whose reward is used. `job` is as it was planned."""
    before = history.shipped(store, run.id)
    now = {
        name: files.checksum(file, file.stat().st_size)
        for name, file in loaded.shipment.files.items()
        if not name.startswith(history.OURS)
    }
    earlier = history.stored_job(store, run.id).get("job", {})
    changed = history.changed_files(before, now)
    lines = history.changed_settings(earlier, job.model_dump(mode="json")) + changed[:FILES_SHOWN]
    lines += [f"and {len(changed) - FILES_SHOWN} more files"] * (len(changed) > FILES_SHOWN)
    console.say("Differs from the last attempt:" if lines else "Same settings and files as the last attempt")
    for line in lines:
        console.say(f"  {line}")
    if any(line.startswith(("data.train:", "inputs/data.train")) for line in lines):
        _warn_of_old_position(store, run, job)
    source = (getattr(getattr(job, "reward", None), "function", None) or "").rpartition(":")[0]
    if source.startswith(sources.ON_NODE):
        console.say(f"The reward is {source}, as it now lies on the nodes")
    elif file := loaded.shipment.files.get(name := source.removeprefix(sources.SHIPPED)):
        if loaded.recalled and file.is_relative_to(loaded.recalled):
            console.say(f"The reward is the run's own copy of {file.name}; name the job file to use yours")
        else:
            same = "the same as" if before.get(name) == now[name] else "not"
            console.say(f"The reward is your {file.absolute()}, which is {same} the last attempt's")


def _warn_of_old_position(store: Store, run: Run, job: Job) -> None:
    """The built-in trainer reads other rows from their start, if its checkpoint says which it had."""
    step = history.checkpoint_step(store, run.id)
    if step is not None and getattr(job, "engine", None) == "builtin":
        manifest = f"{run.id}/{protocol.CHECKPOINTS}/step-{step:06d}/checkpoint.json"
        if "data" in read_json(store, manifest, max(CHECKPOINT_FORMATS)):
            return
    console.warn(
        "data.train has changed, and the run goes on at its old position in the new data; to train on all "
        f'of that, submit a new run with model.path = "run:{run.id}"'
    )
