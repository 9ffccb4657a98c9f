"""A tiny Qwen2 model, and real vLLM engines of it in this process."""

import os
from unittest import mock

import pytest

from clusterctl.common.config.ppo import PpoJob
from clusterctl.trainer.sampling import EngineSpec, Request
from tests.trainer.sampling.polling import generate

WORDS, STOP, NEW_TOKENS = 64, 1, 12
PROMPT = [2 + index % 50 for index in range(300)]  # long enough for the prefix cache


class Policy:
    """The trainer's copy of the model. It is a `SendableWeights`."""

    def __init__(self, folder):
        import tokenizers
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.Qwen2Config(
            vocab_size=WORDS,
            hidden_size=128,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=True,
            initializer_range=0.1,
        )
        self.folder, self.model = folder, transformers.Qwen2ForCausalLM(config).requires_grad_(False)
        self.model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=2.0)  # to be ignored
        self.model.save_pretrained(folder)
        words = tokenizers.Tokenizer(tokenizers.models.BPE({chr(48 + n): n for n in range(WORDS)}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(folder)

    def metadata(self):
        return [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self]

    def __iter__(self):
        return self.model.named_parameters()

    def job(self, **placement):
        return PpoJob.model_validate(
            {
                "model": {"path": f"node:{self.folder}"},
                "data": {"train": "unused"},
                "reward": {"rule": "math"},
                "rollout": {"max_new_tokens": NEW_TOKENS, "gpu_memory_utilization": 0.4},
                "placement": {"device": "cpu", "learners": 1, "engines": 1, "cpus": 1, **placement},
            }
        )

    def spec(self, index=0, sleeps=False, **placement):
        return EngineSpec(self.job(**placement), index, "float32", [STOP], sleeps)

    def change(self):
        for _, tensor in self:
            tensor += tensor.clone().normal_(std=0.05)

    def logprobs(self, tokens, temperature):
        """Of every word at each position after the prompt."""
        import torch

        logits = self.model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 :]
        return (logits / temperature).log_softmax(-1)

    def gap(self, engine, temperature=0.7):
        """The largest difference between the engine's log-probs and ours."""
        return max(
            abs(ours[token].item() - theirs)
            for response in generate(engine, [Request(PROMPT, seed) for seed in range(4)], temperature)
            for ours, token, theirs in zip(
                self.logprobs(response.tokens, temperature)[:-1],
                response.tokens,
                response.logprobs,
                strict=True,
            )
        )


@pytest.fixture
def policy(tmp_path):
    return Policy(tmp_path)


@pytest.fixture
def make_engine():
    from clusterctl.trainer.sampling import vllm

    made = []

    def make(spec):
        assert vllm.why_unusable(spec.job) is None, "run `make test-vllm`"
        made.append(vllm.VllmEngine(spec))
        return made[-1]

    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with mock.patch.dict(os.environ, local), mock.patch.object(vllm, "CPU_CACHE_BYTES", 64 << 20):
        yield make
        for engine in made:
            engine.llm.llm_engine.engine_core.shutdown()
