"""The real vLLM on the learners' NF4 base."""

import pytest
import torch

from clusterctl.trainer.model import attention, quantization
from clusterctl.trainer.model.weights import AdapterWeights, PolicyWeights
from clusterctl.trainer.sampling import EngineSpec, Request, plain
from clusterctl.trainer.sampling.responses import generate
from tests.trainer import families, nf4_kit, tiny

pytestmark = pytest.mark.vllm
PROMPT = [3, 4, 5, 6, 7]
SHAPE = nf4_kit.WIDE | {"num_key_value_heads": 2}


def engine_of(make_engine, settings, folder, dtype="float32", task="ppo", **placement):
    job = nf4_kit.job(settings | {"task": task}, model={"path": f"node:{folder}"}, placement={"cpus": 1})
    job.placement = job.placement.model_copy(update=placement)
    return make_engine(EngineSpec(job, 0, dtype, [], False))


def send(engine, weights):
    engine.begin_update()
    for bucket in plain.buckets(weights):
        engine.load_weights(bucket)
    engine.end_update()


@torch.no_grad()
def gap(engine, model):
    attention.use(model, "sdpa")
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
