"""Packed passes, chunked logits and the sampler, against the plain forward pass of transformers."""

import inspect
from collections import Counter

import pytest
import torch
import transformers
from torch.testing import assert_close

from clusterctl.common.config.training import Rollout, Train
from clusterctl.errors import BadInput
from clusterctl.trainer.model import attention, logprobs, lora, networks
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.weights import PolicyWeights
from clusterctl.trainer.sampling import Request
from tests.trainer import tiny
from tests.trainer.sampling.polling import generate_with_model

CPU = torch.device("cpu")


def load(folder):
    return networks.load(f"node:{folder}", torch.float32, CPU)


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def folder(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_training_has_the_plain_logprobs_and_gradients_and_no_dropout(folder, plain, checkpointing):
    model = networks.make_trainable(load(folder), Train(gradient_checkpointing=checkpointing))
    pairs = tiny.pairs(5)
    found = networks.Policy(model)(Pack.of(pairs), 0.7)[0]
    expected = torch.cat([tiny.plain_logprobs(plain, *pair, 0.7) for pair in pairs])
    assert_close(found, expected)
    found.mean().backward()
    expected.mean().backward()
    assert_close(*([p.grad for p in one.parameters()] for one in (model, plain)))


def test_a_value_depends_only_on_the_tokens_before_its_own(folder):
    critic = networks.Critic(load(folder))
    torch.nn.init.normal_(critic.value.weight)
    one, other = (critic(Pack.of([([3, 4], [5, token, 7])])) for token in (6, 9))
    assert_close(one[:2], other[:2])
    assert abs(one[2] - other[2]) > 1e-3


@pytest.mark.parametrize("rows_per_chunk", [1, 4, 100])
@pytest.mark.parametrize("entropy", [False, True])
def test_chunked_logits_have_the_gradients_of_whole_ones(monkeypatch, rows_per_chunk, entropy):
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 11 * rows_per_chunk)
    torch.manual_seed(0)
    output, hidden = torch.nn.Linear(5, 11), torch.randn(10, 5, requires_grad=True)
    targets, weights = torch.randint(11, (10,)), torch.randn(1 + entropy, 10)
    whole = torch.distributions.Categorical(logits=output(hidden) / 0.6)
    expected = torch.stack([whole.log_prob(targets), whole.entropy()][: 1 + entropy])
    found = logprobs.LogprobHead(output)(hidden, targets, 0.6, entropy)
    assert_close(found, expected)
    inputs = [hidden, *output.parameters()]
    assert_close(*(torch.autograd.grad(one, inputs, weights) for one in (found, expected)))


def test_the_sampler_reports_the_plain_logprobs_whatever_else_is_in_the_batch(folder, plain):
    model, stop = load(folder), [tiny.END, 5, 6]
    prompts = [prompt for prompt, _ in tiny.pairs(6) for _ in range(2)]
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    responses = generate_with_model(model, requests, 0.8, Rollout(max_new_tokens=8), stop)
    alone = generate_with_model(model, requests, 0.8, Rollout(max_new_tokens=8, max_sequences=1), stop)
    assert [response.tokens for response in responses] == [response.tokens for response in alone]
    assert {response.finished for response in responses} == {True, False}
    for prompt, response in zip(prompts, responses, strict=True):
        assert response.finished == (response.tokens[-1] in stop)
        assert not set(response.tokens[:-1]) & set(stop)
        assert response.finished or len(response.tokens) == 8
        assert_close(
            torch.tensor(response.logprobs), tiny.plain_logprobs(plain, prompt, response.tokens, 0.8)
        )


def test_tokens_are_drawn_as_often_as_the_model_says_and_greedily_at_zero(folder, plain):
    model, rollout = load(folder), Rollout(max_new_tokens=1, max_sequences=1000)
    chances = (plain(torch.tensor([[3, 4]])).logits[0, -1] / 0.5).softmax(-1)
    responses = generate_with_model(model, [Request([3, 4], seed) for seed in range(2000)], 0.5, rollout, [])
    counts = Counter(response.tokens[0] for response in responses)
    assert [counts[token] / 2000 for token in range(len(chances))] == pytest.approx(
        chances.tolist(), abs=0.035
    )
    assert generate_with_model(model, [Request([3, 4], 0)], 0.0, rollout, [])[0].tokens == [chances.argmax()]


def test_merged_lora_is_the_policy_and_the_base_is_the_reference(folder, plain):
    model = networks.make_trainable(load(folder), Train(lora_rank=2))
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name in trainable:
        assert ".lora_" in name
        torch.nn.init.normal_(model.get_parameter(name), std=0.1)
    policy, pair = networks.Policy(model), tiny.pairs(1)[0]
    with lora.disabled(model):
        assert_close(policy(Pack.of([pair]), 1.0)[0], tiny.plain_logprobs(plain, *pair))
    assert trainable == {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    weights = dict(PolicyWeights(model))
    assert list(weights) == [name for name, _ in plain.named_parameters()]
    plain.load_state_dict(weights, strict=False)
    assert_close(policy(Pack.of([pair]), 1.0)[0], tiny.plain_logprobs(plain, *pair))


@pytest.mark.parametrize("targets", [["nothing"], ["lm_head"], ["embed_tokens"]])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_bad_lora_targets_are_refused(tmp_path, targets):
    with pytest.raises(BadInput, match=r"train\.lora_targets is"):
        networks.make_trainable(load(tiny.save_model(tmp_path)), Train(lora_rank=2, lora_targets=targets))


def test_the_gpu_kernel_takes_the_arguments_that_it_is_given(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    names = list(inspect.signature(attention._flash_kernel.__wrapped__()).parameters)
    assert names[:7] == ["query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k"]
