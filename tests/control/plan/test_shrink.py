"""The smaller layouts that `recovery.shrink` plans, and where the key is refused."""

import copy
import random
from pathlib import Path

import pytest

from clusterctl.control.jobs import load
from clusterctl.control.plan.planner import for_job
from clusterctl.errors import BadInput
from tests.control.engines import kit
from tests.lab.lab import merged

JOB = merged(kit.JOB, {"engine": "builtin", "recovery": {"shrink": True}})


def learners(plan):
    return [launch.job.placement.learners for launch in [plan.launch, *plan.launch.smaller]]


@pytest.mark.parametrize("seed", range(12))
def test_every_smaller_layout_keeps_the_batch_and_asks_for_less(seed):
    rng = random.Random(seed)
    layout = {"mode": rng.choice(["shared", "split"]), "tensor_parallel": rng.choice([1, 2])}
    layout["critics"] = rng.choice([0, 2])
    rollout = {"prompts": rng.choice([8, 24, 48]), "samples": 2}
    plan = kit.planned(kit.inventory(*[4] * rng.randint(3, 6)), JOB, placement=layout, rollout=rollout)
    whole = plan.launch
    assert plan.fits and whole.smaller and whole.job.recovery.max_failures == 3
    for one in whole.smaller:
        assert one.job.model_dump(exclude={"placement"}) == whole.job.model_dump(exclude={"placement"})
        assert one.demand.batches.divide and one.job.batch % one.job.placement.learners == 0
        assert one.demand.total("GPU") < whole.demand.total("GPU")
        assert one.bundles == one.job.placement.bundles()


def test_a_layout_that_the_model_does_not_fit_is_left_out(tmp_path):
    large = {"model": {"path": kit.model_folder(tmp_path, "7B")}, "train": {"zero_stage": 3}}
    assert learners(kit.planned(kit.inventory(8, 8), JOB)) == [16, 8, 4, 2, 1]
    assert learners(kit.planned(kit.inventory(8, 8), JOB, **large))[-1] > 2


def test_it_is_refused_where_it_cannot_hold():
    assert "no layout below placement.learners = 1" in kit.planned(kit.inventory(1), JOB).problems[0]
    with pytest.raises(BadInput, match="only the built-in trainer"):
        kit.planned(kit.inventory(8), JOB, engine="verl")
    with pytest.raises(BadInput, match="only the built-in trainer"):
        kit.planned(kit.inventory(8), {"engine": "command", "command": "true", "recovery": {"shrink": True}})
    with pytest.raises(BadInput, match="max_failures = 0"):
        kit.planned(kit.inventory(8), JOB, recovery={"max_failures": 0})


def test_only_a_resume_starts_smaller_than_it_asks():
    document = copy.deepcopy(merged(JOB, {"placement": {"learners": 8}}))
    job, left = (
        load.make(document, (), Path("/nonexistent"), "job.toml", ship=False),
        kit.capacity_of(kit.inventory(4)),
    )
    assert not for_job(job, left).fits
    resumed = for_job(job, left, resume=True)
    assert resumed.fits and learners(resumed) == [4, 2, 1] and "so it shrinks" in str(resumed.warnings)
