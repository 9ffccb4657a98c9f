"""What a plan says of code that sees no GPU, and of GPUs that admit one process."""

from dataclasses import replace
from pathlib import Path

import pytest

from clusterctl.control.jobs import load
from clusterctl.control.plan.planner import for_job
from tests.control.engines.kit import JOB, capacity_of, inventory, planned
from tests.lab.lab import merged

COMMAND = {"engine": "command", "command": "true"}
FUNCTION = JOB | {"reward": {"function": "node:/reward.py:score"}}


@pytest.mark.parametrize(
    ("gpus", "job", "key"),
    [
        (2, COMMAND, "needs.gpus"),
        (0, COMMAND, None),
        (2, COMMAND | {"needs": {"gpus": 1}}, None),
        (2, JOB, None),
        (2, JOB | {"placement": {"device": "cpu"}}, "placement.device"),
        (2, FUNCTION, "driver.gpus"),
        (3, FUNCTION | {"driver": {"gpus": 1}}, None),
        (2, FUNCTION | {"engine": "verl"}, "reward.url"),
    ],
)
def test_what_sees_no_gpu_is_told_the_key_that_asks_for_one(gpus, job, key):
    said = [note for note in planned(inventory(gpus), job).notes if "sees none" in note]
    assert [key in note for note in said] == [True] * bool(key)


def exclusive_plan(job):
    cluster = capacity_of(inventory(4))
    cluster = replace(cluster, nodes=[replace(node, exclusive=True) for node in cluster.nodes])
    return for_job(load.make(merged(job, {}), (), Path("/nonexistent"), "job.toml", ship=False), cluster)


def test_on_exclusive_gpus_the_planner_splits_the_roles():
    plan = exclusive_plan(JOB)
    assert plan.fits and plan.launch.job.placement.mode == "split"
    assert exclusive_plan(COMMAND | {"needs": {"gpus": 2}}).fits


@pytest.mark.parametrize(
    "job",
    [JOB | {"placement": {"mode": "shared"}}, JOB | {"engine": "verl"}, COMMAND | {"needs": {"gpus": 0.5}}],
)
def test_on_exclusive_gpus_sharing_is_refused(job):
    assert "n1 has GPUs in the mode Exclusive_Process" in str(exclusive_plan(job).problems)
