"""Schedules a step of `PpoAlgorithm`: which passes run, on which episodes, and what overlaps them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, zip_longest
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.trainer.model.logprobs import FusedLoss
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives import gap, skipping
from clusterctl.trainer.objectives.algorithms import EpisodeScores, PpoAlgorithm
from clusterctl.trainer.objectives.learning_rate import rate_factor
from clusterctl.trainer.objectives.padding import Padding
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.passes import Passes, without_filler
from clusterctl.trainer.workers.learner import TokenLoss, UpdateResult
from clusterctl.trainer.workers.role_table import CRITIC, POLICY, REFERENCE
from clusterctl.trainer.workers.worker_groups import Workers


class Minibatch(NamedTuple):
    """The episodes of one optimizer step, as indices into the batch."""

    indices: list[int]
    computed: list[int]  # those that pass through the models; the others have no gradient


@dataclass
class Experience:
    """One step's episodes, ready to train on. Each tensor is a table of `RolloutBatch`."""

    batch: RolloutBatch
    passes: Passes
    minibatches: list[Minibatch]  # through all epochs
    rates: dict[str, float]  # the learning rate of each role that trains in this step
    current: Tensor  # true for the tokens that the policy's present weights sampled
    old_log_prob: Tensor  # the policy's before this step; the first update may fill in its own episodes
    recomputed: list[int]  # the episodes whose `old_log_prob` is the learners'; the rest have the sampler's
    ref_log_prob: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class Ppo:
    """The `Objective` of PPO and its critic-free relatives."""

    def __init__(self, job: SamplingJob) -> None:
        self.job = job
        self.algorithm = PpoAlgorithm(job)
        self.roles = [POLICY]
        if self.algorithm.kl_place:
            self.roles.append(REFERENCE)
        if job.has_critic:
            self.roles.append(CRITIC)

    def prepare(
        self, workers: Workers, batch: RolloutBatch, step: int, steps: int, rng: np.random.Generator
    ) -> Experience:
        epochs = [batch.minibatches(self.job.batch, rng) for _ in range(self.job.train.ppo_epochs)]
        experience = Experience(
            batch=batch,
            passes=Passes(workers, batch, "episode" if self.algorithm.loss.by_episode else "sequence"),
            minibatches=[Minibatch(indices, indices) for indices in chain(*epochs)],
            rates=self._rates(step, steps),
            current=batch.sampled_by(step - 1) if self.job.rollout.lag else batch.mask,
            old_log_prob=batch.rollout_log_prob.clone(),
            recomputed=[],
            ref_log_prob=batch.zeros(),
            values=batch.zeros(),
            advantages=batch.zeros(),
            returns=batch.zeros(),
        )

        if skipping.is_exact(self.job):
            # With no KL and no critic, the scores alone give the advantages, which say what is worth a pass.
            self._estimate_advantages(experience, self.algorithm.scores(batch))
            self._skip_episodes(workers, experience)
            wait = self._start_forward_passes(workers, experience, len(epochs[0]))
            wait()
        else:
            # The learners compute log-probs and values while the scorer runs.
            wait = self._start_forward_passes(workers, experience, len(epochs[0]))
            scores = self.algorithm.scores(batch)
            wait()
            self._estimate_advantages(experience, scores)
        return experience

    def update(self, workers: Workers, prepared: Experience) -> Metrics:
        batch = prepared.batch
        minibatches = prepared.minibatches
        seen: dict[str, list[float]] = defaultdict(list)
        for minibatch, following in zip_longest(minibatches, minibatches[1:]):
            pending = [self._start_update(workers, prepared, role, minibatch) for role in prepared.rates]
            if following:  # the next passes are planned while the learners are busy
                for role in prepared.rates:
                    prepared.passes.plan(role, following.computed)
            for wait in pending:
                for name, value in wait().items():
                    seen[name].append(value)
            if minibatch is minibatches[0]:  # from here on, `old_log_prob` is complete
                gaps = gap.check(workers, batch, prepared.old_log_prob, prepared.current, prepared.recomputed)

        metrics = self.algorithm.drift_metrics(batch, prepared.old_log_prob, prepared.ref_log_prob) | gaps
        for name, values in seen.items():
            metrics[name] = fmean(values)
        if POLICY in prepared.rates:
            metrics["policy/first_ratio"] = seen["policy/ratio"][0]
        if CRITIC in self.roles:
            metrics["critic/value"] = batch.mean(prepared.values)
        if self.job.algorithm.overlong_tokens:
            metrics["reward/overlong"] = self.algorithm.overlong_rewards(batch).mean().item()
        return metrics

    def loss(self, role: str, model: nn.Module, pack: Pack) -> TokenLoss:
        if role == CRITIC:
            values = model(pack)
            loss, metrics = self.algorithm.critic_loss(
                values, pack.columns["values"], pack.columns["returns"]
            )
            return without_filler(TokenLoss(loss, values, metrics), pack)

        padding = Padding(pack)

        def loss_of(output: Tensor) -> TokenLoss:
            log_prob = output[0]
            tokens = pack.columns | {"log_prob": log_prob}
            tokens.setdefault("old_log_prob", log_prob.detach())  # the first minibatch may come without them
            if self.algorithm.needs_entropy:
                tokens["entropy"] = output[1]
            loss, metrics = self.algorithm.policy_loss(tokens, padding)
            return without_filler(TokenLoss(loss, log_prob, metrics), pack)

        # Told the loss in advance, the model's head computes its logits only once.
        ends = pack.ends if self.algorithm.loss.by_episode else None
        fused_loss = FusedLoss(lambda output: loss_of(output).loss, ends)
        return loss_of(model(pack, self.job.rollout.temperature, self.algorithm.needs_entropy, fused_loss))

    def _rates(self, step: int, steps: int) -> dict[str, float]:
        """Returns the learning rate of each role that trains in this step."""
        train = self.job.train
        rates = {}
        if CRITIC in self.roles:
            rates[CRITIC] = train.critic_lr * rate_factor(train, step - 1, steps)
        warmup = train.critic_warmup
        if warmup < step:
            rates[POLICY] = train.lr * rate_factor(train, step - 1 - warmup, steps - warmup)
        return rates

    def _estimate_advantages(self, experience: Experience, scores: EpisodeScores) -> None:
        batch = experience.batch
        rewards = self.algorithm.token_rewards(
            batch, scores.values, experience.old_log_prob, experience.ref_log_prob
        )
        experience.advantages, experience.returns = self.algorithm.advantages(
            batch, rewards, experience.values, scores.scored
        )

    def _skip_episodes(self, workers: Workers, experience: Experience) -> None:
        """Leaves the episodes without an advantage out of each minibatch's passes."""
        multiple = len(workers.holder(POLICY)) * (self.job.train.micro_batch or 1)
        for number, minibatch in enumerate(experience.minibatches):
            computed = skipping.needed_episodes(
                experience.batch, minibatch.indices, experience.advantages, multiple, checks_gap=number == 0
            )
            experience.minibatches[number] = Minibatch(minibatch.indices, computed)

    def _start_forward_passes(
        self, workers: Workers, experience: Experience, per_epoch: int
    ) -> Callable[[], None]:
        """Starts the passes for old log-probs, reference log-probs and values. The result waits for them."""
        epoch = [minibatch.computed for minibatch in experience.minibatches[:per_epoch]]
        unknown = self._needing_old_log_prob(workers, experience, epoch)
        experience.recomputed = list(chain(*unknown))

        passes = experience.passes
        pending = []
        if unknown:
            pending.append(passes.start_forward(POLICY, unknown, experience.old_log_prob))
        if REFERENCE in self.roles:
            pending.append(passes.start_forward(REFERENCE, epoch, experience.ref_log_prob))
        if CRITIC in self.roles:
            pending.append(passes.start_forward(CRITIC, epoch, experience.values))

        def wait_for_all() -> None:
            for wait in pending:
                wait()

        return wait_for_all

    def _needing_old_log_prob(
        self, workers: Workers, experience: Experience, epoch: list[list[int]]
    ) -> list[list[int]]:
        """Returns the minibatches whose old log-probs need a forward pass of their own.

        The sampler's log-probs serve if the job asks for them, or if they equal the learners'. The first
        minibatch gets its own from its update, unless a KL term in the reward needs them sooner. If the
        policy is not updated in this step, the first minibatch still gets a pass, for `rollout/gap`.
        """
        if self.job.algorithm.old_logprobs == "sampler":
            unknown = []
        elif workers.exact:
            is_current = (experience.current == experience.batch.mask).all(1)
            unknown = [indices for indices in epoch if not is_current[indices].all()]
        else:
            unknown = epoch

        if self.algorithm.kl_place == "reward" and unknown:
            return unknown
        if POLICY not in experience.rates:
            return epoch[:1]
        return [indices for indices in unknown if indices is not epoch[0]]

    def _start_update(
        self, workers: Workers, experience: Experience, role: str, minibatch: Minibatch
    ) -> Callable[[], Metrics]:
        """Starts one optimizer step. The returned function waits for it, and gives its metrics."""
        batch = experience.batch
        is_first = minibatch is experience.minibatches[0]
        finds_old = role == POLICY and is_first and minibatch.computed[0] not in experience.recomputed
        if role == CRITIC:
            tables = {"values": experience.values, "returns": experience.returns}
            averaging = self.algorithm.critic_averaging(batch, minibatch.indices)
        else:
            tables = self._policy_tables(experience, finds_old)
            averaging = self.algorithm.policy_averaging(batch, minibatch.indices)
        if averaging.weights is not None:
            tables["weights"] = averaging.weights

        plan = experience.passes.plan(role, minibatch.computed)
        rate = experience.rates[role]
        pending = workers.start_update(role, plan.packs(**tables), averaging.divisor, rate)

        def wait() -> Metrics:
            ranks = pending()
            if finds_old:
                plan.fill(experience.old_log_prob, [rank.outputs for rank in ranks])
                experience.recomputed.extend(minibatch.computed)
            metrics = self._update_metrics(batch, minibatch, ranks) | {"lr": rate}
            return {f"{role}/{name}": value for name, value in metrics.items()}

        return wait

    def _policy_tables(self, experience: Experience, finds_old: bool) -> dict[str, Tensor]:
        """Returns the tables that the policy's loss reads. With `finds_old`, the pass gives old log-probs."""
        rollout_log_prob = experience.batch.rollout_log_prob
        tables = {"advantages": experience.advantages, "rollout_log_prob": rollout_log_prob}
        if self.algorithm.kl_place == "loss":
            tables["ref_log_prob"] = experience.ref_log_prob
        if self.job.algorithm.old_logprobs == "sampler":
            tables["old_log_prob"] = rollout_log_prob
        elif not finds_old:
            tables["old_log_prob"] = experience.old_log_prob
        return tables

    def _update_metrics(
        self, batch: RolloutBatch, minibatch: Minibatch, ranks: list[UpdateResult]
    ) -> Metrics:
        """Averages the ranks' sums of one optimizer step."""
        tokens = batch.count_tokens(minibatch.indices)
        computed_tokens = batch.count_tokens(minibatch.computed)
        metrics: Metrics = {}
        for name in ranks[0].sums:
            total = sum(rank.sums[name] for rank in ranks)
            # A skipped token's loss is known to be zero, but its other metrics are unknown.
            metrics[name] = total / (tokens if name == "loss" else computed_tokens)

        if skipping.is_exact(self.job):
            metrics["skipped"] = 1 - computed_tokens / tokens
        metrics["grad_norm"] = ranks[0].grad_norm
        return metrics
