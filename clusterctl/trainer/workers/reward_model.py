"""A reward model on GPUs. Each learner's GPU, or each critic's, holds a copy and scores a share."""

from functools import partial

from clusterctl.config.ppo import Reward
from clusterctl.rewards import load_scorer
from clusterctl.rewards.base import Answers, Sample, Texts, samples
from clusterctl.trainer.model import attention
from clusterctl.trainer.workers.actors import Slots


class RewardModel:
    """The actor. `RemoteScorer` calls it from the driver."""

    def __init__(self, reward: Reward) -> None:
        attention.avoid_cudnn()
        self.scorer = load_scorer(reward)

    def score(self, prompts: Texts, responses: Texts, answers: Answers) -> list[float]:
        return self.scorer.score(prompts, responses, answers)

    def score_share(self, share: list[Sample]) -> list[float]:
        return self.score(*zip(*share, strict=True))


class RemoteScorer:
    def __init__(self, reward: Reward, site: Slots) -> None:
        self.group = site.start("reward model", RewardModel, site.critics or site.learners)
        self.loaded = self.group.construct([partial(RewardModel, reward)] * len(self.group))

    def score(self, prompts: Texts, responses: Texts, answers: Answers) -> list[float]:
        self.loaded()
        todo = samples(prompts, responses, answers)
        count = min(len(self.group), len(todo))
        shares = self.group.scatter(RewardModel.score_share, [todo[first::count] for first in range(count)])()
        return [shares[index % count][index // count] for index in range(len(todo))]

    def close(self) -> None:
        """Its actors end with the job."""
