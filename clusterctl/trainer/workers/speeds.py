"""Estimates the samplers' relative speeds from their polls.

No single rate is the speed: a small batch gives many rounds a second and few tokens, and long prompts lower
both. By tokens a second, a sampler that got less work would look slower, and get less still. So a poll's
time is taken to be a weighted sum of its rounds, tokens and prefill, over the sampler's speed.
"""

import numpy as np

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder.records import note
from clusterctl.trainer.sampling import PollResult

# A relative speed below these is more than noise. A CPU's cores serve other processes too.
ALIKE = {"cuda": 0.87, "cpu": 0.5}
ALIKE_BY_FIT = {"cuda": 0.75, "cpu": 0.5}  # lower, since the fit leaves out what a long context costs
FIT_POLLS = 64  # that each sampler needs before the fit alone can show one to be slow
PROOF_SECONDS = 2.0  # of decoding, before a sampler can count as slow
REFIT_SECONDS = 0.5  # of decoding, between two fits
MEMORY_SECONDS = 60.0  # after which the polls so far count half
FIT_STEPS = 100
SLOWEST = 0.01  # the lowest relative speed
TINY = 1e-30  # prevents a division by zero


class Speeds:
    """The relative speed of each sampler.

    All count as equally fast until one is clearly slower, since equal shares keep a run repeatable.
    """

    def __init__(self, job: SamplingJob, samplers: int) -> None:
        self.relative = [1.0] * samplers  # the fastest has 1
        self.differ = False  # whether one has been found to be slower
        self.is_measured = job.rollout.balance and samplers > 1
        self.device = job.placement.device or "cpu"
        self.polls = np.zeros(samplers, int)
        # A poll is a vector of its seconds, rounds, tokens and prefill. Each sampler's longest poll is
        # left out of its sums, since that may be a warm-up or a stall.
        self.longest = np.zeros((samplers, 4))
        self.sums = np.zeros((samplers, 4))  # of each sampler's other polls
        self.products = np.zeros((samplers, 4, 4))  # the sums of their outer products
        self.unfitted = 0.0  # seconds of decoding since the last fit

    def record(self, sampler: int, result: PollResult) -> None:
        """Adds a poll to a sampler's sums, and estimates the speeds again if that is due."""
        if not self.is_measured or not result.tokens:
            return

        poll = np.array([result.seconds, result.rounds, result.tokens, result.prefilled])
        if result.seconds > self.longest[sampler, 0]:
            longest_so_far = self.longest[sampler].copy()
            self.longest[sampler] = poll
            poll = longest_so_far

        self.polls[sampler] += 1
        self.sums[sampler] += poll
        self.products[sampler] += np.outer(poll, poll)
        self.unfitted += poll[0] / len(self.relative)

        all_have_polls = self.sums[:, 0].all()
        if self.unfitted >= REFIT_SECONDS and all_have_polls:
            self._update_speeds()

    def _update_speeds(self) -> None:
        """Fits the speeds, and adopts them once one sampler is clearly slower."""
        self.unfitted = 0.0
        speeds = self._fit()
        if self.differ:
            self.relative = speeds.tolist()
        elif self._one_is_slower(speeds):
            self.relative = speeds.tolist()
            self.differ = True
            ratio = " : ".join(f"{speed:.2f}" for speed in self.relative)
            note(
                f"the samplers' speeds are as {ratio}, so "
                "faster ones now get more prompts; set rollout.balance = false for a run that repeats exactly"
            )

        if self.sums[:, 0].max() > MEMORY_SECONDS:
            self.sums /= 2
            self.products /= 2

    def _one_is_slower(self, fitted: np.ndarray) -> bool:
        """Returns whether any sampler is clearly slower than another.

        Whatever the weights are, a sampler is slower if each of its three rates is. Under a lag, work piles
        up at a slow sampler, and its large batches raise its rates. Then only the fitted speeds show it.
        """
        seconds = self.sums[:, 0]
        rates = self.sums[:, 1:] / seconds[:, None]
        is_rate_lower = rates[:, None] <= ALIKE[self.device] * rates[None]  # [sampler, other sampler, rate]
        by_rates = is_rate_lower.all(2).any(1)
        by_fit = (fitted < ALIKE_BY_FIT[self.device]) & (self.polls.min() >= FIT_POLLS)
        is_slow = (by_rates | by_fit) & (seconds >= PROOF_SECONDS)
        return bool(is_slow.any())

    def _fit(self) -> np.ndarray:
        """Returns the speeds that best explain the polls' times. It fits the weights and speeds in turn."""
        speeds = np.array(self.relative)
        seconds = self.sums[:, 0]
        work = self.sums[:, 1:]
        gram = self.products[:, 1:, 1:].sum(0)
        weights = 1 / (work.sum(0) + 1)
        # This is least squares by multiplicative updates, which keep the weights positive.
        for _ in range(FIT_STEPS):
            weights *= speeds @ self.products[:, 0, 1:] / (gram @ weights + TINY)
            speeds = work @ weights / seconds
            speeds /= speeds.max()
        return speeds.clip(SLOWEST)
