"""Finds the class of a job from its `engine` and `task`."""

import importlib
from collections.abc import Mapping
from typing import Any

from clusterctl.common.config.external import ExternalJob, ExternalPpoJob, SftJob
from clusterctl.common.config.job import CommandJob, Job
from clusterctl.common.config.serve import ServeJob
from clusterctl.common.config.tasks import DEFAULT_TASK, TASKS, TaskKind
from clusterctl.common.config.train_job import TrainJob

_EXTERNAL_CLASSES: dict[str, type[ExternalJob]] = {"ppo": ExternalPpoJob, "sft": SftJob}  # by task
_CLASSES_WITHOUT_A_TASK: dict[str, type[Job]] = {"command": CommandJob, "serve": ServeJob}  # by engine


def builtin_class(kind: TaskKind) -> type[TrainJob]:
    """Returns the built-in trainer's job class for a task."""
    module, _, name = kind.job_class.rpartition(".")
    return getattr(importlib.import_module(f".{module}", __package__), name)


def builtin_job(document: Mapping[str, Any]) -> TrainJob:
    """Reads the job of a run of the built-in trainer."""
    kind = TASKS[document.get("task", DEFAULT_TASK)]
    return builtin_class(kind).model_validate(document)


def external_job(document: Mapping[str, Any]) -> ExternalJob:
    """Reads the job of a run of OpenRLHF or verl."""
    return _EXTERNAL_CLASSES[document.get("task", DEFAULT_TASK)].model_validate(document)


def train_job(document: Mapping[str, Any]) -> TrainJob:
    """Reads the job of a run of any trainer."""
    if document.get("engine", "builtin") == "builtin":
        return builtin_job(document)
    return external_job(document)


def stored_class(document: Mapping[str, Any]) -> type[Job]:
    """Returns the class of a stored job. For a task that this release lacks, that is the plain `Job`."""
    engine = str(document.get("engine", "builtin"))
    task = str(document.get("task", DEFAULT_TASK))
    if engine in _CLASSES_WITHOUT_A_TASK:
        return _CLASSES_WITHOUT_A_TASK[engine]
    if engine != "builtin":
        return _EXTERNAL_CLASSES.get(task, Job)
    return builtin_class(TASKS[task]) if task in TASKS else Job
