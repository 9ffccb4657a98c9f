"""Patches keep every bit of any tensor, and whatever befalls one, no engine loads a wrong weight."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.trainer.sampling import host_copy, patch_sender, patches, ray_transfer
from clusterctl.trainer.sampling.patch_receiver import PatchReceiver
from clusterctl.trainer.sampling.patch_sender import EngineNode, PatchSender
from tests.trainer.sampling.patching import FAULTS, befall, bits, connect, without_ray

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.uint8]
SHAPES = [(), (0,), (3, 0), (1,), (7,), (9,), (5, 13), (129, 33)]
SPECIAL = [0.0, -0.0, float("nan"), -float("nan"), float("inf"), -float("inf"), 1e-40, 1.0]


class Weights(dict):
    def metadata(self):
        return [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self]

    def __iter__(self):
        return iter(self.items())


class Engine(PatchReceiver):
    def __init__(self, files=()):
        self.files, self.held = [(name, tensor.clone()) for name, tensor in files], {}

    def starting_weights(self):
        return self.files

    def load_host_copy(self):
        self.held = bits(self.host_copy.tensors.items())


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    without_ray(monkeypatch)
    monkeypatch.setattr(host_copy, "PIECE_BYTES", 4096)
    monkeypatch.setattr(patch_sender, "PATCH_BYTES", 300)  # so that a sync has several patches


def noise(rng, dtype, shape):
    """Any bits, and so NaNs of every payload, with special values in a third of the places."""
    count = torch.Size(shape).numel()
    tensor = torch.from_numpy(rng.integers(0, 256, (count + 1) * dtype.itemsize, np.uint8)).view(dtype)[
        :count
    ]
    if dtype.is_floating_point:
        special = torch.tensor(rng.choice(SPECIAL, count)).to(dtype)
        tensor = torch.where(torch.from_numpy(rng.random(count) < 1 / 3), special, tensor)
    return tensor.view(shape)


def trained():
    torch.manual_seed(0)
    return Weights({f"layer{number}": (torch.randn(100, 99) / 50).bfloat16() for number in range(4)})


def step(weights, share=0.02):
    """Moves some numbers to a neighbouring value. Returns how many."""
    moves = [
        (torch.rand(tensor.shape) < share) * (torch.randint(2, tensor.shape) * 2 - 1) for _, tensor in weights
    ]
    for (_, tensor), move in zip(weights, moves, strict=True):
        tensor.view(torch.int16).add_(move)
    return sum(int(move.count_nonzero()) for move in moves)


@settings(max_examples=60)
@given(
    kinds=st.lists(st.tuples(st.sampled_from(DTYPES), st.sampled_from(SHAPES)), min_size=1, max_size=4),
    shares=st.lists(st.sampled_from([0, 0.001, 0.03, 0.5, 1]), min_size=1, max_size=3),
    seed=st.integers(0, 99),
)
def test_patches_keep_every_bit(kinds, shares, seed):
    rng = np.random.default_rng(seed)
    weights = Weights({str(number): noise(rng, *kind) for number, kind in enumerate(kinds)})
    weights["tied"], weights["transposed"] = weights["0"], noise(rng, torch.bfloat16, (6, 35)).T
    engines = [Engine(weights) for _ in range(3)]
    sender = connect(weights, local=engines[:1], n2=engines[1:])
    sender._send_whole = None  # a full sync would hide a fault of the format
    for share in [0, *shares]:
        for _, tensor in weights:
            places = torch.from_numpy(np.asarray(rng.random(tensor.shape) < share))
            tensor.copy_(torch.where(places, noise(rng, tensor.dtype, tensor.shape), tensor))
        sender()
        assert [engine.held for engine in engines] == [bits(weights)] * 3


def test_a_change_is_one_of_bits():
    old = torch.tensor([0.0, float("nan")] * 100).bfloat16()
    new = old.clone()
    assert patches.difference(0, *(one.view(torch.int16).numpy() for one in (old, new))) is None
    new[0] = -0.0
    assert patches.difference(0, *(one.view(torch.int16).numpy() for one in (old, new))).changed == 1


@given(data=st.binary(max_size=40), place=st.integers(0, 10_000), is_cut=st.booleans())
def test_a_flipped_bit_or_a_cut_is_found(data, place, is_cut):
    changes = [patches.Change(3, 1, data)]
    patch = bytearray(patches.pack(7, changes))
    assert patches.unpack(bytes(patch)) == (7, changes)
    if is_cut:
        del patch[place % len(patch) :]
    else:
        patch[place // 8 % len(patch)] ^= 1 << place % 8
    with pytest.raises(patches.DamagedPatch):
        patches.unpack(bytes(patch))


def test_a_node_gets_a_small_patch_once_and_nothing_if_nothing_changed():
    sizes = []
    for count in (1, 3):
        weights = trained()
        sender = connect(weights, n2=[Engine(weights) for _ in range(count)])
        sender()
        assert sender.metrics() == {"sync/bytes": 0}
        changed = step(weights)
        sender()
        assert sender.metrics()["sync/changed"] == changed / 39_600
        sizes.append(sender.metrics()["sync/bytes"])
        sender()
        assert sender.metrics() == {"sync/bytes": 0, "sync/changed": 0}
    assert 0 < sizes[0] == sizes[1] < 2 * 39_600 / 20


def test_the_first_sync_sends_what_the_nodes_files_lack_or_have_otherwise(capsys):
    weights = trained()
    files = weights | {"layer0": weights["layer0"].flip(0), "layer1": torch.zeros(3), "other": torch.zeros(1)}
    engine = Engine((files | {"layer2": weights["layer2"].float()}).items())
    sender = connect(weights, n2=[engine])
    sender()
    assert engine.held == bits(weights) and sender.bytes == pytest.approx(2 * 19_800, rel=0.01)
    assert "from the model's files, and gets the rest whole" in capsys.readouterr().out


@pytest.mark.parametrize("patch_bytes", [300, 1 << 20], ids=["first of several", "last"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_brings_that_node_a_full_sync_and_then_patches_again(fault, patch_bytes, capsys, monkeypatch):
    monkeypatch.setattr(patch_sender, "PATCH_BYTES", patch_bytes)
    weights = trained()
    engines = [Engine(weights) for _ in range(3)]
    sender = connect(weights, n2=engines[:2], n3=engines[2:])
    sender()
    cause = befall(engines[0], fault)
    for full_syncs in (1, 0):
        step(weights)
        sender()
        assert [engine.held for engine in engines] == [bits(weights)] * 3
        assert sender.bytes // (2 * 39_600) == full_syncs
    [warning] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]
    assert f"n2 gets a full weight sync, since {cause}" in warning


def test_no_engine_loads_if_a_full_sync_is_damaged_too():
    weights, engine = trained(), Engine()
    sender, receive = connect(weights, n2=[engine]), engine.receive_whole
    engine.receive_whole = lambda patch: receive(patch[:-1])
    with pytest.raises(
        ray_transfer.EngineFailed, match="n2 has wrong weights even after a full sync: a patch was dam"
    ):
        sender()
    assert not engine.held


def test_where_a_patch_would_be_larger_the_weights_go_whole(capsys):
    weights = trained()
    engine = Engine(weights)
    sender = connect(weights, n2=[engine])
    sender()
    for _, tensor in weights:
        tensor.view(torch.int16).random_(-(2**15), 2**15)
    sender()
    assert engine.held == bits(weights) and sender.bytes == pytest.approx(2 * 39_600, rel=0.01)
    assert "are sent in full, since a patch would be larger" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "cause"),
    [
        (host_copy, "free_memory", lambda: 100_000, "on learner 0's node a copy of the weights takes"),
        (host_copy, "free_memory", iter([1 << 40, 0]).__next__, "on n2 a copy of the weights takes"),
        (host_copy.os, "readlink", lambda _: "/other", "on n2 its processes cannot share memory"),
        (patches, "_unzigzag", lambda codes: codes, "it differs from the plain path"),
    ],
)
def test_patches_that_cannot_serve_are_turned_off(owner, name, stand_in, cause, monkeypatch, capsys):
    engines = [Engine(), Engine()]
    with monkeypatch.context() as changed:
        changed.setattr(owner, name, stand_in)
        assert not PatchSender([EngineNode("n2", engines, False)], trained(), 60).connect(torch.device("cpu"))
    assert f"fast path off: weight patches, since {cause}" in capsys.readouterr().out
    assert not any(hasattr(engine, "host_copy") for engine in engines)
