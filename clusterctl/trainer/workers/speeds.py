"""Tells from their polls how fast the samplers are, beside each other.

No single rate is the speed: a small batch gives many rounds a second and few tokens, and long prompts lower
both. By tokens a second, a sampler that got less work would look slower, and get less still. So a poll's
time is taken to be a weighted sum of its rounds, tokens and prefill, over the sampler's speed.
"""

import numpy as np

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder.records import note
from clusterctl.trainer.sampling import PollResult

ALIKE = {"cuda": 0.87, "cpu": 0.5}  # a lower speed is no noise; a CPU's cores serve other processes too
ALIKE_BY_FIT = {"cuda": 0.75, "cpu": 0.5}  # the fit leaves out what a long context costs
FIT_POLLS = 64  # of each sampler, before the fit alone can call one slow
PROOF_SECONDS = 2.0  # of decoding, before a sampler can count as slow
REFIT_SECONDS = 0.5
MEMORY_SECONDS = 60.0  # after which the polls so far count half
FIT_STEPS = 100
SLOWEST = 0.01
TINY = 1e-30


class Speeds:
    """The samplers count as alike, which keeps a run repeatable, until one is proved slower."""

    def __init__(self, job: SamplingJob, samplers: int) -> None:
        self.relative = [1.0] * samplers  # the fastest has 1
        self.differ = False
        self.is_measured = job.rollout.balance and samplers > 1
        self.device = job.placement.device or "cpu"
        self.polls = np.zeros(samplers, int)
        # A poll is its seconds, rounds, tokens and prefill. The longest may be a warm-up or a stall.
        self.longest = np.zeros((samplers, 4))
        self.sums = np.zeros((samplers, 4))  # of its other polls
        self.products = np.zeros((samplers, 4, 4))  # the sums of their outer products
        self.unfitted = 0.0  # seconds

    def record(self, sampler: int, result: PollResult) -> None:
        if not (self.is_measured and result.tokens):
            return
        poll = np.array([result.seconds, result.rounds, result.tokens, result.prefilled])
        if result.seconds > self.longest[sampler, 0]:
            poll, self.longest[sampler] = self.longest[sampler].copy(), poll
        self.polls[sampler] += 1
        self.sums[sampler] += poll
        self.products[sampler] += np.outer(poll, poll)
        self.unfitted += poll[0] / len(self.relative)
        if self.unfitted >= REFIT_SECONDS and self.sums[:, 0].all():
            self._judge()

    def _judge(self) -> None:
        self.unfitted = 0.0
        speeds = self._fit()
        if self.differ:
            self.relative = speeds.tolist()
        elif self._one_is_slower(speeds):
            self.relative = speeds.tolist()
            self.differ = True
            note(
                f"the samplers' speeds are as {' : '.join(f'{speed:.2f}' for speed in self.relative)}, so "
                "faster ones now get more prompts; set rollout.balance = false for a run that repeats exactly"
            )
        if self.sums[:, 0].max() > MEMORY_SECONDS:
            self.sums /= 2
            self.products /= 2

    def _one_is_slower(self, fitted: np.ndarray) -> bool:
        """Whatever the weights are, a sampler is slower than another if each of its three rates is.

        Under a lag, work piles up at a slow one, and its large batches hide that. Then it takes the fit.
        """
        seconds = self.sums[:, 0]
        rates = self.sums[:, 1:] / seconds[:, None]
        by_rates = (rates[:, None] <= ALIKE[self.device] * rates[None]).all(2).any(1)
        by_fit = (fitted < ALIKE_BY_FIT[self.device]) & (self.polls.min() >= FIT_POLLS)
        return bool(((by_rates | by_fit) & (seconds >= PROOF_SECONDS)).any())

    def _fit(self) -> np.ndarray:
        """Fits the weights and the speeds in turn."""
        speeds = np.array(self.relative)
        seconds = self.sums[:, 0]
        work = self.sums[:, 1:]
        gram = self.products[:, 1:, 1:].sum(0)
        weights = 1 / (work.sum(0) + 1)
        for _ in range(
            FIT_STEPS
        ):  # least squares, by multiplicative updates, which keep the weights positive
            weights *= speeds @ self.products[:, 0, 1:] / (gram @ weights + TINY)
            speeds = work @ weights / seconds
            speeds /= speeds.max()
        return speeds.clip(SLOWEST)
