"""An environment's reward, and a sum of rewards, are scorers like any other."""

from types import SimpleNamespace

import pytest

from clusterctl.errors import Error
from clusterctl.rewards import grade
from clusterctl.rewards.base import Completion, Grade
from clusterctl.rewards.episodes import episode_scorer
from clusterctl.rewards.results import grade_of


class Fixed:
    """Gives every completion the same grade."""

    def __init__(self, given):
        self.given = given

    def grade(self, completions):
        return [self.given] * len(completions)


def score_episode(returned, reward_scorer, has_get_reward=True):
    """Returns the grade of an episode whose `get_reward` returned this value."""
    environments = SimpleNamespace(name="Shop", description=SimpleNamespace(get_reward=has_get_reward))
    completion = Completion("6 * 7?", "42", "42", environment_grade=grade_of(returned))
    [found] = grade(episode_scorer(environments, reward_scorer), [completion])
    return found


@pytest.mark.parametrize(
    ("returned", "other", "expected"),
    [
        (2, None, Grade(2)),
        (2, Grade(0.5), Grade(2.5, {"environment": 2})),
        ({"score": 2, "a": 1}, Grade(0.5, {"b": 3}), Grade(2.5, {"environment": 2, "a": 1, "b": 3})),
        (None, Grade(0.5), Grade(0.5)),
        (2, Grade(None), Grade(2, {"environment": 2})),
        (None, Grade(None), Grade(None)),
    ],
)
def test_an_episode_earns_the_sum_of_the_rewards_that_have_a_verdict(returned, other, expected):
    assert score_episode(returned, other and Fixed(other)) == expected


def test_an_environment_without_get_reward_adds_nothing():
    assert score_episode(None, Fixed(Grade(0.5)), has_get_reward=False) == Grade(0.5)


def test_a_get_reward_that_returns_no_number_is_named():
    with pytest.raises(Error, match=r"Shop\.get_reward returned 'high'; it must return one finite number"):
        score_episode("high", Fixed(Grade(0.5)))


def test_a_failed_term_is_warned_of_once_with_its_own_fallback(capsys):
    found = score_episode(2, Fixed(Grade(-1, error="it crashed")))
    assert (found.total, found.error) == (1, "it crashed")
    assert "".join(capsys.readouterr()).count("1 of 1 rewards failed, and count as -1: it crashed") == 1
