"""The losses of each token, as plain functions, and the table in which `algorithm.loss` finds them.

A policy loss takes by name any of these, each [sequences, tokens] and padded with zeros:

    log_prob           the policy's, with a gradient
    old_log_prob       the policy's before this step
    rollout_log_prob   the sampler's
    ref_log_prob       the reference's, where the KL term is in the loss
    advantages
    response_mask      false for the padding
    entropy            of the policy's whole distribution, with a gradient

It also takes any of the options `clip`, `clip_high` and `dual_clip`. It returns a loss of the same shape, or
that and a dict of metrics of that shape. It neither masks nor averages: the caller does both, so that an
update cannot depend on the size of a pass or on the number of learners.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
MAX_EPISODE_LOG_RATIO = 10.0

LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


def ppo_loss(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantages: Tensor,
    clip: float,
    clip_high: float,
    dual_clip: float,
) -> LossAndMetrics:
    """PPO's clipped loss. The dual clip also bounds the loss of a token with a negative advantage."""
    ratio = _ratio(log_prob, old_log_prob)
    loss, clipped = _clipped_surrogate(ratio, advantages, clip, clip_high)
    bounded = torch.minimum(loss, -advantages * dual_clip)
    return torch.where(advantages < 0, bounded, loss), {"clipped": clipped}


def gspo_loss(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    clip: float,
    clip_high: float,
) -> LossAndMetrics:
    """GSPO: clips one ratio for each episode, the geometric mean of its tokens' ratios."""
    mean_log_ratio = line_mean((log_prob - old_log_prob).detach(), response_mask)
    log_ratio = log_prob - log_prob.detach() + mean_log_ratio  # each token keeps its own gradient
    ratio = log_ratio.clamp(max=MAX_EPISODE_LOG_RATIO).exp()
    loss, clipped = _clipped_surrogate(ratio, advantages, clip, clip_high)
    return loss, {"clipped": clipped}


def cispo_loss(
    log_prob: Tensor, old_log_prob: Tensor, advantages: Tensor, clip: float, clip_high: float
) -> LossAndMetrics:
    """CISPO: the clipped ratio only weights the log-prob, so a clipped token still has a gradient."""
    ratio = _ratio(log_prob.detach(), old_log_prob)
    weights = ratio.clamp(1 - clip, 1 + clip_high)
    return -weights * advantages * log_prob, {"clipped": weights != ratio}


class PolicyLoss(NamedTuple):
    """A policy loss, and how it is averaged.

    With `by_episode`, each line of the function's arguments is a whole episode, however many sequences that
    has, and all episodes weigh the same. Without it, all tokens weigh the same.
    """

    function: Callable[..., Tensor | LossAndMetrics]
    by_episode: bool = False


POLICY_LOSSES = {
    "ppo": PolicyLoss(ppo_loss),
    "gspo": PolicyLoss(gspo_loss, by_episode=True),
    "cispo": PolicyLoss(cispo_loss),
}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> LossAndMetrics:
    """The critic's clipped squared error."""
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(unclipped, clipped) / 2, {"clipped": clipped > unclipped}


def kl(log_prob: Tensor, ref_log_prob: Tensor, estimator: str) -> Tensor:
    """Estimates KL(policy, reference) at each sampled token, by the estimator k1, k2 or k3."""
    log_ratio = log_prob - ref_log_prob
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (torch.expm1(-log_ratio) + log_ratio).clamp(max=10)


def mismatch_weights(old_log_prob: Tensor, rollout_log_prob: Tensor, cap: float) -> Tensor:
    """Returns truncated importance weights, which correct for a sampler whose arithmetic differs a little."""
    return _ratio(old_log_prob, rollout_log_prob).clamp(max=cap)


def line_mean(table: Tensor, mask: Tensor) -> Tensor:
    """Returns the mean of each line's cells within `mask`, as [lines, 1].

    The padding is averaged into a second column and dropped, so its amount cannot change the rounding.
    """
    column = (~mask).long()
    means = table.new_zeros(len(table), 2).scatter_reduce(1, column, table, "mean", include_self=False)
    return means[:, :1]


def _ratio(log_prob: Tensor, other_log_prob: Tensor) -> Tensor:
    """Returns the ratio of two probabilities, bounded so that it cannot overflow."""
    return (log_prob - other_log_prob).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _clipped_surrogate(
    ratio: Tensor, advantages: Tensor, clip: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Returns the larger of the clipped and the unclipped loss, and a mask of where that is the clipped."""
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip, 1 + clip_high)
    return torch.maximum(unclipped, clipped), clipped > unclipped
