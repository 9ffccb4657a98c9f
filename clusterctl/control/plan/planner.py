"""Plans a job: where its roles go, and all that can be known to go wrong before a GPU is taken."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from clusterctl.common.config import architecture
from clusterctl.common.config import keys as job_keys
from clusterctl.common.config.external import ExternalJob
from clusterctl.common.config.job import Job
from clusterctl.common.config.load import validate
from clusterctl.common.config.sources import ON_NODE, SHIPPED
from clusterctl.common.config.train_job import SamplingJob, TrainJob
from clusterctl.common.data import templates
from clusterctl.common.data.model_files import Unknown
from clusterctl.control.engines import DRIVER, external, placement
from clusterctl.control.engines.base import Settings
from clusterctl.control.engines.memory import Shape
from clusterctl.control.engines.openrlhf import options as openrlhf_options
from clusterctl.control.engines.verl import options as verl_options
from clusterctl.control.jobs import trial
from clusterctl.control.jobs.load import LoadedJob, about
from clusterctl.control.plan import gpu_use, mixed, network, shrink, zero_stage
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan, size, smallest_change
from clusterctl.control.plan.model_shape import ModelFiles, ModelOnNodes

MEMORY_MOVES = ("train.zero_stage", "train.offload", "placement.tensor_parallel")
MAX_MOVES = 4
SAMPLERS = {"sglang": "sglang", "trtllm": "tensorrt_llm"}  # verl's names, and their packages


def for_job(loaded: LoadedJob, capacity: ClusterCapacity, online: bool = False, resume: bool = False) -> Plan:
    """`online` lets it ask the model's hub for its config."""
    job = loaded.job
    files = ModelFiles(*loaded.model, online)
    shape, unknown = shape_of(_on_head(files, capacity))
    if shape and isinstance(job, TrainJob):
        job._planned_length = files.length(job)
    anew = partial(_anew, loaded, capacity, shape)
    with about(loaded.place):
        for_links, reasons = network.adapted(job, capacity, anew)
        loaded = _with(loaded, for_links)
        loaded, sited, misplaced = mixed.settle(
            loaded, capacity, lambda one: _attempt(one, capacity, shape, {})
        )
        job = loaded.job
        plan = _attempt(loaded, capacity, shape, {})
    if not plan.fits or plan.tight:
        plan = _with_wider_engines(job, plan, partial(_attempt, loaded, capacity, shape))
    if not plan.fits or plan.tight:
        better = smallest_change(partial(_attempt, loaded, capacity, shape), _rounds(job, plan))
        if better and (not plan.fits or not better.tight):
            given = external.given(job)
            left_to_planner = all(key.startswith("placement.") and key not in given for key in better.change)
            plan.offer(better)
            better.change = {}
            plan = better if left_to_planner else plan
    if job.recovery.shrink:
        plan = shrink.with_smaller(plan, partial(_attempt, loaded, capacity, shape), resume)
    network.review(plan, lambda settings: anew(for_links | settings))
    assert plan.launch
    plan.notes = loaded.job_files.notes + plan.launch.notes + sited + reasons
    plan.notes += gpu_use.unseen(job, plan.demand, capacity.nodes)
    plan.warnings += unknown if plan.devices else []
    of_layout = len(plan.problems)
    plan.problems += loaded.problems + misplaced
    plan.warnings += loaded.warnings
    _check_model(plan, job, files)
    _check_checkpoints(plan, job, resume)
    _check_disk(plan)
    _check_values(plan, job)
    other_version = _check_runtime(plan, job, loaded.engine.version)
    _check_options(plan, job, other_version)
    if len(plan.problems) > of_layout:
        plan.change = plan.change if of_layout else {}
        plan.doubt = "it mends only the layout and the batches"
    return plan


def _with_wider_engines(job: Job, plan: Plan, attempt: network.Attempt) -> Plan:
    """Takes a tensor parallelism that the job leaves open and that is enough, before any advice is sought."""
    key = "placement.tensor_parallel"
    moves = [move for move in plan.demand.moves if key in move and key not in external.given(job)]
    wider = smallest_change(attempt, [[move] for move in moves if plan.shape])
    if not wider or wider.tight or wider.outcome.blocked:
        return plan
    wider.change = {}
    return wider


def _on_head(files: ModelFiles, capacity: ClusterCapacity) -> ModelFiles:
    """The files from which the model's shape is read."""
    if files.source.startswith(ON_NODE) and capacity.read_file:
        return ModelOnNodes(files.source, None, False, capacity.read_file)
    return files


def shape_of(files: ModelFiles) -> tuple[Shape | None, list[str]]:
    """The model's shape, or a warning."""
    try:
        return files.shape() if files.source else None, []
    except Unknown as reason:
        return None, [f"memory is not estimated, since the config of {files.source} cannot be had: {reason}"]


