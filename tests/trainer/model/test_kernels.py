"""The GPU kernels: which layers get them, and that one which is wrong or fails is never used."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_5 import modeling_qwen3_5

from clusterctl.trainer.model import attention, loading
from clusterctl.trainer.model.kernels import flash, functions, liger, linear_attention
from clusterctl.trainer.model.packing import Pack
from tests.lab import REPO
from tests.trainer import families
from tests.trainer.model.test_shared_prompts import CPU, groups, network, results, varlen

KERNELS = REPO / ".build/kernels"
CACHED = (flash._check, liger._norm_agrees, liger._swiglu_agrees, liger._rope_agrees, linear_attention._check)


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(attention.PackedAttention, "may_use_flash", True)
    monkeypatch.setattr(linear_attention, "_on_kernels", set())
    yield
    for function in CACHED:
        function.cache_clear()


def test_a_layer_is_known_by_its_code_and_not_by_its_name():
    class LlamaMLP(nn.Module):
        def forward(self, x):
            down_proj = self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e9)) * self.up_proj(x))
            return down_proj

    assert functions.same_code(modeling_qwen3_5.Qwen3_5MLP.forward, modeling_llama.LlamaMLP.forward)
    assert not functions.same_code(LlamaMLP.forward, modeling_llama.LlamaMLP.forward)
    assert not functions.same_code(None, None)


def wider_window(*args, window_size, **options):
    return varlen(*args, window_size=(window_size[0] + (window_size[0] > 0), 0), **options)


def without_key_gradients(q, k, v, *args, **options):
    return varlen(q, k.detach() + 0 * k, v, *args, **options)


def without_prefixes(q, k, v, q_bounds, k_bounds, *args, **options):
    own = torch.cat(
        [torch.arange(end - size, end) for end, size in zip(k_bounds[1:], q_bounds.diff(), strict=True)]
    )
    return varlen(q, k[own], v[own], q_bounds, q_bounds, *args, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", [varlen, wider_window, without_key_gradients, without_prefixes])
@pytest.mark.long
def test_flash_attention_is_used_only_if_it_equals_plain_attention(monkeypatch, capsys, kernel, dtype):
    def taking_all(*args, enable_gqa, **options):
        return kernel(*args, enable_gqa=enable_gqa, **options)

    monkeypatch.setattr(attention, "_suits_flash", lambda *_: True)
    monkeypatch.setattr(attention, "_flash_kernel", lambda: taking_all)
    flash.check(
        types.SimpleNamespace(num_attention_heads=2, num_key_value_heads=1, hidden_size=32), dtype, CPU
    )
    is_right = kernel is varlen
    assert ("fast path on: FlashAttention" if is_right else "since it differs") in capsys.readouterr().out
    q = torch.zeros(3, 2, 16)
    attention.PackedAttention([3], CPU)(None, q, q[:, :1], q[:, :1], 1.0, None)
    assert ("FlashAttention" in attention.PackedAttention.kernels) == is_right


def test_a_model_whose_fused_kernels_are_wrong_or_fail_computes_as_before(tmp_path, monkeypatch, capsys):
    module, pack = network(families.save(tmp_path, "qwen3")), Pack.from_sequences(*groups(0))
    expected = results(module, pack)
    monkeypatch.setattr(liger, "_is_installed", lambda: True)
    monkeypatch.setattr(liger, "_swiglu", lambda gate, up: nn.functional.gelu(gate) * up)
    monkeypatch.setattr(
        liger, "_rope", lambda q, k, cos, sin: modeling_llama.apply_rotary_pos_emb(q, k, cos, -sin)
    )
    liger.install(module.model, torch.float32, CPU)  # RMSNorm's kernel does not import here
    log = capsys.readouterr().out
    assert log.count("fast path off: Liger's RMSNorm") == 2 and "fast path on" not in log
    assert "SwiGLU of width 64, since it differs" in log and "RoPE, since it differs" in log
    assert_close(results(module, pack), expected, rtol=0, atol=0)


@pytest.mark.parametrize("forgets_the_state", [False, True])
def test_linear_attention_runs_on_its_kernel_only_if_that_is_right(tmp_path, monkeypatch, forgets_the_state):
    name = "torch_chunk_gated_delta_rule"
    reference = functions.unwrapped(getattr(modeling_qwen3_5, name))

    def kernel(*args, initial_state, **options):
        return reference(*args, initial_state=initial_state * (not forgets_the_state), **options)

    kernel.__wrapped__ = reference
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", types.ModuleType("stand-in"))
    monkeypatch.setattr(modeling_qwen3_5, name, kernel)
    model = loading.skeleton(f"node:{families.save(tmp_path, 'qwen3_5')}", torch.bfloat16)
    linear_attention.check(model, torch.bfloat16, CPU)
    assert getattr(modeling_qwen3_5, name) is (reference if forgets_the_state else kernel)
    assert ("slow torch code" in linear_attention.describe(model)[0]) == forgets_the_state


def interpreted(*arguments):
    command = [sys.executable, "-m", "tests.trainer.model.interpreted_kernels", *arguments]
    env = os.environ | {"TRITON_INTERPRET": "1", "FLA_CACHE_RESULTS": "0", "PYTHONPATH": str(KERNELS)}
    done = subprocess.run(command, cwd=REPO, env=env, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0 and "fast path off" not in done.stdout, done.stdout + done.stderr
    print(done.stdout)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_models_on_ligers_real_kernels_give_their_own_outputs_and_gradients(tmp_path):
    everything = ["_rms_norm", "_rope", "_swiglu"]
    expected = dict.fromkeys(["llama", "qwen2", "qwen3"], everything)
    expected |= {"gemma3": ["_rms_norm"], "qwen3_5": ["_rms_norm", "_swiglu"], "gpt_oss": []}
    found = interpreted(tmp_path, *expected)
    assert {family: calls for family, (_, calls) in found.items()} == expected | {"lora": everything}
    assert max(error for error, _ in found.values()) < 1e-5


@pytest.mark.slow
def test_the_real_kernels_of_linear_attention_pass_their_checks():
    assert interpreted() == [True] * len(linear_attention.RULES)
