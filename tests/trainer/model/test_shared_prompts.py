"""A pack that holds a group's prompt once, against one that holds it for each sample."""

import random

import pytest
import torch
from torch.testing import assert_close

from clusterctl.common.config.training import Train
from clusterctl.trainer.model import activations, attention, logprobs, networks
from clusterctl.trainer.model.packing import Pack, Prefix
from tests.trainer import families, tiny

CPU = torch.device("cpu")
PACKED = [name for name, family in families.ALL.items() if family[3] == "packed"]


def groups(seed):
    """Sequences and their prefixes, with groups interleaved, several turns, and responses of one token."""
    rng = random.Random(seed)

    def tokens(most):
        return rng.choices(range(len(tiny.WORDS)), k=rng.randint(1, most))

    prompts, firsts = [tokens(9) for _ in range(3)], {}
    sequences, prefixes = [], []
    for index, group in enumerate(rng.choices(range(3), k=9)):
        prompt, rest = prompts[group], tokens(rng.choice([1, 7]))
        places = rng.sample(range(len(prompt), len(prompt + rest)), rng.randint(1, len(rest)))
        sequences.append((prompt + rest, sorted(places)))
        first = firsts.setdefault(group, index)
        prefixes.append(Prefix() if first == index else Prefix(first, len(prompt)))
    return sequences, prefixes


def network(folder, critic=False, **train):
    model = networks.make_trainable(networks.load(f"node:{folder}", torch.float32, CPU), Train(**train))
    module = networks.Critic(model) if critic else networks.Policy(model)
    torch.manual_seed(0)
    for parameter in module.parameters():
        if not parameter.any():  # LoRA's second matrices and the value head would hide the gradients below
            torch.nn.init.normal_(parameter, std=0.1)
    return module


def results(module, pack):
    output = module(pack) if isinstance(module, networks.Critic) else module(pack, 0.7, True)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return output, torch.autograd.grad(output, trained, weights, materialize_grads=True)


def check_sharing(module, seeds):
    for seed in seeds:
        sequences, prefixes = groups(seed)
        shared, whole = Pack.from_sequences(sequences, prefixes), Pack.from_sequences(sequences)
        assert len(shared.tokens) == len(whole.tokens) - sum(prefix.length for prefix in prefixes)
        assert_close(results(module, shared), results(module, whole), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.long
def test_sharing_changes_no_output_and_no_gradient(tmp_path, family):
    tiny.save_model(tmp_path, family)
    for seed in range(8):
        critic, recompute, lora = (bool(seed & bit) for bit in (1, 2, 4))
        check_sharing(network(tmp_path, critic, gradient_checkpointing=recompute, lora_rank=2 * lora), [seed])


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKED)
def test_every_architecture_that_packs_also_shares(tmp_path, name):
    check_sharing(network(families.save(tmp_path, name), gradient_checkpointing=True), range(5))


def varlen(q, k, v, q_bounds, k_bounds, most_q, most_k, *, scale, window_size, enable_gqa):
    """What FlashAttention computes from these arguments: its masks are aligned at the bottom right."""
    assert q_bounds.dtype == k_bounds.dtype == torch.int32 and window_size[1] == 0
    assert (q_bounds[-1], k_bounds[-1]) == (len(q), len(k)) and enable_gqa
    assert 0 < q_bounds.diff().min() <= q_bounds.diff().max() <= most_q and k_bounds.diff().max() <= most_k
    of_q, of_k = (torch.repeat_interleave(bounds.diff()) for bounds in (q_bounds, k_bounds))
    ages = (torch.arange(len(q)) - q_bounds[of_q + 1])[:, None] - (torch.arange(len(k)) - k_bounds[of_k + 1])
    sees = (of_q[:, None] == of_k) & (ages >= 0) & ((ages <= window_size[0]) | (window_size[0] < 0))
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~sees, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_gpu_kernel_is_given_each_sequence_with_the_keys_of_its_prefix(tmp_path, monkeypatch, family):
    module, cases = network(tiny.save_model(tmp_path, family)), [groups(seed) for seed in range(5)]
    expected = [results(module, Pack.from_sequences(sequences)) for sequences, _ in cases]
    monkeypatch.setattr(attention, "_suits_flash", lambda *_: True)
    monkeypatch.setattr(attention, "_flash_kernel", lambda: varlen)
    monkeypatch.setattr(attention.PackedAttention, "kernels", set())
    assert_close(
        [results(module, Pack.from_sequences(*case)) for case in cases], expected, rtol=1e-3, atol=1e-4
    )
    assert attention.PackedAttention.kernels == {"FlashAttention"}


def test_a_pass_reads_no_number_from_the_device(tmp_path, monkeypatch):
    """Tensors on the meta device have none, so `item` and shapes that depend on the data fail there."""
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "meta", 100)
    policy = network(tiny.save_model(tmp_path, "mistral")).to("meta")
    pack = Pack.from_sequences(*groups(0)).to(torch.device("meta"))
    output = policy(pack, 0.7, True)
    output.sum().backward()
    assert output.shape == (2, len(pack.targets))


def test_recomputation_is_switched_after_loading(tmp_path):
    critic, pack, calls = network(tiny.save_model(tmp_path), critic=True), Pack.from_sequences(*groups(0)), []
    critic.backbone.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(None))
    expected = results(critic, pack)
    for on in (True, False, True):
        calls.clear()
        activations.set_recomputation(critic, on)
        assert_close(results(critic, pack), expected)
        assert len(calls) == 1 + on
