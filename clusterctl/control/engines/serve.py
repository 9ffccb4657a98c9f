"""The job engine of `clusterctl serve`: one vLLM server, on the GPUs of one node or else on its CPUs."""

from clusterctl.common.config.serve import ServeJob
from clusterctl.control.engines.base import Capacity, Claim, Demand, Launch
from clusterctl.control.engines.builtin import MAX_CPUS
from clusterctl.errors import BadInput


def prepare(job: ServeJob, nodes: list[Capacity]) -> Launch:
    """Returns the launch of a model server. By default it takes one GPU, or CPUs if no node has a GPU."""
    most = int(max((node.gpus for node in nodes if node.cpus >= 1), default=0))
    gpus = min(1, most) if job.gpus is None else job.gpus
    if gpus > most:
        raise BadInput(f"--gpus is {gpus}, but no node has more than {most}; ask for fewer")

    bundle: dict[str, float]
    if gpus:
        cpus = 1
        bundle = {"CPU": cpus, "GPU": gpus}
    else:
        most_cpus = int(max((node.cpus for node in nodes), default=1))
        cpus = max(1, min(MAX_CPUS, most_cpus))
        bundle = {"CPU": cpus}

    demand = Demand(["python", "-m", "clusterctl.bridge.serve"], [Claim(("server",), 1, bundle)])
    return Launch(job.model_copy(update={"gpus": gpus, "cpus": cpus}), demand.command, [], demand=demand)
