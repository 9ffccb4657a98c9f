"""Runs a reward model on GPUs. Each critic's GPU, or else each learner's, has a copy and scores a share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from clusterctl.common.config.reward import Reward
from clusterctl.rewards import load_scorer
from clusterctl.rewards.base import Completion, Grade
from clusterctl.trainer.model import attention
from clusterctl.trainer.workers.placement_group import Slots


class RewardModel:
    """The actor that holds one copy of the reward model."""

    def __init__(self, reward: Reward) -> None:
        attention.avoid_cudnn()
        self.scorer = load_scorer(reward)

    def grade(self, share: list[Completion]) -> list[Grade]:
        return self.scorer.grade(share)


class RemoteScorer:
    """The driver's scorer for a reward model on GPUs. It deals the completions out to the copies."""

    def __init__(self, reward: Reward, slots: Slots) -> None:
        """Starts loading the copies. `loaded()` waits for them."""
        self.group = slots.start("reward model", RewardModel, slots.critics or slots.learners)
        self.loaded = self.group.construct([partial(RewardModel, reward)] * len(self.group))

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        self.loaded()
        # A row and an environment may be large, and a reward model reads neither.
        stripped = [replace(completion, row={}, environment={}) for completion in completions]
        copies = min(len(self.group), len(stripped))
        shares = [stripped[first::copies] for first in range(copies)]
        grades_by_copy = self.group.scatter(RewardModel.grade, shares)()
        return [grades_by_copy[index % copies][index // copies] for index in range(len(stripped))]

    def close(self) -> None:
        """Does nothing, since the actors end with the job."""
