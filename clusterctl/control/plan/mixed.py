"""Decides which GPUs each role of a built-in job may have: by `[placement.on]`, or by their models."""

from collections.abc import Callable
from typing import NamedTuple

from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import placement
from clusterctl.control.jobs.load import LoadedJob
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan
from clusterctl.control.plan.role_gpus import Choices, Roles
from clusterctl.errors import BadInput


class Settled(NamedTuple):
    """A job whose roles have been assigned to GPUs, with the notes and problems of that assignment."""

    loaded: LoadedJob
    notes: list[str]
    problems: list[str]


def settle(loaded: LoadedJob, capacity: ClusterCapacity, attempt: Callable[[LoadedJob], Plan]) -> Settled:
    """Chooses the nodes and GPU models of each role, and returns the job with them in `[placement.on]`.

    The first assignment that fits with memory to spare is taken; otherwise the one with the fewest faults. A
    job without selectors comes back unchanged if it runs on CPUs or all GPUs are alike.
    """
    job = loaded.job
    if not isinstance(job, TrainJob):
        return Settled(loaded, [], [])
    _refuse_unused(job, capacity)
    if not job.is_builtin or not capacity.has_names:
        return Settled(loaded, [], [])
    choices = Choices(job, capacity)
    if not choices.given and len(choices.kinds) < 2:
        return Settled(loaded, [], [])

    def assigned(roles: Roles) -> LoadedJob:
        return loaded.with_job(choices.job_with(roles))

    def planned(roles: Roles) -> Plan:
        plan = attempt(assigned(roles))
        if "engines" not in choices.given:  # or the learners would be chosen to suit a bad selector
            plan.problems += choices.problems(roles)
        return plan

    tried = []
    for roles in choices.ways():
        plan = planned(roles)
        tried.append((plan, roles))
        if plan.fits and not plan.tight:
            break
    plan, roles = min(tried, key=lambda pair: _faults(pair[0]))
    wider = choices.with_leftovers(roles, plan)
    if wider and _faults(planned(wider)) <= _faults(plan):
        roles = wider
    return Settled(assigned(roles), choices.notes(roles, passed_over=tried[0][1]), choices.problems(roles))


def _faults(plan: Plan) -> tuple[bool, int, bool]:
    """Returns a sort key that ranks plans from the best to the worst."""
    return plan.outcome.verdict == placement.NEVER, len(plan.problems), plan.tight


def _refuse_unused(job: TrainJob, capacity: ClusterCapacity) -> None:
    """Raises BadInput if `[placement.on]` has a selector that this job or cluster cannot honour."""
    given = job.placement.on.given
    if given and not job.is_builtin:
        raise BadInput(
            f"[placement.on] is only for the built-in trainer: {job.engine} asks Ray for its GPUs itself; "
            'set engine = "builtin", or remove it and leave the other GPUs out of `gpus` in the inventory'
        )
    if given and not capacity.has_names and capacity.installed:
        raise BadInput(
            "[placement.on] needs this release's GPU broker; run `clusterctl up`, which replaces it"
        )
    if given and not capacity.has_names:
        raise BadInput(
            "[placement.on] cannot be exported, since Kubernetes chooses the pods' machines; remove it"
        )
    unused = sorted(given.keys() - {"learners"})
    if unused and not job.kind.samples:
        raise BadInput(
            f'task = "{job.task}" has only learners, so it has no placement.on.{unused[0]}; remove it'
        )
    if "critics" in given and not job.has_critic:
        advantage = job.sampling.algorithm.advantage
        raise BadInput(
            f'placement.on.critics is set, but algorithm.advantage = "{advantage}" has no critic; remove it'
        )
    if "critics" in given and not job.placement.critics and not job.placement.leaves_out("critics"):
        raise BadInput(
            "placement.on.critics is set, but placement.critics = 0 keeps the critic in the learners; "
            "remove one of the two"
        )
