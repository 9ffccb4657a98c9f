"""Plans a job: where its roles go, and all that can be known to go wrong before a GPU is taken."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from clusterctl.common.config import keys as job_keys
from clusterctl.common.config.job import Job
from clusterctl.common.config.load import validate
from clusterctl.common.config.sources import ON_NODE
from clusterctl.common.config.train_job import SamplingJob, TrainJob
from clusterctl.common.data.model_files import Unknown
from clusterctl.control.engines import external
from clusterctl.control.engines.base import Settings
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.jobs.load import LoadedJob, about
from clusterctl.control.plan import checks, gpu_use, mixed, network, shrink, zero_stage
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan, smallest_change
from clusterctl.control.plan.model_shape import ModelFiles, ModelOnNodes

MEMORY_MOVES = ("train.zero_stage", "train.offload", "placement.tensor_parallel")
MAX_MOVES = 4


def for_job(loaded: LoadedJob, capacity: ClusterCapacity, online: bool = False, resume: bool = False) -> Plan:
    """Plans a job on a cluster: chooses the settings that it leaves open, and runs every check.

    With `online`, the model's config may be fetched from its hub.
    """
    job = loaded.job
    files = ModelFiles(*loaded.model, online)
    shape, shape_warnings = shape_of(_on_head(files, capacity))
    if shape and isinstance(job, TrainJob):
        job._planned_length = files.length(job)

    replan = partial(_replan, loaded, capacity, shape)
    with about(loaded.place):
        network_settings, network_notes = network.adapted(job, capacity, replan)
        loaded = _with_settings(loaded, network_settings)
        settled = mixed.settle(loaded, capacity, lambda candidate: _attempt(candidate, capacity, shape, {}))
        loaded = settled.loaded
        job = loaded.job
        attempt = partial(_attempt, loaded, capacity, shape)
        plan = attempt({})

    if not plan.fits or plan.tight:
        plan = _with_wider_engines(job, plan, attempt)
    if not plan.fits or plan.tight:
        plan = _with_smallest_change(job, plan, attempt)
    if job.recovery.shrink:
        plan = shrink.with_smaller(plan, attempt, resume)
    network.review(plan, lambda settings: replan(network_settings | settings))

    assert plan.launch
    plan.notes = loaded.job_files.notes + plan.launch.notes + settled.notes + network_notes
    plan.notes += gpu_use.unseen(job, plan.demand, capacity.nodes)
    if plan.devices:
        plan.warnings += shape_warnings

    layout_problem_count = len(plan.problems)
    plan.problems += loaded.problems + settled.problems
    plan.warnings += loaded.warnings
    checks.check_job(plan, loaded, files, resume)
    if len(plan.problems) > layout_problem_count:
        if not layout_problem_count:
            plan.change = {}
        plan.doubt = "it fixes only the layout and the batch sizes"
    return plan


def _with_smallest_change(job: Job, plan: Plan, attempt: network.Attempt) -> Plan:
    """Searches for settings that make the job fit, and either applies them or adds them as advice.

    They are applied only if all are `[placement]` keys that the user has left unset.
    """
    better = smallest_change(attempt, _rounds(job, plan))
    if not better or (plan.fits and better.tight):
        return plan

    given = external.given(job)
    left_to_planner = all(key.startswith("placement.") and key not in given for key in better.change)
    plan.offer(better)
    better.change = {}
    return better if left_to_planner else plan


def _with_wider_engines(job: Job, plan: Plan, attempt: network.Attempt) -> Plan:
    """Raises the sampling engines' tensor parallelism, if the job leaves it unset and that makes it fit."""
    key = "placement.tensor_parallel"
    moves = [move for move in plan.demand.moves if key in move and key not in external.given(job)]
    wider = smallest_change(attempt, [[move] for move in moves if plan.shape])
    if not wider or wider.tight or wider.outcome.blocked:
        return plan
    wider.change = {}
    return wider


def _on_head(files: ModelFiles, capacity: ClusterCapacity) -> ModelFiles:
    """Returns a reader that fetches a `node:` model's files from the head, or else `files` unchanged."""
    if files.source.startswith(ON_NODE) and capacity.read_file:
        return ModelOnNodes(files.source, None, False, capacity.read_file)
    return files


