"""Against the numbers that verl gave, and against the definitions."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from clusterctl.common.config.training import Train
from clusterctl.rewards.base import Grade
from clusterctl.trainer.objectives import advantages, learning_rate, losses
from clusterctl.trainer.rollout.batch import RolloutBatch
from tests.trainer.objectives.steps import advantages_of, algorithm_of, episode


def stored(name):
    return json.loads((Path(__file__).parents[2] / f"fixtures/verl_{name}.json").read_text())


def table(rows):
    return pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], batch_first=True)


def flat(rows):
    return torch.tensor([number for row in rows for number in row])


ADVANTAGES = stored("advantages")
MASK = table([[1] * length for length in ADVANTAGES["lengths"]]).bool()
EPISODES = [
    episode([0] * (length + 1), list(range(1, length + 1)), index // ADVANTAGES["samples"], Grade(0.0))
    for index, length in enumerate(ADVANTAGES["lengths"])
]


def at_the_last_tokens(scores):
    zeros = torch.zeros(MASK.shape)
    return algorithm_of(kl_coef=0).token_rewards(RolloutBatch(EPISODES), scores, zeros, zeros)


def estimate(rewards, values, **algorithm):
    return advantages_of(EPISODES, rewards, values, **algorithm)


@pytest.mark.parametrize("case", ADVANTAGES["gae"], ids=lambda case: f"gamma {case['gamma']}")
def test_gae_matches_verl(case):
    values = table(ADVANTAGES["values"]) + 9 * ~MASK  # what lies past the end must not count
    found = estimate(table(ADVANTAGES["rewards"]), values, gamma=case["gamma"], lam=case["lambda"])
    assert_close(found, (table(case["advantages"]), table(case["returns"])))


@pytest.mark.parametrize("case", ADVANTAGES["reinforce++"], ids=lambda case: f"gamma {case['gamma']}")
def test_reinforce_plus_plus_matches_verl(case):
    rewards = table(ADVANTAGES["rewards"])
    found = estimate(rewards, 0 * rewards, advantage="reinforce++", gamma=case["gamma"], lam=0.5)
    assert_close(found, (table(case["advantages"]), table(case["returns"])))


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
def test_group_estimators_match_verl(name):
    zeros = torch.zeros(MASK.shape)
    outcomes = at_the_last_tokens(torch.tensor(ADVANTAGES["scores"]))
    for source, rewards in (("from_scores", outcomes), ("from_rewards", table(ADVANTAGES["rewards"]))):
        assert_close(estimate(rewards, zeros, advantage=name)[0], table(ADVANTAGES[name][source]))


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
@given(score=st.floats(-1000, 1000, width=32))
def test_a_group_of_equal_rewards_teaches_nothing(name, score):
    zeros = torch.zeros(MASK.shape)
    rewards = at_the_last_tokens(torch.full((len(MASK),), score))
    assert estimate(rewards, zeros, advantage=name)[0].abs().max() < 1e-6


def test_kl_and_token_rewards_match_verl():
    verl = stored("kl")
    policy, reference = table(verl["log_probs"]), table(verl["ref_log_probs"])
    for name in ("k1", "k2", "k3"):
        assert_close(losses.kl(policy, reference, name), table(verl[name]))
    algorithm = algorithm_of(kl_coef=verl["kl_coef"], kl_in="reward", kl_estimator="k1")
    rewards = algorithm.token_rewards(RolloutBatch(EPISODES), torch.tensor(verl["scores"]), policy, reference)
    assert_close(rewards.float(), table(verl["token_rewards"]))


@pytest.mark.parametrize("case", range(4))
def test_the_policy_loss_matches_verl(case):
    verl = stored("policy_loss")
    case = verl["cases"][case]
    new, old = flat(verl["log_probs"]).requires_grad_(), flat(verl["old_log_probs"])
    weights = losses.mismatch_weights(old, flat(verl["sampler_log_probs"]), verl["weight_cap"])
    assert_close(weights, flat(verl["weights"]))
    token_losses, metrics = losses.ppo_loss(
        new, old, flat(verl["advantages"]), verl["clip"], verl["clip"], case["dual_clip"] or 1e9
    )
    loss = (token_losses * weights if case["weighted"] else token_losses).mean()
    assert loss.item() == pytest.approx(case["loss"], abs=1e-6)
    assert_close(torch.autograd.grad(loss, new)[0], flat(case["gradient"]))
    assert metrics["clipped"].float().mean().item() == pytest.approx(case["clip_fraction"])


def test_the_value_loss_matches_verl():
    verl = stored("value_loss")
    new = flat(verl["values"]).requires_grad_()
    token_losses, metrics = losses.value_loss(
        new, flat(verl["old_values"]), flat(verl["returns"]), verl["clip"]
    )
    assert token_losses.mean().item() == pytest.approx(verl["loss"], abs=1e-6)
    assert_close(torch.autograd.grad(token_losses.mean(), new)[0], flat(verl["gradient"]))
    assert metrics["clipped"].float().mean().item() == pytest.approx(verl["clip_fraction"])


def test_a_single_token_whitens_to_zero():
    assert advantages.whiten(torch.tensor([[3.0]]), torch.tensor([[True]])).item() == 0


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules_follow_the_warm_up(schedule, factors):
    train = Train(schedule=schedule, warmup_steps=2)
    found = [learning_rate.rate_factor(train, done, 6) for done in range(6)]
    assert found == pytest.approx([0.5, 1, *factors], abs=1e-4)
