"""The PPO step on tokens that older weights sampled."""

import numpy as np
import pytest
from torch.testing import assert_close

from clusterctl.errors import Error
from clusterctl.rewards.base import Grade
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.episode import Episode
from tests.trainer import tiny
from tests.trainer.inprocess import resolve
from tests.trainer.objectives.steps import sampled, with_sequence, workers_of

STEP = 3


def aged(episode: Episode, count: int, version: int = STEP - 2, error: float = 0) -> Episode:
    """Its first `count` tokens are of `version`, and were far less likely then. All are off by `error`."""
    stale = np.arange(episode.length) < count
    logprobs, versions = episode.logprobs - 2.0 * stale - error, np.where(stale, version, STEP - 1)
    return with_sequence(episode, logprobs=logprobs.tolist(), versions=versions.tolist())


def take_step(settings, counts, version=STEP - 2, error=0, **algorithm):
    job = resolve(settings, rollout={"lag": 1}, train={"batch": 4}, algorithm=algorithm)
    workers, ppo = workers_of(job), Ppo(job)
    assert workers.exact
    fresh = sampled(workers, tiny.pairs(16), [Grade(row % 3) for row in range(16)])
    batch = RolloutBatch([aged(one, count, version, error) for one, count in zip(fresh, counts, strict=True)])
    prepared = ppo.prepare(workers, batch, STEP, 4, np.random.default_rng(0))
    metrics = ppo.update(workers, prepared)
    assert_close(prepared.old_log_prob, RolloutBatch(fresh).rollout_log_prob)
    return metrics, workers.learners.calls


@pytest.mark.parametrize("kl_in", ["reward", "loss"])
def test_stale_tokens_get_their_old_logprobs_from_the_learners_and_are_no_mismatch(settings, kl_in):
    metrics, calls = take_step(settings, [1, 0, 0, 0] * 4, kl_in=kl_in)
    assert "forward policy" in calls
    assert metrics["rollout/gap"] < 1e-5
    assert 0 < metrics["policy/capped"] < 0.2


def test_with_no_current_token_there_is_no_gap(settings):
    metrics, _ = take_step(settings, [99] * 16)
    assert "rollout/gap" not in metrics
    assert metrics["policy/capped"] == 1


def test_current_rows_of_an_exact_sampler_need_no_pass(settings):
    metrics, calls = take_step(settings, [0] * 16)
    assert "forward policy" not in calls
    assert metrics["policy/capped"] == 0


def test_the_few_current_tokens_of_a_lagged_step_do_not_end_the_run(settings):
    metrics, _ = take_step(settings, [1] * 16, error=0.5, max_mismatch=0.1, kl_in="reward")
    assert metrics["rollout/gap"] == pytest.approx(0.5, abs=1e-4)


def test_current_tokens_that_disagree_still_end_the_run(settings):
    with pytest.raises(Error, match="differ from the trainer's by 2 a token"):
        take_step(settings, [99] * 16, version=STEP - 1)
