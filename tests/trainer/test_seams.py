"""The loop runs any objective."""

import numpy as np

from clusterctl.trainer import loop, tasks
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.rollout.passes import Passes
from clusterctl.trainer.rollout.source import SynchronousSource
from clusterctl.trainer.workers.learner import TokenLoss
from clusterctl.trainer.workers.role_table import POLICY
from tests.trainer.inprocess import LocalSlots, outcome, resolve, train


class Imitation:
    """Raises the likelihood of whatever was sampled."""

    def __init__(self, job):
        self.job, self.roles, self.seen = job, [POLICY], []

    def prepare(self, workers, batch, step, steps, rng):
        self.seen.append(batch.episodes)
        return batch

    def update(self, workers, batch):
        packs = Passes(workers, batch).plan(POLICY, list(range(len(batch)))).packs()
        [rank] = workers.start_update(POLICY, packs, int(batch.lengths.sum()), 1e-2)()
        return {"loss": rank.sums["loss"] / int(batch.lengths.sum())}

    def loss(self, role, model, pack):
        logprobs = model(pack, 1.0)[0]
        return TokenLoss(-logprobs, logprobs, {"loss": -logprobs})


def test_another_objective_trains_with_only_its_own_roles(settings, tmp_path, monkeypatch):
    job = resolve(settings, train={"steps": 12}, placement={"critics": 1})
    objective = Imitation(job)
    monkeypatch.setitem(tasks.OBJECTIVES, "ppo", lambda _: objective)
    groups = train(job, tmp_path).groups
    [learner] = groups["learner"].members
    assert list(groups) == ["learner"] and list(learner.trained) == [POLICY]
    assert not learner.frozen
    assert outcome(tmp_path)[-1]["loss"] < outcome(tmp_path)[0]["loss"] - 0.1
    third = objective.seen[2]
    assert [episode.group for episode in third] == np.repeat(range(4), 4).tolist()
    assert all(episode.versions == [2] * episode.length for episode in third)


def test_the_forward_passes_have_started_when_the_scorer_runs(settings, tmp_path, monkeypatch):
    job = resolve(settings, train={"steps": 1})
    slots, calls = LocalSlots(job), []

    def score(*args, score=SynchronousSource.score):
        calls.append(list(slots.groups["learner"].calls))
        return score(*args)

    monkeypatch.setattr(SynchronousSource, "score", score)
    loop.train(job, tmp_path, "fresh", lambda *_: slots)
    _, before, _ = calls  # between two evaluations
    assert before[-3:] == ["poll", "forward reference", "forward critic"]


def test_tokens_that_were_not_sampled_are_read_but_not_predicted():
    pack = Pack.from_sequences([([1, 2, 3, 4, 5], [1, 4]), ([6, 7], [1])])
    assert pack.tokens.tolist() == [1, 2, 3, 4, 6]
    assert (pack.tokens[pack.logit_indexes].tolist(), pack.targets.tolist()) == ([1, 4, 6], [2, 5, 7])
