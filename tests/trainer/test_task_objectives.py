"""The trainer's objectives agree with the table of tasks."""

import pytest

from clusterctl.common.config.job_classes import builtin_job
from clusterctl.common.config.tasks import TASKS
from clusterctl.trainer.tasks import objective_of

TRAINING = [kind for kind in TASKS.values() if kind.trains]


@pytest.mark.parametrize("kind", TRAINING, ids=lambda kind: kind.name)
def test_a_task_that_trains_has_an_objective_within_its_roles(kind):
    document = {"task": kind.name, "model": {"path": "a/b"}, "data": {"train": "c/d"}}
    if kind.needs_reward:
        document["reward"] = {"rule": "math"}
    assert set(objective_of(builtin_job(document)).roles) <= set(kind.roles)
