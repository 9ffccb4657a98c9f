"""What the built-in trainer's layout asks of the cluster, also where it does not fit."""

import itertools
from dataclasses import replace

from clusterctl.config.ppo import PpoJob
from clusterctl.engines import builtin, native, placement
from clusterctl.engines.base import PACK, SPREAD, Capacity, Claim, Demand, Launch
from clusterctl.engines.batches import Batches
from clusterctl.engines.memory import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER, Workload
from clusterctl.errors import BadInput


def prepare(job: PpoJob, nodes: list[Capacity]) -> Launch:
    launch = _as_asked(job, nodes)
    demand = _demand(launch)
    if placement.place(demand.claims, nodes).verdict != placement.NEVER:
        try:
            launch = builtin.prepare(job, nodes)
            demand = _demand(launch)
        except BadInput as error:
            demand.misfit = str(error) if demand.batches and demand.batches.divide else None
    demand.moves = [*native.placement_moves(job.placement), {"train.zero_stage": 3}, {"train.offload": True}]
    demand.moves += [{"placement.tensor_parallel": width} for width in (2, 4, 8)]
    return replace(launch, demand=demand)


def _as_asked(job: PpoJob, nodes: list[Capacity]) -> Launch:
    """The smallest layout with the user's numbers in it."""
    wanted = job.placement
    beside = (wanted.engines or 1) * wanted.tensor_parallel if wanted.mode == "shared" else 1
    least = {
        "learners": beside,
        "engines": 1,
        "cpus": 1,
        "device": "cuda" if any(n.gpus for n in nodes) else "cpu",
    }
    layout = wanted.model_copy(update={key: getattr(wanted, key) or value for key, value in least.items()})
    utilization = job.rollout.gpu_memory_utilization or builtin.GPU_MEMORY_UTILIZATION[wanted.mode]
    rollout = job.rollout.model_copy(update={"gpu_memory_utilization": utilization})
    job = job.model_copy(update={"placement": layout, "rollout": rollout})
    return Launch(job, ["python", "-m", "clusterctl.trainer"], [])


def _demand(launch: Launch) -> Demand:
    job = launch.job
    assert isinstance(job, PpoJob)
    layout, train = job.placement, job.train
    assert layout.learners and layout.engines
    shared, on_gpus = layout.mode == "shared", layout.device == "cuda"
    ranks = {POLICY: layout.learners}
    ranks |= {REFERENCE: layout.learners} if job.algorithm.kl_coef and not train.lora_rank else {}
    ranks |= {CRITIC: layout.critics or layout.learners} if job.has_critic else {}
    beside = tuple(role for role in ranks if role != CRITIC or not layout.critics)
    own = max(0, layout.learners - (layout.engines * layout.tensor_parallel if shared else 0))
    holders = [(*beside, SAMPLER) if shared else (SAMPLER,)] * layout.engines
    holders += [beside] * own + [(CRITIC,)] * layout.critics
    if job.reward.model and on_gpus:  # whole, beside the last of the learners or critics
        last = len(holders) - 1
        holders[last], ranks[REWARD] = (*holders[last], REWARD), 1
    pairs = zip(holders, layout.bundles(), strict=False)
    claims = [
        Claim(roles, len(list(alike)), bundle, PACK if on_gpus else SPREAD)
        for (roles, bundle), alike in itertools.groupby(pairs)
    ]
    trained = {role: ranks[role] for role in (POLICY, CRITIC) if role in ranks}
    batches = Batches(job.batch, train.micro_batch or 1, trained, job.rollout.prompts, job.rollout.samples)
    length = job.data.max_prompt_tokens + job.rollout.max_new_tokens
    plain = job.rollout.backend == "transformers"
    embedded = plain and shared and train.zero_stage < 3  # the learners sample from their own weights
    work = Workload(
        model=job.model.path,
        ranks=ranks if embedded else ranks | {SAMPLER: layout.tensor_parallel},
        zero_stage=train.zero_stage,
        length=length,
        tokens=train.micro_batch * length if train.micro_batch else train.micro_tokens or native.MICRO_TOKENS,
        offload=train.offload,
        lora=train.lora_rank > 0,
        recompute=on_gpus if train.gradient_checkpointing is None else train.gradient_checkpointing,
        whole_logits=False,
        utilization=0 if plain else job.rollout.gpu_memory_utilization or 0,
        weight_bytes=4 if train.precision == "fp32" else 2,
        loads_whole=True,
        parks=False,
        sleepers=(SAMPLER,) if shared and on_gpus else (),
        checkpoints=2 if job.checkpoint.every else 0,  # the last, and the next while it is written
        models_kept=1 + job.checkpoint.keep,
    )
    return Demand(launch.command, claims, batches, work)
