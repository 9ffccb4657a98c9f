"""Prepares a resume: keeps the last attempt's settings, prints what differs, refuses what cannot work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clusterctl.common.config import keys as job_keys
from clusterctl.common.config import sources
from clusterctl.common.config.job import Job
from clusterctl.common.config.load import read_toml
from clusterctl.common.config.train_job import DEFAULT_STEPS, TrainJob
from clusterctl.common.runfolder import protocol, record
from clusterctl.common.runfolder.record import Input, Record, Resumed
from clusterctl.control import console
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.control.runs import comparison
from clusterctl.control.runs.comparison import Provenance
from clusterctl.control.runs.runs import Run
from clusterctl.control.runs.store import Store, read_json
from clusterctl.control.runs.target import Target
from clusterctl.errors import BadInput
from clusterctl.node.files import file_io
from clusterctl.node.runs import run_state
from clusterctl.runner.record import attempts

CHECKPOINT_FORMATS = (1, 2)


def kept_settings(
    target: Target, run: Run, settings: Sequence[str], job_file: Path | None = None
) -> list[str]:
    """Returns the last attempt's --set values, except for the keys that `settings` set again."""
    stored = comparison.stored_job(target.store, run.id)
    earlier = stored.get("set", run.settings)
    if job_file and stored and "engine" not in map(_key, [*earlier, *settings]):
        engine = read_toml(job_file).get("engine", "builtin")
        earlier = earlier if engine == stored["job"].get("engine") else []  # `check` refuses another engine
    keys = [f"{_key(setting)}." for setting in settings]
    return [setting for setting in earlier if not f"{_key(setting)}.".startswith(tuple(keys))]


def with_kept_defaults(store: Store, run_id: str, job: Job) -> Job:
    """Returns the job with the defaults that the run has had so far, wherever they have changed since.

    That holds for a key that neither the job nor the last attempt sets.
    """
    stored = comparison.stored_job(store, run_id)
    earlier = stored.get("job", {})
    if not isinstance(job, TrainJob) or not isinstance(earlier.get("data"), dict):
        return job
    earlier = job_keys.with_added_keys(type(job), earlier)
    asked = stored.get("asked", {})

    job = job.model_copy()
    for key in job_keys.marked(type(job), job_keys.KeptOnResume):
        table, name = key.split(".")
        had = earlier.get(table) or {}
        was_asked_for = name in (asked.get(table) or {})
        if name in had and not was_asked_for and getattr(job, table):
            job.fill_in(table, **{name: had[name]})
    return job


def without_value(setting: str) -> str:
    """Returns the setting for display. An `env` value is left out, since it may be a password."""
    return _key(setting) if _key(setting).partition(".")[0] == "env" else setting


def _key(setting: str) -> str:
    return setting.partition("=")[0].strip()


def check_state(target: Target, loaded: LoadedJob, run: Run) -> None:
    """Refuse a run that cannot be resumed now, or not by this job's engine."""
    if run.live:
        raise BadInput(f"{run.id} is {run.status}; only a run that has ended can be resumed")
    if run.status == run_state.UNKNOWN:
        raise BadInput(f"{run.id} cannot be resumed: {run.message}")
    if not run.has_folder:
        raise BadInput(f"{run.id} never started, so there is nothing to resume; submit its job again")
    earlier = comparison.stored_job(target.store, run.id).get("job", {})
    was = earlier and _engine_of(earlier)
    now = _engine_of(loaded.job.model_dump())
    if was and was != now:
        raise BadInput(
            f"{run.id} is a run of {was}, but {loaded.place} is for {now}; name that run's own job"
        )


def check(store: Store, run: Run, loaded: LoadedJob, before: Provenance, now: Record, force: bool) -> None:
    """Refuse what the run's checkpoint cannot go on with. Adds what is known of that checkpoint to `now`."""
    _check_weights(run, loaded, before.record, now, force)
    if not loaded.engine.resumes:
        return
    job = loaded.job
    checkpoints = f"{run.id}/{protocol.CHECKPOINTS}"
    saved = store.remote(file_io.tree)(checkpoints)
    step = attempts.checkpoint_step(saved)
    builtin = isinstance(job, TrainJob) and job.is_builtin
    if not saved or (step is None and builtin):
        raise BadInput(
            f"{run.id} has no checkpoint to resume from; submit the job without --resume to start afresh"
        )
    if not isinstance(job, TrainJob):
        return
    if step and job.train.steps and job.train.steps < step:
        raise BadInput(
            f"train.steps is {job.train.steps}, but {run.id} has a checkpoint of step {step}; raise it"
        )
    if builtin:
        _check_checkpoint(store, f"{checkpoints}/step-{step:06d}", job)
    _check_lora(job, before.job.get("train", {}))
    _check_quantization(job, before.job.get("model", {}))
    now["resumed"] = resumed = _resumed(store, run, step or 0, before.record, now)
    if resumed["other_data"] and not builtin:
        _check_other_data(run, job, force)
    _check_work_left(run, job, before.job, resumed)


def _check_weights(run: Run, loaded: LoadedJob, before: Record, now: Record, force: bool) -> None:
    was = before["inputs"].get(record.MODEL_KEY)
    model = now["inputs"].get(record.MODEL_KEY)
    if not was or not model:
        return
    is_same = record.is_same(was, model, "weights")
    if is_same and "digest" not in model:  # the runner holds the nodes to what was recorded
        record.add(model, was)
    if is_same or (is_same is None and force):
        return
    began = f"{run.id} began from {_shown(was)}, but {loaded.place} names {_shown(model)}"
    if is_same is None:
        raise BadInput(f"{began}, and the two cannot be compared; if the weights are the same, add --force")
    raise BadInput(f"{began}, which has other weights; resume with the run's own model, or submit a new run")


