"""Reward rules, and the scorers that run a rule, a function, a model or an HTTP service."""

from __future__ import annotations

from typing import TYPE_CHECKING

from clusterctl.rewards.base import Scorer
from clusterctl.rewards.maths import math_reward

if TYPE_CHECKING:
    from clusterctl.config.ppo import Reward

__all__ = ["Scorer", "load_scorer", "math_reward"]


def load_scorer(reward: Reward, gpu: bool = True) -> Scorer:
    """The scorer that a job's [reward] asks for. Each kind's libraries are imported only if it is used.

    A reward model takes a GPU if it sees one, so a caller that holds none passes `gpu=False`.
    """
    if reward.model is not None:
        from clusterctl.rewards.model import ModelScorer

        return ModelScorer(reward.model, gpu)
    if reward.url is not None:
        from clusterctl.rewards.service import ServiceScorer

        return ServiceScorer(reward.url, reward.timeout, reward.retries, reward.workers)

    from clusterctl.rewards.function import FunctionScorer, RuleScorer

    if reward.function is not None:
        return FunctionScorer(reward.function, reward.timeout, reward.workers)
    return RuleScorer(reward.timeout, reward.workers)
