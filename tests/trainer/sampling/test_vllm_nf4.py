"""The real vLLM on the learners' NF4 base."""

import os
import subprocess
import sys

import pytest
import torch

from clusterctl.trainer.model import attention, networks, quantization
from clusterctl.trainer.model.weights import AdapterWeights, PolicyWeights
from clusterctl.trainer.sampling import EngineSpec, Request, ray_transfer
from tests.control.runs.model_kit import write_tiny_job
from tests.trainer import families, nf4_kit, tiny
from tests.trainer.inprocess import outcome
from tests.trainer.sampling.polling import generate

pytestmark = pytest.mark.vllm
PROMPT = [3, 4, 5, 6, 7]
SHAPE = nf4_kit.WIDE | {"num_key_value_heads": 2}


def engine_of(make_engine, settings, folder, dtype="float32", task="ppo", **placement):
    job = nf4_kit.job(settings | {"task": task}, model={"path": f"node:{folder}"}, placement={"cpus": 1})
    job.placement = job.placement.model_copy(update=placement)
    return make_engine(EngineSpec(job, 0, dtype, [], False))


def send(engine, weights):
    engine.begin_update()
    for bucket in ray_transfer.buckets(weights):
        engine.load_weights(bucket)
    engine.end_update()


@torch.no_grad()
def gap(engine, model):
    attention.use(model, "eager")
    responses = generate(engine, [Request(PROMPT, seed) for seed in range(16)], 1.0)
    gaps = [tiny.plain_logprobs(model, PROMPT, one.tokens) - torch.tensor(one.logprobs) for one in responses]
    return torch.cat(gaps).abs().mean().item()


def packed_layers(engine):
    [count] = engine.llm.apply_model(lambda model: sum(p.dtype == torch.uint8 for p in model.parameters()))
    return count


@pytest.mark.parametrize(
    ("family", "dtype", "tensor_parallel", "limit"),
    [("qwen2", "float32", 1, 1e-4), ("llama", "bfloat16", 1, 0.03), ("llama", "float32", 2, 1e-4)],
)
def test_it_holds_the_learners_matrices_and_takes_only_the_adapter(
    tmp_path, settings, make_engine, family, dtype, tensor_parallel, limit
):
    folder = tiny.save_model(tmp_path, family, **SHAPE)
    policy = nf4_kit.ours(folder, getattr(torch, dtype))
    engine = engine_of(make_engine, settings, folder, dtype, tensor_parallel=tensor_parallel)
    assert engine.form() == "adapter"
    assert engine.base_checksums() == [quantization.checksums(policy)] * tensor_parallel
    assert tensor_parallel > 1 or packed_layers(engine) == 2 * 4  # q, k and v are one, as are gate and up
    assert gap(engine, policy) < limit < gap(engine, nf4_kit.unrounded(folder)) / 3

    nf4_kit.move_adapter(policy)
    assert gap(engine, policy) > 3 * limit
    engine.sleep()
    send(engine, AdapterWeights(policy))
    assert gap(engine, policy) < limit


def test_a_layer_whose_rows_end_within_a_block_is_held_unpacked(tmp_path, settings, make_engine):
    folder = tiny.save_model(tmp_path, **SHAPE | {"intermediate_size": 96})
    engine = engine_of(make_engine, settings, folder, task="eval")
    assert packed_layers(engine) == 2 * 3
    assert gap(engine, nf4_kit.dequantized(folder)) < 1e-4


def test_eval_takes_the_stored_base_with_the_adapter(tmp_path, settings, make_engine):
    folder = tiny.save_model(tmp_path / "base", **SHAPE)
    policy = nf4_kit.move_adapter(nf4_kit.ours(folder))
    engine = engine_of(make_engine, settings, nf4_kit.export(policy, folder, tmp_path / "run"), task="eval")
    assert engine.base_checksums() == [quantization.checksums(policy)] and packed_layers(engine) == 2 * 4
    assert gap(engine, policy) < 1e-4


