"""Checks a job's use of GPUs: which of its parts see no GPU, and whether it shares an exclusive GPU."""

from clusterctl.common.config.external import ExternalJob
from clusterctl.common.config.job import CommandJob, Job
from clusterctl.common.config.tasks import SAMPLER
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import locations
from clusterctl.control.engines.base import Capacity, Claim, Demand
from clusterctl.control.plan.capacity import first_names


def unseen(job: Job, demand: Demand, nodes: list[Capacity]) -> list[str]:
    """Returns a note if the job, or the user's code in it, sees no GPU although the cluster has some."""
    if not any(node.gpus for node in nodes) or job.driver.gpus:
        return []
    if not demand.total("GPU") and isinstance(job, CommandJob):
        return ["the job holds no GPU, so it sees none; set needs.gpus to get some"]
    if not isinstance(job, TrainJob):
        return []
    if not demand.total("GPU"):
        return ['the job holds no GPU, so it sees none; set placement.device = "cuda" to get some']

    parts = []
    if job.reward and job.reward.function:
        parts.append("reward.function")
    if job.agent:
        parts.append("agent")
    if not parts:
        return []
    fix = "set driver.gpus to get some" if job.is_builtin else "reward.url can name a server that has one"
    return [f"{' and '.join(parts)}: no GPU is held for this code, so it sees none; {fix}"]


def crowding(job: Job, demand: Demand, nodes: list[Capacity]) -> str | None:
    """Returns a problem if the job would put two processes on a GPU in the mode Exclusive_Process."""
    for claim in demand.claims:
        if not _is_crowded(job, demand, claim):
            continue
        names = [node.name for node in locations.within(claim.locations, nodes) if node.exclusive]
        if names:
            fix = "ask for whole GPUs" if claim.bundle["GPU"] % 1 else "give each role GPUs of its own"
            return (
                f"{claim.name} would put several processes on a GPU, but {first_names(names)} has GPUs in "
                f"the mode Exclusive_Process, which allows only one process; {fix}, or have root "
                "run `nvidia-smi --compute-mode=DEFAULT`"
            )
    return None


def _is_crowded(job: Job, demand: Demand, claim: Claim) -> bool:
    """Whether a resource claim puts several processes on one GPU.

    The built-in trainer's models share one process, so there only a sampler can add a second.
    """
    gpus = claim.bundle.get("GPU")
    if not gpus:
        return False
    samples = SAMPLER in claim.roles and bool(demand.workload and SAMPLER in demand.workload.ranks)
    if getattr(job, "engine", "") == "verl":  # its sampling server runs beside a worker of its own
        return samples or bool(gpus % 1)
    several = len(claim.roles) > 1 and (samples or isinstance(job, ExternalJob))
    return several or bool(gpus % 1)
