"""`[rollout.vllm]`: further arguments of vLLM's engine.

vLLM has hundreds of arguments, and many silently change the tokens' distribution or the weights. So only
those are allowed that are known to change neither.
"""

import difflib
from typing import Annotated, Any

from pydantic import AfterValidator

# The type of each allowed option. An int must be positive.
ALLOWED: dict[str, type] = {
    **dict.fromkeys(("max_num_seqs", "max_num_batched_tokens", "block_size"), int),
    **dict.fromkeys(("long_prefill_token_threshold", "prefill_schedule_interval"), int),
    **dict.fromkeys(("async_scheduling", "enable_prefix_caching", "disable_custom_all_reduce"), bool),
    **dict.fromkeys(("disable_hybrid_kv_cache_manager", "enable_extensible_kv_cache"), bool),
    **dict.fromkeys(("enable_flashinfer_autotune", "fully_sharded_loras", "use_fp64_gumbel"), bool),
    **dict.fromkeys(("attention_backend", "gdn_prefill_backend", "prefix_caching_hash_algo"), str),
    **dict.fromkeys(("performance_mode", "safetensors_load_strategy"), str),
    "compilation_config": dict,
}
KINDS = {int: "a whole number above 0", bool: "true or false", str: "text", dict: "a table"}
# The job's key for each option that follows from one.
OUR_KEYS = {
    **dict.fromkeys(("model", "tokenizer"), "model.path"),
    **dict.fromkeys(("gpu_memory_utilization", "kv_cache_memory_bytes"), "rollout.gpu_memory_utilization"),
    **dict.fromkeys(("enable_lora", "max_lora_rank", "max_loras"), "train.lora_rank"),
    "revision": "model.revision",
    "quantization": "model.quantization",
    "dtype": "train.precision",
    "seed": "train.seed",
    "max_model_len": "data.max_prompt_tokens and rollout.max_new_tokens",
    "enforce_eager": "rollout.enforce_eager",
    "weight_transfer_config": "rollout.weight_transfer",
    "enable_sleep_mode": "placement.mode",
    "tensor_parallel_size": "placement.tensor_parallel",
    "data_parallel_size": "placement.engines",
}
_DISTRIBUTION = "the tokens or their log-probs would not be those of the policy"
_MODEL = "the engine would compute another model than the learners"
# The reason for each option that is known to be harmful.
REFUSED = {
    **dict.fromkeys(("generation_config", "override_generation_config", "logprobs_mode"), _DISTRIBUTION),
    **dict.fromkeys(("logits_processors", "masked_token_ids", "watermark_config"), _DISTRIBUTION),
    **dict.fromkeys(("kv_cache_dtype", "hf_overrides", "disable_sliding_window", "load_format"), _MODEL),
    **dict.fromkeys(("speculative_config", "spec_method"), "a draft model would not get the new weights"),
    **dict.fromkeys(("kv_transfer_config", "kv_offloading_size"), "a cache would outlive its weights"),
    **dict.fromkeys(
        ("distributed_executor_backend", "worker_cls", "worker_extension_cls", "pipeline_parallel_size"),
        "the trainer starts the workers and sends them the weights",
    ),
}


def _problem(name: str, value: Any) -> str | None:
    """Returns why an option is refused and what to do, or None if it is allowed."""
    if name in OUR_KEYS:
        return f"follows from the job; set {OUR_KEYS[name]} instead"
    if name in REFUSED:
        return f"is refused, since {REFUSED[name]}; remove it"
    if name not in ALLOWED:
        similar = difflib.get_close_matches(name, ALLOWED, 1, cutoff=0.8)
        advice = f"did you mean {similar[0]}?" if similar else f"those are {', '.join(sorted(ALLOWED))}"
        return f"is not among the options that are known to keep sampling right; {advice}"
    if type(value) is not ALLOWED[name] or (type(value) is int and value < 1):
        return f"must be {KINDS[ALLOWED[name]]}, not {value!r:.60}"
    return None


def _check(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        problem = _problem(name, value)
        if problem:
            raise ValueError(f"{name} {problem}")

    sequences = options.get("max_num_seqs")
    tokens = options.get("max_num_batched_tokens")
    if sequences and tokens and tokens < sequences:
        raise ValueError(
            f"max_num_batched_tokens is {tokens}, below max_num_seqs = {sequences}, but each sequence "
            "takes a token of every pass; raise it"
        )
    return options


VllmOptions = Annotated[dict[str, Any], AfterValidator(_check)]
