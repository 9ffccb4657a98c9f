"""Tiles of the MLP and activations in host memory change no gradient, and hold less."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from clusterctl.common.config.memory_choices import Savings
from clusterctl.common.config.training import Train
from clusterctl.trainer.model import activations, gpu_memory, networks
from tests.trainer import families, tiny
from tests.trainer.inprocess import resolve, train
from tests.trainer.workers import memory_rank
from tests.trainer.workers.memory_rank import pack, peak_of

CPU, ALL = torch.device("cpu"), Savings(True, True, True)


def policy_of(folder, lora_rank=0):
    model = networks.make_trainable(
        networks.load(f"node:{folder}", torch.float32, CPU), Train(lora_rank=lora_rank)
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return networks.Policy(model)


def gradients(policy, savings, length):
    activations.apply(policy, savings)
    output = policy(pack(length), 1.0)
    return output, *torch.autograd.grad(
        output.sum(), [one for one in policy.parameters() if one.requires_grad]
    )


@pytest.mark.parametrize(("family", "lora_rank"), [("llama", 0), ("llama", 2), ("gpt2", 0), ("phi", 2)])
@pytest.mark.long
def test_savings_change_no_gradient(tmp_path, family, lora_rank):
    policy = policy_of(tiny.save_model(tmp_path, family), lora_rank)
    assert len(activations.dense_mlps(policy)) == 2
    assert activations.verified(ALL, f"node:{tmp_path}", torch.float32, CPU) == ALL
    for length in (1, 5, 43):
        expected = gradients(policy, Savings(), length)
        for savings in (Savings(tile_mlp=True), Savings(True, tile_mlp=True), Savings(True, True), ALL):
            assert_close(gradients(policy, savings, length), expected, rtol=1e-4, atol=1e-4)


def test_tiles_take_a_quarter_of_the_memory_where_the_mlp_is_wide(tmp_path):
    policy = policy_of(tiny.save_model(tmp_path, intermediate_size=1024, max_position_embeddings=512), 2)
    whole, tiled = (
        peak_of(lambda tiles=tiles: gradients(policy, Savings(True, tile_mlp=tiles), 500))
        for tiles in (False, True)
    )
    assert tiled < whole / 4


@pytest.mark.parametrize("offload", [False, True])
def test_offloading_lets_go_of_each_layers_input(tmp_path, offload):
    policy, inputs = policy_of(tiny.save_model(tmp_path, num_hidden_layers=4), 2), []
    for layer in policy.model.model.layers[1:]:
        layer.register_forward_pre_hook(
            lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage()))
        )
    activations.apply(policy, Savings(True, offload))
    output = policy(pack(9), 1.0)
    assert output.requires_grad and [storage.expired() for storage in inputs] == [offload] * 3


def test_experts_are_not_tiled(tmp_path, capsys):
    folder = families.save(tmp_path, "mixtral")
    assert not activations.verified(ALL, f"node:{folder}", torch.float32, CPU).tile_mlp
    assert "fast path off: tiled MLP, since the model has no dense MLP" in "".join(capsys.readouterr())


def test_tiles_that_change_a_result_are_not_taken(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(activations, "_tiled", lambda forward, hidden: forward(hidden).flip(1))
    monkeypatch.setattr(gpu_memory, "free_bytes", lambda _: 1000)
    train(resolve(settings, train={"steps": 1}), tmp_path)
    printed = "".join(capsys.readouterr())
    assert "fast path off: tiled MLP" in printed and "train.offload_activations = true, for" in printed


STAGES = {f"stage {stage}": {"zero_stage": stage} for stage in (2, 3)}
STAGES |= {"stage 1, bf16": {"zero_stage": 1, "precision": "bf16"}}
STAGES |= {"stage 3, LoRA": {"zero_stage": 3, "lora_rank": 2}}
STAGES |= {"stage 3, LoRA, bf16": {"zero_stage": 3, "lora_rank": 2, "precision": "bf16"}}
KEYS = {"plain": {}, "parked": {"park_frozen": True}, "tiled": {"tile_mlp": True}, "all": ALL._asdict()}


@pytest.fixture(scope="module")
def two_ranks(settings, tmp_path_factory):
    cases = {
        f"{name}, {way}": (memory_rank.steps, resolve(settings, train=stage | keys))
        for name, stage in STAGES.items()
        for way, keys in KEYS.items()
    }
    return memory_rank.on_ranks(tmp_path_factory.mktemp("ranks"), 2, cases)


@pytest.mark.slow
@pytest.mark.parametrize("name", STAGES)
def test_two_ranks_with_unlike_passes_take_the_same_steps(two_ranks, name):
    error = 3e-2 if "bf16" in name else 1e-4
    for rank in two_ranks:
        expected = rank[f"{name}, plain"]
        assert_close(rank[f"{name}, parked"], expected, rtol=0, atol=0)
        for way in ("tiled", "all"):
            assert_close(rank[f"{name}, {way}"], expected, rtol=error, atol=error)
