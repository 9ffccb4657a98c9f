"""A reward model on GPUs. Each learner's GPU, or each critic's, holds a copy and scores a share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from clusterctl.common.config.reward import Reward
from clusterctl.rewards import load_scorer
from clusterctl.rewards.base import Completion, Grade
from clusterctl.trainer.model import attention
from clusterctl.trainer.workers.placement_group import Slots


class RewardModel:
    """The actor. `RemoteScorer` calls it from the driver."""

    def __init__(self, reward: Reward) -> None:
        attention.avoid_cudnn()
        self.scorer = load_scorer(reward)

    def grade(self, share: list[Completion]) -> list[Grade]:
        return self.scorer.grade(share)


class RemoteScorer:
    def __init__(self, reward: Reward, site: Slots) -> None:
        self.group = site.start("reward model", RewardModel, site.critics or site.learners)
        self.loaded = self.group.construct([partial(RewardModel, reward)] * len(self.group))

    def grade(self, completions: Sequence[Completion]) -> list[Grade]:
        self.loaded()
        todo = [replace(one, row={}, environment={}) for one in completions]  # these may be large
        count = min(len(self.group), len(todo))
        shares = self.group.scatter(RewardModel.grade, [todo[first::count] for first in range(count)])()
        return [shares[index % count][index // count] for index in range(len(todo))]

    def close(self) -> None:
        """Its actors end with the job."""
