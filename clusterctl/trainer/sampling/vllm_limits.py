"""Chooses how much a vLLM engine does at once, from the job and from the memory beside its weights.

vLLM's own limits go by the card's name. They hold a small model back, and beside a large one its profile run
and its sampler take the memory of the KV cache.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from clusterctl.config.ppo import PpoJob
from clusterctl.trainer.model import loading

MOST_SEQUENCES = 1024  # beyond it, the host's time for a token bounds the speed
EVALUATION_SEQUENCES = 256  # held-out sets may be larger than a step
HEADROOM = 2  # over an even share, since a fast engine gets more
LEAST_TOKENS, MOST_TOKENS = 1024, 8192  # of one pass
USUAL_TOKENS = 256  # of a request's own in the cache. It is low, since vLLM itself admits no more than fit
BYTES_PER_LOGIT = 12  # in the model's precision and in fp32, a penalty count, and the warm-up's top-k
STATE_COPIES = 1.5  # of a recurrent state: vLLM pads cache blocks to its size, and copies it at their ends
GRAPH_BYTES = 512 << 20  # CUDA graphs and the kernels' workspaces
NF4_BYTES = 0.5 + 4 / 64  # for a weight, with its share of a block's scale
DECODE_GRAPHS = "max_decode_cudagraph_capture_requests"


@dataclass(frozen=True)
class ModelBytes:
    """What a model takes on one GPU of an engine."""

    weights: float
    activations: float  # for each token of a pass
    cache: float  # for each token
    state: float  # of linear attention or Mamba, for each sequence
    logits: float  # for each sequence

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, gpus: int, is_nf4: bool) -> Self:
        """The model needs shapes, and no weights."""
        config = model.config.get_text_config()
        size = dtype.itemsize
        hidden = config.hidden_size
        heads = config.num_attention_heads
        kv_heads = _size(config, "num_key_value_heads") or heads
        head_size = _size(config, "head_dim") or hidden // heads
        inner = _size(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
        routed = _size(config, "num_experts_per_tok") * (
            (_size(config, "moe_intermediate_size") or inner) + hidden
        )
        kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
        attending = sum(kind not in ("linear_attention", "mamba", "conv") for kind in kinds)
        recurrent = len(kinds) - attending or len(
            kinds
        )  # where no type says so, a state lies beside attention
        return cls(
            weights=_weight_bytes(model, size, is_nf4) / gpus,
            activations=size * (3 * max(inner, routed) / gpus + 4 * hidden),
            cache=size * 2 * attending * head_size * math.ceil(kv_heads / gpus),
            state=4 * recurrent * _state_size(config) / gpus,
            logits=BYTES_PER_LOGIT * config.vocab_size,
        )


def _size(config: Any, *names: str) -> int:
    """Returns the first of these that the config has, or 0. Of a size for each layer, the largest."""
    found = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return max(found) if isinstance(found, list) else found


def _weight_bytes(model: Any, size: int, is_nf4: bool) -> float:
    linear = [part for part in loading.backbone(model).modules() if isinstance(part, nn.Linear)]
    rounded = sum(part.weight.numel() for part in linear) if is_nf4 else 0
    model.tie_weights()
    return size * (sum(weight.numel() for weight in model.parameters()) - rounded) + NF4_BYTES * rounded


def _state_size(config: Any) -> int:
    """Returns the numbers in one layer's recurrent state, or 0 if there is none."""
    heads = _size(config, "linear_num_value_heads")
    if heads:
        return heads * config.linear_key_head_dim * config.linear_value_head_dim
    width = (
        _size(config, "mamba_d_ssm") or (_size(config, "mamba_expand", "expand") or 2) * config.hidden_size
    )
    return width * _size(config, "mamba_d_state", "ssm_state_size", "state_size")


def wanted_sequences(job: PpoJob) -> int:
    """Returns how many requests one engine may be given at a time."""
    if job.task == "eval" and not job.agent:
        return MOST_SEQUENCES
    in_flight = (job.rollout.lag + 1) * job.rollout.sequences
    share = min(in_flight, math.ceil(HEADROOM * in_flight / (job.placement.engines or 1)))
    return min(MOST_SEQUENCES, max(share, EVALUATION_SEQUENCES if job.data.eval else 1))


def limits(job: PpoJob, model: ModelBytes, budget: float, length: int) -> dict[str, Any]:
    """Returns vLLM's arguments, for an engine that has `budget` bytes of each GPU. What the job sets stays.

    Activations and logits each get at most a quarter of what one sequence of `length` tokens leaves.
    """
    given = job.rollout.vllm
    state = STATE_COPIES * model.state
    room = budget - model.weights - GRAPH_BYTES
    spare = room - model.cache * length - state
    fitting = min(room / 8, spare / 4) / model.activations
    tokens = max(LEAST_TOKENS, min(int(fitting // LEAST_TOKENS) * LEAST_TOKENS, MOST_TOKENS))
    tokens = given.get("max_num_batched_tokens", tokens)

    each = model.logits + state + model.cache * min(USUAL_TOKENS, length)
    fitting = min((room - tokens * model.activations) / each, spare / 4 / model.logits)
    sequences: int = given.get("max_num_seqs") or max(1, min(int(fitting), wanted_sequences(job), tokens))
    tokens = given.get("max_num_batched_tokens") or max(sequences, min(tokens, sequences * length))
    graphs = _graphs(sequences, given.get("compilation_config", {}))
    return {"max_num_seqs": sequences, "max_num_batched_tokens": tokens, "compilation_config": graphs}


def _graphs(sequences: int, given: dict[str, Any]) -> dict[str, Any]:
    """Every batch that only decodes gets a CUDA graph, unless the job sizes the graphs itself."""
    return given if any("cudagraph_capture" in key for key in given) else given | {DECODE_GRAPHS: sequences}


def with_limits(job: PpoJob, arguments: dict[str, Any], is_nf4: bool) -> dict[str, Any]:
    """Adds the job's `rollout.vllm`, and on GPUs the limits that it leaves out."""
    arguments = arguments | job.rollout.vllm
    if job.placement.device == "cpu":
        return arguments
    dtype = getattr(torch, arguments["dtype"])
    model = ModelBytes.of(
        loading.skeleton(job.model.path, dtype), dtype, job.placement.tensor_parallel, is_nf4
    )
    budget = arguments["gpu_memory_utilization"] * torch.cuda.mem_get_info()[1]
    return arguments | limits(job, model, budget, arguments["max_model_len"])


def describe(config: Any) -> str:
    """Says what the engine has settled on. `config` is its `VllmConfig`."""
    scheduler = config.scheduler_config
    graphs = getattr(config.compilation_config, DECODE_GRAPHS)
    return (
        f"max_num_seqs = {scheduler.max_num_seqs}, "
        f"max_num_batched_tokens = {scheduler.max_num_batched_tokens}, "
        + (f"CUDA graphs for up to {graphs} sequences" if graphs else "no CUDA graphs")
    )
