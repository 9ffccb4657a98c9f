"""On which nodes the built-in trainer's ranks will lie, as far as a plan can tell."""

import itertools

from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines.base import Capacity
from clusterctl.control.engines.memory import CRITIC, POLICY, SAMPLER
from clusterctl.control.plan.fit import Plan
from clusterctl.control.plan.traffic import Seating


def of(plan: Plan, job: TrainJob) -> Seating:
    """The plan must have a layout that can be placed."""
    nodes = plan.capacity.nodes
    layout = job.placement
    assert layout.learners and layout.engines
    head = next((node.name for node in nodes if node.head), nodes[0].name)
    if any(claim.sites for claim in plan.demand.claims):
        learners, critics, engines = (_as_drawn(plan, role) for role in (POLICY, CRITIC, SAMPLER))
    elif layout.device == "cuda":
        learners, critics, engines = _packed(plan, job)
    else:
        learners, critics, engines = _spread(nodes, job)
    return Seating(head, learners, critics or learners, engines if job.kind.samples else [])


def _as_drawn(plan: Plan, *roles: str) -> list[str]:
    """A node's name for each of its GPUs, or on CPUs each of its processes, that has one of the roles."""
    return [
        node.name
        for node, counts in zip(plan.capacity.nodes, plan.outcome.homes, strict=True)
        for claim, count in zip(plan.demand.claims, counts, strict=True)
        if {*roles} & {*claim.roles}
        for _ in range(count * int(claim.devices or 1))
    ]


def _packed(plan: Plan, job: TrainJob) -> tuple[list[str], list[str], list[str]]:
    """The trainer pools its GPUs, and gives the learners those of the fullest nodes."""
    layout = job.placement
    held = _as_drawn(plan, POLICY, CRITIC, SAMPLER)
    assert layout.learners and layout.engines
    held = sorted(held, key=held.count, reverse=True)
    learners = held[: layout.learners]
    others = held[layout.learners :]
    sampling = learners if layout.mode == "shared" else others[layout.critics :]
    return learners, others[: layout.critics], sampling[: layout.engines * layout.tensor_parallel]


def _spread(nodes: list[Capacity], job: TrainJob) -> tuple[list[str], list[str], list[str]]:
    """On CPUs, Ray deals the bundles out to the nodes in turn."""
    layout = job.placement
    assert layout.learners and layout.engines and layout.cpus
    rooms = [[node.name] * int(node.cpus // layout.cpus) for node in nodes]
    dealt = [name for turn in itertools.zip_longest(*rooms) for name in turn if name]
    training = dealt[0 if layout.mode == "shared" else layout.engines : len(layout.bundles())]
    return training[: layout.learners], training[layout.learners :], dealt[: layout.engines]
