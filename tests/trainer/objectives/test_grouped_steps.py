"""A whole PPO step on groups that share their prompts."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from clusterctl.rewards.base import Grade
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout import passes
from clusterctl.trainer.rollout.batch import RolloutBatch
from tests.trainer import tiny
from tests.trainer.inprocess import resolve
from tests.trainer.objectives.steps import episode, workers_of


def episodes(seed):
    """Four groups of four. After the common tokens, some have others before their first sampled one."""
    rng, found = random.Random(seed), []
    for group in range(4):
        prompt = rng.choices(range(len(tiny.WORDS)), k=rng.randint(2, 12))
        for _ in range(4):
            tokens = prompt + rng.choices(range(3), k=rng.randint(1, 6))
            places = [at for at in range(len(prompt), len(tokens) - 1) if rng.random() < 0.6]
            found.append(episode(tokens, [*places, len(tokens) - 1], group, Grade(rng.random())))
    return found


def take_step(job, seed):
    workers, ppo = workers_of(job), Ppo(job)
    workers.exact = False
    prepared = ppo.prepare(workers, RolloutBatch(episodes(seed)), 1, 1, np.random.default_rng(seed))
    return ppo.update(workers, prepared), prepared.old_log_prob, prepared.ref_log_prob


@pytest.mark.parametrize(
    ("seed", "train"), [*enumerate([{}, {"micro_tokens": 20}, {"micro_batch": 2}, {"batch": 2}])]
)
@pytest.mark.long
def test_a_step_is_the_same_as_without_sharing(settings, monkeypatch, seed, train):
    job = resolve(settings, train=train | {"lr": 1e-4}, algorithm={"max_mismatch": 100.0})
    metrics, *tables = take_step(job, seed)
    monkeypatch.setattr(passes, "shared_length", lambda *_: 0)
    expected, *whole = take_step(job, seed)
    assert metrics == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert_close(tables, whole)


def test_each_prompt_is_packed_once_and_each_minibatch_once_for_all_passes(settings, monkeypatch):
    job, packs = resolve(settings, train={"batch": 8}, algorithm={"max_mismatch": 100.0}), []
    workers, ppo = workers_of(job), Ppo(job)
    prompts = [[3 + group] * 10 for group in range(4)]
    batch = RolloutBatch(
        [episode([*prompts[row // 4], 1, 2], [10, 11], row // 4, Grade(row)) for row in range(16)]
    )
    monkeypatch.setattr(
        Pack,
        "from_sequences",
        lambda *args, build=Pack.from_sequences: packs.append(build(*args)) or packs[-1],
    )
    ppo.update(workers, ppo.prepare(workers, batch, 1, 1, np.random.default_rng(0)))
    assert [len(pack.tokens) for pack in packs] == [2 * 10 + 8] * 2


def test_minibatches_hold_whole_groups_and_single_samples_are_shuffled_as_rows():
    batch = RolloutBatch(episodes(0))
    groups = torch.tensor(batch.minibatches(8, np.random.default_rng(0))).view(4, 4) // 4
    assert sorted(groups.tolist()) == [[group] * 4 for group in range(4)] != groups.tolist()
    singles = RolloutBatch([episode([1, 2], [1], group) for group in range(16)])
    expected = np.random.default_rng(0).permutation(16).tolist()
    assert singles.minibatches(16, np.random.default_rng(0)) == [expected]
