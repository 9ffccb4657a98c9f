"""Ends a run whose reward has stopped giving scores."""

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.rewards.base import MOST_FAILED_STEPS
from clusterctl.trainer.rollout.source import RewardFailed

LEAST_PROMPTS = 16  # in a row that must get None before the run ends; a few may do so by chance


class RewardWatch:
    """Counts the consecutive steps in which no response got a score."""

    def __init__(self, job: TrainJob) -> None:
        self.prompts = job.rows_per_step
        self.steps = 0  # checked so far
        self.unscored_steps = 0  # how many of the last steps had no score
        self.failed = False  # in one of those the reward failed, and did not only return None

    def check(self, metrics: Metrics) -> None:
        """Raises RewardFailed after a few steps with no score, or at the end of a run that never had one."""
        failed = metrics.get("reward/failed", 0)
        self.steps += 1
        if failed + metrics.get("reward/unscored", 0) < 1 - 1e-9:
            self.unscored_steps = 0
            self.failed = False
            return

        self.unscored_steps += 1
        self.failed = self.failed or failed > 0
        is_no_chance = self.failed or self.unscored_steps * self.prompts >= LEAST_PROMPTS
        has_lasted = self.unscored_steps >= MOST_FAILED_STEPS and is_no_chance
        ends_without_a_score = self.unscored_steps == self.steps and metrics["step"] == metrics["steps"]
        if has_lasted or ends_without_a_score:
            cause = "failed on" if self.failed else "returned None for"
            steps = f"{self.unscored_steps} steps in a row" if self.unscored_steps > 1 else "its step"
            raise RewardFailed(
                f"the reward {cause} every response of {steps}, so the run learns nothing; "
                "see the warnings in its log, fix the reward, and resume"
            )
