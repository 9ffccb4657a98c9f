"""Estimates a job's GPU memory and disk use. docs/guides/plan-a-job.md gives the formulas."""

from collections.abc import Iterable

from clusterctl.control.engines.memory import builtin, external, models
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import (
    NF4_BYTES,
    TRAINED,
    GpuMemory,
    Workload,
)

CHECKPOINT_BYTES = 14  # of OpenRLHF and verl, for each trained parameter
STATE_BYTES = 12  # of the built-in trainer's checkpoint, for each trained parameter
MANY_CHECKPOINTS = 100  # a limit above this is a way of saying that none is deleted


def usage(shape: Shape, work: Workload, roles: Iterable[str], gpu_memory: int | None) -> GpuMemory:
    """Estimates the memory of one GPU that `roles` share, in each phase of a step."""
    if work.train:
        return builtin.usage(shape, work, roles, gpu_memory)
    return external.usage(shape, work, roles, gpu_memory)


def checkpoint_bytes(shape: Shape, work: Workload) -> float:
    """Estimates the size on disk of one checkpoint, with the optimizer state of all trained models."""
    trained = [role for role in TRAINED if role in work.ranks]
    if work.train:
        return STATE_BYTES * sum(models.trained_parameters(shape, work, role) for role in trained)
    return len(trained) * shape.parameters * (2 if work.lora else CHECKPOINT_BYTES)


def models_bytes(shape: Shape, work: Workload) -> float:
    """Estimates the size on disk of the models that a run exports.

    A model that was trained on a quantized base includes a copy of that base.
    """
    base = NF4_BYTES * shape.linear_parameters if work.quantized else 0
    return (work.export_bytes * shape.parameters + base) * work.models_kept


def disk_bytes(shape: Shape, work: Workload) -> float:
    """Estimates the peak size of a run's folder. If no checkpoint is ever deleted, only one is counted."""
    kept = work.checkpoints if work.checkpoints <= MANY_CHECKPOINTS else 1
    return checkpoint_bytes(shape, work) * kept + models_bytes(shape, work)
