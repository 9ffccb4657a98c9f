"""What a CPU computes in its own way, on models that are wide enough for it, against plain transformers."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from clusterctl.common.config.training import Rollout, Train
from clusterctl.trainer.model import cpu, cpu_attention, networks, packing
from clusterctl.trainer.model.kernels import on_cpu
from clusterctl.trainer.model.packing import Pack, Prefix
from clusterctl.trainer.sampling import Request, cpu_weights, decoding
from clusterctl.trainer.sampling.kv_cache import KvCache
from tests.trainer import tiny
from tests.trainer.sampling.polling import generate_with_model

WIDE = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 256}
CHANGES = {"llama": {}, "qwen3": {"num_key_value_heads": 2}, "mistral": {"sliding_window": 50}}
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
CHECKS = cpu_attention._is_sound, cpu_weights._is_sound, on_cpu._norm_agrees, on_cpu._swiglu_agrees


@pytest.fixture(autouse=True)
def tuned(monkeypatch):
    monkeypatch.setattr(cpu, "uses_onednn", lambda: True)
    monkeypatch.setattr(cpu, "FEW_QUERIES", 0)  # so that no setting of this process changes
    for check in CHECKS:
        check.cache_clear()
    yield
    for check in CHECKS:
        check.cache_clear()


@pytest.fixture(scope="module", params=CHANGES)
def folder(request, tmp_path_factory):
    changes = WIDE | CHANGES[request.param] | {"initializer_range": 0.05}
    return tiny.save_model(tmp_path_factory.mktemp(request.param), request.param, **changes)


def models(folder):
    ours = networks.load(f"node:{folder}", torch.float32, torch.device("cpu"))
    return ours, transformers.AutoModelForCausalLM.from_pretrained(folder)


def words(count, seed):
    return np.random.default_rng(seed).integers(1, len(tiny.WORDS), count).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_attention_in_blocks_is_attention(seed):
    rng = np.random.default_rng(seed)
    queries, before = rng.choice([1, 63, 64, 65, 150]), rng.choice([0, 0, 1, 63, 64, 100])
    heads, share = rng.integers(1, 4, 2)
    shapes = (queries, heads * share, 8), (before + queries, heads, 8), (before + queries, heads, 6)
    inputs = [torch.tensor(rng.normal(size=shape), dtype=torch.float32).requires_grad_() for shape in shapes]
    seen = torch.ones(queries, before + queries, dtype=torch.bool).tril(before)
    by_head = [part.transpose(0, 1) for part in inputs]
    expected = scaled_dot_product_attention(*by_head, seen, scale=0.3, enable_gqa=True).transpose(0, 1)
    found = cpu_attention.causal(*inputs, 0.3)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(one.sin().sum(), inputs) for one in (found, expected)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_examples_with_one_system_prompt_have_the_plain_gradient(folder, checkpointing, capsys):
    model, plain = models(folder)
    policy = networks.Policy(networks.make_trainable(model, Train(gradient_checkpointing=checkpointing)))
    pairs = [(words(20, 0) + words(size, size), words(size + 1, 1)) for size in (12, 0, 40, 3)]
    sequences = [(np.array(p + r), np.arange(len(p), len(p + r))) for p, r in pairs]
    pack = Pack.from_sequences(sequences, packing.common_prefixes(sequences))
    assert len(pack.tokens) <= len(Pack.of(pairs).tokens) - 3 * 20
    found = policy(pack, 0.7)[0]
    expected = torch.cat([tiny.plain_logprobs(plain, *pair, 0.7) for pair in pairs])
    assert_close(found, expected, **CLOSE)
    (found.mean() + expected.mean()).backward()
    assert_close(*([p.grad for p in one.parameters()] for one in (model, plain)), **CLOSE)
    log = "".join(capsys.readouterr())
    assert all(f"fast path on: {name}" in log for name in ("attention in blocks", "RMSNorm", "SwiGLU"))


def test_a_common_prefix_ends_before_the_loss_and_within_its_source():
    start = words(30, 0)
    rows = [
        (start, 25),
        ([*start, 1], 20),
        ([*start, 1, 2], 31),
        (start, 10),
        (start[1:], 25),
        (start[:9], 5),
    ]
    found = packing.common_prefixes([(np.array(row), np.arange(first, len(row))) for row, first in rows])
    assert found == [Prefix(), Prefix(0, 20), Prefix(0, 29), Prefix(), Prefix(), Prefix()]


@pytest.mark.parametrize("cache", [decoding.SharedPromptCache, KvCache])
def test_unequal_groups_in_any_order_get_the_plain_logprobs(folder, cache, monkeypatch, capsys):
    """Rows end at many lengths, and two outgrow the cache's first room. `KvCache` is that of GPUs."""
    monkeypatch.setattr(decoding, "SharedPromptCache", cache)
    model, plain = models(folder)
    prompts = [words(size, size) for size in (30, 4, 30, 30, 60, 30, 4, 30, 30)]
    limits = [40, 3, 9, 2, 20, 36, 14, 5, 1]
    requests = [Request(prompt, seed, limit=limits[seed]) for seed, prompt in enumerate(prompts)]
    responses = generate_with_model(model, requests, 0.8, Rollout(max_new_tokens=40), [])
    assert [len(response.tokens) for response in responses] == limits
    for prompt, response in zip(prompts, responses, strict=True):
        expected = tiny.plain_logprobs(plain, prompt, response.tokens, 0.8)
        assert_close(torch.tensor(response.logprobs), expected, **CLOSE)
    assert "fast path on: decoding with weights" in "".join(capsys.readouterr())


def test_the_next_batch_is_decoded_with_the_new_weights(folder):
    model, plain = models(folder)
    for scale in (1.0, 1.5):
        for one in (model, plain):
            one.model.layers[0].mlp.down_proj.weight.data.mul_(scale)
        [response] = generate_with_model(model, [Request([3, 4], 0)], 1.0, Rollout(max_new_tokens=16), [])
        expected = tiny.plain_logprobs(plain, [3, 4], response.tokens)
        assert_close(torch.tensor(response.logprobs), expected, **CLOSE)
