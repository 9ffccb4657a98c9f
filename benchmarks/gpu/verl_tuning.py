"""verl's options, as its own documents advise. The comments name the document and its section.

    guide      docs/perf/perf_tuning.rst
    practices  docs/perf/best_practices.rst
    async      docs/advance/v1_async_trainer.md

Every verl job already packs its sequences, sizes its passes by tokens, recomputes activations, captures CUDA
graphs and gives each GPU an engine of its own, as the guide advises too. Its activation offloading and
sequence parallelism are left out: they spend time to save memory, which these models do not need.
"""

import json
from typing import Any

from benchmarks.gpu.machine import Gpus
from benchmarks.gpu.work import Work, state_bytes
from clusterctl.common.config.memory_choices import GIB
from clusterctl.control.engines.memory.external import LAYER_BYTES
from clusterctl.control.engines.verl.rules import ACTOR, CRITIC_TOKENS, MODEL, REF, ROLLOUT

Options = dict[str, Any]
RESERVE = 4 * GIB  # of a GPU: CUDA's contexts and graphs, and the weights on their way to the engine
MOST_TOKENS = 32768  # in a pass of the policy; twice verl's default


def options(work: Work, lag: int, gpus: Gpus | None, liger: bool) -> Options:
    """`liger` says whether verl's environment has those kernels."""
    job = work.job
    tokens = pass_tokens(work, gpus)
    in_flight = job.rollout.sequences * (1 + lag) // (len(gpus.indices) if gpus else 1)
    chosen: Options = {
        # guide, "Rollout Generation Tuning": room for more requests at once. The default is 256.
        f"{ROLLOUT}.max_num_seqs": min(max(in_flight, 256), 1024),
        # practices, "vLLM inference optimizations"
        f"{ROLLOUT}.max_num_batched_tokens": max(8192, job.length),
        # guide, "Dynamic Batch Size Tuning tips": twice as much with no backward pass, and for the critic
        f"{ACTOR}.ppo_max_token_len_per_gpu": tokens,
        f"{ROLLOUT}.log_prob_max_token_len_per_gpu": 2 * tokens,
        f"{REF}.log_prob_max_token_len_per_gpu": 2 * tokens,
        "critic.ppo_max_token_len_per_gpu": 2 * tokens,
        f"+{CRITIC_TOKENS}": 2 * tokens,
        # guide, "LigerKernel for training performance"; practices, `use_fused_kernels`
        f"{MODEL}.use_fused_kernels": True,
        f"{MODEL}.fused_kernel_options.impl_backend": "liger" if liger else "torch",
        f"{MODEL}.use_liger": liger,
        "critic.model.use_liger": liger,
        # guide, "Migrating to FSDP2"; the reference follows the actor
        f"{ACTOR}.strategy": "fsdp2",
        "critic.strategy": "fsdp2",
    }
    for fsdp in (f"{ACTOR}.fsdp_config", "critic.fsdp"):
        # guide, "Forward prefetch in FSDP training backend" and "Reduce FSDP gradient synchronization"
        chosen |= {f"{fsdp}.forward_prefetch": True, f"{fsdp}.use_no_sync_for_gradient_accumulation": True}
    if job.train.lora_rank:  # as our frozen weights are
        chosen[f"{ACTOR}.fsdp_config.model_dtype"] = "bf16"
    if gpus:
        # guide, "Rollout Generation Tuning": up to 0.7, as far as the states that stay on the GPU allow
        chosen[f"{ROLLOUT}.gpu_memory_utilization"] = round(min(0.7, _free(work, gpus) / gpus.memory), 2)
    if lag:
        # async, "Colocate async" and "Off-policy control": the same bound as ours, and nothing is dropped
        chosen |= {
            "trainer.v1.trainer_mode": "colocate_async",
            "trainer.v1.colocate_async.num_warmup_batches": lag,
            "trainer.v1.sampler.max_off_policy_threshold": lag + 1,
            "trainer.v1.sampler.max_off_policy_strategy": "wait",
        }
    return chosen


def pass_tokens(work: Work, gpus: Gpus | None) -> int:
    """guide, "Dynamic Batch Size Tuning tips": at least two whole sequences, and more as memory allows."""
    each = work.shape.hidden * (2 * work.shape.layers + LAYER_BYTES)
    room = _free(work, gpus) / (4 * each) if gpus else 0  # the critic takes twice as many, with a margin
    return max(2 * work.job.length, min(MOST_TOKENS, int(room) // 1024 * 1024))


def _free(work: Work, gpus: Gpus) -> float:
    return max(gpus.memory - state_bytes(work.job, work.shape, gpus) - RESERVE, gpus.memory / 4)


def settings(chosen: Options) -> list[str]:
    return ["engine=verl", *(f"extra.{name}={json.dumps(value)}" for name, value in chosen.items())]
