"""NF4's format, and a model that is loaded in it."""

import subprocess
import sys
import weakref

import peft
import pytest
import torch

from clusterctl.common.data import offline_imports
from clusterctl.trainer.model import frozen_linear, lora, networks, nf4, quantization
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.weights import PolicyWeights
from tests.trainer import families, lora_runs, nf4_kit, tiny
from tests.trainer.nf4_kit import CPU


@pytest.fixture
def unchecked_kernels():
    nf4.has_kernels.cache_clear()
    yield
    nf4.has_kernels.cache_clear()


@pytest.mark.parametrize("shape", [(1, 64), (7, 9), (48, 32), (33, 100), (300, 192)])
def test_a_matrix_is_rounded_as_bitsandbytes_rounds_it(shape):
    functional = offline_imports.bitsandbytes().functional
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    matrix = nf4.Nf4Matrix.of(weight)
    assert torch.equal(matrix.packed, packed.flatten()) and torch.equal(matrix.scale_codes, state.absmax)
    assert [getattr(matrix, part).numel() for part in nf4.PARTS] == nf4.part_sizes(weight.numel())

    scales = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
    flat = torch.ops.bitsandbytes.dequantize_4bit.default
    if shape[1] % nf4.BLOCK == 0:
        torch.testing.assert_close(
            matrix.values(torch.float32), flat(packed, scales, 64, "nf4", shape, torch.float32)
        )
    for dtype in (torch.float32, torch.bfloat16):
        by_torch = nf4.dequantize(matrix.packed, matrix.scales(), shape, dtype, by_kernel=False)
        assert torch.equal(matrix.values(dtype), by_torch)
    assert 0.05 < (matrix.values(torch.float32) - weight).norm() / weight.norm() < 0.12


def test_the_number_of_threads_changes_no_byte():
    weight = torch.randn(2048, 2048, generator=torch.Generator().manual_seed(0))
    alone = nf4.Nf4Matrix.of(weight).checksum()
    torch.set_num_threads(3)
    assert nf4.Nf4Matrix.of(weight).checksum() == alone != nf4.Nf4Matrix.of(weight * 1.01).checksum()


def test_a_wrong_kernel_is_found_and_not_used(unchecked_kernels, monkeypatch, capsys):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    expected = nf4.Nf4Matrix.of(weight).values(torch.float32)
    nf4.has_kernels.cache_clear()
    operator = torch.ops.bitsandbytes.dequantize_4bit
    right = operator.default
    monkeypatch.setattr(operator, "default", lambda *arguments: right(*arguments).roll(1, -1))
    assert torch.equal(nf4.Nf4Matrix.of(weight).values(torch.float32), expected)
    assert "fast path off: NF4 unpacking" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dtype", "targets", "tolerance"),
    [(torch.float32, None, 1e-5), (torch.float32, ["v_proj"], 1e-5), (torch.bfloat16, None, 0.05)],
)
def test_log_probs_and_gradients_are_those_of_the_dequantized_model(tmp_path, dtype, targets, tolerance):
    folder = tiny.save_model(tmp_path, "qwen2", **nf4_kit.WIDE)
    model = nf4_kit.move_adapter(nf4_kit.ours(folder, dtype, lora_targets=targets))
    plain = peft.inject_adapter_in_model(model.peft_config[lora.ADAPTER], nf4_kit.dequantized(folder, dtype))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    plain.load_state_dict(trained, strict=False)

    pairs = tiny.pairs(6)
    found = networks.Policy(model)(Pack.of(pairs), 1.0)[0]
    expected = torch.cat([tiny.plain_logprobs(plain.eval(), *pair) for pair in pairs])
    assert (found - expected).abs().mean() < tolerance
    (found.sum() + expected.sum()).backward()
    for name, parameter in trained.items():
        theirs = plain.get_parameter(name).grad.float()
        assert (parameter.grad - theirs).norm() < 2 * tolerance * theirs.norm(), name


@pytest.mark.parametrize(
    "name", ["gpt2", "qwen3_moe", *(pytest.param(name, marks=pytest.mark.slow) for name in families.ALL)]
)
@torch.no_grad()
def test_the_export_of_each_family_is_the_policy(tmp_path, name):
    (families.save if name in families.ALL else tiny.save_model)(tmp_path / "base", name)
    model = nf4_kit.move_adapter(nf4_kit.ours(tmp_path / "base"))
    saved = lora_runs.export(model, tmp_path / "base", tmp_path / "run")
    assert [(n, t.dtype, t.shape) for n, t in PolicyWeights(model)] == PolicyWeights(model).metadata()
    assert frozen_linear.nf4_layers(model)

    pack = Pack.of(tiny.pairs(3))
    merged = networks.load(f"node:{saved}", torch.float32, CPU)
    found, expected = (networks.Policy(one)(pack, 1.0) for one in (merged, model))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


def test_no_more_than_one_matrix_is_ever_held_unpacked(tmp_path, monkeypatch):
    folder, seen, held = tiny.save_model(tmp_path, **nf4_kit.WIDE), [], []
    of, values = nf4.Nf4Matrix.of, nf4.Nf4Matrix.values

    def watch(tensor):
        seen.append(weakref.ref(tensor.untyped_storage()))
        held.append(sum(storage() is not None for storage in seen))
        return tensor

    monkeypatch.setattr(nf4.Nf4Matrix, "of", lambda weight: of(watch(weight)))
    monkeypatch.setattr(nf4.Nf4Matrix, "values", lambda *arguments: watch(values(*arguments)))
    model = networks.load(f"node:{folder}", torch.bfloat16, CPU, quantized=True)
    assert held == [1] * 14

    networks.make_trainable(model, nf4_kit.Train(lora_rank=4, lora_targets=["q_proj"]))
    held.clear()
    networks.Policy(model)(Pack.of(tiny.pairs(3)), 1.0).sum().backward()
    assert len(held) > 14 and max(held) == 1

    layers = frozen_linear.nf4_layers(model).values()
    numbers = sum(layer.in_features * layer.out_features for layer in layers)
    assert sum(part.nbytes for layer in layers for part in layer.buffers()) / numbers == pytest.approx(
        0.516, abs=1e-3
    )


def test_a_cast_of_the_model_leaves_the_base_as_it_is(tmp_path):
    model = nf4_kit.ours(tiny.save_model(tmp_path), torch.bfloat16)
    before = quantization.checksums(model)
    assert quantization.checksums(model.bfloat16().to("cpu")) == before and len(before) == 14


@pytest.mark.slow
def test_lora_makes_bitsandbytes_fetch_no_kernel():
    """A stand-in records the call that would go to the hub."""
    pytest.importorskip("kernels")
    start = "import kernels\nkernels.get_kernel = lambda *_, **__: print('fetched')\n"

    def output(code):
        return subprocess.run(
            [sys.executable, "-c", start + code], capture_output=True, text=True, check=True
        )

    if "fetched" not in output("import bitsandbytes").stdout:
        pytest.skip("bitsandbytes fetches nothing on this CPU")
    ours = output(
        "from clusterctl.common.data.offline_imports import peft\npeft()\nimport bitsandbytes, kernels"
    )
    assert ours.stdout == "" and "kernels-community" not in ours.stderr
