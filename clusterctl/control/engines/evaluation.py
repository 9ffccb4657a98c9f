"""The job engine of `clusterctl eval`, which needs only sampling engines, and takes as many as fit."""

from collections.abc import Iterator

from clusterctl.common.config.evaluation import EvalJob
from clusterctl.common.config.placement import Placement
from clusterctl.common.config.tasks import REWARD, SAMPLER
from clusterctl.control.engines import builtin, external, layout_search, locations, placement
from clusterctl.control.engines.base import PACK, SPREAD, Capacity, Claim, Demand, Launch
from clusterctl.control.engines.memory.work import Workload


def prepare(job: EvalJob, nodes: list[Capacity]) -> Launch:
    """Returns the launch of an evaluation, with the most sampling engines that fit the nodes."""
    wanted = job.placement
    least = builtin.least_layout(wanted, nodes)
    width = least.tensor_parallel
    on_gpus = least.device == "cuda"
    ranks = {SAMPLER: width}
    if job.has_reward_model and on_gpus:
        ranks[REWARD] = 1

    def claim(layout: Placement) -> Claim:
        bundle = layout.bundles()[0]
        strategy = PACK if on_gpus else SPREAD
        return Claim(
            tuple(ranks), layout.engines or 1, bundle, strategy, locations=tuple(wanted.on.engines or ())
        )

    def fits(layout: Placement) -> bool:
        return placement.place([claim(layout)], nodes).verdict != placement.NEVER

    layout = next(filter(fits, _layouts(job, least, nodes)), least)
    job = job.model_copy(update={"placement": layout, "reward": builtin.reward_of(job, nodes)})

    workload = Workload(
        model=job.model.path,
        ranks=ranks,
        zero_stage=0,
        length=job.length,
        tokens=external.MICRO_TOKENS,
        whole_logits=False,
        utilization=job.rollout.gpu_memory_utilization or 0,
        weight_bytes=4 if job.train.precision == "fp32" else 2,
        loads_on_host=False,
        models_kept=0,
        quantized=bool(job.model.quantization),
        vllm=job.rollout.backend != "transformers",
    )
    demand = Demand(
        [*builtin.COMMAND], [claim(layout)], None, workload, moves=[*layout_search.TENSOR_PARALLEL_MOVES]
    )
    amount = width if on_gpus else layout.cpus
    unit = "GPU" if on_gpus else "CPU"
    each = f"1 {unit}" if amount == 1 else f"{amount} {unit}s"
    notes = [f"samplers: {layout.engines} with {each} each"]
    return Launch(job, demand.command, layout.bundles(), notes, demand)


def _layouts(job: EvalJob, least: Placement, nodes: list[Capacity]) -> Iterator[Placement]:
    """Yields the candidate layouts of an evaluation, largest first."""
    wanted = job.placement
    width = least.tensor_parallel
    on_gpus = least.device == "cuda"
    allowed = locations.within(wanted.on.engines, nodes)
    if on_gpus:
        room = sum(int(node.gpus) // width for node in allowed)
    else:
        room = sum(1 for node in allowed if node.cpus >= 1)

    engine_counts = [wanted.engines] if wanted.engines else range(room, 0, -1)
    cpu_counts = [wanted.cpus] if wanted.cpus else range(builtin.most_cpus(job, on_gpus, nodes), 0, -1)
    for engines in engine_counts:
        for cpus in cpu_counts:
            yield least.model_copy(update={"engines": engines, "learners": engines * width, "cpus": cpus})
