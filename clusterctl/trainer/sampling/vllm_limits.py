"""Chooses a vLLM engine's batch limits from the job and from the GPU memory that the weights leave free.

vLLM's default limits depend only on the GPU's name. They are too low for a small model. With a large model
they are too high: vLLM's profiling run and its sampler then take the memory that the KV cache needs.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.trainer.model import loading

MOST_SEQUENCES = 1024  # with more, the CPU's work for each token limits the speed
EVALUATION_SEQUENCES = 256  # held-out sets may be larger than a step
HEADROOM = 2  # times an even share of the requests, since a fast engine gets more
LEAST_TOKENS = 1024  # the lower bound on the tokens of one forward pass
MOST_TOKENS = 8192  # the upper bound on them
# The tokens that one request is assumed to add to the KV cache. It is low, since vLLM itself admits no more
# requests than fit.
USUAL_TOKENS = 256
BYTES_PER_LOGIT = 12  # in the model's precision and in fp32, a penalty count, and the warm-up's top-k
STATE_COPIES = 1.5  # of a recurrent state: vLLM pads cache blocks to its size, and copies it at their ends
GRAPH_BYTES = 512 << 20  # CUDA graphs and the kernels' workspaces
NF4_BYTES = 0.5 + 4 / 64  # for a weight, with its share of a block's scale
DECODE_GRAPHS = "max_decode_cudagraph_capture_requests"


@dataclass(frozen=True)
class ModelBytes:
    """An estimate of the bytes of memory that a model needs on each GPU of a vLLM engine, by purpose."""

    weights: float
    activations: float  # for each token of a pass
    cache: float  # for each token
    state: float  # of linear attention or Mamba, for each sequence
    logits: float  # for each sequence

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, gpus: int, is_nf4: bool) -> Self:
        """Estimates the memory of a model that is split over `gpus` GPUs. Only its shapes are read."""
        config = model.config.get_text_config()
        size = dtype.itemsize
        hidden = config.hidden_size
        heads = config.num_attention_heads
        kv_heads = _config_size(config, "num_key_value_heads") or heads
        head_size = _config_size(config, "head_dim") or hidden // heads
        inner = _config_size(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
        expert_inner = _config_size(config, "moe_intermediate_size") or inner
        routed = _config_size(config, "num_experts_per_tok") * (expert_inner + hidden)

        kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
        attending = sum(kind not in ("linear_attention", "mamba", "conv") for kind in kinds)
        recurrent = len(kinds) - attending
        if recurrent == 0:
            # No layer is marked as recurrent. If the model has a recurrent state, every layer has one.
            recurrent = len(kinds)

        return cls(
            weights=_weight_bytes(model, size, is_nf4) / gpus,
            activations=size * (3 * max(inner, routed) / gpus + 4 * hidden),
            cache=size * 2 * attending * head_size * math.ceil(kv_heads / gpus),
            state=4 * recurrent * _state_size(config) / gpus,
            logits=BYTES_PER_LOGIT * config.vocab_size,
        )


def _config_size(config: Any, *names: str) -> int:
    """Returns the value of the first of these attributes that is set in a model's config, or 0.

    If the value is a list with one size for each layer, it returns the largest.
    """
    for name in names:
        found = getattr(config, name, None)
        if found:
            return max(found) if isinstance(found, list) else found
    return 0


def _weight_bytes(model: Any, size: int, is_nf4: bool) -> float:
    """Returns the bytes of a model's weights at `size` bytes each, or with its linear layers in NF4."""
    linear = [part for part in loading.backbone(model).modules() if isinstance(part, nn.Linear)]
    quantized = sum(part.weight.numel() for part in linear) if is_nf4 else 0
    model.tie_weights()
    total = sum(weight.numel() for weight in model.parameters())
    return size * (total - quantized) + NF4_BYTES * quantized


def _state_size(config: Any) -> int:
    """Returns the number of elements in one layer's recurrent state (linear attention or Mamba), or 0."""
    heads = _config_size(config, "linear_num_value_heads")
    if heads:
        return heads * config.linear_key_head_dim * config.linear_value_head_dim

    expansion = _config_size(config, "mamba_expand", "expand") or 2
    width = _config_size(config, "mamba_d_ssm") or expansion * config.hidden_size
    return width * _config_size(config, "mamba_d_state", "ssm_state_size", "state_size")


