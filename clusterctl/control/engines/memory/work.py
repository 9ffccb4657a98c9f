"""Defines the input and the result of the memory estimate, and estimates a sampling engine's memory."""

from dataclasses import dataclass, field

from clusterctl.common.config.memory_choices import ENGINE_WORKING, PassChoice
from clusterctl.common.config.tasks import CRITIC, POLICY, REFERENCE, REWARD, SAMPLER
from clusterctl.common.config.training import Train
from clusterctl.control.engines.memory.shape import Shape

TRAINED = (POLICY, CRITIC)
FROZEN = (REFERENCE, REWARD)

# For each weight: 4 bits, and a scale for every 64. Learners quantize those scales too; vLLM does not.
NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)
VLLM_NF4_BYTES = 1 / 2 + 4 / 64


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
    quantized: bool = False  # the base model's linear layers are in nf4
    train: Train | None = None  # the job's [train], only for the built-in trainer
    vllm: bool = True  # False if transformers samples


@dataclass
class GpuMemory:
    """The bytes that one GPU's roles need, on the GPU and on its host."""

    floor: float = 0  # weights and optimizer state alone
    phases: dict[str, float] = field(default_factory=dict)
    host: float = 0
    choice: PassChoice | None = None  # that the built-in trainer would make on this GPU
    parked: float = 0  # frozen weights that wait on the host while the sampler is awake


def weights_bytes(shape: Shape, work: Workload, parameters: float, nf4_bytes: float = NF4_BYTES) -> float:
    """Returns the bytes of an unsharded model's weights, with its linear layers in nf4 if quantized.

    `parameters` is passed separately, because a model may be loaded without its output layer.
    """
    quantized = shape.linear_parameters if work.quantized else 0
    return work.weight_bytes * (parameters - quantized) + nf4_bytes * quantized


def cache_room(budget: float, weights: float, working: float) -> float:
    """Returns the bytes that remain for the KV cache in vLLM's share of a GPU."""
    return budget - weights - working


def sampler_need(shape: Shape, work: Workload) -> tuple[float, float]:
    """Returns a sampling engine's bytes on one GPU: its weights, and its other needs for one sequence."""
    width = work.ranks[SAMPLER]
    in_16_bits = work.weight_bytes == 2
    if not work.vllm:
        nf4_bytes = NF4_BYTES
    elif in_16_bits:
        nf4_bytes = VLLM_NF4_BYTES
    else:
        nf4_bytes = work.weight_bytes

    cache = shape.kv_bytes(width) * work.length * work.weight_bytes / 2
    return weights_bytes(shape, work, shape.parameters, nf4_bytes) / width, ENGINE_WORKING + cache
