"""Tiny random checkpoints of many architectures, in sizes that vLLM has kernels for."""

import torch
import transformers

from tests.trainer import tiny

WINDOW = 4  # the sequences of the tests are longer
TEXT = tiny.SHAPE | {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1}
HEAD = {"head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
HALF_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
LONG_ROPE = {
    "original_max_position_embeddings": 8,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16},
}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 2, "first_k_dense_replace": 1}
# YaRN, as DeepSeek's checkpoints have it. vLLM's CPU kernel for plain RoPE misreads their queries.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
ROUTED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
ROUTED |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # vLLM reads these
MAMBA = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
PATCHES = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28, "patch_size": 14}

# By name: the model type, its text settings, its tower's if it has one, and words of its forward pass.
NAMED = {
    "qwen2": ("qwen2", {"use_sliding_window": True} | HALF_SLIDING, None, "packed"),
    "qwen3": ("qwen3", HEAD, None, "packed"),
    "qwen3_moe": ("qwen3_moe", HEAD | EXPERTS, None, "packed"),
    "qwen3_5": (
        "qwen3_5",
        HEAD | GATED_DELTA,
        TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "num_position_embeddings": 4},
        "linear_attention",
    ),
    "llama": ("llama", {"tie_word_embeddings": True, "attention_dropout": 0.5}, None, "packed"),
    "mistral": ("mistral", {"sliding_window": WINDOW}, None, "packed"),
    "mixtral": ("mixtral", LOCAL_EXPERTS | {"router_jitter_noise": 0.1}, None, "packed"),
    "gemma2": (
        "gemma2",
        HEAD | HALF_SLIDING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
        None,
        "soft cap",
    ),
    "gemma3": ("gemma3", HEAD | HALF_SLIDING, PATCHES, "packed"),
    "gpt_oss": ("gpt_oss", {"head_dim": 64} | LOCAL_EXPERTS | HALF_SLIDING, None, "sinks"),
    "phi3": ("phi3", LONG_ROPE, None, "one sequence at a time"),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | ROUTED | {"moe_intermediate_size": 32, "rope_parameters": YARN},
        None,
        "packed",
    ),
}
# Each has something that none of the above has.
OTHERS = {
    "scaled logits": ("granite", {"logits_scaling": 4.0}, None, "packed"),
    "capped logits": ("gemma3_text", HEAD | HALF_SLIDING | {"final_logit_softcapping": 1.0}, None, "packed"),
    "scaled states": ("minicpm3", LATENT | {"dim_model_base": 16}, None, "logits"),
    "window in the mask": ("phimoe", LOCAL_EXPERTS | {"sliding_window": WINDOW}, None, "mask"),
    "alibi": ("bloom", {}, None, "interface"),
    "mamba beside attention": ("falcon_h1", HEAD | MAMBA, None, "layers"),
    "renamed output layer": ("gpt_neox", {}, None, "packed"),
    "no causal class": ("mistral3", HEAD, PATCHES | {"head_dim": 32}, "packed"),
    "chunks": (
        "llama4_text",
        HEAD | {"attention_chunk_size": WINDOW, "num_local_experts": 2, "intermediate_size_mlp": 64},
        None,
        "chunked_attention",
    ),
}
ALL = NAMED | OTHERS


def auto_class(name):
    return transformers.AutoModelForImageTextToText if ALL[name][2] else transformers.AutoModelForCausalLM


def save(folder, name, **changes):
    kind, text, tower, _ = ALL[name]
    settings = TEXT | text | changes
    if tower:
        settings = {"text_config": settings, "vision_config": tower}
    torch.manual_seed(0)
    model = auto_class(name).from_config(transformers.AutoConfig.for_model(kind, **settings))
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    for file in folder.iterdir():
        file.chmod(0o644)
    return folder


def plain(folder, name, **options):
    """The model as a user loads it, on its own attention code. Fails if any key is missing or left over."""
    model, found = auto_class(name).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(found.values()), found
    return model
