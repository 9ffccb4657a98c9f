"""The engine `command`, which runs any program."""

import json

from clusterctl.common.config.job import CommandJob
from clusterctl.control.engines import external, placement
from clusterctl.control.engines.base import Capacity, Claim, Demand, Launch


def prepare(job: CommandJob, nodes: list[Capacity]) -> Launch:
    needs = job.needs
    command = ["sh", "-c", job.command]
    bundle = needs.bundle or ({"CPU": 1.0} if job.per_worker else {})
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
    if bundle and (room := placement.room(claim, nodes)) < needs.workers:
        units = {name: name + "s" * (amount > 1 and name.endswith("PU")) for name, amount in bundle.items()}
        each = " and ".join(f"{amount:g} {units[name]}" for name, amount in bundle.items())
        demand.misfit = (
            f"needs.workers is {needs.workers}, each with {each}, but the nodes hold {room} such workers; "
            "ask for less, or add a node"
        )
        demand.moves = [{"needs.cpus": cpus} for cpus in range(min(int(needs.cpus), 256) - 1, 0, -1)]
        demand.moves += [{"needs.workers": room}] if room else []
        most = int(max((node.gpus for node in nodes), default=0))
        if external.device(nodes) == "NPU" and needs.gpus:
            demand.moves += [{"needs.gpus": 0, "needs.npus": needs.gpus}]
        elif most < needs.gpus:
            demand.moves += [{"needs.gpus": most}]
    return Launch(job, placed(claim, command, ranks=True) if job.per_worker else command, [], demand=demand)


def placed(claim: Claim, command: list[str], ranks: bool = False) -> list[str]:
    """The command that runs `command` once in each of the claim's bundles."""
    order = {"count": claim.count, "bundle": claim.bundle, "labels": claim.labels, "ranks": ranks}
    return ["python", "-m", "clusterctl.runner.launch.place", json.dumps(order), *command]