@pytest.mark.parametrize("task", ["ppo", "eval"])
def test_where_it_cannot_apply_the_adapter_it_samples_the_sum_in_fp32(tmp_path, settings, make_engine, task):
    families.save(tmp_path / "base", "qwen3_moe")
    policy = nf4_kit.move_adapter(nf4_kit.ours(tmp_path / "base"))
    model = nf4_kit.export(policy, tmp_path / "base", tmp_path / "run")
    engine = engine_of(make_engine, settings, model if task == "eval" else tmp_path / "base", task=task)
    if task == "ppo":
        assert engine.form() == "checkpoint" and engine.base_checksums() == []
        send(engine, PolicyWeights(policy))
    assert gap(engine, policy) < 1e-3


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_moe", "qwen3_5", "gemma3", "phi3", "deepseek_v3", "gpt_oss", "gpt2"]
)
def test_each_way_of_fusing_and_naming_layers_gives_the_learners_base(tmp_path, settings, make_engine, name):
    if name in families.ALL:
        families.save(
            tmp_path, name, **{"rope_parameters": {"rope_type": "default"}} if name == "phi3" else {}
        )
    else:
        tiny.save_model(tmp_path, name, **nf4_kit.WIDE)
    dtype = (
        "bfloat16" if name in ("qwen3_5", "gpt_oss", "deepseek_v3") else "float32"
    )  # for the CPU's kernels
    policy = nf4_kit.ours(tmp_path, getattr(torch, dtype))
    engine = engine_of(make_engine, settings, tmp_path, dtype, task="eval")
    assert engine.base_checksums() == [quantization.checksums(policy)]
    assert (packed_layers(engine) > 0) == (name != "gpt2")
    unrounded = networks.load(f"node:{tmp_path}", getattr(torch, dtype), nf4_kit.CPU)
    assert gap(engine, policy) < gap(engine, unrounded) / (4 if dtype == "bfloat16" else 100)


@pytest.mark.parametrize("by_kernel", [True, False])
def test_a_layer_traces_as_one_graph_as_it_must_on_gpus(by_kernel):
    """In a process of its own, since engines on CPUs turn the compiler off."""
    code = f"""
import torch
from clusterctl.trainer.model import nf4
from clusterctl.trainer.sampling.vllm_nf4 import Nf4LinearMethod

matrix, layer, rows = nf4.Nf4Matrix.of(torch.randn(96, 128)), torch.nn.Module(), torch.randn(5, 128)
layer.weight, layer.weight_scale = matrix.packed.view(96, -1), matrix.scales().view(96, -1)
method = Nf4LinearMethod({by_kernel})
method.process_weights_after_loading(layer)
torch._dynamo.mark_dynamic(rows, 0)
traced = torch.compile(lambda x: method.apply(layer, x), fullgraph=True, backend="aot_eager")
torch.testing.assert_close(traced(rows), rows @ matrix.values(torch.float32).T)
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
"""
    variables = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "TORCHDYNAMO_DISABLE": "0"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True, timeout=300)


def test_grpo_syncs_its_adapter_to_an_engine_on_another_host(make_lab):
    lab = make_lab(2)
    tables = {"model": {"quantization": "nf4"}, "algorithm": {"advantage": "grpo"}}
    tables["train"] = {"lora_rank": 4, "critic_lr": None}
    tables["rollout"] = {"backend": "vllm", "eval_samples": 32, "eval_temperature": 1.0}
    layout = {"mode": "split", "learners": 1, "engines": 1, "cpus": 1}
    job = write_tiny_job(lab, placement=layout, **tables)
    (tiny.save_model(lab.home / "task/model", **SHAPE) / "model.safetensors").chmod(0o644)
    lab.run("up")
    run = lab.json("submit", job, timeout=400)["id"]
    metrics = outcome(lab.run_dir(run))
    assert "vLLM holds 14 of the 14 NF4 matrices in 4 bits" in (lab.run_dir(run) / "log.txt").read_text()
    assert max(line["rollout/gap"] for line in metrics) < 1e-4 < metrics[-1]["kl"]
    evaluated = lab.run_dir(lab.json("eval", job, "--model", f"run:{run}@4", timeout=400)["id"])
    assert outcome(evaluated)[0]["eval/reward"] == metrics[-1]["eval/reward"] != metrics[0]["initial/reward"]
    assert lab.packets_to_outside() == 0
