"""The job's rules, and the planner."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from clusterctl.common.config.base import Section
from clusterctl.common.config.ppo import PpoJob
from clusterctl.control.engines.base import Capacity
from clusterctl.control.engines.builtin import prepare
from clusterctl.control.plan.capacity import ClusterCapacity
from clusterctl.control.plan.fit import judge
from clusterctl.errors import BadInput

LEAST = {"model": {"path": "org/model"}, "data": {"train": "./train.jsonl"}, "reward": {"rule": "math"}}


def job(**sections):
    return PpoJob.model_validate(LEAST | sections)


def nodes(count, gpus=0, cpus=32):
    return [Capacity(f"n{i}", cpus, gpus) for i in range(count)]


def problems(asked, cluster):
    try:
        return judge(prepare(asked, cluster).demand, ClusterCapacity(None, cluster), None).problems
    except BadInput as error:
        return [str(error)]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"reward": {}}, "reward has no source"),
        ({"reward": {"rule": "math", "url": "http://a"}}, "reward has rule and url"),
        ({"reward": {"function": "reward.py"}}, 'like "reward.py:score"'),
        ({"reward": {"url": "scorer:5000"}}, "must begin with http"),
        ({"data": {"train": "t", "template": "Q:"}}, "put {prompt}"),
        ({"algorithm": {"advantage": "rloo"}, "rollout": {"samples": 1}}, "rollout.samples is 1"),
        ({"algorithm": {"kl_in": "loss", "kl_estimator": "k1"}}, "averages to zero"),
        ({"algorithm": {"advantage": "reinforce++"}, "placement": {"critics": 2}}, "has no critic"),
        ({"train": {"steps": 5, "epochs": 2}}, "train.steps is 5 and train.epochs is 2"),
        ({"train": {"offload": True, "zero_stage": 0}}, "needs ZeRO"),
        ({"train": {"lora_alpha": 8.0}}, "train.lora_rank is 0"),
        ({"model": {"path": "m", "quantization": "nf4"}}, "train.lora_rank is 0; set a rank"),
        (
            {"model": {"path": "m", "quantization": "nf4"}, "train": {"lora_rank": 8, "zero_stage": 3}},
            "cannot split weights of 4 bits",
        ),
        ({"train": {"eval_every": 5}}, "there is no data.eval"),
        ({"checkpoint": {"score": "eval/reward"}}, "there is no data.eval"),
        ({"checkpoint": {"every": 0, "keep": 2}}, "saves none"),
        ({"placement": {"tensor_parallel": 2}, "rollout": {"backend": "transformers"}}, "only vLLM"),
    ],
)
def test_keys_that_disagree_are_refused(sections, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        job(**sections)


@pytest.mark.parametrize(
    ("placement", "cluster", "learners", "engines", "held"),
    [
        ({}, nodes(1, cpus=2), 1, 1, {"CPU": 2}),
        ({}, nodes(4, cpus=2), 4, 4, {"CPU": 8}),
        ({}, nodes(3, cpus=2), 2, 2, {"CPU": 4}),  # 3 does not divide the batch
        ({"learners": 2}, nodes(1, cpus=4), 2, 2, {"CPU": 4}),
        ({"mode": "split"}, nodes(1, cpus=2), 1, 1, {"CPU": 2}),
        ({}, nodes(4, gpus=8), 32, 32, {"GPU": 32}),
        ({}, [*nodes(1), *nodes(1, gpus=2)], 2, 2, {"GPU": 2}),
        ({"tensor_parallel": 4}, nodes(2, gpus=8), 16, 4, {"GPU": 16}),
        ({"mode": "split"}, nodes(1, gpus=8), 4, 4, {"GPU": 8}),
        ({"mode": "split", "learners": 8, "critics": 8}, nodes(4, gpus=8), 8, 16, {"GPU": 32}),
        ({"device": "cpu"}, nodes(1, gpus=8), 1, 1, {"GPU": 0}),
    ],
)
def test_the_planner_fills_in_what_is_left_out(placement, cluster, learners, engines, held):
    launch = prepare(job(placement=placement), cluster)
    assert (launch.job.placement.learners, launch.job.placement.engines) == (learners, engines)
    assert {key: sum(bundle.get(key, 0) for bundle in launch.bundles) for key in held} == held


@pytest.mark.parametrize(
    ("sections", "cluster", "message"),
    [
        (
            {"placement": {"mode": "split", "learners": 8, "engines": 2}},
            nodes(1, gpus=8),
            "needs 10 GPUs (2 sampler, 8 policy + reference + critic), but the cluster has 8",
        ),
        ({"placement": {"mode": "split"}}, nodes(1, gpus=1), "needs 2 GPUs"),
        ({"placement": {"device": "cuda"}}, nodes(1), "needs 1 GPU "),
        ({"placement": {"learners": 8}}, nodes(2, cpus=2), "needs 8 CPUs"),
        ({}, [], "but the cluster has 0"),
        ({"placement": {"tensor_parallel": 4}}, nodes(4, gpus=2), "4 GPUs), each on one node"),
        ({"placement": {"tensor_parallel": 4}}, nodes(1, gpus=2), "needs 4 GPUs"),
        ({"placement": {"tensor_parallel": 2}}, nodes(1), "runs on CPUs"),
        ({"placement": {"learners": 2, "engines": 4}}, nodes(1, gpus=8), "must fit beside the 2 learners"),
        ({"train": {"batch": 48}}, nodes(1), "does not divide the 64 sequences"),
        ({"placement": {"learners": 3}}, nodes(3), "does not divide by the policy's 3 ranks"),
        ({"train": {"micro_batch": 5}}, nodes(1), "x 5 train.micro_batch"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_with_the_sums(sections, cluster, message):
    assert message in problems(job(**sections), cluster)[0]


@given(
    st.lists(st.builds(Capacity, st.just("n"), st.integers(0, 12), st.integers(0, 8)), max_size=4),
    st.fixed_dictionaries(
        {"mode": st.sampled_from(["shared", "split"])},
        optional={
            key: st.sampled_from([1, 2, 4]) for key in ("learners", "critics", "engines", "tensor_parallel")
        },
    ),
)
def test_a_plan_keeps_what_was_asked_fits_and_survives_the_trip_to_the_trainer(cluster, placement):
    if problems(job(placement=placement), cluster):
        return
    launch = prepare(job(placement=placement), cluster)
    assert placement.items() <= launch.job.placement.model_dump().items()
    assert sum(bundle["CPU"] for bundle in launch.bundles) <= sum(node.cpus for node in cluster)
    assert sum(bundle.get("GPU", 0) for bundle in launch.bundles) <= sum(node.gpus for node in cluster)
    again = prepare(PpoJob.model_validate(launch.job.model_dump(mode="json")), cluster)
    assert (again.job.model_dump(), again.bundles) == (launch.job.model_dump(), launch.bundles)


def test_the_manual_has_every_key():
    manual = (Path(__file__).parents[2] / "docs/reference/job.md").read_text()
    for name in ("model", "algorithm", "rollout", "train", "placement", "checkpoint"):
        section = PpoJob.model_fields[name].annotation
        assert issubclass(section, Section)
        part = manual.split(f"## `[{name}]`")[1].split("\n#")[0]
        missing = [key for key in section.model_fields if f"`{key}`" not in part]
        assert [key for key in missing if f"## `[{name}.{key}]`" not in manual] == []


def test_offload_gives_each_learner_its_share_of_the_cpus():
    assert prepare(job(), nodes(2, gpus=8)).job.placement.cpus == 1
    assert prepare(job(train={"offload": True}), nodes(2, gpus=8)).job.placement.cpus == 4
