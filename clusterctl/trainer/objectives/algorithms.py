"""PPO and its critic-free relatives, in the order of the papers: scores, advantages, losses, averaging.

Nothing here knows of workers, passes or minibatches; `ppo.py` schedules those. A table is a tensor of
[episodes, sampled tokens], as in `RolloutBatch`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from clusterctl.common.config.train_job import SamplingJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.trainer.objectives import losses
from clusterctl.trainer.objectives.advantages import EPISODE_ESTIMATORS, TOKEN_ESTIMATORS, group_mean, whiten
from clusterctl.trainer.objectives.by_name import call_by_name, parameters_of
from clusterctl.trainer.objectives.padding import Padding
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.source import RewardFailed

SCALE_FREE = ("grpo", "reinforce++")  # these divide by the rewards' spread, and have no critic
LARGEST_RAW_SCORE = 1e12


class EpisodeScores(NamedTuple):
    """The score of each episode. Both tensors are [episodes]."""

    values: Tensor  # 0 where there is no score
    scored: Tensor  # false where the reward returned None


class Averaging(NamedTuple):
    """How the losses of a minibatch's tokens become one number: their weighted sum, over `divisor`."""

    divisor: int
    weights: Tensor | None = None  # a table; None if all tokens weigh the same


class PpoAlgorithm:
    """The arithmetic of one training step, for the job's `[algorithm]`."""

    def __init__(self, job: SamplingJob) -> None:
        self.job = job
        self.settings = job.algorithm
        self.loss = losses.POLICY_LOSSES[job.algorithm.loss]
        self.kl_place = job.algorithm.kl_place if job.algorithm.kl_coef > 0 else None

    # 1. Score each episode.

    def scores(self, batch: RolloutBatch) -> EpisodeScores:
        """Waits for each episode's reward, and adds the overlong penalty."""
        totals = [episode.reward().total for episode in batch.episodes]
        values = torch.tensor([total or 0.0 for total in totals], dtype=torch.float64)
        scored = torch.tensor([total is not None for total in totals])

        largest = values[values.abs().argmax()].item()
        if abs(largest) > LARGEST_RAW_SCORE and self.settings.advantage not in SCALE_FREE:
            raise RewardFailed(
                f'a reward is {largest:g}, and with algorithm.advantage = "{self.settings.advantage}" the '
                f"gradient of one beyond {LARGEST_RAW_SCORE:g} overflows; bound the reward"
            )
        return EpisodeScores(values + self.overlong_rewards(batch), scored)

    def overlong_rewards(self, batch: RolloutBatch) -> Tensor:
        """Returns DAPO's addition to each score, which falls from 0 over the last `overlong_tokens`."""
        span = self.settings.overlong_tokens
        if not span:
            return torch.zeros(len(batch))
        excess = batch.lengths - (self.job.rollout.longest_response - span)
        return (-excess / span * self.settings.overlong_penalty).clamp(max=0)

    # 2. Turn the scores into a reward for each token, and those into advantages.

    def token_rewards(
        self, batch: RolloutBatch, scores: Tensor, old_log_prob: Tensor, ref_log_prob: Tensor
    ) -> Tensor:
        """Returns a table with the KL penalty at each token, and the episode's score added at its last.

        It is in float64, since a large reward would overflow a variance, and GRPO would magnify rounding.
        """
        penalties = batch.zeros()
        if self.kl_place == "reward":
            penalties = self.settings.kl_coef * losses.kl(old_log_prob, ref_log_prob, self.settings.kl_kind)

        rewards = -penalties.double() * batch.mask
        rewards[torch.arange(len(batch)), batch.lengths - 1] += scores
        return rewards

    def advantages(
        self, batch: RolloutBatch, token_rewards: Tensor, values: Tensor, scored: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns tables of the advantages, and of the returns that a critic learns.

        `values` is all zeros where there is no critic. An episode that is not `scored` has no advantage,
        and no part in the baseline of the others.
        """
        if self.settings.advantage in TOKEN_ESTIMATORS:
            return self._token_advantages(batch, token_rewards, values, scored)
        return self._episode_advantages(batch, token_rewards, scored)

    def _token_advantages(
        self, batch: RolloutBatch, token_rewards: Tensor, values: Tensor, scored: Tensor
    ) -> tuple[Tensor, Tensor]:
        estimator = TOKEN_ESTIMATORS[self.settings.advantage]
        offered = {
            "token_rewards": token_rewards,
            "values": values * batch.mask,
            "gamma": self.settings.gamma,
            "lam": self.settings.lam,
        }
        counted = batch.mask & scored[:, None]
        advantages = call_by_name(estimator, offered) * counted
        returns = (advantages + values) * batch.mask
        return whiten(advantages, counted).float(), returns.float()

    def _episode_advantages(
        self, batch: RolloutBatch, token_rewards: Tensor, scored: Tensor
    ) -> tuple[Tensor, Tensor]:
        estimator = EPISODE_ESTIMATORS[self.settings.advantage]
        rewards = token_rewards.sum(1) * scored
        episodes = [batch.episodes[index] for index in scored.nonzero().flatten().tolist()]
        offered = {
            "rewards": rewards[scored],
            "groups": batch.groups[scored],
            "group_means": group_mean(rewards, batch.groups, scored)[scored],
            "lengths": batch.lengths[scored],
            "parts": [episode.reward().parts for episode in episodes],
            "rows": [episode.row for episode in episodes],
        }
        advantages = torch.zeros(len(batch))
        if episodes:
            advantages[scored] = call_by_name(estimator, offered).float()

        # Each of an episode's tokens gets the episode's number.
        return advantages[:, None] * batch.mask, rewards.float()[:, None] * batch.mask

    # 3. Compute the loss of each token. This runs on the learners, for one pass at a time.

    @property
    def needs_entropy(self) -> bool:
        return self.settings.entropy_coef > 0 or "entropy" in parameters_of(self.loss.function)

    def policy_loss(self, tokens: dict[str, Tensor], padding: Padding) -> losses.LossAndMetrics:
        """Returns the policy's loss and metrics for each token.

        `tokens` has the arguments that `losses.py` lists, and `weights` if the averaging has any.
        """
        settings = self.settings
        log_prob = tokens["log_prob"]
        old_log_prob = tokens["old_log_prob"]
        rollout_log_prob = tokens["rollout_log_prob"]
        weights = tokens.get("weights", 1.0)

        options = {
            "clip": settings.clip,
            "clip_high": settings.clip_high or settings.clip,
            "dual_clip": settings.dual_clip,
        }
        loss, own_metrics = padding.call_loss(self.loss.function, tokens, options)
        loss = loss * losses.mismatch_weights(old_log_prob, rollout_log_prob, settings.mismatch_cap)

        metrics = {"loss": loss * weights, **own_metrics, "ratio": (log_prob - old_log_prob).exp()}
        if self.job.rollout.lag:
            metrics["capped"] = old_log_prob - rollout_log_prob > math.log(settings.mismatch_cap)

        if self.kl_place == "loss":
            loss = loss + settings.kl_coef * losses.kl(log_prob, tokens["ref_log_prob"], settings.kl_kind)
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * tokens["entropy"]
        return loss * weights, metrics

    def critic_loss(self, values: Tensor, old_values: Tensor, returns: Tensor) -> losses.LossAndMetrics:
        """Returns the critic's loss and metrics for each token."""
        loss, metrics = losses.value_loss(values, old_values, returns, self.settings.value_clip)
        return loss, {"loss": loss, **metrics}

    # 4. Average the losses over a minibatch. It depends on the minibatch's episodes alone, and not on how
    # they are divided into sequences, into passes or among learners.

    def policy_averaging(self, batch: RolloutBatch, indices: list[int]) -> Averaging:
        """Returns how to average the policy's loss over the episodes with these indices."""
        tokens = batch.count_tokens(indices)
        if self.loss.by_episode:  # the mean over episodes of each episode's own mean
            weights = tokens / len(indices) / batch.lengths
            return Averaging(tokens, weights[:, None].expand(batch.mask.shape))
        if self.settings.advantage == "dr_grpo":  # a constant for each episode, whatever its length
            return Averaging(len(indices) * self.job.most_sampled)
        return Averaging(tokens)

    def critic_averaging(self, batch: RolloutBatch, indices: list[int]) -> Averaging:
        """Returns how to average the critic's loss, which is always by token."""
        return Averaging(batch.count_tokens(indices))

    # 5. Describe the step.

    def drift_metrics(self, batch: RolloutBatch, old_log_prob: Tensor, ref_log_prob: Tensor) -> Metrics:
        """Returns the policy's KL from the reference and its entropy, as estimated before the update."""
        kl = 0.0
        if self.kl_place:
            kl = batch.mean(losses.kl(old_log_prob, ref_log_prob, "k3"))
        return {"kl": kl, "entropy": -batch.mean(old_log_prob)}
