"""Searches for a job's layout: which numbers of ranks to try, and which candidate layout to take."""

from collections.abc import Iterable
from dataclasses import replace

from clusterctl.common.config.external import ExternalJob
from clusterctl.common.config.placement import Placement
from clusterctl.common.config.tasks import POLICY
from clusterctl.common.config.train_job import TrainJob
from clusterctl.control.engines import placement
from clusterctl.control.engines.base import Capacity, Demand, Launch, Settings
from clusterctl.control.engines.batches import JOB_KEYS, Batches
from clusterctl.control.engines.external import BRIDGE
from clusterctl.errors import BadSetting

# Changes that the planner may offer when a job runs out of GPU memory.
ZERO_MOVES: list[Settings] = [{"train.zero_stage": 3}, {"train.offload": True}]
TENSOR_PARALLEL_MOVES: list[Settings] = [{"placement.tensor_parallel": width} for width in (2, 4, 8)]


def choose(job: ExternalJob, layouts: Iterable[tuple[Settings, Demand]], nodes: list[Capacity]) -> Launch:
    """Picks the best of an external trainer's candidate layouts, and returns the job's launch with it.

    The best is the first whose batches divide and that Ray is sure to place. Next come those that Ray may
    place, and then those whose batches do not divide. If none can be placed, the last and smallest is used.
    """
    chosen: tuple[Settings, Demand] | None = None
    best = (False, False)
    for layout, demand in layouts:
        assert demand.batches
        demand.batches = _as_keys(job, demand.batches)
        verdict = placement.place(demand.claims, nodes).verdict
        placed = verdict != placement.NEVER
        works = placed and demand.batches.divide
        sure = works and verdict == placement.ALWAYS
        if sure or (placed, works) > best or not best[0]:
            chosen = (layout, demand)
            best = (placed, works)
        if sure:
            break

    assert chosen
    layout, demand = chosen
    if job.placement.learners and demand.workload and demand.workload.ranks[POLICY] != layout["learners"]:
        raise BadSetting(
            f"placement.learners is {job.placement.learners}, but [extra] gives the policy "
            f"{demand.workload.ranks[POLICY]} GPUs; remove one",
            key="placement.learners",
        )
    demand.moves += placement_moves(job.placement)
    job = job.model_copy(update={"placement": job.placement.model_copy(update=layout)})
    return Launch(job, [*BRIDGE, *demand.command], [], demand=demand)


def _as_keys(job: ExternalJob, batches: Batches) -> Batches:
    """Returns the batch sizes named by the job's keys and not the trainer's options, for messages.

    A size that [extra] sets is named `extra.<option>`.
    """
    names = {size: f"extra.{name}" for size, name in batches.names.items() if name in job.extra}
    if batches.in_prompts and "batch" not in names:
        batches = replace(batches, batch=job.batch, in_prompts=False, whole_groups=True, padded=False)
    return replace(batches, names=JOB_KEYS | names)


def placement_moves(wanted: Placement) -> list[Settings]:
    """Returns changes to suggest for a job that does not fit: unsetting each [placement] key in turn."""
    keys = ("engines", "critics", "learners", "tensor_parallel", "cpus", "mode")
    return [{f"placement.{key}": None} for key in keys if key in wanted.model_fields_set]


def counts(wanted: int | None, most: int, batch: int) -> list[int]:
    """Returns the numbers of ranks to try: `wanted` if set, else the divisors of `batch` from `most` down."""
    return [wanted] if wanted else [count for count in range(max(most, 1), 0, -1) if batch % count == 0]


def share(job: TrainJob) -> int:
    """Returns the number of sequences that the number of ranks must divide.

    That is the batch size. If the batch does not divide a step, and so must change anyway, it is the step's
    size.
    """
    return job.sequences_per_step if job.sequences_per_step % job.batch else job.batch


def per_node(total: int, nodes: list[Capacity]) -> list[int]:
    """Returns the numbers of GPUs per node that divide `total` evenly and fit on a node, largest first."""
    return counts(None, min(total, max((node.devices for node in nodes), default=1)), total)
