"""Any other program."""

import json

from clusterctl.config.job import CommandJob
from clusterctl.engines import native, placement
from clusterctl.engines.base import Capacity, Claim, Demand, Launch


def prepare(job: CommandJob, nodes: list[Capacity]) -> Launch:
    needs, command = job.needs, ["sh", "-c", job.command]
    bundle = needs.bundle or ({"CPU": 1.0} if job.per_worker else {})
    claim = Claim(("worker",), needs.workers, bundle)
    demand = Demand(command, [claim] if bundle else [])
    if bundle and (room := placement.room(claim, nodes)) < needs.workers:
        each = " and ".join(
            f"{amount:g} {name}" + "s" * (amount > 1 and name.endswith("PU"))
            for name, amount in bundle.items()
        )
        demand.misfit = (
            f"needs.workers is {needs.workers}, each with {each}, but the nodes hold {room} such workers; "
            "ask for less, or add a node"
        )
        demand.moves = [{"needs.cpus": cpus} for cpus in range(min(int(needs.cpus), 256) - 1, 0, -1)]
        demand.moves += [{"needs.workers": room}] if room else []
        most = int(max((node.gpus for node in nodes), default=0))
        if native.device(nodes) == "NPU" and needs.gpus:
            demand.moves += [{"needs.gpus": 0, "needs.npus": needs.gpus}]
        elif most < needs.gpus:
            demand.moves += [{"needs.gpus": most}]
    return Launch(job, placed(claim, command, ranks=True) if job.per_worker else command, [], demand=demand)


def placed(claim: Claim, command: list[str], ranks: bool = False) -> list[str]:
    """The command that runs `command` once in each of the claim's bundles."""
    order = {"count": claim.count, "bundle": claim.bundle, "labels": claim.labels, "ranks": ranks}
    return ["python", "-m", "clusterctl.runner.place", json.dumps(order), *command]
