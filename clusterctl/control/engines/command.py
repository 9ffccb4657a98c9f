"""The engine `command`, which runs any program."""

import json

from clusterctl.common.config.job import CommandJob
from clusterctl.control.engines import external, placement
from clusterctl.control.engines.base import Capacity, Claim, Demand, Launch, Settings


def prepare(job: CommandJob, nodes: list[Capacity]) -> Launch:
    """Returns the launch of a `command` job, which runs once on the head or once for each worker."""
    needs = job.needs
    command = ["sh", "-c", job.command]
    bundle = needs.bundle
    if not bundle and job.per_worker:
        bundle = {"CPU": 1.0}
    claim = Claim(("worker",), needs.workers, bundle)
    demand = Demand(command, [claim] if bundle else [])
    demand.known = bool(bundle or job.driver.bundle or "needs" in job.model_fields_set)

    driver_placed = job.driver.bundle.keys() - {"CPU"} or job.driver.labels
    others = [node for node in nodes if not node.head]
    if claim.devices and not job.per_worker and not driver_placed and placement.room(claim, others):
        demand.warnings.append(
            f"the command runs once, on the head, while its {external.device(nodes)}s may be on other nodes; "
            "unless it asks Ray for them itself, set per_worker = true"
        )

    room = placement.room(claim, nodes)
    if bundle and room < needs.workers:
        each = " and ".join(_amount(name, amount) for name, amount in bundle.items())
        demand.misfit = (
            f"needs.workers is {needs.workers}, each with {each}, but the nodes hold {room} such workers; "
            "ask for less, or add a node"
        )
        demand.moves = _smaller_needs(job, room, nodes)

    if job.per_worker:
        command = placed(claim, command, ranks=True)
    return Launch(job, command, [], demand=demand)


def _amount(resource: str, amount: float) -> str:
    """Formats an amount of a resource, as in "2 GPUs". The name of a custom resource gets no plural."""
    is_plural = amount > 1 and resource.endswith("PU")
    return f"{amount:g} {resource}s" if is_plural else f"{amount:g} {resource}"


def _smaller_needs(job: CommandJob, room: int, nodes: list[Capacity]) -> list[Settings]:
    """Returns changes to [needs] that may make the job fit. `room` is how many workers fit now."""
    needs = job.needs
    moves: list[Settings] = [{"needs.cpus": cpus} for cpus in range(min(int(needs.cpus), 256) - 1, 0, -1)]
    if room:
        moves.append({"needs.workers": room})

    most_gpus = int(max((node.gpus for node in nodes), default=0))
    if external.device(nodes) == "NPU" and needs.gpus:
        moves.append({"needs.gpus": 0, "needs.npus": needs.gpus})
    elif most_gpus < needs.gpus:
        moves.append({"needs.gpus": most_gpus})
    return moves


def placed(claim: Claim, command: list[str], ranks: bool = False) -> list[str]:
    """Wraps a command so that it runs once in each bundle of the claim.

    With `ranks`, each copy of the command is told its rank.
    """
    request = {"count": claim.count, "bundle": claim.bundle, "labels": claim.labels, "ranks": ranks}
    return ["python", "-m", "clusterctl.runner.launch.place", json.dumps(request), *command]
