"""What a plan says of a job's use of the GPUs: which parts see none, and which cards cannot be shared."""

from clusterctl.common.config.external import ExternalJob
from clusterctl.common.config.job import CommandJob, Job
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import sites
from clusterctl.control.engines.base import Capacity, Claim, Demand
from clusterctl.control.engines.memory import SAMPLER
from clusterctl.control.plan.capacity import some


def unseen(job: Job, demand: Demand, nodes: list[Capacity]) -> list[str]:
    """Returns a note if the job, or the user's code in it, sees no GPU although the cluster has some."""
    if not any(node.gpus for node in nodes) or job.driver.gpus:
        return []
    if not demand.total("GPU") and isinstance(job, CommandJob):
        return ["it holds no GPU, so it sees none; needs.gpus asks for some"]
    if not isinstance(job, TrainJob):
        return []
    if not demand.total("GPU"):
        return ['it holds no GPU, so it sees none; placement.device = "cuda" asks for some']
    parts = ["reward.function"] * bool(job.reward and job.reward.function) + ["agent"] * bool(job.agent)
    if not parts:
        return []
    fix = "driver.gpus asks for some" if job.is_builtin else "reward.url can name a server that has one"
    return [f"{' and '.join(parts)}: no GPU is held for this code, so it sees none; {fix}"]


def crowding(job: Job, demand: Demand, nodes: list[Capacity]) -> str | None:
    """Says why the job cannot run, if it puts two processes on a card and a card admits only one."""
    clashes = (
        (claim, [node.name for node in sites.within(claim.sites, nodes) if node.exclusive])
        for claim in demand.claims
        if _is_crowded(job, demand, claim)
    )
    clash = next((pair for pair in clashes if pair[1]), None)
    if not clash:
        return None
    crowded, names = clash
    fix = "ask for whole GPUs" if crowded.bundle["GPU"] % 1 else "give each role GPUs of its own"
    return (
        f"{crowded.name} would put several processes on a GPU, but {some(names)} has GPUs in the mode "
        f"Exclusive_Process, which admits one; {fix}, or have root run `nvidia-smi --compute-mode=DEFAULT`"
    )


def _is_crowded(job: Job, demand: Demand, claim: Claim) -> bool:
    """The built-in trainer's models share a process, and only a sampler may have one of its own."""
    gpus = claim.bundle.get("GPU")
    if not gpus:
        return False
    samples = SAMPLER in claim.roles and bool(demand.workload and SAMPLER in demand.workload.ranks)
    if getattr(job, "engine", "") == "verl":  # its sampling server runs beside a worker of its own
        return samples or bool(gpus % 1)
    several = len(claim.roles) > 1 and (samples or isinstance(job, ExternalJob))
    return several or bool(gpus % 1)
