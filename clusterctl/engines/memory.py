"""An estimate of memory from a model's config. docs/planning.md gives the formulas."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

POLICY, CRITIC, REFERENCE, REWARD, SAMPLER = "policy", "critic", "reference", "reward", "sampler"
TRAINED, FROZEN = (POLICY, CRITIC), (REFERENCE, REWARD)

GIB = 1 << 30
CONTEXT = GIB  # CUDA and NCCL, in each process
LOGIT_COPIES = 2  # in fp32: the logits and their gradient
LAYER_BYTES = 34  # one layer's activations, for each token and hidden unit, with flash attention
CHECKPOINT_BYTES = 14  # for each trained parameter
MANY_CHECKPOINTS = 100  # a limit above this is a way of saying that none is deleted
# The model types whose MLP has two matrices. A gated one has three.
PLAIN_MLP: tuple[str, ...] = ("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode")
PLAIN_MLP += ("opt", "bloom", "falcon", "phi", "starcoder2")


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Reads a decoder's config.json. Raises ValueError if that does not give the sizes."""
        config = config | config.get("text_config", {})

        def size(*names: str, default: int | None = None) -> int:
            found = next((config[name] for name in names if config.get(name)), default)
            if not isinstance(found, int) or found < 0:
                raise ValueError(f"it has no {names[0]}")
            return found

        hidden, layers = size("hidden_size", "n_embd"), size("num_hidden_layers", "n_layer")
        heads, vocabulary = size("num_attention_heads", "n_head"), size("vocab_size")
        kv_heads = size("num_key_value_heads", default=heads)
        head_size = size("head_dim", default=hidden // heads)
        inner = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        if experts := size("num_local_experts", "num_experts", "n_routed_experts", default=0):
            inner = experts * size("moe_intermediate_size", default=inner)
        kind = config.get("model_type")
        qkv = (heads + 2 * kv_heads) * head_size
        attention = hidden * (qkv + heads * head_size) + (qkv if kind == "qwen2" else 0)
        layer = attention + (2 if kind in PLAIN_MLP else 3) * hidden * inner + 2 * hidden
        tied = config.get("tie_word_embeddings", str(kind).startswith(("gpt2", "gemma", "opt", "bloom")))
        embeddings = hidden * (vocabulary * (1 if tied else 2) + size("n_positions", default=0))
        parameters = layers * layer + embeddings + hidden
        return cls(parameters, layers, hidden, vocabulary, heads, kv_heads, head_size)

    def kv_bytes(self, tensor_parallel: int = 1) -> int:
        """The KV cache of one token, on one GPU."""
        return 4 * self.layers * self.kv_heads * self.head_size // min(tensor_parallel, self.kv_heads)


@dataclass(frozen=True)
class Workload:
    """The settings that decide a job's memory. Every role's model is taken to have the policy's shape."""

    model: str
    ranks: dict[str, int]  # over which each role's state is split; for the sampler, its tensor parallelism
    zero_stage: int
    length: int  # of the longest sequence
    tokens: int  # in one backward pass
    offload: bool = False  # the optimizer's state is on the host
    offload_weights: bool = False  # and so are the weights, but for the layer at work
    lora: bool = False
    recompute: bool = True
    whole_logits: bool = True  # False if log-probs are computed in chunks
    utilization: float = 0.0
    sleepers: tuple[str, ...] = ()  # the roles that leave the GPU while another works
    weight_bytes: int = 2
    loads_whole: bool = False  # a model is on the GPU in one piece before ZeRO-3 splits it
    parks: bool = True  # a sleeping sampler keeps its weights on the host
    checkpoints: int = 0  # on disk at once
    models_kept: int = 1  # the final one, and the best that are kept as weights alone
    export_bytes: int = 2  # for each parameter of those
    loads_on_host: bool = True  # False if tensors go from their files straight to the GPUs
    fp32_sums: bool = False  # the gradients of micro-batches are summed in an fp32 buffer of their own


@dataclass
class GpuMemory:
    """The bytes that one GPU's roles need, on the GPU and on its host."""

    floor: float = 0  # weights and optimizer state alone
    phases: dict[str, float] = field(default_factory=dict)
    host: float = 0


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


def fp32_sum_bytes(parameters: float, stage: int, ranks: int, offload: bool) -> float:
    """The fp32 gradient accumulation buffer, where `trained_bytes` does not already count it."""
    if stage == 2:
        return 4 * parameters / ranks if offload else 0
    return 4 * parameters if stage < 2 else 0


def host_bytes(parameters: float, ranks: int, offload: bool) -> float:
    """One rank's host memory: an fp32 copy while loading, or its offloaded optimizer shard, plus 50%."""
    return 1.5 * parameters * max(4, 16 / ranks if offload else 0)


def cache_room(budget: float, weights: float, working: float) -> float:
    """What is left of vLLM's share of a GPU for its KV cache."""
    return budget - weights - working


def sampler_need(shape: Shape, work: Workload) -> tuple[float, float]:
    """The sampler's weights on one GPU, and what else it needs to hold one sequence."""
    width = work.ranks[SAMPLER]
    return work.weight_bytes * shape.parameters / width, CONTEXT + shape.kv_bytes(width) * work.length


def usage(shape: Shape, work: Workload, roles: Iterable[str], gpu_memory: int | None) -> GpuMemory:
    """Estimates the memory of one GPU that `roles` share, in each phase of a step."""
    size, stage = shape.parameters, work.zero_stage
    floor, held, found, loading = {}, {}, GpuMemory(), 0.0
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
            if work.fp32_sums and work.weight_bytes == 2:
                held[role] += fp32_sum_bytes(size, stage, ranks, work.offload)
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


def checkpoint_bytes(shape: Shape, work: Workload) -> float:
    models = sum(role in work.ranks for role in TRAINED)
    return models * shape.parameters * (2 if work.lora else CHECKPOINT_BYTES)


def disk_bytes(shape: Shape, work: Workload) -> float:
    """The peak size of the run folder. If checkpoints are never deleted, it counts only the first."""
    kept = work.checkpoints if work.checkpoints <= MANY_CHECKPOINTS else 1
    return checkpoint_bytes(shape, work) * kept + work.export_bytes * shape.parameters * work.models_kept
