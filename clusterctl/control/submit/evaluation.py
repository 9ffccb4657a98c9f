"""Turns a training job's file into the job of `eval`, which scores a model on the held-out data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clusterctl.common.config import job_classes, keys, sources
from clusterctl.common.config.evaluation import EvalData, EvalJob
from clusterctl.common.config.load import override
from clusterctl.common.config.tasks import TASKS
from clusterctl.control.jobs import inputs, load
from clusterctl.control.submit import submit
from clusterctl.errors import BadInput

# The keys of a job for OpenRLHF or verl that are about its training run, and that `eval` leaves behind.
_NOT_PORTABLE = {"engine", "task", "agent", "algorithm", "train", "placement", "checkpoint"}
_NOT_PORTABLE |= {"priority", "recovery", "driver", "wandb"}


def read(path: Path, model: str | None, settings: Sequence[str], inputs_dir: str | None) -> load.LoadedJob:
    """Loads a job file as an evaluation job. `model`, if given, replaces the file's model.

    The run is named NAME-eval, so that NAME alone still means the training run.
    """
    document = submit.read_document(path)
    if document.get("engine") in ("openrlhf", "verl"):
        document = _for_builtin_trainer(document)
    name = document.get("name", "job")
    if isinstance(name, str) and document.get("task") != "eval":
        document["name"] = f"{name[:35]}-eval"
    for setting in settings:
        override(document, setting)
    if "data" not in document:
        raise BadInput(
            f"{path}: `eval` needs a job with data.eval; to score another job's model, "
            "name such a job and add --model run:ID"
        )
    _drop_supervised_keys(document)
    if model is not None:
        document["model"] = {"path": from_here(model)}  # the file's other keys are of another model
        for setting in settings:
            if setting.startswith("model.quantization"):
                override(document, setting)
    loaded = load.make(document | {"task": "eval"}, (), path.parent, str(path), inputs_dir, file=path)
    all_settings = list(settings)
    if model:
        all_settings.append(f"model.path={model}")
    return replace(loaded, settings=all_settings)


def _for_builtin_trainer(document: dict[str, Any]) -> dict[str, Any]:
    """Keeps the keys of an OpenRLHF or verl job that the built-in trainer needs to evaluate it."""
    portable = EvalJob.model_fields.keys() - _NOT_PORTABLE
    kept = {key: value for key, value in document.items() if key in portable}
    width = keys.value_at(document, "placement.tensor_parallel")
    if width:
        kept["placement"] = {"tensor_parallel": width}
    return kept


def _drop_supervised_keys(document: dict[str, Any]) -> None:
    """Removes the keys that only the loss of a task such as SFT uses, since `eval` samples from its rows."""
    kind = TASKS.get(str(document.get("task")))
    if not kind or kind.samples:
        return

    document.pop("checkpoint", None)
    data_class = keys.table_class(job_classes.builtin_class(kind).model_fields["data"])
    if data_class and isinstance(document["data"], dict):
        for key in data_class.model_fields.keys() - EvalData.model_fields.keys():
            document["data"].pop(key, None)


def from_here(model: str) -> str:
    """Makes a model path from the command line absolute, from the current folder and not the job file's."""
    return str(sources.user_path(model).absolute()) if inputs.local(model, Path()) else model
