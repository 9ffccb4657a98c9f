"""Chooses the ZeRO stage of a built-in job: the one that sends least, of those that fit in memory."""

from dataclasses import replace

from clusterctl.common.config.tasks import POLICY
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines.base import Launch
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.workload import workload_of
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import Plan, judge


def judged(launch: Launch, capacity: ClusterCapacity, shape: Shape | None) -> Plan:
    """Checks that a launch fits the cluster, and chooses `train.zero_stage` if the job leaves it unset."""
    job = launch.job
    plan = judge(launch.demand, capacity, shape)
    plan.launch = launch
    if not isinstance(job, TrainJob) or not job.kind.trains or job.train.zero_stage is not None:
        return plan
    stages = job.zero_stages
    if len(stages) == 1:
        plan.launch = replace(launch, zero_stage=stages[0])
        return plan
    if not _knows_memory(plan):  # the trainer measures the GPUs, and chooses then
        note = f"train.zero_stage = {stages[0]}: {_merit(stages[0])}. The run raises it if memory is short"
        plan.launch = replace(launch, notes=[*launch.notes, note])
        return plan
    # A fault that even the stage with the least memory has does not count against the other stages.
    plans = [_at_stage(plan, job.at_zero_stage(stage)) for stage in stages]
    chosen = next(one for one in plans if _faults(one) <= _faults(plans[-1]))
    assert chosen.launch and chosen.demand.workload
    stage = chosen.demand.workload.zero_stage
    reason = _merit(stage)
    if stage != stages[0]:
        lower = stages[stages.index(stage) - 1]
        reason = f"by the estimate, stage {lower} does not fit, so {reason}"
    note = f"train.zero_stage = {stage}: {reason}"
    chosen.launch = replace(chosen.launch, notes=[*launch.notes, note])
    return chosen


def _knows_memory(plan: Plan) -> bool:
    """Whether the plan has a GPU memory estimate for the policy, and a GPU size to compare it with."""
    has_gpus = any(POLICY in plan.demand.claims[index].roles for index in plan.usage)
    return has_gpus and any(node.gpu_memory for node in plan.capacity.nodes)


def _at_stage(plan: Plan, job: TrainJob) -> Plan:
    """Checks the plan's layout again for `job`, which differs only in its ZeRO stage."""
    assert plan.launch
    demand = replace(plan.demand, workload=workload_of(job))
    found = judge(demand, plan.capacity, plan.shape, plan.outcome)
    found.launch = replace(plan.launch, demand=demand, zero_stage=job.train.zero_stage)
    return found


def _faults(plan: Plan) -> set[str]:
    return {*plan.problems, *plan.warnings}


def _merit(stage: int) -> str:
    """Describes what the learners send each other at a ZeRO stage."""
    if stage < 2:
        return "learners exchange gradients once an update"
    return f"learners exchange {'gradients' if stage == 2 else 'weights and gradients'} in every pass"
