"""Plans the smaller layouts on which a job with `recovery.shrink` can go on after it loses a node.

They are planned at the submit, since the runner on the head has no planner.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import layout_search, placement
from clusterctl.control.engines.base import Settings
from clusterctl.control.plan.fit import Plan


def with_smaller(plan: Plan, attempt: Callable[[Settings], Plan], resume: bool) -> Plan:
    """Adds to the plan's launch the smaller layouts that fit.

    If a resumed job no longer fits the live nodes, the plan of the best smaller layout is returned instead.
    """
    job = plan.launch and plan.launch.job
    assert isinstance(job, TrainJob)
    found = [
        candidate
        for candidate in map(attempt, _layouts(job))
        if candidate.fits and candidate.tight <= plan.tight
    ]
    if resume and found and plan.outcome.verdict == placement.NEVER:
        plan = found.pop(0)
        plan.change = {}
        plan.warnings.append(
            "the run's [placement] no longer fits the live nodes, so it shrinks; the batch size is kept"
        )
    assert plan.launch
    smaller = [candidate.launch for candidate in found if candidate.launch]
    counts = dict.fromkeys(
        str(candidate.job.placement.learners) for candidate in smaller if isinstance(candidate.job, TrainJob)
    )
    if smaller:
        note = f"if a node is lost, the number of learners can shrink to {' or '.join(counts)}"
        plan.launch = replace(plan.launch, smaller=smaller, notes=[*plan.launch.notes, note])
    elif plan.fits:
        faults = plan.warnings if resume else plan.problems
        faults.append(
            f"recovery.shrink is true, but no layout below placement.learners = {job.placement.learners} "
            f"keeps the batch of {job.batch} and fits in memory; remove the key, or plan for more learners"
        )
    return plan


def _layouts(job: TrainJob) -> list[Settings]:
    """Returns the settings of each smaller layout, the best first.

    A layout ranks by the share of its GPUs that is kept by the learners or by the engines, whichever keep
    less.
    """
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
    """Yields the (learners, engines, critics) counts that keep the batch size. Split mode also halves
    engines.
    """
    now = job.placement
    for fewer in layout_search.counts(None, learners, job.batch):
        critics = 0
        if now.critics:
            in_proportion = math.ceil(now.critics * fewer / learners)
            critics = layout_search.counts(None, in_proportion, job.batch)[0]
        if now.mode == "split":
            yield from ((fewer, engines >> halvings, critics) for halvings in range(engines.bit_length()))
        elif fewer >= now.tensor_parallel:
            yield fewer, min(engines, fewer // now.tensor_parallel), critics
