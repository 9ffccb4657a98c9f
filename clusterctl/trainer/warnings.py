"""Warnings from a step's metrics."""

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import Metrics, warn

EARLY_STEPS = 10  # later, equal rewards more likely mean that the task is solved


class Warnings:
    """Warns, once for each kind, of signs that a run will learn nothing."""

    def __init__(self, job: TrainJob) -> None:
        self.job = job
        self.given: set[str] = set()

    def check(self, metrics: Metrics) -> None:
        """Gives the warnings that one step's metrics call for."""
        share = metrics.get("reward/unscored")
        if share:
            self._warn_once(
                "unscored",
                f"the reward returned None for {share:.0%} of the responses of step {metrics['step']}, which "
                "are not learned from; if they are wrong answers, return 0",
            )
        if "reward/mean" not in metrics:  # the task has no reward
            return
        rollout = self.job.sampling.rollout
        if metrics["step"] <= EARLY_STEPS and metrics["reward/min"] == metrics["reward/max"]:
            self._warn_once(
                "flat",
                f"every response of step {metrics['step']} got the reward {metrics['reward/max']:g}, which "
                "teaches nothing; if that goes on, check the reward and data.answer against samples.jsonl",
            )
        if metrics["response/cut_off"] > rollout.warn_cut_off:
            self._warn_once(
                "cut off",
                f"{metrics['response/cut_off']:.0%} of the responses of step {metrics['step']} were cut off "
                f"at rollout.max_new_tokens = {rollout.max_new_tokens}; "
                "raise it if the reward needs their ends",
            )

        most_dropped = (rollout.refill_rounds - 1) * rollout.prompts
        if most_dropped > 0 and metrics.get("rollout/dropped") == most_dropped:
            self._warn_once(
                "refill",
                f"step {metrics['step']} has dropped {metrics['rollout/dropped']} groups of equal rewards, "
                f"all that rollout.refill_rounds = {rollout.refill_rounds} allows, so it may train on "
                "such groups too; the prompts are too easy or too hard for the model",
            )

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self.given:
            self.given.add(kind)
            warn(text)
