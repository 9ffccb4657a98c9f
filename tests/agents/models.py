"""Tiny models with a byte for each token, and the control tokens and real chat template of a family."""

from dataclasses import replace

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from clusterctl.agents.chat import Chat
from clusterctl.agents.environments import Description
from clusterctl.agents.schemas import tool_schema
from clusterctl.common.config.limits import with_limits
from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.data.prompts import PromptBuilder
from tests.common.chat.families import trl_template
from tests.common.data.kit import own

QWEN = ["<|im_end|>", "<|im_start|>", "<|endoftext|>"], ["<tool_call>", "</tool_call>", "<think>", "</think>"]
LLAMA = ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], []
GLM = ["<|user|>", "<|observation|>", "<|assistant|>", "<|system|>"], QWEN[1]
TOKENS = {"qwen": QWEN, "llam": LLAMA, "glm4": GLM}


def tokenizer_of(name):
    special, plain = TOKENS[name[:4]]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    vocabulary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary.decoder = decoders.ByteLevel()
    vocabulary.add_special_tokens(special)
    vocabulary.add_tokens([AddedToken(text, normalized=False) for text in plain])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary,
        eos_token=special[0],
        bos_token=special[1],
        chat_template=trl_template(name),
    )


def look_up(key: str, count: int = 1) -> str:
    """Finds a value.

    Args:
        key: Its key.
        count: How many.
    """


def chat_of(name, tools=True, respond=True, stop_tokens=None, **tables):
    tokenizer = tokenizer_of(name)
    agent = {"class": "a.py:A"} | tables.pop("agent", {})
    data = {"train": "a/b"} | tables.pop("data", {})
    job = PpoJob.model_validate({"model": {"path": name}, "data": data, "agent": agent} | tables)
    stop_tokens = stop_tokens or [256, 257][: 1 + name.startswith("glm")]
    builder = PromptBuilder(job.data, replace(own(tokenizer), stop_tokens=stop_tokens), for_agent=True)
    description = Description([tool_schema("look_up", look_up)] * tools, True, respond)
    return Chat(with_limits(job, 4096, builder.thinks), builder, description)


def save_model(folder, name):
    """Its weights are random. Every eighth byte also ends a turn, so that turns are short."""
    tokenizer = tokenizer_of(name)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=[*range(128, 256, 4), 256],
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
