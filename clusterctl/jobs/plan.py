"""Plans a job: where its roles go, and all that can be known to go wrong before a GPU is taken."""

import contextlib
import itertools
from collections.abc import Iterator
from functools import reduce
from typing import Any

from clusterctl.config.external import ExternalPpoJob, SftJob
from clusterctl.config.job import Job
from clusterctl.config.load import validate
from clusterctl.config.ppo import PpoJob
from clusterctl.engines import DRIVER, native, placement
from clusterctl.engines.base import Settings
from clusterctl.engines.memory import Shape
from clusterctl.jobs.draft import Draft, about
from clusterctl.jobs.model_files import ModelFiles, Unknown
from clusterctl.jobs.survey import Survey
from clusterctl.jobs.verdict import Plan, judge, size, smallest_change

MEMORY_MOVES = ("train.zero_stage", "train.offload", "placement.tensor_parallel")
MAX_MOVES = 4


def for_job(draft: Draft, survey: Survey, online: bool = False) -> Plan:
    """`online` lets it ask the model's hub for its config."""
    job, files = draft.shipment.job, ModelFiles(*draft.model, online)
    shape, unknown = shape_of(files)
    with about(draft.place):
        plan = _attempt(draft, survey, shape, {})
    if not plan.fits or plan.tight:
        better = smallest_change(
            lambda settings: _attempt(draft, survey, shape, settings), _rounds(job, plan)
        )
        if better and (not plan.fits or not better.tight):
            left_out = all(
                key.startswith("placement.") and key not in native.given(job) for key in better.change
            )
            plan.offer(better)
            better.change = {}
            plan = better if left_out else plan
    assert plan.launch
    plan.notes = draft.shipment.notes + plan.launch.notes
    plan.warnings += unknown if plan.devices else []
    of_layout = len(plan.problems)
    plan.problems += draft.problems
    _check_template(plan, job, files)
    _check_checkpoints(plan, job)
    _check_disk(plan)
    _check_dialect(plan, job)
    _check_runtime(plan, job, draft.engine.version)
    if len(plan.problems) > of_layout:
        plan.change, plan.doubt = plan.change if of_layout else {}, "it mends only the layout and the batches"
    return plan


def shape_of(files: ModelFiles) -> tuple[Shape | None, list[str]]:
    """The model's shape, or a warning."""
    try:
        return files.shape() if files.source else None, []
    except Unknown as reason:
        return None, [f"memory is not estimated, since the config of {files.source} cannot be had: {reason}"]


def _attempt(draft: Draft, survey: Survey, shape: Shape | None, settings: Settings) -> Plan:
    """The plan with `settings` applied. Its `change` spells out those that the planner chose."""
    job = draft.shipment.job
    changed = _changed(job, settings) if settings else job
    launch = draft.engine.prepare(changed, survey.nodes)
    plan = judge(launch.demand, survey, shape)
    chosen = {key: _value(launch.job, key) if value is None else value for key, value in settings.items()}
    plan.launch, plan.change = (
        launch,
        {key: value for key, value in chosen.items() if value != _value(job, key)},
    )
    return plan


def _changed(job: Job, settings: Settings) -> Job:
    document = job.model_dump(exclude_unset=True)
    for key, value in settings.items():
        table, name = key.split(".", 1)
        document.setdefault(table, {}).pop(name, None)
        document[table] |= {} if value is None else {name: value}
    return validate(type(job), document, "")


def _value(job: Job, key: str) -> Any:
    table, name = key.split(".", 1)
    section = getattr(job, table)
    return section.get(name) if isinstance(section, dict) else getattr(section, name)