def _attempt(loaded: LoadedJob, capacity: ClusterCapacity, shape: Shape | None, settings: Settings) -> Plan:
    """The plan with `settings` applied. Its `change` spells out those that the planner chose."""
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


def _anew(loaded: LoadedJob, capacity: ClusterCapacity, shape: Shape | None, settings: Settings) -> Plan:
    """The plan that `settings` give as --set options, for which the roles' GPUs are chosen again too."""
    sited = mixed.settle(_with(loaded, settings), capacity, lambda one: _attempt(one, capacity, shape, {}))
    plan = _attempt(sited.loaded, capacity, shape, {})
    given = external.given(loaded.job)
    assert plan.launch
    plan.problems += sited.problems
    changed = {key: value for key, value in settings.items() if value != given.get(key)}
    job = plan.launch.job
    changed |= {f"placement.on.{role}": nodes for role, nodes in changed.pop("placement.on", {}).items()}
    plan.change = {key: _value(job, key) if value is None else value for key, value in changed.items()}
    return plan


def _with(loaded: LoadedJob, settings: Settings) -> LoadedJob:
    job = _changed(loaded.job, settings) if settings else loaded.job
    return replace(loaded, job_files=replace(loaded.job_files, job=job))


def _changed(job: Job, settings: Settings) -> Job:
    document = job.model_dump(exclude_unset=True)
    for key, value in settings.items():
        table, name = key.split(".", 1)
        document.setdefault(table, {}).pop(name, None)
        document[table] |= {} if value is None else {name: value}
    changed = validate(type(job), document, "")
    if isinstance(job, TrainJob) and isinstance(changed, TrainJob):
        changed._planned_length = job._planned_length
    for key in job_keys.marked(type(job), job_keys.KeptOnResume):  # a resume may have put in the run's own
        table, name = key.split(".")
        if getattr(job, table):
            changed.fill_in(table, **{name: job_keys.value_at(job, key)})
    return changed


def _value(job: Job, key: str) -> Any:
    table, name = key.split(".", 1)
    section = getattr(job, table)
    return section.get(name) if isinstance(section, dict) else getattr(section, name)


def _rounds(job: Job, plan: Plan) -> Iterator[Iterator[Settings]]:
    """Yields the changes to try: single moves first, then pairs of them, and so on."""
    moves: list[Settings] = [*plan.demand.batches.nearest()] if plan.demand.batches else []
    for move in plan.demand.moves:
        key, value = next(iter(move.items()))
        if value is None or (value != _value(job, key) and (plan.shape or key not in MEMORY_MOVES)):
            moves.append(move)
    for length in range(1, MAX_MOVES + 1):
        together = itertools.combinations(moves, length)
        merged = ((reduce(dict.__or__, some), sum(map(len, some))) for some in together)
        yield (settings for settings, keys in merged if len(settings) == keys)


def _check_model(plan: Plan, job: Job, files: ModelFiles) -> None:
    """If a file is out of reach here, the cluster repeats its check, still before any GPU is taken."""
    if not isinstance(job, TrainJob):
        return
    with contextlib.suppress(Unknown):
        is_checked = job.is_builtin or job.kind.samples
        reason = architecture.untrainable(files.config()) if is_checked else None
        if reason:
            plan.problems.append(f"model.path: the built-in trainer cannot train {files.source}: {reason}")
    with contextlib.suppress(Unknown):
        if job.data.template == "chat" and not files.has_chat_template():
            plan.problems.append(
                f'data.template is "chat", but {files.source} has no chat template; use an instruct model, '
                'or a text template such as "Question: {prompt}\\nAnswer:"'
            )
    with contextlib.suppress(Unknown):
        if trial.can_try(job) and not job.agent:
            warnings = templates.chat_template_warnings(job.data)
            plan.warnings += warnings if warnings and files.has_chat_template() else []


def _check_checkpoints(plan: Plan, job: Job, resume: bool) -> None:
    """The built-in trainer sends its state to the driver. In the others, every rank writes its own."""
    inventory = plan.capacity.inventory
    if inventory.cluster.storage or not isinstance(job, TrainJob):
        return
    most = max(1, len(inventory.managed)) if not inventory.cluster.address else 1
    if "copies" in job.checkpoint.model_fields_set and job.checkpoint.copies > most:
        plan.warnings.append(
            f"checkpoint.copies is {job.checkpoint.copies}, but there will be {most}: each needs a node "
            "of its own that clusterctl has started"
        )
    others = [node for node in plan.capacity.nodes if not node.head]
    fix = "set cluster.storage in the inventory to a folder that all nodes share"
    if isinstance(job, ExternalJob):
        saves = plan.demand.workload and (job.checkpoint.every or job.checkpoint.score or resume)
        if saves and any(node.devices for node in others):
            plan.problems.append(
                f"{job.engine} writes checkpoints on each rank's own node, where a resume may not find them "
                f"and would start from step 0; {fix}" + ", or checkpoint.every to 0" * (not resume)
            )
    elif any(claim.roles == (DRIVER,) and placement.room(claim, others) for claim in plan.demand.claims):
        plan.warnings.append(
            f"checkpoints stay on the driver's node until it ends, and are lost with it; {fix}"
        )


