"""Computes the memory that one model takes in a learner of the built-in trainer.

Tests compare these numbers with real learners.
"""

from dataclasses import dataclass

from clusterctl.common.config.memory_choices import PassMemory
from clusterctl.common.config.tasks import CRITIC, REFERENCE
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import Workload, weights_bytes

BUCKET = 25_000_000  # numbers in one collective of ZeRO
FLATTENED = 500_000_000  # numbers that stage 1 in bf16 copies for one all-reduce
GATHERED = 1_000_000_000  # numbers that stage 3 keeps whole, for their next use
SUBGROUP = 1_000_000_000  # numbers that stage 3 updates at once


@dataclass(frozen=True)
class ModelMemory:
    """The bytes that one model takes on one rank, on the GPU and on the host."""

    frozen: float  # weights on the GPU that never change
    trained: float = 0  # weights and optimizer state on the GPU
    host: float = 0  # optimizer state that is offloaded
    gradients: float = 0  # on the GPU during an update, beyond what it holds at rest

    @property
    def at_rest(self) -> float:
        return self.frozen + self.trained


def trained_parameters(shape: Shape, work: Workload, role: str) -> int:
    """Returns the number of parameters that a role trains: the LoRA adapter or all, plus any value head."""
    assert work.train
    head = shape.hidden + 1 if role == CRITIC else 0
    if work.lora:
        return shape.adapter_parameters(work.train.lora_rank, work.train.lora_targets) + head
    return _pretrained_parameters(shape, role) + head


def _pretrained_parameters(shape: Shape, role: str) -> int:
    """Returns the number of pretrained parameters that a role loads. A critic drops the output layer."""
    drops_output_layer = role == CRITIC and not shape.tied
    if drops_output_layer:
        return shape.parameters - shape.vocabulary * shape.hidden
    return shape.parameters


def model_memory(shape: Shape, work: Workload, role: str) -> ModelMemory:
    """Returns the memory that the model of one role (policy, reference or critic) takes on one rank."""
    ranks = work.ranks[role]
    stage = work.zero_stage
    width = work.weight_bytes
    shards = ranks if stage == 3 else 1
    pretrained = weights_bytes(shape, work, _pretrained_parameters(shape, role)) / shards
    if role == REFERENCE:
        return ModelMemory(pretrained)
    assert work.train

    stage = work.train.stage_at_work(stage, ranks, width == 4)
    size = trained_parameters(shape, work, role)
    largest = min(size, shape.largest_tensor) if not work.lora else 0
    state = _offloaded if work.offload else _on_the_gpu
    trained, host, gradients = state(size, largest, stage, ranks, width)
    if stage == 3:
        trained += 4 * BUCKET
        gradients += width * min(shape.parameters, max(GATHERED, shape.largest_tensor))
    if work.quantized:  # one matrix at a time is unpacked
        gradients += width * shape.hidden * shape.inner
    return ModelMemory(pretrained if work.lora else 0, trained, host, gradients)


def _on_the_gpu(size: int, largest: int, stage: int, ranks: int, width: int) -> tuple[float, float, float]:
    """Returns the bytes of a trained model whose optimizer stays on the GPU, at each ZeRO stage.

    The three results are `ModelMemory.trained`, `host` and `gradients`, for `size` parameters of `width`
    bytes.
    """
    weights = width * size
    shard = size / ranks
    in_bf16 = width == 2
    reducing = (width + 4) * largest  # one tensor's gradient, and its copy in fp32
    if stage == 0:  # Adam's two moments, and in bf16 a master copy
        optimizer = (12 if in_bf16 else 8) * size
        gradients = (6 if in_bf16 else 4) * size
        return weights + optimizer, 0, gradients
    if stage == 1 and in_bf16:  # the whole gradient's sum in fp32 stays
        return weights + 4 * size + 12 * shard, 0, max(reducing, 4 * min(size, FLATTENED))
    if stage == 1:
        return weights + 12 * shard, 0, 4 * size + 4 * shard
    if stage == 2:  # the sum of the shard's gradient, and its flat copy for Adam
        return weights + 12 * shard, 0, 8 * shard + reducing
    # At stage 3 the gradient's sum stays on the GPU, and weights in fp32 are their own master copy.
    return (18 if in_bf16 else 16) * shard, 0, 4 * min(shard, SUBGROUP) + reducing


def _offloaded(size: int, largest: int, stage: int, ranks: int, width: int) -> tuple[float, float, float]:
    """Returns the bytes of a trained model whose optimizer is offloaded, in the form of `_on_the_gpu`.

    The host then holds the master weights, their gradient, Adam's moments and buffers.
    """
    shard = size / ranks
    reducing = (width + 4) * largest
    if stage == 3:
        return width * shard, 20 * shard, reducing
    sums_on_host = stage == 2 and width == 4
    per_parameter = 16 + width + (4 if sums_on_host else 0)
    host = per_parameter * shard + width * largest
    whole_sums = (6 if width == 2 else 4) * size
    sums = 4 * shard if stage == 2 else whole_sums
    return width * (size + largest), host, sums + reducing


def pass_memory(shape: Shape, work: Workload, room: float) -> PassMemory:
    """Predicts the activation memory per token that a real run would measure at its start.

    Attention is assumed to keep no matrix of scores, as with flash attention.
    """
    width = work.weight_bytes
    queries = shape.heads * shape.head_size
    keys = shape.kv_heads * shape.head_size
    normed = 2 * shape.hidden
    if shape.normed_heads:
        normed += queries + keys
    # A norm keeps its input in fp32, and also its output if its weight is trained.
    norms = normed * (4 if work.lora else 4 + width)
    attention = width * (shape.hidden + 2 * queries + 2 * keys)
    mlp = width * (shape.hidden + (4 if shape.gated else 2) * shape.inner)
    activations = shape.layers * (norms + attention + mlp)
    of_mlps = 0 if shape.routed else shape.layers * mlp
    return PassMemory(room, shape.layers, activations, of_mlps, width * shape.hidden, shape.vocabulary)
