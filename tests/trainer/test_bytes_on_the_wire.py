"""What a step sends between two hosts, counted on their interfaces, beside what `plan` says."""

import functools
import json

import pytest
import torch

from tests.lab import wire
from tests.lab.lab import merged
from tests.trainer import counted_job

pytestmark = pytest.mark.slow
FAST = {"train": {"lr": 1e-3}}  # moves bf16 weights
BF16 = {"precision": "bf16"}
SPLIT = {"placement": {"mode": "split"}}
CASES = {
    "default": FAST,
    "stage-2": merged(FAST, {"train": {"zero_stage": 2}}),
    "default-bf16": merged(FAST, {"train": BF16}),
    "stage-2-bf16": merged(FAST, {"train": BF16 | {"zero_stage": 2}}),
    "stage-3": {"train": {"zero_stage": 3}},
    "lora": {"train": {"lora_rank": 32, "zero_stage": 2}},
    "lora-stage-3": {"train": BF16 | {"lora_rank": 32, "zero_stage": 3}},
    "critic": {"algorithm": {"advantage": "gae"}, "train": {"batch": 16, "ppo_epochs": 2, "zero_stage": 1}},
    "critic-stage-3": {"algorithm": {"advantage": "gae"}, "train": {"zero_stage": 3}},
    "split": merged(SPLIT, {"rollout": {"weight_transfer": "whole"}}),
    "split-patches": SPLIT,
}


@pytest.fixture(scope="module")
def task(cluster):
    return counted_job.save(cluster)


@pytest.fixture(scope="module")
def counted(cluster, task):
    return functools.cache(lambda case: counted_job.run(cluster, merged(task[0], CASES[case]), case))


@pytest.mark.parametrize("precision", ["", "-bf16"])
def test_by_default_gradients_cross_once(task, counted, precision):
    (step, folder), (each_pass, _) = counted(f"default{precision}"), counted(f"stage-2{precision}")
    print(f"bytes a parameter: {step.sent / task[1]:.2f}, and at stage 2 {each_pass.sent / task[1]:.2f}")
    assert max(step.sent, step.received) <= 6.5 * task[1]
    assert each_pass.sent > 4 * counted_job.PASSES * task[1]
    assert f"train.zero_stage = {1 if precision else 0}" in (folder / "log.txt").read_text()


@pytest.mark.parametrize("precision", ["", "-bf16"])
def test_the_default_stage_gives_the_weights_of_stage_2(cluster, task, precision):
    """After one step, on the same samples. Later, one weight that rounds otherwise may change a sample."""

    def weights(folder):
        tensors = sorted(counted_job.weights(folder / "model").items())
        return torch.cat([tensor.flatten() for _, tensor in tensors])

    def trained(case):
        job = merged(merged(task[0], CASES[case]), {"train": {"steps": 1}})
        return weights(counted_job.submit(cluster, job, f"once-{case}"))

    ours, theirs = trained(f"default{precision}"), trained(f"stage-2{precision}")
    change = theirs.float() - weights(cluster.shared).to(theirs.dtype).float()
    difference = (ours.float() - theirs.float()).norm() / change.norm()
    print(f"difference: {difference:.2g} of the change")
    assert difference < (0.02 if precision else 1e-3)


@pytest.mark.parametrize("case", CASES)
def test_the_plan_has_the_bytes_that_are_counted(cluster, counted, case):
    step, _ = counted(case)
    planned = cluster.json("plan", f"{case}.toml")["network"]["bytes"]
    print(f"{case}: planned {planned / step.bytes:.3f} of {step.bytes:.0f}")
    assert planned == pytest.approx(step.bytes, rel=0.2)


def test_the_plan_takes_the_speed_that_doctor_has_measured(cluster, task):
    job = merged(task[0], {"train": {"zero_stage": 2, "steps": 1}, "env": {"WIRE_LOG": "/dev/null"}})
    cluster.write("slow.toml", job)
    assert "at 10 Gbit/s (reported by n1's interface)" in cluster.run("plan", "slow.toml").output
    wire.limit(cluster, 100)
    try:
        cluster.run("doctor", code=None)
    finally:
        wire.limit(cluster, None)
    cluster.run("up")  # keeps the measurement

    both = cluster.json("plan", "slow.toml", "--set", "placement.learners=2")
    print(cluster.run("plan", "slow.toml", "--set", "placement.learners=2").stdout)
    assert both["network"]["seconds"] > 0.9 * 8 * both["network"]["bytes"] / 2 / 100e6
    assert both["less_traffic"]["bytes"] < both["network"]["bytes"] / 5
    done = cluster.run("submit", "slow.toml", "--json")
    assert "the learners stay on one node" in done.output and "by `doctor`" in done.output
    stored = json.loads((cluster.run_dir(json.loads(done.stdout)["id"]) / "job.json").read_text())
    assert stored["job"]["placement"]["learners"] == 1