def wanted_sequences(job: SamplingJob) -> int:
    """Returns the most sampling requests that the job may give one engine at a time."""
    if not job.kind.trains and not job.agent:
        return MOST_SEQUENCES
    in_flight = (job.rollout.lag + 1) * job.rollout.sequences
    engines = job.placement.engines or 1
    share = min(in_flight, math.ceil(HEADROOM * in_flight / engines))
    least = EVALUATION_SEQUENCES if job.data.eval else 1
    return min(MOST_SEQUENCES, max(share, least))


def limits(job: SamplingJob, model: ModelBytes, budget: float, length: int) -> dict[str, Any]:
    """Returns vLLM's batch limits and CUDA graph sizes for an engine with `budget` bytes on each GPU.

    Values that the job sets in `rollout.vllm` are kept. Activations and logits each get at most a quarter of
    the memory that is left after the weights and one sequence of `length` tokens.
    """
    given = job.rollout.vllm
    state = STATE_COPIES * model.state
    room = budget - model.weights - GRAPH_BYTES
    spare = room - model.cache * length - state

    fitting_tokens = min(room / 8, spare / 4) / model.activations
    tokens = int(fitting_tokens // LEAST_TOKENS) * LEAST_TOKENS
    tokens = max(LEAST_TOKENS, min(tokens, MOST_TOKENS))
    tokens = given.get("max_num_batched_tokens", tokens)

    sequence_bytes = model.logits + state + model.cache * min(USUAL_TOKENS, length)
    fitting_sequences = min((room - tokens * model.activations) / sequence_bytes, spare / 4 / model.logits)
    sequences = given.get("max_num_seqs")
    if not sequences:
        sequences = max(1, min(int(fitting_sequences), wanted_sequences(job), tokens))

    if not given.get("max_num_batched_tokens"):
        # A pass must hold one token of every sequence, and never needs more than all their tokens.
        tokens = max(sequences, min(tokens, sequences * length))
    graphs = _graphs(sequences, given.get("compilation_config", {}))
    return {"max_num_seqs": sequences, "max_num_batched_tokens": tokens, "compilation_config": graphs}


def _graphs(sequences: int, given: dict[str, Any]) -> dict[str, Any]:
    """Returns vLLM's `compilation_config`, set to capture CUDA graphs for decoding up to `sequences` at once.

    If the job's own config, `given`, already sizes the graphs, it is returned unchanged.
    """
    if any("cudagraph_capture" in key for key in given):
        return given
    return given | {DECODE_GRAPHS: sequences}


def with_limits(job: SamplingJob, arguments: dict[str, Any], is_nf4: bool) -> dict[str, Any]:
    """Returns vLLM's arguments with the job's `rollout.vllm` added, and on GPUs the computed batch limits."""
    arguments = arguments | job.rollout.vllm
    if job.placement.device == "cpu":
        return arguments
    dtype = getattr(torch, arguments["dtype"])
    skeleton = loading.skeleton(job.model.path, dtype)
    model = ModelBytes.of(skeleton, dtype, job.placement.tensor_parallel, is_nf4)
    _, total_memory = torch.cuda.mem_get_info()
    budget = arguments["gpu_memory_utilization"] * total_memory
    return arguments | limits(job, model, budget, arguments["max_model_len"])


def describe(config: Any) -> str:
    """Returns a line for the log with the batch limits and CUDA graphs in an engine's `VllmConfig`."""
    scheduler = config.scheduler_config
    graphs = getattr(config.compilation_config, DECODE_GRAPHS)
    about_graphs = f"CUDA graphs for up to {graphs} sequences" if graphs else "no CUDA graphs"
    return (
        f"max_num_seqs = {scheduler.max_num_seqs}, "
        f"max_num_batched_tokens = {scheduler.max_num_batched_tokens}, "
        f"{about_graphs}"
    )