def _check_options(plan: Plan, job: Job, other_version: bool) -> None:
    """Another version of the trainer may have other options, so there a fault is only a warning."""
    if not isinstance(job, ExternalJob):
        return
    if job.engine == "verl":
        faults = verl_options.problems(plan.demand.options, "VERL_USE_EXTERNAL_MODULES" in job.env, job.extra)
    else:
        faults = openrlhf_options.problems(plan.demand.options, job.task == "sft", "extra.", job.extra)
    (plan.warnings if other_version else plan.problems).extend(faults)


def _check_values(plan: Plan, job: Job) -> None:
    """Finds what `import` could not fill in. A path on the nodes may really hold a $."""
    if not isinstance(job, TrainJob):
        return
    values: list[tuple[str, Any]] = [(key, source) for key, _, source in job_keys.input_sources(job)]
    if job.reward and job.reward.url:
        values.append(("reward.url", job.reward.url))
    values += [(f"extra.{name}", value) for name, value in getattr(job, "extra", {}).items()]
    for key, value in values:
        if external.unresolved(key, value) and (key.startswith("extra.") or not value.startswith(SHIPPED)):
            on_node = not key.startswith("extra.") and value.startswith(ON_NODE)
            (plan.warnings if on_node else plan.problems).append(
                f"{key} is {value}, which no shell will fill in; write its value"
            )


def _check_disk(plan: Plan) -> None:
    if not plan.disk_needed or not plan.capacity.disk:
        return
    plan.disk_free = plan.capacity.disk()
    if plan.disk_needed > plan.disk_free:
        plan.problems.append(
            f"by the estimate, checkpoints and models take {size(plan.disk_needed)}, and "
            f"{plan.capacity.inventory.runs_dir} has {size(plan.disk_free)} free; delete runs with "
            "`clusterctl rm`, lower checkpoint.keep, or set cluster.storage to a larger disk"
        )


def _check_runtime(plan: Plan, job: Job, known: str | None) -> bool:
    """Returns whether the job may get another version of its trainer than `known`."""
    if not isinstance(job, TrainJob) or job.pip:
        return any(getattr(job, "engine", "") in line.lower() for line in job.pip)
    engine = job.engine
    installed = plan.capacity.installed
    runtime = plan.capacity.inventory.runtime
    fix = f'set [runtime] preset = "{engine}" in {plan.capacity.inventory.path}, and run `clusterctl up`'
    _check_sampler(plan)
    _check_quantizer(plan, job)
    if installed and known:
        version = installed(engine)
        if version is None:
            plan.problems.append(f"the cluster's runtime has no {engine}; {fix}")
        elif version != known:
            plan.warnings.append(
                f"the runtime has {engine} {version or 'of an unknown version'}, and these options are those "
                f"of {known}; they change between releases"
            )
            return True
    elif runtime.preset not in (None, engine) and not runtime.packages:
        faults = plan.problems if job.kind.trains else plan.warnings  # `eval` takes any engine's job
        faults.append(f'engine is "{engine}", but the cluster runs the preset "{runtime.preset}"; {fix}')
    return False


def _check_quantizer(plan: Plan, job: TrainJob) -> None:
    installed = plan.capacity.installed
    if job.model.quantization and installed and installed("bitsandbytes") is None:
        plan.problems.append(
            f'model.quantization is "{job.model.quantization}", but the cluster\'s runtime has no '
            'bitsandbytes; run `clusterctl up` with the preset "builtin", or install it in your own runtime'
        )


def _check_sampler(plan: Plan) -> None:
    """verl can sample with other engines than vLLM, but its preset has none of them."""
    installed = plan.capacity.installed
    runtime = plan.capacity.inventory.runtime
    for name, value in plan.demand.options.items():
        package = name.endswith("rollout.name") and SAMPLERS.get(str(value))
        if package and not (installed and installed(package) is not None):
            lacking = installed or (runtime.preset and not runtime.packages)
            (plan.problems if lacking else plan.warnings).append(
                f"extra.{name} is {value}, which the preset verl does not install; set it to vllm, or add "
                f"{package} to the runtime"
            )
