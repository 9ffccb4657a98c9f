"""A new key needs only its field. These tests add made-up keys to the job classes."""

from typing import Annotated

import pytest
from pydantic import Field

from clusterctl.common.config import job_classes, keys
from clusterctl.common.config.base import Section
from clusterctl.common.config.evaluation import EvalJob
from clusterctl.common.config.external import ExternalPpoJob
from clusterctl.common.config.load import validate
from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.config.sft import BuiltinSftJob
from clusterctl.common.config.tasks import SAMPLER
from clusterctl.common.config.training import Train
from clusterctl.common.runfolder import record
from clusterctl.control.engines import ENGINES, engines_by_task
from clusterctl.control.jobs import pack, resume, run_sources
from clusterctl.control.runs import comparison
from clusterctl.errors import BadInput

SUPERVISED = {"model": {"path": "a/b"}, "data": {"train": "c/d", "eval": "c/e"}}
DOCUMENT = SUPERVISED | {"reward": {"rule": "math"}}


class NewTrain(Train):
    plain: int = 7
    careful: Annotated[bool, keys.Formerly(False), keys.KeptOnResume()] = True
    draft_tokens: Annotated[int, keys.NeedsRole(SAMPLER), keys.UsedByEval()] = 0


class Tutor(Section):
    path: Annotated[str | None, keys.NamesInput("model")] = None
    hints: Annotated[str | None, keys.NamesInput("code")] = None
    weight: float = 1.0


def with_new_keys(job_class):
    class NewJob(job_class):
        train: NewTrain = Field(default_factory=NewTrain)
        tutor: Tutor = Field(default_factory=Tutor)

    return NewJob


@pytest.fixture
def new_job(monkeypatch):
    """The class of a PPO job in a later release."""
    job_class = with_new_keys(PpoJob)
    monkeypatch.setattr("clusterctl.common.config.ppo.PpoJob", job_class)
    return job_class


def stored(job_class, **tables):
    return job_class.model_validate(DOCUMENT | tables).model_dump(mode="json")


def test_an_older_run_differs_only_where_a_new_key_means_something_else(new_job):
    before = stored(PpoJob)
    assert comparison.changed_settings(before, stored(new_job)) == ["train.careful: false -> true"]

    after = stored(new_job, train={"plain": 8, "careful": False}, tutor={"weight": 0.5})
    assert comparison.changed_settings(before, after) == ["train.plain: 7 -> 8", "tutor.weight: 1.0 -> 0.5"]


def test_a_table_that_a_run_did_not_use_is_not_taken_to_have_had_its_defaults():
    after = stored(PpoJob, agent={"class": "game.py:Game"})
    assert "agent.max_turns: not set -> 8" in comparison.changed_settings(stored(PpoJob), after)


@pytest.mark.parametrize(("train", "expected"), [({}, False), ({"careful": True}, True)])
def test_a_resume_keeps_what_an_older_run_implied_unless_the_job_sets_it(
    new_job, monkeypatch, train, expected
):
    monkeypatch.setattr(comparison, "stored_job", lambda *_: {"job": stored(PpoJob), "asked": DOCUMENT})
    job = resume.with_kept_defaults(None, "run", new_job.model_validate(DOCUMENT | {"train": train}))
    assert job.train.careful is expected
    assert job.train.plain == 7


@pytest.mark.parametrize("engine", ["openrlhf", "verl"])
@pytest.mark.parametrize(("table", "key"), [("train", "plain"), ("tutor", "weight")])
def test_other_trainers_refuse_a_new_key(engine, table, key):
    job = with_new_keys(ExternalPpoJob).model_validate(DOCUMENT | {"engine": engine, table: {key: 2}})
    with pytest.raises(BadInput, match=f"{table}.{key} has no equivalent"):
        ENGINES[engine].prepare(job, [])


def test_a_task_refuses_a_new_key_only_if_it_lacks_the_role():
    job_class = with_new_keys(BuiltinSftJob)
    document = SUPERVISED | {"task": "sft"}
    assert validate(job_class, document | {"train": {"plain": 2, "draft_tokens": 0}}, "f").train.plain == 2
    with pytest.raises(BadInput, match=r"it has no train\.draft_tokens"):
        validate(job_class, document | {"train": {"draft_tokens": 2}}, "f")


def test_an_evaluation_keeps_only_the_new_keys_that_say_so(monkeypatch):
    monkeypatch.setattr("clusterctl.common.config.evaluation.Train", NewTrain)
    document = DOCUMENT | {"task": "eval", "train": {"plain": 2, "draft_tokens": 3}}
    train = with_new_keys(EvalJob).model_validate(document).train
    assert (train.plain, train.draft_tokens) == (7, 3)


def test_a_new_input_is_shipped_and_may_name_a_run(new_job, tmp_path):
    (tmp_path / "hints.py").write_text("def hint(): pass\n")
    job = new_job.model_validate(DOCUMENT | {"tutor": {"path": "run:big", "hints": "hints.py:hint"}})

    gathered = pack.gather(job, tmp_path)
    assert gathered.job.tutor.hints == "./inputs/tutor.hints/hints.py:hint"
    assert gathered.files["inputs/tutor.hints/hints.py"] == tmp_path / "hints.py"
    assert run_sources.named(job) == {"tutor.path": "run:big"}


def test_the_runner_knows_every_key_that_names_an_input():
    found = {}
    for engine in engines_by_task().values():
        for key, marker in keys.marked(engine.model, keys.NamesInput).items():
            found[key] = marker.kind
    assert found == record.KINDS, "the runner cannot import the job classes; add the key to record.KINDS"


@pytest.mark.parametrize("document", [{}, {"task": "later"}, {"engine": "later", "task": ["x"]}])
def test_a_damaged_or_later_job_can_still_be_compared(document):
    assert issubclass(job_classes.stored_class(document), Section)
    assert 'name: not set -> "a"' in comparison.changed_settings({}, document | {"name": "a"})
    assert comparison.changed_settings(document, document) == []
