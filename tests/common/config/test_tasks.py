"""The table of tasks, and what a new row in it is enough for."""

from typing import Literal, get_args

import pytest

from clusterctl.common.config import job_classes, keys
from clusterctl.common.config.data import SftData
from clusterctl.common.config.load import validate
from clusterctl.common.config.tasks import POLICY, REFERENCE, TASKS, Rates, RowKind, TaskKind
from clusterctl.common.config.train_job import SamplingJob, SupervisedJob
from clusterctl.control.engines import engine_of
from clusterctl.control.engines.base import Capacity
from clusterctl.errors import BadInput

DOCUMENT = {"model": {"path": "a/b"}, "data": {"train": "c/d"}}
NODES = [Capacity("n1", cpus=8, gpus=2, head=True)]


@pytest.mark.parametrize("kind", TASKS.values(), ids=TASKS)
def test_a_row_agrees_with_its_job_class(kind):
    job_class = job_classes.builtin_class(kind)
    assert get_args(job_class.model_fields["task"].annotation) == (kind.name,)
    assert issubclass(job_class, SamplingJob if kind.samples else SupervisedJob)
    assert keys.table_class(job_class.model_fields["data"]).rows is kind.rows
    assert (kind.rates is not None) == kind.trains


def test_a_job_that_samples_nothing_has_no_tables_for_sampling():
    job = job_classes.builtin_job(DOCUMENT | {"task": "sft"})
    assert not {"reward", "agent", "algorithm", "rollout"} & type(job).model_fields.keys()
    assert (job.rows_per_step, job.sequences_per_step, job.batch) == (128, 128, 128)
    with pytest.raises(TypeError, match="samples nothing"):
        _ = job.sampling


def test_an_empty_algorithm_table_gives_sft_no_critic():
    job = job_classes.builtin_job(DOCUMENT | {"task": "sft", "algorithm": {}})
    assert not job.has_critic
    assert not job.has_reference


def test_a_score_without_held_out_data_is_refused_with_a_score_that_the_task_has():
    document = DOCUMENT | {"task": "sft", "checkpoint": {"score": "eval/loss"}}
    with pytest.raises(BadInput, match='add one, or use "loss"'):
        validate(engine_of(document, "job.toml").model, document, "job.toml")


class ContrastJob(SupervisedJob):
    """A made-up task, which compares its policy with a reference."""

    engine: Literal["builtin"] = "builtin"
    task: Literal["contrast"]
    data: SftData

    @property
    def has_reference(self):
        return True


@pytest.fixture
def contrast(monkeypatch):
    kind = TaskKind(
        name="contrast",
        job_class="sft.ContrastJob",
        rows=RowKind.EXAMPLES,
        roles=(POLICY, REFERENCE),
        needs_reward=False,
        train_score="loss",
        eval_score="eval/loss",
        rates=Rates(full=5e-7, lora=5e-5),
        batch=32,
    )
    monkeypatch.setitem(TASKS, kind.name, kind)
    monkeypatch.setattr("clusterctl.common.config.sft.ContrastJob", ContrastJob, raising=False)
    return DOCUMENT | {"task": kind.name}


def test_a_row_and_a_class_are_enough_to_read_and_lay_out_a_new_task(contrast):
    engine = engine_of(contrast, "job.toml")
    job = validate(engine.model, contrast, "job.toml")
    assert (job.train.lr, job.batch, job.score) == (5e-7, 32, "loss")

    launch = engine.prepare(job, NODES)
    assert engine.resumes
    assert launch.notes == ["learners: 2 with 1 GPU each (policy, reference)"]
    assert launch.demand.workload.ranks == {POLICY: 2, REFERENCE: 2}
    assert job_classes.builtin_job(launch.job.model_dump(mode="json")).placement.learners == 2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"rollout": {"prompts": 4}}, r'task = "contrast" samples .* no \[rollout\]'),
        ({"train": {"critic_warmup": 2}}, "it has no train.critic_warmup"),
        ({"engine": "verl"}, 'use engine = "builtin"'),
        ({"task": "other"}, 'use "ppo", "sft", "eval" or "contrast"'),
    ],
)
def test_a_new_task_refuses_what_it_lacks(contrast, more, message):
    document = contrast | more
    with pytest.raises(BadInput, match=message):
        validate(engine_of(document, "job.toml").model, document, "job.toml")
