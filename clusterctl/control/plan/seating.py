"""Predicts the node on which each rank of the built-in trainer will run, for the traffic estimate."""

import itertools

from clusterctl.common.config.tasks import CRITIC, POLICY, SAMPLER
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines.base import Capacity
from clusterctl.control.plan.fit import Plan
from clusterctl.control.plan.traffic import Seating


def of(plan: Plan, job: TrainJob) -> Seating:
    """Returns the likely node of each learner, critic and engine. The plan's layout must be placeable."""
    nodes = plan.capacity.nodes
    layout = job.placement
    assert layout.learners and layout.engines
    head = next((node.name for node in nodes if node.head), nodes[0].name)
    if any(claim.locations for claim in plan.demand.claims):
        learners = _planned_nodes(plan, POLICY)
        critics = _planned_nodes(plan, CRITIC)
        engines = _planned_nodes(plan, SAMPLER)
    elif layout.device == "cuda":
        learners, critics, engines = _packed(plan, job)
    else:
        learners, critics, engines = _spread(nodes, job)
    return Seating(head, learners, critics or learners, engines if job.kind.samples else [])


def _planned_nodes(plan: Plan, *roles: str) -> list[str]:
    """Returns a node name for each GPU that the plan gives to one of the roles; on CPUs, for each process."""
    names = []
    for node, counts in zip(plan.capacity.nodes, plan.outcome.homes, strict=True):
        for claim, count in zip(plan.demand.claims, counts, strict=True):
            if set(roles) & set(claim.roles):
                names += [node.name] * (count * int(claim.devices or 1))
    return names


def _packed(plan: Plan, job: TrainJob) -> tuple[list[str], list[str], list[str]]:
    """Returns the nodes of the learners, critics and engines of a job on GPUs.

    The trainer pools its GPUs, and gives the learners those on the nodes where it holds the most.
    """
    layout = job.placement
    held = _planned_nodes(plan, POLICY, CRITIC, SAMPLER)
    assert layout.learners and layout.engines
    held = sorted(held, key=held.count, reverse=True)
    learners = held[: layout.learners]
    others = held[layout.learners :]
    sampling = learners if layout.mode == "shared" else others[layout.critics :]
    return learners, others[: layout.critics], sampling[: layout.engines * layout.tensor_parallel]


def _spread(nodes: list[Capacity], job: TrainJob) -> tuple[list[str], list[str], list[str]]:
    """Returns the nodes of the learners, critics and engines on CPUs, where Ray places them round-robin."""
    layout = job.placement
    assert layout.learners and layout.engines and layout.cpus
    rooms = [[node.name] * int(node.cpus // layout.cpus) for node in nodes]
    dealt = [name for turn in itertools.zip_longest(*rooms) for name in turn if name]
    training = dealt[0 if layout.mode == "shared" else layout.engines : len(layout.bundles())]
    return training[: layout.learners], training[layout.learners :], dealt[: layout.engines]