def shape_of(files: ModelFiles) -> tuple[Shape | None, list[str]]:
    """Returns the model's dimensions and no warnings, or None and a warning if its config cannot be read."""
    try:
        return files.shape() if files.source else None, []
    except Unknown as reason:
        return None, [f"memory is not estimated, since the config of {files.source} cannot be read: {reason}"]


def _attempt(loaded: LoadedJob, capacity: ClusterCapacity, shape: Shape | None, settings: Settings) -> Plan:
    """Plans the job with `settings` applied. A setting of None lets the planner choose the value.

    The plan's `change` holds the resulting values that differ from the job's own.
    """
    job = loaded.job
    changed = _changed(job, settings) if settings else job
    launch = loaded.engine.prepare(changed, capacity.nodes)
    plan = zero_stage.judged(launch, capacity, shape)
    crowding = gpu_use.crowding(launch.job, launch.demand, capacity.nodes)
    if crowding:
        plan.problems.append(crowding)
        if isinstance(job, SamplingJob):
            plan.demand.moves.append({"placement.mode": "split"})
    chosen = {key: _value(launch.job, key) if value is None else value for key, value in settings.items()}
    plan.change = {key: value for key, value in chosen.items() if value != _value(job, key)}
    return plan


def _replan(loaded: LoadedJob, capacity: ClusterCapacity, shape: Shape | None, settings: Settings) -> Plan:
    """Plans the job as if the user had passed `settings` with --set, so each role's GPUs are chosen again."""
    settled = mixed.settle(
        _with_settings(loaded, settings), capacity, lambda one: _attempt(one, capacity, shape, {})
    )
    plan = _attempt(settled.loaded, capacity, shape, {})
    given = external.given(loaded.job)
    assert plan.launch
    plan.problems += settled.problems
    changed = {key: value for key, value in settings.items() if value != given.get(key)}
    job = plan.launch.job
    changed |= {f"placement.on.{role}": nodes for role, nodes in changed.pop("placement.on", {}).items()}
    plan.change = {key: _value(job, key) if value is None else value for key, value in changed.items()}
    return plan


def _with_settings(loaded: LoadedJob, settings: Settings) -> LoadedJob:
    """Returns the loaded job with `settings` applied."""
    job = _changed(loaded.job, settings) if settings else loaded.job
    return loaded.with_job(job)


def _changed(job: Job, settings: Settings) -> Job:
    """Returns a validated copy of the job with `settings` applied. A setting of None unsets its key."""
    document = job.model_dump(exclude_unset=True)
    for key, value in settings.items():
        table, name = key.split(".", 1)
        document.setdefault(table, {}).pop(name, None)
        if value is not None:
            document[table][name] = value
    changed = validate(type(job), document, "")
    if isinstance(job, TrainJob) and isinstance(changed, TrainJob):
        changed._planned_length = job._planned_length
    for key in job_keys.marked(type(job), job_keys.KeptOnResume):  # a resume may have kept older defaults
        table, name = key.split(".")
        if getattr(job, table):
            changed.fill_in(table, **{name: job_keys.value_at(job, key)})
    return changed


def _value(job: Job, key: str) -> Any:
    """Returns the job's value for a dotted key, such as `train.zero_stage`."""
    table, name = key.split(".", 1)
    section = getattr(job, table)
    return section.get(name) if isinstance(section, dict) else getattr(section, name)


def _rounds(job: Job, plan: Plan) -> Iterator[Iterator[Settings]]:
    """Yields rounds of settings to try: first each single change, then pairs of changes, and so on."""
    moves: list[Settings] = [*plan.demand.batches.nearest()] if plan.demand.batches else []
    for move in plan.demand.moves:
        key, value = next(iter(move.items()))
        if value is None or (value != _value(job, key) and (plan.shape or key not in MEMORY_MOVES)):
            moves.append(move)
    for length in range(1, MAX_MOVES + 1):
        yield _combinations(moves, length)


def _combinations(moves: list[Settings], length: int) -> Iterator[Settings]:
    """Yields every way to merge `length` of the changes in which no key is set twice."""
    for combination in itertools.combinations(moves, length):
        merged: Settings = {}
        for move in combination:
            merged |= move
        if len(merged) == sum(len(move) for move in combination):
            yield merged
