"""One module per trainer: a job becomes a command and a resource demand. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from clusterctl.common.config.external import ExternalPpoJob, SftJob
from clusterctl.common.config.job import MAX_WORKERS, CommandJob, Job
from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.config.serve import ServeJob
from clusterctl.common.config.tasks import BuiltinSftJob, EvalJob
from clusterctl.control.engines import builtin, command, evaluation, placement, serve, sites
from clusterctl.control.engines.base import Capacity, Claim, Launch
from clusterctl.control.engines.openrlhf import flags
from clusterctl.control.engines.openrlhf import rules as openrlhf_rules
from clusterctl.control.engines.verl import overrides
from clusterctl.control.engines.verl import rules as verl_rules
from clusterctl.errors import BadInput

DRIVER = "driver"
# Otherwise vLLM compiles FlashInfer's sampler when it starts, for which it needs a CUDA toolkit.
_VLLM_ENV = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}


@dataclass(frozen=True)
class JobEngine:
    model: type[Job]
    translate: Callable[[Any, list[Capacity]], Launch]
    resumes: bool  # it watches for a request to stop, and goes on from a checkpoint
    version: str | None = None  # of an external trainer: the release whose options we write
    variables: dict[str, str] = field(default_factory=dict, hash=False)  # defaults for the job's [env]

    def prepare(self, job: Job, nodes: list[Capacity]) -> Launch:
        """Returns a launch even for a job that does not fit. Its demand then lists the problems."""
        for key, value in vars(job.placement).items() if hasattr(job, "placement") else ():
            if type(value) is int and value > MAX_WORKERS:
                raise BadInput(f"placement.{key} is {value}, above the limit of {MAX_WORKERS}; lower it")
        if job.recovery.shrink and self.translate is not builtin.prepare:
            raise BadInput(
                "recovery.shrink is true, but only the built-in trainer can change its layout; remove it"
            )
        launch = self._with_driver(job, nodes)
        claims = [claim for claim in launch.demand.claims if claim.bundle and claim.count <= MAX_WORKERS]
        bundles = [claim.bundle for claim in claims for _ in range(claim.count)]
        return replace(launch, bundles=bundles, seating=sites.requests(claims, nodes))

    def _with_driver(self, job: Job, nodes: list[Capacity]) -> Launch:
        """Places the job's [driver] first, and lays the job out in the capacity that is left."""
        if not (job.driver.bundle or job.driver.labels):
            return self.translate(job, nodes)
        driver = Claim((DRIVER,), 1, job.driver.bundle, labels=job.driver.labels)
        for left in [*placement.without(driver, nodes)] or [nodes]:
            launch = self.translate(job, left)
            if not launch.demand.misfit:
                break
        if any(claim.sites for claim in launch.demand.claims):  # then it matters which node the driver takes
            rests = [*placement.without(driver, nodes, each=True)] or [nodes]
            launch = max(
                (self.translate(job, left) for left in rests), key=partial(_seated_size, driver, nodes)
            )
        launch.demand.claims.insert(0, driver)
        return replace(launch, command=command.placed(driver, launch.command))


def _seated_size(driver: Claim, nodes: list[Capacity], launch: Launch) -> tuple[bool, float, float]:
    fits = placement.place([driver, *launch.demand.claims], nodes).verdict != placement.NEVER
    return fits, launch.demand.total("GPU"), launch.demand.total("CPU")


ENGINES = {
    "builtin": JobEngine(PpoJob, builtin.prepare, resumes=True),
    "openrlhf": JobEngine(ExternalPpoJob, flags.prepare_ppo, True, openrlhf_rules.VERSION, _VLLM_ENV),
    "verl": JobEngine(ExternalPpoJob, overrides.prepare, True, verl_rules.VERSION, _VLLM_ENV),
    "command": JobEngine(CommandJob, command.prepare, resumes=False),
}
SFT = replace(ENGINES["openrlhf"], model=SftJob, translate=flags.prepare_sft)
TASKS = {  # other than "ppo", by engine and task
    ("openrlhf", "sft"): SFT,
    ("builtin", "sft"): JobEngine(BuiltinSftJob, builtin.prepare, resumes=True),
    ("builtin", "eval"): JobEngine(EvalJob, evaluation.prepare, resumes=False),
}
SERVE = JobEngine(ServeJob, serve.prepare, resumes=True, variables=_VLLM_ENV)  # no job file names it
_OPTIONS = {
    "openrlhf": flags.PPO_FLAGS | flags.PPO_DERIVED,
    "verl": overrides.OVERRIDES | overrides.DERIVED,
}


def takes(job: PpoJob, key: str) -> bool:
    """Whether a new value of this key surely reaches the job's trainer, past its [extra]."""
    if not isinstance(job, ExternalPpoJob):
        return True
    names = _OPTIONS[job.engine].get(key)
    return names is not None and all(name.lstrip("+") not in names for name in job.extra)


def engine_of(document: dict[str, Any], place: object) -> JobEngine:
    name = document.get("engine", "builtin")
    if not isinstance(name, str) or name not in ENGINES:
        raise BadInput(f"{place}: engine = {name!r} is not known; use one of {', '.join(ENGINES)}")
    task = document.get("task", "ppo")
    if task == "ppo":
        return ENGINES[name]
    engines = [engine for engine, known in TASKS if known == task]
    if not engines:
        raise BadInput(f'{place}: task = {task!r} is not known; use "ppo", "sft" or "eval"')
    if name not in engines:
        others = " or ".join(f'"{engine}"' for engine in engines)
        raise BadInput(f'{place}: task = "{task}" is not for engine = "{name}"; use engine = {others}')
    return TASKS[name, task]
