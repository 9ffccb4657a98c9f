"""Plans the smaller layouts of `recovery.shrink`, since the runner has no planner."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import external, placement
from clusterctl.control.engines.base import Settings
from clusterctl.control.plan.fit import Plan


def with_smaller(plan: Plan, attempt: Callable[[Settings], Plan], resume: bool) -> Plan:
    """Adds the layouts to the plan's launch. A resume that no longer fits takes the first of them."""
    job = plan.launch and plan.launch.job
    assert isinstance(job, TrainJob)
    found = [one for one in map(attempt, _layouts(job)) if one.fits and one.tight <= plan.tight]
    if resume and found and plan.outcome.verdict == placement.NEVER:
        plan, *found = found
        plan.change = {}
        plan.warnings.append("the live nodes cannot hold its [placement], so it shrinks, with the same batch")
    assert plan.launch
    smaller = [one.launch for one in found if one.launch]
    counts = dict.fromkeys(
        str(one.job.placement.learners) for one in smaller if isinstance(one.job, TrainJob)
    )
    if smaller:
        note = f"learners if a node stays away: {' or '.join(counts)}"
        plan.launch = replace(plan.launch, smaller=smaller, notes=[*plan.launch.notes, note])
    elif plan.fits:
        (plan.warnings if resume else plan.problems).append(
            f"recovery.shrink is true, but no layout below placement.learners = {job.placement.learners} "
            f"keeps the batch of {job.batch} and fits in memory; remove the key, or plan for more learners"
        )
    return plan


def _layouts(job: TrainJob) -> list[Settings]:
    """Returns the smaller layouts, first those whose slowest side keeps the largest share of its GPUs."""
    now = job.placement
    assert now.learners and now.engines
    whole = now.learners, now.engines

    def rank(sizes: tuple[int, int, int]) -> tuple[float, int]:
        return min(size / before for size, before in zip(sizes, whole, strict=False)), sum(sizes)

    kept = {"placement.device": now.device, "placement.cpus": now.cpus}
    return [
        kept | {"placement.learners": learners, "placement.engines": engines, "placement.critics": critics}
        for learners, engines, critics in sorted(_sizes(job, *whole), key=rank, reverse=True)
        if (learners, engines) != whole
    ]


def _sizes(job: TrainJob, learners: int, engines: int) -> Iterator[tuple[int, int, int]]:
    """Yields numbers of learners, engines and critics. In split mode, the engines are halved in turn."""
    now = job.placement
    for fewer in external.counts(None, learners, job.batch):
        critics = (
            now.critics and external.counts(None, math.ceil(now.critics * fewer / learners), job.batch)[0]
        )
        if now.mode == "split":
            yield from ((fewer, engines >> halvings, critics) for halvings in range(engines.bit_length()))
        elif fewer >= now.tensor_parallel:
            yield fewer, min(engines, fewer // now.tensor_parallel), critics
