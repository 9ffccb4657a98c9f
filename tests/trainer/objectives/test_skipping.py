"""Passes that are left out: of groups with no advantage, and of the old log-probs. And each sampler's gap."""

import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from clusterctl.errors import Error
from clusterctl.rewards.base import Grade
from clusterctl.trainer.model import zero
from clusterctl.trainer.objectives import gap, skipping
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.batch import RolloutBatch
from tests.trainer import tiny
from tests.trainer.inprocess import resolve
from tests.trainer.objectives.steps import episode, sampled, with_sequence, workers_of

SAMPLES = 3
SOME_EQUAL = [[0.1] * 3, [0, 1, 0.5], [0.7, None, 0.7], [1, 1, 0], [None] * 3, [0.3] * 3]


def job_of(settings, algorithm=None, train=None):
    algorithm = {"advantage": "grpo", "kl_coef": 0.0} | (algorithm or {})
    rollout = {"prompts": len(SOME_EQUAL), "samples": SAMPLES}
    return resolve(
        settings, algorithm=algorithm, rollout=rollout, train={"batch": 18, "lr": 1e-3} | (train or {})
    )


def take_step(job, monkeypatch, scores=SOME_EQUAL, error=0.0):
    """Returns the metrics, each optimizer step's gradient, and the learner's calls."""
    rng, workers, gradients = random.Random(0), workers_of(job), []
    workers.exact = False

    def words():
        return rng.choices(range(len(tiny.WORDS)), k=rng.randint(2, 7))

    pairs = [(prompt, words()) for prompt in [words() for _ in scores] for _ in range(SAMPLES)]
    episodes = sampled(workers, pairs, [Grade(score) for group in scores for score in group])
    episodes = [with_sequence(e, logprobs=[value + error for value in e.logprobs]) for e in episodes]

    def step(model, rate, step=zero.ZeroModel.step):
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters.values()]))
        return step(model, rate)

    with monkeypatch.context() as patch:
        patch.setattr(zero.ZeroModel, "step", step)
        ppo = Ppo(job)
        prepared = ppo.prepare(workers, RolloutBatch(episodes), 1, 1, np.random.default_rng(0))
        return ppo.update(workers, prepared), gradients, workers.learners.calls


@pytest.mark.parametrize(
    ("algorithm", "train"),
    [
        ({}, {}),
        ({"advantage": "dr_grpo"}, {"batch": 6, "ppo_epochs": 2}),
        ({"advantage": "rloo", "loss": "cispo"}, {"batch": 6, "micro_batch": 2}),
        ({"loss": "gspo", "clip": 0.2}, {"batch": 9, "micro_tokens": 20}),
    ],
)
def test_skipping_groups_gives_the_same_gradients(settings, monkeypatch, algorithm, train):
    monkeypatch.setattr(gap, "LEAST_TOKENS", 1)
    job = job_of(settings, algorithm, train)
    metrics, gradients, _ = take_step(job, monkeypatch)
    monkeypatch.setattr(skipping, "is_exact", lambda _: False)
    whole, expected, _ = take_step(job, monkeypatch)
    assert metrics["policy/skipped"] > 0.4 and any(gradient.any() for gradient in expected)
    assert_close(gradients, expected, rtol=1e-3, atol=1e-5)
    for name in ("policy/loss", "policy/grad_norm", "policy/first_ratio", "entropy"):
        assert metrics[name] == pytest.approx(whole[name], abs=1e-4), name


@pytest.mark.parametrize("algorithm", [{"kl_coef": 0.1}, {"entropy_coef": 0.1}, {"advantage": "gae"}])
def test_nothing_is_skipped_where_every_token_has_a_gradient(settings, algorithm):
    assert not skipping.is_exact(job_of(settings, algorithm))


def test_a_broken_sampler_is_found_though_no_group_has_an_advantage(settings, monkeypatch):
    with pytest.raises(Error, match="do not compute the same model"):
        take_step(job_of(settings), monkeypatch, [[0] * 3] * 6, error=-1.0)


@given(
    st.lists(st.tuples(st.booleans(), st.integers(1, 200), st.integers(0, 2)), min_size=12, max_size=12),
    st.sampled_from([1, 2, 3, 4, 6]),
)
def test_the_rows_that_pass_hold_every_advantage_and_enough_for_the_learners_and_the_gap(rows, unit):
    episodes = [
        dataclasses.replace(episode([0] * (size + 1), list(range(1, size + 1))), sampler=sampler)
        for _, size, sampler in rows
    ]
    batch = RolloutBatch(episodes)
    advantages = torch.tensor([float(has) for has, *_ in rows])[:, None] * batch.mask
    kept = skipping.needed_episodes(batch, list(range(12)), advantages, unit, checks_gap=True)
    assert kept and len(kept) % unit == 0 and {at for at, row in enumerate(rows) if row[0]} <= set(kept)
    for sampler in range(3):
        tokens = [sum(rows[at][1] for at in some if rows[at][2] == sampler) for some in (kept, range(12))]
        assert tokens[0] >= min(gap.LEAST_TOKENS, tokens[1])


def test_the_samplers_log_probs_save_the_pass_and_are_what_the_ratio_is_clipped_against(
    settings, monkeypatch
):
    train = {"batch": 6, "lr": 1e-12}
    usual, _, calls = take_step(job_of(settings, train=train), monkeypatch, error=-0.2)
    assert "forward policy" in calls and (usual["policy/first_ratio"], usual["policy/clipped"]) == (1, 0)
    job = job_of(settings, {"old_logprobs": "sampler"}, train)
    metrics, _, calls = take_step(job, monkeypatch, error=-0.2)
    assert "forward policy" not in calls and metrics["policy/clipped"] > 0
    assert [metrics["policy/ratio"], metrics["rollout/gap"]] == pytest.approx([np.exp(0.2), 0.2], abs=1e-4)


def test_one_wrong_engine_cannot_hide_in_the_mean(settings):
    tokens = [0] * 301
    batch = RolloutBatch(
        [dataclasses.replace(episode(tokens, list(range(1, 301))), sampler=index) for index in range(4)]
    )
    engines = SimpleNamespace(name="sampler", slots=["n1", "n1", "n2", "n2"])
    workers = SimpleNamespace(job=job_of(settings), samplers=4, engines=engines, backend=None)

    def check(wrong):
        errors = torch.tensor([0.0, 0.0, wrong, 0.0])[:, None]
        return gap.check(workers, batch, batch.rollout_log_prob + errors, batch.mask, [0, 1, 2, 3])

    assert check(0.125) == {"rollout/gap": 0.03125} | {f"rollout/gap/{i}": 0.125 * (i == 2) for i in range(4)}
    with pytest.raises(Error, match=r"of sampler 2 on n2 differ from the trainer's by 0\.5"):
        check(0.5)
