"""A real vLLM engine that is fed patches holds what a fresh one does that loads the saved model."""

import pytest
import torch

from clusterctl.trainer.model import networks
from clusterctl.trainer.model.weights import PolicyWeights
from clusterctl.trainer.sampling.checksums import ChecksummedWeights
from tests.trainer import families
from tests.trainer.sampling.patching import FAULTS, befall, connect, held_by_vllm, vllm_spec, without_ray

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("name", "dtype", "faults"),
    [
        ("qwen2", "bfloat16", [None, *FAULTS, None]),
        ("qwen2", "float32", [None]),  # beside learners in bf16
        *((name, "bfloat16", [None]) for name in ("qwen3_moe", "gemma3", "qwen3_5")),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_it_equals_a_fresh_engine_bit_for_bit(
    tmp_path, make_engine, monkeypatch, capsys, name, dtype, faults
):
    without_ray(monkeypatch)
    families.save(tmp_path / "base", name)
    model = networks.load(f"node:{tmp_path}/base", torch.bfloat16, torch.device("cpu"), length=14)
    weights = ChecksummedWeights(PolicyWeights(model))
    engine = make_engine(vllm_spec(tmp_path / "base", dtype))
    sender = connect(weights, n2=[engine])

    def sync():
        engine.begin_update()
        sender()
        engine.end_update()
        assert engine.checksums() == [weights.sent()]
        return held_by_vllm(engine)

    held = [sync()]
    assert sender.bytes == 0
    torch.manual_seed(0)
    for number, fault in enumerate(faults):
        for parameter in model.parameters():
            parameter.data += 0.01 * (torch.rand_like(parameter) < 0.02)
        cause = fault and befall(engine, fault)
        held.append(sync())
        log = capsys.readouterr().out
        assert f"full weight sync, since {cause}" in log if fault else "full weight sync" not in log
        model.save_pretrained(families.save(tmp_path / str(number), name))

    for number in range(len(faults)):
        assert (
            held[number]
            != held[number + 1]
            == held_by_vllm(make_engine(vllm_spec(tmp_path / str(number), dtype)))
        )


def test_each_worker_of_a_parallel_engine_loads_from_the_host_copy(policy, make_engine, monkeypatch):
    without_ray(monkeypatch)
    engine, weights = make_engine(policy.spec(tensor_parallel=2)), ChecksummedWeights(policy)
    sender = connect(weights, n2=[engine])
    for _ in range(2):
        policy.change()
        engine.begin_update()
        sender()
        engine.end_update()
        assert engine.checksums() == [weights.sent()] * 2 and policy.gap(engine) < 1e-3
