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
    """Returns the --set options of a run's last attempt, without the keys that `settings` set again."""
    stored = comparison.stored_job(target.store, run.id)
    earlier = stored.get("set", run.settings)
    if job_file and stored and "engine" not in map(_key, [*earlier, *settings]):
        engine = read_toml(job_file).get("engine", "builtin")
        if engine != stored["job"].get("engine"):  # `check_state` will refuse the other engine
            earlier = []
    keys = [f"{_key(setting)}." for setting in settings]
    return [setting for setting in earlier if not f"{_key(setting)}.".startswith(tuple(keys))]


def with_kept_defaults(store: Store, run_id: str, job: Job) -> Job:
    """Returns the job with the default values that the run began with, even if a later release has others.

    This applies to the keys marked KeptOnResume that neither the job nor the last attempt sets.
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
    """Returns a --set option for display. The value of an `env` key is left out, since it may
    be a password.
    """
    return _key(setting) if _key(setting).partition(".")[0] == "env" else setting


def _key(setting: str) -> str:
    return setting.partition("=")[0].strip()


def check_state(target: Target, loaded: LoadedJob, run: Run) -> None:
    """Refuses to resume a run that is still active, never started, or was made by another engine."""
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
    """Refuses a resume whose job does not match the run's checkpoint, such as one with another model.

    `before` describes the last attempt, and `now` is the new attempt's record, to which the checkpoint's step
    and data are added.
    """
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

    resumed = _resumed(store, run, step or 0, before.record, now)
    now["resumed"] = resumed
    if resumed["other_data"] and not builtin:
        _check_other_data(run, job, force)
    _check_work_left(run, job, before.job, resumed)


def _check_weights(run: Run, loaded: LoadedJob, before: Record, now: Record, force: bool) -> None:
    """Refuses to resume with a base model whose weights differ from those that the run began with.

    If the two cannot be compared, `force` lets the resume go ahead.
    """
    was = before["inputs"].get(record.MODEL_KEY)
    model = now["inputs"].get(record.MODEL_KEY)
    if not was or not model:
        return
    is_same = record.is_same(was, model, "weights")
    if is_same and "digest" not in model:  # the runner checks the nodes' copy against this digest
        record.add(model, was)
    if is_same or (is_same is None and force):
        return
    began = f"{run.id} began from {_shown(was)}, but {loaded.place} names {_shown(model)}"
    if is_same is None:
        raise BadInput(f"{began}, and the two cannot be compared; if the weights are the same, add --force")
    raise BadInput(f"{began}, which has other weights; resume with the run's own model, or submit a new run")


def _shown(model: Input) -> str:
    """Names a model in a message, with the start of its digest or commit if that is known."""
    name = model.get("local") or model["source"]
    version = model.get("weights") or model.get("commit")
    return f"{name} ({version[:12]})" if version else name


def _resumed(store: Store, run: Run, step: int, before: Record, now: Record) -> Resumed:
    """Describes the checkpoint to resume from: its step, its training data, and whether the run had finished.

    If the last attempt saved no new step, the checkpoint was trained on the data of an attempt before that.
    """
    last = before.get("resumed")
    had = last["data"] if last and last["step"] == step else record.training_data(before)
    has = record.training_data(now)
    is_same = not had or (len(had) == len(has) and all(map(record.is_same, had, has)))
    model = (
        store.remote(file_io.tree)(f"{run.id}/{protocol.MODEL}") if run.status == protocol.SUCCEEDED else {}
    )
    return Resumed(step=step, finished=bool(model), data=had, other_data=not is_same)


def _check_other_data(run: Run, job: TrainJob, force: bool) -> None:
    """Refuses to resume a verl or OpenRLHF run on different data; with `force`, only warns.

    Those trainers go on from their old position in the data. Only the built-in trainer can start the data
    again.
    """
    problem = (
        f"data.train is not the data of the checkpoint, and {job.engine} goes on at its old position; "
        f'to train on all of it, submit a new run with model.path = "run:{run.id}"'
    )
    if not force:
        raise BadInput(f"{problem}, or else add --force")
    console.warn(problem)


def _check_work_left(run: Run, job: TrainJob, earlier: dict[str, Any], resumed: Resumed) -> None:
    """Refuses to resume a finished run unless the new settings may give it more steps.

    An unfinished run always has at least its model to write. Where the answer depends on the number of rows,
    the trainer checks it.
    """
    train = job.train
    step = resumed["step"]
    if not resumed["finished"]:
        return
    if not train.epochs and (train.steps or DEFAULT_STEPS) == step:
        raise BadInput(
            f"{run.id} has finished its {step} steps, so there is nothing to do; raise train.steps"
        )

    differences = comparison.changed_settings(earlier, job.model_dump(mode="json"))
    changed = [line.partition(":")[0] for line in differences]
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
        raise BadInput(
            f"the checkpoint {store.root}/{folder} is incomplete; restore a good copy, or start a new run"
        )
    if job.has_critic and "critic" not in roles:
        advantage = job.sampling.algorithm.advantage
        raise BadInput(
            f'algorithm.advantage is "{advantage}", which needs a critic, but the checkpoint '
            "holds none; resume with the advantage that it was trained with"
        )


def _check_lora(job: TrainJob, earlier: dict[str, Any]) -> None:
    """Refuses a LoRA rank or alpha other than the checkpoint's.

    The saved adapter is scaled by alpha / rank, so other values would give a different policy.
    """
    rank = job.train.lora_rank
    alpha = job.train.lora_alpha or 2 * job.train.lora_rank
    if "lora_rank" not in earlier:
        return
    had_rank = earlier["lora_rank"]
    had_alpha = earlier.get("lora_alpha") or 2 * earlier["lora_rank"]
    for key, now, had in (("lora_rank", rank, had_rank), ("lora_alpha", alpha, had_alpha)):
        if now != had:
            raise BadInput(
                f"train.{key} is {now:g}, but the checkpoint was trained with {had:g}; keep that value"
            )


def _check_quantization(job: TrainJob, earlier: dict[str, Any]) -> None:
    """Refuses a quantization other than the checkpoint's, since its adapter was trained on that
    base model.
    """
    earlier_kind = earlier.get("quantization")
    now = f'"{job.model.quantization}"' if job.model.quantization else "not set"
    had = f'"{earlier_kind}"' if earlier_kind else "not set"
    if now != had:
        raise BadInput(
            f"model.quantization is {now}, but it was {had} for the checkpoint, whose adapter belongs to "
            "that base; keep that, or submit a new run"
        )


def _engine_of(job: dict[str, Any]) -> str:
    """Names a job's engine for a message, with its task unless that is PPO."""
    engine = f"the engine {job.get('engine')}"
    task = job.get("task", "ppo")
    return engine if task == "ppo" else f"{engine} for {task}"


def describe(loaded: LoadedJob, before: Provenance, now: Provenance) -> None:
    """Prints how a resumed or repeated job differs from the earlier one, and which reward file
    it will use.
    """
    other = loaded.like or "the last attempt"
    lines = comparison.differences(before, now)
    console.say(f"Differs from {other}:" if lines else f"Same settings and files as {other}")
    for line in lines:
        console.say(f"  {line}")

    reward = now.job.get("reward") or {}
    source = (reward.get("function") or "").rpartition(":")[0]
    if source.startswith(sources.ON_NODE):
        console.say(f"The reward is {source}, in the version that is on the nodes now")
        return

    name = source.removeprefix(sources.SHIPPED)
    file = loaded.job_files.files.get(name)
    if not file:
        return
    if loaded.recalled and file.is_relative_to(loaded.recalled):
        fix = "" if loaded.like else "; name the job file to use yours"
        console.say(f"The reward is the run's own copy of {file.name}{fix}")
    else:
        same = "the same as" if before.files.get(name) == now.files[name] else "not"
        console.say(f"The reward is your {file.absolute()}, which is {same} {other}'s")
