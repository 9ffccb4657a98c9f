"""Ends a run whose reward has stopped giving scores."""

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.rewards.base import MOST_FAILED_STEPS
from clusterctl.trainer.rollout.source import RewardFailed

LEAST_PROMPTS = 16  # a reward may well return None for a few prompts in a row


class RewardWatch:
    def __init__(self, job: TrainJob) -> None:
        self.prompts = job.rows_per_step
        self.steps = 0  # that it has seen
        self.idle = 0  # the last so many of them had no score
        self.failed = False  # one of those had failures, and not only None

    def check(self, metrics: Metrics) -> None:
        """Raises RewardFailed after a few steps with no score, or at the end of a run that never had one."""
        failed = metrics.get("reward/failed", 0)
        self.steps += 1
        if failed + metrics.get("reward/unscored", 0) < 1 - 1e-9:
            self.idle = 0
            self.failed = False
            return
        self.idle += 1
        self.failed = self.failed or failed > 0
        is_long = self.idle >= MOST_FAILED_STEPS and (
            self.failed or self.idle * self.prompts >= LEAST_PROMPTS
        )
        if is_long or (self.idle == self.steps and metrics["step"] == metrics["steps"]):
            cause = "failed on" if self.failed else "returned None for"
            steps = f"{self.idle} steps in a row" if self.idle > 1 else "its step"
            raise RewardFailed(
                f"the reward {cause} every response of {steps}, so the run learns nothing; "
                "see the warnings in its log, mend the reward, and resume"
            )
