"""Any other program."""

from clusterctl.config.job import CommandJob
from clusterctl.engines.base import Capacity, Launch
from clusterctl.errors import BadInput


def prepare(job: CommandJob, nodes: list[Capacity]) -> Launch:
    needs = job.needs
    worker = {name: amount for name, amount in (("CPU", needs.cpus), ("GPU", needs.gpus)) if amount}
    if worker:
        room = sum(
            int(min({"CPU": node.cpus, "GPU": node.gpus}[name] / amount for name, amount in worker.items()))
            for node in nodes
        )
        if room < needs.workers:
            raise BadInput(
                f"needs.workers is {needs.workers}, each with {needs.cpus:g} CPUs and {needs.gpus:g} GPUs, "
                f"but the nodes hold {room} such workers; ask for less, or add a node"
            )
    return Launch(job, ["sh", "-c", job.command], [worker] * needs.workers if worker else [])
