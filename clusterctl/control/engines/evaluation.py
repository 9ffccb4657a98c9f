"""An evaluation: sampling engines alone, as many as fit."""

from clusterctl.common.config.evaluation import EvalJob
from clusterctl.common.config.placement import Placement
from clusterctl.common.config.tasks import REWARD, SAMPLER
from clusterctl.control.engines import builtin, external, locations, placement
from clusterctl.control.engines.base import PACK, SPREAD, Capacity, Claim, Demand, Launch
from clusterctl.control.engines.memory.work import Workload


def prepare(job: EvalJob, nodes: list[Capacity]) -> Launch:
    wanted, least = job.placement, builtin.least_layout(job.placement, nodes)
    width = least.tensor_parallel
    on_gpus = least.device == "cuda"
    ranks = {SAMPLER: width} | ({REWARD: 1} if job.has_reward_model and on_gpus else {})

    def claim(layout: Placement) -> Claim:
        bundle = layout.bundles()[0]
        strategy = PACK if on_gpus else SPREAD
        return Claim(
            tuple(ranks), layout.engines or 1, bundle, strategy, locations=tuple(wanted.on.engines or ())
        )

    own = locations.within(wanted.on.engines, nodes)
    room = sum(int(node.gpus) // width if on_gpus else node.cpus >= 1 for node in own)
    layouts = (
        least.model_copy(update={"engines": engines, "learners": engines * width, "cpus": cpus})
        for engines in ([wanted.engines] if wanted.engines else range(room, 0, -1))
        for cpus in ([wanted.cpus] if wanted.cpus else range(builtin.most_cpus(job, on_gpus, nodes), 0, -1))
    )
    layout = next(
        (one for one in layouts if placement.place([claim(one)], nodes).verdict != placement.NEVER), least
    )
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
        [*builtin.COMMAND], [claim(layout)], None, workload, moves=[*external.TENSOR_PARALLEL_MOVES]
    )
    each = f"{width} GPU{'s' * (width > 1)}" if on_gpus else f"{layout.cpus} CPU{'s' * (layout.cpus != 1)}"
    return Launch(
        job, demand.command, layout.bundles(), [f"samplers: {layout.engines} with {each} each"], demand
    )