def _shown(model: Input) -> str:
    version = model.get("weights") or model.get("commit")
    return (model.get("local") or model["source"]) + (f" ({version[:12]})" if version else "")


def _resumed(store: Store, run: Run, step: int, before: Record, now: Record) -> Resumed:
    """If the last attempt has saved no step, the checkpoint is of the data of an attempt before it."""
    last = before.get("resumed")
    had = last["data"] if last and last["step"] == step else record.training_data(before)
    has = record.training_data(now)
    is_same = not had or (len(had) == len(has) and all(map(record.is_same, had, has)))
    model = (
        store.remote(file_io.tree)(f"{run.id}/{protocol.MODEL}") if run.status == protocol.SUCCEEDED else {}
    )
    return Resumed(step=step, finished=bool(model), data=had, other_data=not is_same)


def _check_other_data(run: Run, job: TrainJob, force: bool) -> None:
    """Only the built-in trainer can be told to read its data from the start."""
    problem = (
        f"data.train is not the data of the checkpoint, and {job.engine} goes on at its old position; "
        f'to train on all of it, submit a new run with model.path = "run:{run.id}"'
    )
    if not force:
        raise BadInput(f"{problem}, or else add --force")
    console.warn(problem)


def _check_work_left(run: Run, job: TrainJob, earlier: dict[str, Any], resumed: Resumed) -> None:
    """A run that has not finished still has its model to write. If the rows decide, the trainer refuses."""
    train = job.train
    step = resumed["step"]
    if not resumed["finished"]:
        return
    if not train.epochs and (train.steps or DEFAULT_STEPS) == step:
        raise BadInput(
            f"{run.id} has finished its {step} steps, so there is nothing to do; raise train.steps"
        )
    changed = [
        line.partition(":")[0] for line in comparison.changed_settings(earlier, job.model_dump(mode="json"))
    ]
    may_have_more_steps = resumed["other_data"] or any(_counts_steps(job, key) for key in changed)
    if train.epochs and not may_have_more_steps:
        raise BadInput(f"{run.id} has finished its last epoch, so there is nothing to do; raise train.epochs")


def _counts_steps(job: TrainJob, key: str) -> bool:
    """Whether the number of steps in a run of `train.epochs` may depend on the key."""
    if key == "data.train":  # its content is compared, and not its name
        return False
    return key.startswith(("data.", "extra.")) or key in job_keys.marked(type(job), job_keys.CountsSteps)


def _check_checkpoint(store: Store, folder: str, job: TrainJob) -> None:
    """Refuse a checkpoint of the built-in trainer that is incomplete or does not match the job."""
    manifest = read_json(store, f"{folder}/checkpoint.json", max(CHECKPOINT_FORMATS))
    present = store.remote(file_io.tree)(folder)
    roles = manifest.get("crc32", {})
    known = manifest.get("format") in CHECKPOINT_FORMATS
    if not known or any(f"{role}.safetensors" not in present for role in roles):
        raise BadInput(f"{store.root}/{folder} is not whole; put back a good copy, or start a new run")
    if job.has_critic and "critic" not in roles:
        advantage = job.sampling.algorithm.advantage
        raise BadInput(
            f'algorithm.advantage is "{advantage}", which needs a critic, but the checkpoint '
            "holds none; resume with the advantage that it was trained with"
        )


def _check_lora(job: TrainJob, earlier: dict[str, Any]) -> None:
    """The saved adapter is scaled by alpha / rank, so with another alpha it would be another policy."""
    rank = job.train.lora_rank
    alpha = job.train.lora_alpha or 2 * job.train.lora_rank
    if "lora_rank" not in earlier:
        return
    had_rank = earlier["lora_rank"]
    had_alpha = earlier.get("lora_alpha") or 2 * earlier["lora_rank"]
    for key, now, had in (("lora_rank", rank, had_rank), ("lora_alpha", alpha, had_alpha)):
        if now != had:
            raise BadInput(f"train.{key} is {now:g}, but the checkpoint was trained with {had:g}; keep that")


def _check_quantization(job: TrainJob, earlier: dict[str, Any]) -> None:
    """The saved adapter belongs to the base as that was rounded."""
    kinds = job.model.quantization, earlier.get("quantization")
    now, had = (f'"{kind}"' if kind else "not set" for kind in kinds)
    if now != had:
        raise BadInput(
            f"model.quantization is {now}, but it was {had} for the checkpoint, whose adapter belongs to "
            "that base; keep that, or submit a new run"
        )


def _engine_of(job: dict[str, Any]) -> str:
    task = job.get("task", "ppo")
    return f"the engine {job.get('engine')}" + f" for {task}" * (task != "ppo")


def describe(loaded: LoadedJob, before: Provenance, now: Provenance) -> None:
    """Say what differs from the last attempt or the repeated run, and whose reward is used."""
    other = loaded.like or "the last attempt"
    lines = comparison.differences(before, now)
    console.say(f"Differs from {other}:" if lines else f"Same settings and files as {other}")
    for line in lines:
        console.say(f"  {line}")
    source = ((now.job.get("reward") or {}).get("function") or "").rpartition(":")[0]
    if source.startswith(sources.ON_NODE):
        console.say(f"The reward is {source}, as it now lies on the nodes")
    elif file := loaded.job_files.files.get(name := source.removeprefix(sources.SHIPPED)):
        if loaded.recalled and file.is_relative_to(loaded.recalled):
            fix = "; name the job file to use yours" * (not loaded.like)
            console.say(f"The reward is the run's own copy of {file.name}{fix}")
        else:
            same = "the same as" if before.files.get(name) == now.files[name] else "not"
            console.say(f"The reward is your {file.absolute()}, which is {same} {other}'s")
