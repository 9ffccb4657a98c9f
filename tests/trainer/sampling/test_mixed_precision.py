"""Learners and engines on GPUs of which only some have bf16. The test says which, in place of CUDA."""

from types import SimpleNamespace

import pytest
import torch

from clusterctl.errors import BadInput
from clusterctl.trainer import sampling
from clusterctl.trainer.sampling import EngineSpec, transformers
from clusterctl.trainer.workers import precision
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.slot import Slot
from tests.trainer import inprocess
from tests.trainer.sampling.conftest import STOP
from tests.trainer.sampling.test_vllm_sampler import plain_sync


def on_gpu(node):
    return Slot(0, node, "ip", ("0",))


class Ranks(inprocess.LocalGroup):
    """Its one rank has a GPU with bf16, or without."""

    def __init__(self, name, has_bf16, monkeypatch):
        super().__init__(name, Learner, on_gpu(name))
        self.has_bf16, self.monkeypatch = has_bf16, monkeypatch

    def submit(self, *args, **named):
        self.monkeypatch.setattr(sampling, "lacks_bf16", lambda _: not self.has_bf16)
        return super().submit(*args, **named)


@pytest.mark.parametrize(("critic_has_it", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_learners_and_critics_settle_on_one_precision(settings, monkeypatch, capsys, critic_has_it, dtype):
    job = inprocess.resolve(settings)
    job.placement.device = "cuda"
    groups = [Ranks("n1", True, monkeypatch), Ranks("n2", critic_has_it, monkeypatch)]
    assert precision.construct_with_common_dtype(job, groups, None)[1] == dtype
    assert [group.run(Learner.dtype) for group in groups] == [[dtype], [dtype]]
    assert ("since n2 (ip), GPU 0 has no bf16" in capsys.readouterr().out) != critic_has_it


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.long
def test_an_engine_in_fp32_follows_learners_in_bf16(settings, tmp_path, monkeypatch, lora_rank):
    monkeypatch.setattr(sampling, "lacks_bf16", lambda _: True)
    monkeypatch.setattr(transformers, "sender", inprocess.sender)
    train = {"precision": "bf16", "steps": 3, "lr": 3e-2, "lora_rank": lora_rank}
    slots = inprocess.train(inprocess.resolve(settings, train=train, placement={"mode": "split"}), tmp_path)
    assert {weight.dtype for weight in slots.groups["sampler"].members[0].model.parameters()} == {
        torch.float32
    }
    assert slots.groups["learner"].run(Learner.dtype) == ["bfloat16"]
    metrics = inprocess.outcome(tmp_path)
    assert max(line["rollout/gap"] for line in metrics) < 0.02 < metrics[-1]["kl"]


@pytest.mark.vllm
def test_vllm_in_fp32_takes_the_weights_of_learners_in_bf16(policy, monkeypatch, make_engine):
    monkeypatch.setattr(sampling, "lacks_bf16", lambda _: True)
    engine = make_engine(EngineSpec(policy.job(mode="split"), 0, "bfloat16", [STOP], False))
    policy.change()
    assert policy.gap(engine) > 0.1
    policy.model.bfloat16()
    plain_sync(engine, policy)
    weights = {name: weight.float() for name, weight in policy}
    policy.model = type(policy.model)(policy.model.config).float()  # whose buffers were never rounded
    policy.model.load_state_dict(weights, strict=False)
    assert policy.gap(engine) < 1e-3


def test_engines_that_need_weights_in_two_forms_are_refused():
    engines = SimpleNamespace(run=lambda _: ["adapter", "checkpoint"], slots=[on_gpu("new"), on_gpu("old")])
    with pytest.raises(BadInput, match=r"but that on old \(ip\), GPU 0 has no bf16"):
        precision.common_form(engines)
