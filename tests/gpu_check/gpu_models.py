"""Tiny random models for the demo's task, with heads of sizes that vLLM's CUDA kernels take."""

import json

import tokenizers
import torch
import transformers

from tests.lab import REPO

END = "<end>"
S_WORDS = "sea sun sand salt ship shell silver slow small snow soft song star stone storm summer swan"
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.05,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {},
    # The window is shorter than a response, and the caps are low enough to change the log-probs.
    "gemma2": {
        "sliding_window": 8,
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 3.0,
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}


def save(name, folder):
    """`name` is a family, or "reward" for a Llama that scores."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = _tokenizer()
    sizes = SHAPE | {"vocab_size": len(tokenizer)}
    if name == "reward":
        config = transformers.AutoConfig.for_model("llama", **sizes, num_labels=1)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(name, **sizes | FAMILIES[name])
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _tokenizer():
    """Of bytes, the demo's words, and enough words that earn its reward for a random model to find some."""
    rows = (REPO / "examples/demo/train.jsonl").read_text().splitlines()
    words = tokenizers.ByteLevelBPETokenizer()
    texts = [json.loads(row)["prompt"] for row in rows] + [f" {S_WORDS}"] * len(rows)
    words.train_from_iterator(texts, vocab_size=384, special_tokens=[END], show_progress=False)
    trained = tokenizers.Tokenizer.from_str(words.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained, eos_token=END)
