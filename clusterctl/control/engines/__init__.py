"""Job engines, one per trainer: each turns a job into a command and the resources that the command needs.

This package runs on the laptop, and contacts no node.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from clusterctl.common.config.external import ExternalPpoJob, SftJob
from clusterctl.common.config.job import MAX_WORKERS, CommandJob, Job
from clusterctl.common.config.job_classes import builtin_class
from clusterctl.common.config.serve import ServeJob
from clusterctl.common.config.tasks import DEFAULT_TASK, TASKS, TaskKind
from clusterctl.common.config.train_job import SamplingJob, TrainJob
from clusterctl.control.engines import builtin, command, evaluation, locations, placement, serve
from clusterctl.control.engines.base import Capacity, Claim, Launch
from clusterctl.control.engines.openrlhf import flags
from clusterctl.control.engines.openrlhf import rules as openrlhf_rules
from clusterctl.control.engines.verl import overrides
from clusterctl.control.engines.verl import rules as verl_rules
from clusterctl.errors import BadInput, BadSetting

DRIVER = "driver"
# Otherwise vLLM compiles FlashInfer's sampler when it starts, for which it needs a CUDA toolkit.
_VLLM_ENV = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}


@dataclass(frozen=True)
class JobEngine:
    """One kind of job: the class that parses its file, and the function that turns it into a launch."""

    model: type[Job]
    translate: Callable[[Any, list[Capacity]], Launch]
    resumes: bool  # the job obeys a request to stop, and can resume from a checkpoint
    version: str | None = None  # of an external trainer: the release whose options we write
    variables: dict[str, str] = field(default_factory=dict, hash=False)  # defaults for the job's [env]

    def prepare(self, job: Job, nodes: list[Capacity]) -> Launch:
        """Returns the job's command and its layout on these nodes.

        A job that does not fit also gets a launch, whose demand lists the problems.
        """
        if isinstance(job, TrainJob):
            for key, value in job.placement:
                if type(value) is int and value > MAX_WORKERS:
                    raise BadSetting(
                        f"placement.{key} is {value}, above the limit of {MAX_WORKERS}; lower it",
                        key=f"placement.{key}",
                    )
        if job.recovery.shrink and self.translate is not builtin.prepare:
            raise BadSetting(
                "recovery.shrink is true, but only the built-in trainer can change its layout; remove it",
                key="recovery.shrink",
            )

        launch = self._with_driver(job, nodes)
        claims = [claim for claim in launch.demand.claims if claim.bundle and claim.count <= MAX_WORKERS]
        bundles = [claim.bundle for claim in claims for _ in range(claim.count)]
        return replace(launch, bundles=bundles, seating=locations.requests(claims, nodes))

    def _with_driver(self, job: Job, nodes: list[Capacity]) -> Launch:
        """Places the job's [driver] first, and lays the job out in the capacity that is left."""
        if not (job.driver.bundle or job.driver.labels):
            return self.translate(job, nodes)
        driver = Claim((DRIVER,), 1, job.driver.bundle, labels=job.driver.labels)
        remainders = list(placement.without(driver, nodes)) or [nodes]
        for remainder in remainders:
            launch = self.translate(job, remainder)
            if not launch.demand.misfit:
                break

        # With [placement.on], equal nodes are not interchangeable, so the driver is tried on every node.
        if any(claim.locations for claim in launch.demand.claims):
            remainders = list(placement.without(driver, nodes, each=True)) or [nodes]
            launches = (self.translate(job, remainder) for remainder in remainders)
            launch = max(launches, key=partial(_seated_size, driver, nodes))

        launch.demand.claims.insert(0, driver)
        return replace(launch, command=command.placed(driver, launch.command))


def _seated_size(driver: Claim, nodes: list[Capacity], launch: Launch) -> tuple[bool, float, float]:
    """Returns a sort key for a launch: whether it fits beside the driver, then its GPUs, then its CPUs."""
    fits = placement.place([driver, *launch.demand.claims], nodes).verdict != placement.NEVER
    return fits, launch.demand.total("GPU"), launch.demand.total("CPU")


def _builtin_engine(kind: TaskKind) -> JobEngine:
    """Returns the built-in trainer's engine for a task."""
    translate = builtin.prepare if kind.trains else evaluation.prepare
    return JobEngine(builtin_class(kind), translate, resumes=kind.trains)


ENGINES = {  # for a job that names no task
    "builtin": _builtin_engine(TASKS[DEFAULT_TASK]),
    "openrlhf": JobEngine(ExternalPpoJob, flags.prepare_ppo, True, openrlhf_rules.VERSION, _VLLM_ENV),
    "verl": JobEngine(ExternalPpoJob, overrides.prepare, True, verl_rules.VERSION, _VLLM_ENV),
    "command": JobEngine(CommandJob, command.prepare, resumes=False),
}
SFT = replace(ENGINES["openrlhf"], model=SftJob, translate=flags.prepare_sft)
SERVE = JobEngine(ServeJob, serve.prepare, resumes=True, variables=_VLLM_ENV)  # no job file names it
_OPTIONS = {
    "openrlhf": flags.PPO_FLAGS | flags.PPO_DERIVED,
    "verl": overrides.OVERRIDES | overrides.DERIVED,
}


def engines_by_task() -> dict[tuple[str, str], JobEngine]:
    """Returns the engine for every pair of `engine` and `task` that a job file may name."""
    found = {(name, DEFAULT_TASK): engine for name, engine in ENGINES.items()}
    found["openrlhf", "sft"] = SFT
    for kind in TASKS.values():
        found["builtin", kind.name] = _builtin_engine(kind)
    return found


def takes(job: SamplingJob, key: str) -> bool:
    """Returns whether a job key's new value surely reaches the trainer, and is not hidden by [extra]."""
    if not isinstance(job, ExternalPpoJob):
        return True
    names = _OPTIONS[job.engine].get(key)
    return names is not None and all(name.lstrip("+") not in names for name in job.extra)


def engine_of(document: dict[str, Any], place: object) -> JobEngine:
    """Returns the engine for a job file's `engine` and `task`. `place` names the file in messages."""
    name = document.get("engine", "builtin")
    if not isinstance(name, str) or name not in ENGINES:
        raise BadInput(f"{place}: engine = {name!r} is not known; use one of {', '.join(ENGINES)}")

    task = document.get("task", DEFAULT_TASK)
    if not isinstance(task, str) or task not in TASKS:
        *first_tasks, last_task = (f'"{known}"' for known in TASKS)
        raise BadInput(f"{place}: task = {task!r} is not known; use {', '.join(first_tasks)} or {last_task}")

    engines = engines_by_task()
    if (name, task) not in engines:
        others = " or ".join(f'"{engine}"' for engine, known in engines if known == task)
        raise BadInput(f'{place}: task = "{task}" is not for engine = "{name}"; use engine = {others}')
    return engines[name, task]
