"""The bytes that `plan` counts for a learner, against the storages that a real one holds."""

import itertools
import json

import pytest

from clusterctl.control.engines.memory import models
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.workload import workload_of
from clusterctl.trainer.model import zero
from tests.trainer import tiny
from tests.trainer.inprocess import join_alone, resolve
from tests.trainer.workers import memory_rank

SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "head_dim": 32}
SCALARS = 2048  # bytes of step counts, norms, RoPE's frequencies and padding, which the plan leaves out
STAGES = [{"zero_stage": stage} for stage in range(4)]
OFFLOADED = [{"zero_stage": stage, "offload": True} for stage in (1, 2, 3)]
PRECISIONS = [{"precision": "bf16"}, {"precision": "fp32"}]
FULL = [one | other for one, other in itertools.product(STAGES + OFFLOADED, PRECISIONS)]
LORA = [one | other | {"lora_rank": 4} for one, other in itertools.product(STAGES, PRECISIONS)]
SOME_LAYERS = {"zero_stage": 1, "precision": "bf16", "lora_rank": 4, "lora_targets": ["q_proj", "down_proj"]}
NF4 = {"zero_stage": 2, "precision": "bf16", "lora_rank": 4, "quantization": "nf4"}
CASES = {json.dumps(case): case for case in [*FULL, *LORA, SOME_LAYERS, NF4]}
QUICK = [json.dumps(case) for case in (FULL[4], FULL[7], LORA[6], NF4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3", num_key_value_heads=2, **SIZES)


def job_of(settings, folder, case, ranks):
    """PPO, which has a reference and a critic."""
    train = {key: value for key, value in case.items() if key != "quantization"}
    model = {"path": f"node:{folder}", "quantization": case.get("quantization")}
    return resolve(settings, model=model, train=train, placement={"learners": ranks})


def counted(folder, job):
    shape, work = Shape.of(json.loads((folder / "config.json").read_text())), workload_of(job)
    return {role: models.model_memory(shape, work, role) for role in work.ranks if role != "sampler"}


def assert_equal_at_rest(found, counts):
    """On a CPU, what is offloaded lies beside the rest."""
    assert 0 <= found - sum(one.at_rest + one.host for one in counts.values()) < SCALARS


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.long
def test_one_learner_holds_what_plan_counts(settings, folder, name):
    join_alone()
    job = job_of(settings, folder, CASES[name], 1)
    assert_equal_at_rest(memory_rank.at_rest(job), counted(folder, job))
    assert models.BUCKET == zero.BUCKET


@pytest.fixture(scope="module", params=[1, 2])
def measured(request, settings, folder, tmp_path_factory):
    jobs = {name: job_of(settings, folder, case, request.param) for name, case in CASES.items()}
    cases = {name: (memory_rank.at_rest, job) for name, job in jobs.items()}
    return jobs, memory_rank.on_ranks(tmp_path_factory.mktemp("ranks"), request.param, cases)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_rank_holds_what_plan_counts(measured, folder, monkeypatch, name):
    monkeypatch.setattr(models, "BUCKET", memory_rank.BUCKET)
    jobs, ranks = measured
    counts = counted(folder, jobs[name])
    for rank in ranks:
        assert_equal_at_rest(rank[name], counts)
