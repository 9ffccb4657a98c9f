"""The memory of OpenRLHF and verl, by the ZeRO paper and DeepSpeed's estimator, and of samplers alone."""

from collections.abc import Iterable

from clusterctl.common.config.memory_choices import CONTEXT
from clusterctl.common.config.tasks import CRITIC, POLICY, SAMPLER
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import FROZEN, TRAINED, GpuMemory, Workload, sampler_need

LOGIT_COPIES = 2  # in fp32: the logits and their gradient
LAYER_BYTES = 34  # one layer's activations, for each token and hidden unit, with flash attention


def zero_bytes(
    parameters: float, stage: int, ranks: int, offload: bool = False
) -> tuple[float, float, float]:
    """Weights, gradients and Adam's state on one GPU in mixed precision, as in the ZeRO paper."""
    weights = 2 * parameters / (ranks if stage >= 3 else 1)
    gradients = 0 if offload and stage >= 2 else 2 * parameters / (ranks if stage >= 2 else 1)
    return weights, gradients, 0 if offload else 12 * parameters / (ranks if stage >= 1 else 1)


def trained_bytes(
    parameters: float, largest_layer: float, stage: int, ranks: int, offload: bool, weights_too: bool = False
) -> float:
    """`zero_bytes` with fp32 gradients and gathered weights, as DeepSpeed's own estimator counts them."""
    if stage == 3:
        return (0 if weights_too else 2 if offload else 18) * parameters / ranks + 4 * largest_layer
    if stage == 2:
        return 2 * parameters if offload else 4 * parameters + 16 * parameters / ranks
    return sum(zero_bytes(parameters, stage, ranks, offload))


def host_bytes(parameters: float, ranks: int, offload: bool) -> float:
    """One rank's host memory: an fp32 copy while loading, or its offloaded optimizer shard, plus 50%."""
    return 1.5 * parameters * max(4, 16 / ranks if offload else 0)


def usage(shape: Shape, work: Workload, roles: Iterable[str], gpu_memory: int | None) -> GpuMemory:
    """Estimates the memory of one GPU that `roles` share, in each phase of a step."""
    size = shape.parameters
    stage = work.zero_stage
    floor = {}
    held = {}
    found = GpuMemory()
    loading = 0.0
    for role in (role for role in roles if role in work.ranks):
        ranks = work.ranks[role]
        weights, _, optimizer = zero_bytes(size, stage, ranks, work.offload)
        weights *= work.weight_bytes / 2
        optimizer *= 1 if work.weight_bytes == 2 else 8 / 12  # fp32 weights need no master copy
        if role == SAMPLER:
            floor[role], rest = sampler_need(shape, work)
            held[role] = max(floor[role] + rest, work.utilization * (gpu_memory or 0))
        elif role in FROZEN or work.lora:
            floor[role] = held[role] = weights
        else:
            floor[role] = 0 if work.offload_weights else weights + optimizer
            largest = shape.vocabulary * shape.hidden
            held[role] = trained_bytes(size, largest, stage, ranks, work.offload, work.offload_weights)
            held[role] += (work.weight_bytes - 2) * 2 * weights / work.weight_bytes
            on_host = host_bytes(size, ranks, work.offload)
            on_host = on_host if stage < 3 else 1.5 * size * (16 if work.offload else 4) / ranks
            found.host += on_host if work.offload else 0
            loading = max(loading, on_host)  # the models load one after another, and before any sleeps
        found.host += floor[role] if role in work.sleepers and work.parks else 0
    found.host = max(found.host, loading if work.loads_on_host else 0)

    def beside(active: str, amounts: dict[str, float]) -> float:
        return sum(amount for role, amount in amounts.items() if role == active or role not in work.sleepers)

    tokens = work.tokens * shape.hidden
    layers = tokens * (2 * shape.layers + LAYER_BYTES if work.recompute else LAYER_BYTES * shape.layers)
    logits = 4 * shape.vocabulary * (work.tokens if work.whole_logits else min(work.tokens, 1024))
    working = {SAMPLER: 0, POLICY: layers + LOGIT_COPIES * logits, CRITIC: layers}
    for role in held:
        phase = "generate" if role == SAMPLER else "train" if role in TRAINED else "score"
        peak = beside(role, held) + working.get(role, LAYER_BYTES * tokens + logits) + CONTEXT * len(held)
        found.phases[phase] = max(found.phases.get(phase, 0), peak)
        found.floor = max(found.floor, beside(role, floor))
    if work.loads_whole and stage == 3 and held.keys() - {SAMPLER}:
        found.floor = max(found.floor, whole := work.weight_bytes * size)
        split = sorted(amount for role, amount in held.items() if role != SAMPLER)
        found.phases["load"] = whole + sum(split[1:]) + CONTEXT * len(held)
    if POLICY in held and SAMPLER in held:
        found.phases["sync"] = beside(POLICY, held | {SAMPLER: 0}) + floor[SAMPLER] + CONTEXT * len(held)
    return found