def _rounds(job: Job, plan: Plan) -> Iterator[Iterator[Settings]]:
    """One move, then two, and so on."""
    moves: list[Settings] = [*plan.demand.batches.nearest()] if plan.demand.batches else []
    for move in plan.demand.moves:
        key, value = next(iter(move.items()))
        if value is None or (value != _value(job, key) and (plan.shape or key not in MEMORY_MOVES)):
            moves.append(move)
    for length in range(1, MAX_MOVES + 1):
        together = itertools.combinations(moves, length)
        merged = ((reduce(dict.__or__, some), sum(map(len, some))) for some in together)
        yield (settings for settings, keys in merged if len(settings) == keys)


def _check_template(plan: Plan, job: Job, files: ModelFiles) -> None:
    with contextlib.suppress(Unknown):  # then the nodes check it, still before any GPU is taken
        if isinstance(job, PpoJob | SftJob) and job.data.template == "chat" and not files.has_chat_template():
            plan.problems.append(
                f'data.template is "chat", but {files.source} has no chat template; use an instruct model, '
                'or a text template such as "Question: {prompt}\\nAnswer:"'
            )


def _check_checkpoints(plan: Plan, job: Job) -> None:
    """The built-in trainer sends its state to the driver. In the others, every rank writes its own."""
    if plan.survey.inventory.cluster.storage or not isinstance(job, PpoJob | SftJob):
        return
    others = [node for node in plan.survey.nodes if not node.head]
    fix = "set cluster.storage in the inventory to a folder that all nodes share"
    if isinstance(job, ExternalPpoJob | SftJob):
        if (
            plan.demand.workload
            and (job.checkpoint.every or job.checkpoint.score)
            and any(node.devices for node in others)
        ):
            asked = "every" in job.checkpoint.model_fields_set
            (plan.problems if asked else plan.warnings).append(
                f"{job.engine} writes checkpoints on each rank's own node, where a resume may not find them "
                f"and would start from step 0; {fix}, or checkpoint.every to 0"
            )
    elif any(claim.roles == (DRIVER,) and placement.room(claim, others) for claim in plan.demand.claims):
        plan.warnings.append(
            f"checkpoints stay on the driver's node until it ends, and are lost with it; {fix}"
        )


def _check_dialect(plan: Plan, job: Job) -> None:
    if isinstance(job, ExternalPpoJob | SftJob) and job.engine == "openrlhf" and job.extra:
        from clusterctl.jobs.scripts import dialects

        flat = dialects.FLAT_SFT if isinstance(job, SftJob) else dialects.FLAT_PPO
        for name in [name for name in job.extra if flat.get(name, name) != name]:
            plan.problems.append(
                f"extra.{name} is a flag of OpenRLHF before 0.10.2; write extra.{flat[name]}"
            )


def _check_disk(plan: Plan) -> None:
    if not plan.disk_needed or not plan.survey.disk:
        return
    plan.disk_free = plan.survey.disk()
    if plan.disk_needed > plan.disk_free:
        plan.warnings.append(
            f"by the estimate, checkpoints and models take {size(plan.disk_needed)}, and "
            f"{plan.survey.inventory.runs_dir} has {size(plan.disk_free)} free; delete runs with "
            "`clusterctl rm`, lower checkpoint.keep, or set cluster.storage to a larger disk"
        )


def _check_runtime(plan: Plan, job: Job, known: str | None) -> None:
    if not isinstance(job, PpoJob | SftJob) or job.pip:
        return
    engine, installed, preset = job.engine, plan.survey.installed, plan.survey.inventory.runtime.preset
    fix = f'set [runtime] preset = "{engine}" in {plan.survey.inventory.path}, and run `clusterctl up`'
    if installed and known:
        version = installed(engine)
        if version is None:
            plan.problems.append(f"the cluster's runtime has no {engine}; {fix}")
        elif version != known:
            plan.warnings.append(
                f"the runtime has {engine} {version or 'of an unknown version'}, and these options are those "
                f"of {known}; they change between releases"
            )
    elif preset not in (None, engine) and not plan.survey.inventory.runtime.packages:
        plan.problems.append(f'engine is "{engine}", but the cluster runs the preset "{preset}"; {fix}')
