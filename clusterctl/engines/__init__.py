"""One module per trainer: a job becomes a command and a resource demand. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from clusterctl.config.external import ExternalPpoJob, SftJob
from clusterctl.config.job import MAX_WORKERS, CommandJob, Job
from clusterctl.config.ppo import PpoJob
from clusterctl.engines import builtin, command, openrlhf, openrlhf_rules, placement, verl, verl_rules
from clusterctl.engines.base import Capacity, Claim, Launch
from clusterctl.errors import BadInput

DRIVER = "driver"


@dataclass(frozen=True)
class Engine:
    model: type[Job]
    translate: Callable[[Any, list[Capacity]], Launch]
    resumes: bool  # it watches for a request to stop, and goes on from a checkpoint
    version: str | None = None  # of another project's trainer: the one whose options are known

    def prepare(self, job: Job, nodes: list[Capacity]) -> Launch:
        """The launch, also of a job that does not fit: its demand says what is wrong."""
        for key, value in vars(job.placement).items() if hasattr(job, "placement") else ():
            if type(value) is int and value > MAX_WORKERS:
                raise BadInput(f"placement.{key} is {value}, above the limit of {MAX_WORKERS}; lower it")
        launch = (
            self._driven(job, nodes) if job.driver.bundle or job.driver.labels else self.translate(job, nodes)
        )
        claims = [claim for claim in launch.demand.claims if claim.bundle and claim.count <= MAX_WORKERS]
        return replace(launch, bundles=[claim.bundle for claim in claims for _ in range(claim.count)])

    def _driven(self, job: Job, nodes: list[Capacity]) -> Launch:
        """The job is laid out in what its driver leaves."""
        driver = Claim((DRIVER,), 1, job.driver.bundle, labels=job.driver.labels)
        for left in [*placement.without(driver, nodes)] or [nodes]:
            launch = self.translate(job, left)
            if not launch.demand.misfit:
                break
        launch.demand.claims.insert(0, driver)
        return replace(launch, command=command.placed(driver, launch.command))


ENGINES = {
    "builtin": Engine(PpoJob, builtin.prepare, resumes=True),
    "openrlhf": Engine(ExternalPpoJob, openrlhf.prepare_ppo, resumes=True, version=openrlhf_rules.VERSION),
    "verl": Engine(ExternalPpoJob, verl.prepare, resumes=True, version=verl_rules.VERSION),
    "command": Engine(CommandJob, command.prepare, resumes=False),
}
SFT = replace(ENGINES["openrlhf"], model=SftJob, translate=openrlhf.prepare_sft)


def engine_of(document: dict[str, Any], place: object) -> Engine:
    name = document.get("engine", "builtin")
    if not isinstance(name, str) or name not in ENGINES:
        raise BadInput(f"{place}: engine = {name!r} is not known; use one of {', '.join(ENGINES)}")
    if document.get("task") != "sft":
        return ENGINES[name]
    if name != "openrlhf":
        raise BadInput(f'{place}: task = "sft" is not for engine = "{name}"; use engine = "openrlhf"')
    return SFT
