"""From scored responses to new weights: the learning half of one PPO step."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from clusterctl.errors import Error
from clusterctl.trainer import algorithms
from clusterctl.trainer.actors import Group
from clusterctl.trainer.learner import CRITIC, POLICY, Update
from clusterctl.trainer.records import Metrics
from clusterctl.trainer.rollout import Rollout
from clusterctl.trainer.team import Team


class Step:
    """Call `begin`, `measure` and `learn`, in that order. The caller may work between the first two."""

    def __init__(self, team: Team, rollout: Rollout, step: int, steps: int, rng: np.random.Generator) -> None:
        self.team, self.job, self.rollout = team, team.job, rollout
        train = self.job.train
        self.epochs = [rollout.batches(self.job.batch, rng) for _ in range(train.ppo_epochs)]
        self.rates = {}  # of the models that train in this step
        if self.job.has_critic:
            self.rates[CRITIC] = train.critic_lr * algorithms.rate_factor(train, step - 1, steps)
        if (wait := train.critic_warmup) < step:
            self.rates[POLICY] = train.lr * algorithms.rate_factor(train, step - 1 - wait, steps - wait)
        self.old = rollout.sampled.clone()  # the log-probs of the policy before this step
        self.reference = torch.zeros_like(self.old)
        self.values = torch.zeros_like(self.old)
        self.measured: list[int] = []  # rows whose `old` comes from the learners
        self.pending: list[Callable[[], None]] = []

    def begin(self) -> None:
        """Start the forward passes whose result is not known already."""
        algorithm, batches = self.job.algorithm, self.epochs[0]
        # The first update finds the old log-probs of its own batch, unless the rewards need them sooner.
        sooner = algorithm.kl_coef and algorithm.kl_place == "reward" and not self.team.exact
        unknown = batches[:1] if sooner or POLICY not in self.rates else []
        if not self.team.exact and (sooner or POLICY in self.rates):
            unknown += batches[1:]
        self.measured = list(chain(*unknown))
        self._forward(self.team.learners, "logprobs", unknown, self.old)
        if algorithm.kl_coef:
            self._forward(self.team.learners, "reference_logprobs", batches, self.reference)
        if self.job.has_critic:
            self._forward(self.team.critics, "values", batches, self.values)

    def _forward(self, group: Group, method: str, batches: list[list[int]], table: Tensor) -> None:
        if not batches:
            return
        # Packed as the first epoch will pack them, so that both round alike.
        plans = [self.rollout.plan(self.job, rows, len(group)) for rows in batches]
        plan = [list(chain(*shares)) for shares in zip(*plans, strict=True)]
        wait = group.submit(method, each=self.rollout.packs(plan))
        self.pending.append(lambda: self.rollout.fill(table, plan, wait()))

    def measure(self) -> None:
        for finish in self.pending:
            finish()

    def learn(self, scores: list[float]) -> Metrics:
        algorithm, rollout = self.job.algorithm, self.rollout
        penalties = torch.zeros_like(self.old)
        if algorithm.kl_coef and algorithm.kl_place == "reward":
            penalties = algorithm.kl_coef * algorithms.kl(self.old, self.reference, algorithm.kl_kind)
        rewards = algorithms.token_rewards(torch.tensor(scores), penalties, rollout.mask)
        self.advantages, self.returns = algorithms.advantages(
            algorithm, self.job.rollout.samples, rewards, self.values, rollout.mask
        )

        seen: dict[str, list[float]] = defaultdict(list)
        for rows in chain(*self.epochs):
            for finish in [self._update(role, rows) for role in self.rates]:
                for name, value in finish().items():
                    seen[name].append(value)
            gap = self._check_gap()
        self.team.stale |= POLICY in self.rates

        metrics = {name: fmean(values) for name, values in seen.items()}
        if POLICY in self.rates:
            metrics["policy/first_ratio"] = seen["policy/ratio"][0]
        if self.job.has_critic:
            metrics["critic/value"] = rollout.mean(self.values)
        kl = rollout.mean(algorithms.kl(self.old, self.reference, "k3")) if algorithm.kl_coef else 0.0
        return {"kl": kl, "entropy": -rollout.mean(self.old), "rollout/gap": gap, **metrics}

    def _update(self, role: str, rows: list[int]) -> Callable[[], Metrics]:
        """Start one optimizer step. What it returns waits for the end."""
        rollout, group = self.rollout, self.team.holder(role)
        plan = rollout.plan(self.job, rows, len(group))
        finds_old = role == POLICY and rows is self.epochs[0][0] and rows[0] not in self.measured
        if role == CRITIC:
            tables = {"values": self.values, "returns": self.returns}
        else:
            tables = {"advantages": self.advantages, "sampled": rollout.sampled, "reference": self.reference}
            tables |= {} if finds_old else {"old": self.old}
        divisor = tokens = int(rollout.lengths[rows].sum())
        if self.job.algorithm.advantage == "dr_grpo":
            divisor = len(rows) * self.job.rollout.max_new_tokens
        wait = group.submit("update", role, divisor, self.rates[role], each=rollout.packs(plan, **tables))

        def finish() -> Metrics:
            updates: list[Update] = wait()
            if finds_old:
                rollout.fill(self.old, plan, [update.outputs for update in updates])
                self.measured += rows
            found = {name: sum(update.sums[name] for update in updates) / tokens for name in updates[0].sums}
            found |= {"grad_norm": updates[0].grad_norm, "lr": self.rates[role]}
            return {f"{role}/{name}": value for name, value in found.items()}

        return finish

    def _check_gap(self) -> float:
        gap = self.rollout.mean((self.old - self.rollout.sampled).abs(), self.measured)
        limit = self.job.algorithm.max_mismatch
        if not gap <= limit:
            raise Error(
                f"the sampler's log-probs differ from the trainer's by {gap:.3g} a token, above "
                f"algorithm.max_mismatch = {limit:g}, so the weight sync has failed; set "
                'rollout.weight_transfer = "plain" and resume, or raise the limit if this model rounds badly'
            )
        return gap
