"""Estimates GPU memory for OpenRLHF, verl and jobs that only sample.

The formulas follow the ZeRO paper and DeepSpeed's own estimator.
"""

from collections.abc import Iterable

from clusterctl.common.config.memory_choices import CONTEXT
from clusterctl.common.config.tasks import CRITIC, POLICY, SAMPLER
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import FROZEN, GpuMemory, Workload, sampler_need

LOGIT_COPIES = 2  # in fp32: the logits and their gradient
LAYER_BYTES = 34  # one layer's activations, for each token and hidden unit, with flash attention
_PHASES = {SAMPLER: "generate", POLICY: "train", CRITIC: "train"}  # the other roles work in the phase "score"


def zero_bytes(
    parameters: float, stage: int, ranks: int, offload: bool = False
) -> tuple[float, float, float]:
    """Returns the bytes of weights, gradients and Adam's state on one GPU, by the ZeRO paper's formulas.

    Training is assumed to be in mixed precision.
    """
    weights = 2 * parameters / (ranks if stage >= 3 else 1)
    gradients = 2 * parameters / (ranks if stage >= 2 else 1)
    if offload and stage >= 2:
        gradients = 0
    optimizer = 12 * parameters / (ranks if stage >= 1 else 1)
    if offload:
        optimizer = 0
    return weights, gradients, optimizer


def trained_bytes(
    parameters: float, largest_layer: float, stage: int, ranks: int, offload: bool, weights_too: bool = False
) -> float:
    """Returns the bytes that a trained model takes on one GPU, as DeepSpeed's own estimator counts them.

    Unlike `zero_bytes`, this includes fp32 gradients and gathered weights. `weights_too` means that the
    weights are offloaded as well as the optimizer.
    """
    if stage == 3:
        per_parameter = 2 if offload else 18
        if weights_too:
            per_parameter = 0
        return per_parameter * parameters / ranks + 4 * largest_layer
    if stage == 2:
        return 2 * parameters if offload else 4 * parameters + 16 * parameters / ranks
    return sum(zero_bytes(parameters, stage, ranks, offload))


def host_bytes(parameters: float, ranks: int, offload: bool) -> float:
    """Returns the host memory of one rank, with a margin of 50%.

    That is the larger of an fp32 copy of the model while loading, and the rank's offloaded optimizer shard.
    """
    return 1.5 * parameters * max(4, 16 / ranks if offload else 0)


def usage(shape: Shape, work: Workload, roles: Iterable[str], gpu_memory: int | None) -> GpuMemory:
    """Estimates the memory of one GPU that `roles` share, in each phase of a step."""
    size = shape.parameters
    stage = work.zero_stage
    floor = {}  # for each role: its weights and optimizer state alone
    held = {}  # for each role: all that it holds while it works, except activations
    found = GpuMemory()
    loading = 0.0
    for role in roles:
        if role not in work.ranks:
            continue
        ranks = work.ranks[role]
        weights, _, optimizer = zero_bytes(size, stage, ranks, work.offload)
        weights *= work.weight_bytes / 2
        if work.weight_bytes != 2:  # fp32 weights need no master copy
            optimizer *= 8 / 12

        if role == SAMPLER:
            floor[role], rest = sampler_need(shape, work)
            held[role] = max(floor[role] + rest, work.utilization * (gpu_memory or 0))
        elif role in FROZEN or work.lora:
            floor[role] = weights
            held[role] = weights
        else:
            floor[role] = 0 if work.offload_weights else weights + optimizer
            largest = shape.vocabulary * shape.hidden
            held[role] = trained_bytes(size, largest, stage, ranks, work.offload, work.offload_weights)
            held[role] += (work.weight_bytes - 2) * 2 * weights / work.weight_bytes
            if stage < 3:
                on_host = host_bytes(size, ranks, work.offload)
            else:
                on_host = 1.5 * size * (16 if work.offload else 4) / ranks
            if work.offload:
                found.host += on_host
            loading = max(loading, on_host)  # the models load one after another, and before any sleeps

        if role in work.sleepers and work.parks:
            found.host += floor[role]

    if work.loads_on_host:
        found.host = max(found.host, loading)
    _add_phases(found, shape, work, floor, held)
    return found


def _add_phases(
    found: GpuMemory, shape: Shape, work: Workload, floor: dict[str, float], held: dict[str, float]
) -> None:
    """Adds the peak GPU memory of each phase to `found`, given the bytes that each role holds."""

    def beside(active: str, amounts: dict[str, float]) -> float:
        """Sums the amounts of the active role and of the roles that stay on the GPU meanwhile."""
        return sum(amount for role, amount in amounts.items() if role == active or role not in work.sleepers)

    hidden_states = work.tokens * shape.hidden
    per_state = 2 * shape.layers + LAYER_BYTES if work.recompute else LAYER_BYTES * shape.layers
    activations = hidden_states * per_state
    logit_tokens = work.tokens if work.whole_logits else min(work.tokens, 1024)
    logits = 4 * shape.vocabulary * logit_tokens
    working = {SAMPLER: 0, POLICY: activations + LOGIT_COPIES * logits, CRITIC: activations}
    without_gradients = LAYER_BYTES * hidden_states + logits
    contexts = CONTEXT * len(held)

    for role in held:
        phase = _PHASES.get(role, "score")
        peak = beside(role, held) + working.get(role, without_gradients) + contexts
        found.phases[phase] = max(found.phases.get(phase, 0), peak)
        found.floor = max(found.floor, beside(role, floor))

    if work.loads_whole and work.zero_stage == 3 and held.keys() - {SAMPLER}:
        whole = work.weight_bytes * shape.parameters
        found.floor = max(found.floor, whole)
        split = sorted(amount for role, amount in held.items() if role != SAMPLER)
        found.phases["load"] = whole + sum(split[1:]) + contexts
    if POLICY in held and SAMPLER in held:
        found.phases["sync"] = beside(POLICY, held | {SAMPLER: 0}) + floor[SAMPLER] + contexts
