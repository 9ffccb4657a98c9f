"""Checks a planned job for faults outside its layout: in the model, checkpoints, disk and runtime."""

import contextlib
from typing import Any

from clusterctl.common.config import architecture
from clusterctl.common.config import keys as job_keys
from clusterctl.common.config.external import ExternalJob
from clusterctl.common.config.job import Job
from clusterctl.common.config.sources import ON_NODE, SHIPPED
from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.data import templates
from clusterctl.common.data.model_files import Unknown
from clusterctl.control.engines import DRIVER, external, placement
from clusterctl.control.engines.openrlhf import options as openrlhf_options
from clusterctl.control.engines.verl import options as verl_options
from clusterctl.control.jobs import trial
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.control.plan.fit import Plan, size
from clusterctl.control.plan.model_shape import ModelFiles

SAMPLERS = {"sglang": "sglang", "trtllm": "tensorrt_llm"}  # verl's names, and their packages


def check_job(plan: Plan, loaded: LoadedJob, files: ModelFiles, resume: bool) -> None:
    """Runs every check of this module, and adds the problems and warnings to the plan."""
    job = loaded.job
    _check_model(plan, job, files)
    _check_checkpoints(plan, job, resume)
    _check_disk(plan)
    _check_values(plan, job)
    other_version = _check_runtime(plan, job, loaded.engine.version)
    _check_options(plan, job, other_version)


def _check_model(plan: Plan, job: Job, files: ModelFiles) -> None:
    """Checks that the model can be trained, and that it has a chat template if the data needs one.

    A check whose file cannot be read here is skipped. The cluster repeats it before any GPU is taken.
    """
    if not isinstance(job, TrainJob):
        return
    with contextlib.suppress(Unknown):
        is_checked = job.is_builtin or job.kind.samples
        reason = architecture.untrainable(files.config()) if is_checked else None
        if reason:
            trainer = "the built-in trainer" if job.is_builtin else job.engine
            plan.problems.append(f"model.path: {trainer} cannot train {files.source}: {reason}")
    with contextlib.suppress(Unknown):
        if job.data.template == "chat" and not files.has_chat_template():
            plan.problems.append(
                f'data.template is "chat", but {files.source} has no chat template; use an instruct model, '
                'or a text template such as "Question: {prompt}\\nAnswer:"'
            )
    with contextlib.suppress(Unknown):
        if trial.can_try(job) and not job.agent:
            warnings = templates.chat_template_warnings(job.data)
            if warnings and files.has_chat_template():
                plan.warnings += warnings


def _check_checkpoints(plan: Plan, job: Job, resume: bool) -> None:
    """Checks that a resume will find the job's checkpoints on a cluster without shared storage.

    The built-in trainer sends its state to the driver. In verl and OpenRLHF, every rank writes to its own
    node.
    """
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
            if not resume:
                fix += ", or checkpoint.every to 0"
            plan.problems.append(
                f"{job.engine} writes checkpoints on each rank's own node, where a resume may not find them "
                f"and would start from step 0; {fix}"
            )
    elif any(claim.roles == (DRIVER,) and placement.room(claim, others) for claim in plan.demand.claims):
        plan.warnings.append(
            f"checkpoints stay on the driver's node until it ends, and are lost with it; {fix}"
        )


def _check_options(plan: Plan, job: Job, other_version: bool) -> None:
    """Checks the options that will be passed to verl or OpenRLHF against the known ones.

    With `other_version`, a fault is only a warning, since another release may have other options.
    """
    if not isinstance(job, ExternalJob):
        return
    if job.engine == "verl":
        faults = verl_options.problems(plan.demand.options, "VERL_USE_EXTERNAL_MODULES" in job.env, job.extra)
    else:
        faults = openrlhf_options.problems(plan.demand.options, job.task == "sft", "extra.", job.extra)
    if other_version:
        plan.warnings += faults
    else:
        plan.problems += faults


def _check_values(plan: Plan, job: Job) -> None:
    """Reports values that still hold a shell variable, which `clusterctl import` could not fill in.

    For a path on the nodes this is only a warning, since such a path may really contain a $.
    """
    if not isinstance(job, TrainJob):
        return
    values: list[tuple[str, Any]] = [(key, source) for key, _, source in job_keys.input_sources(job)]
    if job.reward and job.reward.url:
        values.append(("reward.url", job.reward.url))
    values += [(f"extra.{name}", value) for name, value in getattr(job, "extra", {}).items()]
    for key, value in values:
        if external.unresolved(key, value) and (key.startswith("extra.") or not value.startswith(SHIPPED)):
            on_node = not key.startswith("extra.") and value.startswith(ON_NODE)
            faults = plan.warnings if on_node else plan.problems
            faults.append(f"{key} is {value}, but no shell will expand its variable; write the value itself")


def _check_disk(plan: Plan) -> None:
    """Adds a problem if the job's checkpoints and models would not fit on the disk of the run folders."""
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
    """Checks that the cluster's runtime has the job's trainer and the packages that the job needs.

    Returns whether the job may get another version of the trainer than `known`, for which our options are
    written.
    """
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
    """Adds a problem if the job quantizes its model and the runtime lacks bitsandbytes."""
    installed = plan.capacity.installed
    if job.model.quantization and installed and installed("bitsandbytes") is None:
        plan.problems.append(
            f'model.quantization is "{job.model.quantization}", but the cluster\'s runtime has no '
            'bitsandbytes; run `clusterctl up` with the preset "builtin", or install it in your own runtime'
        )


def _check_sampler(plan: Plan) -> None:
    """Reports a verl job that samples with SGLang or TensorRT-LLM, which the preset does not install."""
    installed = plan.capacity.installed
    runtime = plan.capacity.inventory.runtime
    for name, value in plan.demand.options.items():
        package = name.endswith("rollout.name") and SAMPLERS.get(str(value))
        if package and not (installed and installed(package) is not None):
            lacking = installed or (runtime.preset and not runtime.packages)
            faults = plan.problems if lacking else plan.warnings
            faults.append(
                f"extra.{name} is {value}, which the preset verl does not install; set it to vllm, or add "
                f"{package} to the runtime"
            )
