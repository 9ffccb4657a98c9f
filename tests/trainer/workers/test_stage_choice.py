"""The ZeRO stage that a run takes where the job leaves it out."""

from types import SimpleNamespace

import pytest

from clusterctl.trainer.workers import zero_stage
from clusterctl.trainer.workers.actors import OutOfMemory
from clusterctl.trainer.workers.memory_fit import MemoryFit
from clusterctl.trainer.workers.slot import Slot
from tests.trainer.inprocess import resolve

FULL = OutOfMemory("a learner ran out of memory")


def learners(size, nodes="abcdefgh"):
    """Stand-ins for ranks on these nodes, whose devices have so many bytes."""
    slots = [Slot(0, node, "", (), node_id=node) for node in nodes]
    return SimpleNamespace(slots=slots, run=lambda *_: [size] * len(slots))


def job_of(settings, device="cuda", **tables):
    tables |= {"algorithm": {"advantage": "grpo", "kl_coef": 0.0}}
    return resolve(settings, placement={"learners": 8, "device": device}, **tables)


def stages_tried(job, chose_passes=False):
    """Of a run whose learners run out of memory every time."""
    stages, backoff = [], None
    while backoff or not stages:
        fit = MemoryFit(job, None, backoff)
        stages.append(fit.choose_stage(learners(1e12), ["policy"]).train.zero_stage)
        fit.chose_passes = chose_passes
        backoff = fit.backoff_after(FULL)
    return stages


@pytest.mark.parametrize(
    ("device", "for_each_parameter", "nodes", "expected"),
    [
        ("cuda", 11, "abcdefgh", 1),
        ("cuda", 9, "abcdefgh", 2),
        ("cuda", 5, "abcdefgh", 3),
        ("cuda", 1, "abcdefgh", 3),
        ("cpu", 22, "abcdefgh", 0),
        ("cpu", 22, "aabbccdd", 2),
    ],
)
def test_a_model_that_the_plan_did_not_know_gets_the_first_stage_that_fits(
    settings, capsys, device, for_each_parameter, nodes, expected
):
    parameters = 23 * 32 + 2 * (32 * (32 + 16 + 16 + 32) + 3 * 32 * 48 + 2 * 32) + 32
    ranks = learners(for_each_parameter * parameters, nodes)
    settled = zero_stage.with_fitting_stage(job_of(settings, device), ranks, ["policy"])
    assert settled.train.zero_stage == expected
    assert f"train.zero_stage = {expected}, which sends least" in capsys.readouterr().out


def test_a_lack_of_memory_raises_only_a_stage_that_was_chosen(settings):
    assert stages_tried(job_of(settings)) == [1, 2, 3]
    assert stages_tried(job_of(settings), chose_passes=True) == [1] * 3 + [2] * 3 + [3] * 4
    assert stages_tried(job_of(settings, train={"lora_rank": 2})) == [1, 3]
    assert stages_tried(job_of(settings, train={"lora_rank": 2}, model={"quantization": "nf4"})) == [1]

    planned = job_of(settings, train={"zero_stage": 2})
    assert stages_tried(planned) == [2]
    planned.train._zero_stage_is_chosen = True
    assert stages_tried(planned) == [2, 3]
