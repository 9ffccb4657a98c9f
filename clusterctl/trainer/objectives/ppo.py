"""PPO and its critic-free relatives: estimate advantages, then optimize the clipped loss in minibatches."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, zip_longest
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.trainer.model.logprobs import LossAhead
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives import algorithms, gap, skipping
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.source import RewardFailed
from clusterctl.trainer.workers.learner import TokenLoss
from clusterctl.trainer.workers.role_table import CRITIC, POLICY, REFERENCE
from clusterctl.trainer.workers.roles import Workers

SCALE_FREE = ("grpo", "reinforce++")  # these divide by the rewards' spread, and have no critic
LARGEST_RAW_SCORE = 1e12
OF_COMPUTED_TOKENS = ("ratio", "clipped", "capped")  # these metrics are not known for a row that is skipped


class Minibatch(NamedTuple):
    """The rows of one optimizer step."""

    rows: list[int]
    computed: list[int]  # those that pass through the models; the others have no gradient


@dataclass(frozen=True)
class Experience:
    """One step's trajectories, ready to train on. Each tensor is a table of `RolloutBatch`."""

    batch: RolloutBatch
    minibatches: list[Minibatch]  # through all epochs
    rates: dict[str, float]  # the learning rate of each role that trains in this step
    current: Tensor  # true for the tokens that the policy's present weights sampled
    old: Tensor  # the policy's log-probs before this step; the first update may fill in its own rows
    recomputed: list[int]  # the rows whose `old` comes from the learners; the rest have the sampler's
    reference: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class Ppo:
    """Implements `Objective`."""

    def __init__(self, job: PpoJob) -> None:
        self.job = job
        self.algorithm = job.algorithm
        self.roles = [POLICY] + [REFERENCE] * (job.algorithm.kl_coef > 0) + [CRITIC] * job.has_critic
        self.kl_place = job.algorithm.kl_place if REFERENCE in self.roles else None

    def prepare(
        self, workers: Workers, batch: RolloutBatch, step: int, steps: int, rng: np.random.Generator
    ) -> Experience:
        size = self.job.batch
        samples = self.job.rollout.samples
        epochs = [batch.batches(size, rng, samples) for _ in range(self.job.train.ppo_epochs)]
        minibatches = [Minibatch(rows, rows) for rows in chain(*epochs)]
        rates = self._rates(step, steps)
        old = batch.sampled.clone()
        reference = batch.zeros()
        values = batch.zeros()

        # With no KL and no critic, the scores alone give the advantages, and those the rows worth a pass.
        skips = skipping.is_exact(self.job)
        if skips:
            advantages, returns = self._advantages(batch, self._scores(batch), old, reference, values)
            minibatches = self._skipping(workers, batch, minibatches, advantages)

        # The learners compute old log-probs, reference log-probs and values, while the scorer runs.
        epoch = [minibatch.computed for minibatch in minibatches[: len(epochs[0])]]
        current = batch.sampled_by(step - 1) if self.job.rollout.lag else batch.mask
        known = (current == batch.mask).all(1) & workers.exact | (self.algorithm.old_logprobs == "sampler")
        unknown = self._needing_old_logprobs(epoch, known, POLICY in rates)
        passes = [(POLICY, unknown, old), (REFERENCE, epoch, reference), (CRITIC, epoch, values)]
        pending = [
            batch.start_forward(workers, role, rows, table)
            for role, rows, table in passes
            if rows and role in self.roles
        ]
        scores = self._scores(batch)
        for wait in pending:
            wait()

        if not skips:
            advantages, returns = self._advantages(batch, scores, old, reference, values)
        recomputed = list(chain(*unknown))
        return Experience(
            batch, minibatches, rates, current, old, recomputed, reference, values, advantages, returns
        )

    def update(self, workers: Workers, prepared: Experience) -> Metrics:
        batch = prepared.batch
        old = prepared.old
        seen: dict[str, list[float]] = defaultdict(list)
        for minibatch, following in zip_longest(prepared.minibatches, prepared.minibatches[1:]):
            pending = [self._start_update(workers, prepared, role, minibatch) for role in prepared.rates]
            for role in prepared.rates if following else ():  # while the learners are busy
                batch.lay_out(workers, role, following.computed)
            for wait in pending:
                for name, value in wait().items():
                    seen[name].append(value)
            if minibatch is prepared.minibatches[0]:  # from here on, `old` is complete
                gaps = gap.check(workers, batch, old, prepared.current, prepared.recomputed)

        metrics = {name: fmean(values) for name, values in seen.items()}
        if POLICY in prepared.rates:
            metrics["policy/first_ratio"] = seen["policy/ratio"][0]
        if CRITIC in self.roles:
            metrics["critic/value"] = batch.mean(prepared.values)
        if self.algorithm.overlong_tokens:
            metrics["reward/overlong"] = self._overlong(batch).mean().item()
        kl = batch.mean(algorithms.kl(old, prepared.reference, "k3")) if REFERENCE in self.roles else 0.0
        return {"kl": kl, "entropy": -batch.mean(old), **gaps, **metrics}

    def loss(self, role: str, model: nn.Module, pack: Pack) -> TokenLoss:
        algorithm = self.algorithm
        given = pack.columns
        if role == CRITIC:
            values = model(pack)
            old = given["values"]
            returns = given["returns"]
            loss, clipped = algorithms.value_loss(values, old, returns, algorithm.value_clip)
            return TokenLoss(loss, values, {"loss": loss, "clipped": clipped})

        ends = pack.ends if algorithm.loss == "gspo" else None
        ahead = LossAhead(lambda output: self._policy_loss(output, given).loss, ends)
        output = model(pack, self.job.rollout.temperature, algorithm.entropy_coef > 0, ahead)
        return self._policy_loss(output, given)

    def _policy_loss(self, output: Tensor, given: dict[str, Tensor]) -> TokenLoss:
        algorithm = self.algorithm
        logprobs = output[0]
        old = given.get("old", logprobs.detach())  # the first minibatch may come without them
        loss, clipped = self._clipped_loss(logprobs, old, given)
        loss = loss * algorithms.mismatch_weights(old, given["sampled"], algorithm.mismatch_cap)
        weights = given.get("weights", 1.0)
        metrics = {"loss": loss * weights, "clipped": clipped, "ratio": (logprobs - old).exp()}
        if self.job.rollout.lag:
            metrics["capped"] = old - given["sampled"] > math.log(algorithm.mismatch_cap)
        if self.kl_place == "loss":
            loss = loss + algorithm.kl_coef * algorithms.kl(logprobs, given["reference"], algorithm.kl_kind)
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * output[1]
        return TokenLoss(loss * weights, logprobs, metrics)

    def _scores(self, batch: RolloutBatch) -> tuple[Tensor, Tensor]:
        """Returns each response's score, and whether it has one."""
        totals = [trajectory.reward().total for trajectory in batch.trajectories]
        scores = torch.tensor([total or 0.0 for total in totals], dtype=torch.float64)
        largest = scores[scores.abs().argmax()].item()
        if abs(largest) > LARGEST_RAW_SCORE and self.algorithm.advantage not in SCALE_FREE:
            raise RewardFailed(
                f'a reward is {largest:g}, and with algorithm.advantage = "{self.algorithm.advantage}" the '
                f"gradient of one beyond {LARGEST_RAW_SCORE:g} overflows; bound the reward"
            )
        return scores, torch.tensor([total is not None for total in totals])

    def _advantages(
        self,
        batch: RolloutBatch,
        graded: tuple[Tensor, Tensor],
        old: Tensor,
        reference: Tensor,
        values: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Scores and KL penalties make each token's reward, and the rewards make advantages and returns."""
        algorithm = self.algorithm
        scores, scored = graded
        penalties = batch.zeros()
        if self.kl_place == "reward":
            penalties = algorithm.kl_coef * algorithms.kl(old, reference, algorithm.kl_kind)
        rewards = algorithms.token_rewards(scores + self._overlong(batch), penalties, batch.mask)
        return algorithms.advantages(algorithm, self.job.rollout.samples, rewards, values, batch.mask, scored)

    def _skipping(
        self, workers: Workers, batch: RolloutBatch, minibatches: list[Minibatch], advantages: Tensor
    ) -> list[Minibatch]:
        unit = len(workers.holder(POLICY)) * (self.job.train.micro_batch or 1)
        return [
            Minibatch(rows, skipping.needed_rows(batch, rows, advantages, unit, checks_gap=index == 0))
            for index, (rows, _) in enumerate(minibatches)
        ]

    def _clipped_loss(self, logprobs: Tensor, old: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        algorithm = self.algorithm
        advantages = given["advantages"]
        low = algorithm.clip
        high = algorithm.clip_high or algorithm.clip
        if algorithm.loss == "gspo":
            return algorithms.gspo_loss(logprobs, old, advantages, given["responses"], low, high)
        if algorithm.loss == "cispo":
            return algorithms.cispo_loss(logprobs, old, advantages, low, high)
        return algorithms.policy_loss(logprobs, old, advantages, low, algorithm.dual_clip, high)

    def _overlong(self, batch: RolloutBatch) -> Tensor:
        if not self.algorithm.overlong_tokens:
            return torch.zeros(len(batch))
        return algorithms.overlong_rewards(self.algorithm, batch.lengths, self.job.rollout.longest_response)

    def _rates(self, step: int, steps: int) -> dict[str, float]:
        train = self.job.train
        rates = {}
        if CRITIC in self.roles:
            rates[CRITIC] = train.critic_lr * algorithms.rate_factor(train, step - 1, steps)
        warmup = train.critic_warmup
        if warmup < step:
            rates[POLICY] = train.lr * algorithms.rate_factor(train, step - 1 - warmup, steps - warmup)
        return rates

    def _needing_old_logprobs(self, epoch: list[list[int]], known: Tensor, trains: bool) -> list[list[int]]:
        """Returns the minibatches whose old log-probs need a forward pass of their own.

        For the `known` rows the sampler's serve. The first minibatch gets them from its own update, unless a
        KL term in the reward needs them sooner. With no update, the first is for `rollout/gap`.
        """
        unknown = [rows for rows in epoch if not known[rows].all()]
        if self.kl_place == "reward" and unknown:
            return unknown
        if not trains:
            return epoch[:1]
        return [rows for rows in unknown if rows is not epoch[0]]

    def _start_update(
        self, workers: Workers, prepared: Experience, role: str, minibatch: Minibatch
    ) -> Callable[[], Metrics]:
        """Starts one optimizer step. The returned function waits for it, and gives its metrics."""
        batch, rate, (rows, computed) = prepared.batch, prepared.rates[role], minibatch
        is_first = minibatch is prepared.minibatches[0]
        finds_old = role == POLICY and is_first and computed[0] not in prepared.recomputed
        if role == CRITIC:
            tables = {"values": prepared.values, "returns": prepared.returns}
        else:
            tables = {"advantages": prepared.advantages, "sampled": batch.sampled}
            tables |= {"reference": prepared.reference} if self.kl_place == "loss" else {}
            if self.algorithm.old_logprobs == "sampler":
                tables["old"] = batch.sampled
            elif not finds_old:
                tables["old"] = prepared.old
        divisor = tokens = int(batch.lengths[rows].sum())
        if role == POLICY and self.algorithm.loss == "gspo":  # responses count alike, whatever their lengths
            each = {"responses": torch.arange(len(batch)), "weights": tokens / len(rows) / batch.lengths}
            tables |= {name: column[:, None].expand(batch.mask.shape) for name, column in each.items()}
        elif self.algorithm.advantage == "dr_grpo":
            divisor = len(rows) * self.job.most_sampled
        plan, packs = batch.lay_out(workers, role, computed, **tables)
        pending = workers.start_update(role, packs, divisor, rate)

        def wait() -> Metrics:
            ranks = pending()
            if finds_old:
                batch.fill(prepared.old, plan, [rank.outputs for rank in ranks])
                prepared.recomputed.extend(computed)
            passed = int(batch.lengths[computed].sum())
            metrics = {
                name: sum(rank.sums[name] for rank in ranks)
                / (passed if name in OF_COMPUTED_TOKENS else tokens)
                for name in ranks[0].sums
            }
            metrics |= {"skipped": 1 - passed / tokens} if skipping.is_exact(self.job) else {}
            metrics |= {"grad_norm": ranks[0].grad_norm, "lr": rate}
            return {f"{role}/{name}": value for name, value in metrics.items()}

        return wait
