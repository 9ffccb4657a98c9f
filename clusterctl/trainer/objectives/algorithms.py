"""The arithmetic of PPO, as pure functions.

Advantages work on [responses, tokens] tables whose `mask` is true for each response's tokens, from the left.
The losses work token by token on any shape, and leave the averaging to the caller.
"""

import math

import torch
from torch import Tensor

from clusterctl.common.config.training import Algorithm, Train

MAX_LOG_RATIO = 20.0
MAX_RESPONSE_LOG_RATIO = 10.0


def kl(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """Estimates KL(policy, reference) at each sampled token."""
    log_ratio = logprobs - reference
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (torch.expm1(-log_ratio) + log_ratio).clamp(max=10)


def overlong_rewards(algorithm: Algorithm, lengths: Tensor, longest: int) -> Tensor:
    """Returns DAPO's addition to each score. It falls from 0 over the last `overlong_tokens` of `longest`."""
    excess = lengths - (longest - algorithm.overlong_tokens)
    return (-excess / algorithm.overlong_tokens * algorithm.overlong_penalty).clamp(max=0)


def token_rewards(scores: Tensor, penalties: Tensor, mask: Tensor) -> Tensor:
    """Gives each token minus its penalty, and adds the response's score to the last token."""
    rewards = -penalties.to(scores.dtype) * mask
    rewards[torch.arange(len(scores)), mask.sum(1) - 1] += scores
    return rewards


def advantages(
    algorithm: Algorithm,
    samples: int,
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    scored: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns advantages, and the returns that a critic learns. Each run of `samples` rows shares a prompt.

    `values` is all zeros where there is no critic. A response that is not `scored` has no advantage, and no
    part in the baseline of the others.
    """
    scored = torch.ones(len(mask), dtype=torch.bool) if scored is None else scored
    counted = mask & scored[:, None]
    rewards = rewards.double()  # a large reward would overflow a variance, and grpo would magnify rounding
    if algorithm.advantage in ("gae", "reinforce++"):
        lam = algorithm.lam if algorithm.advantage == "gae" else 1.0
        raw = gae(rewards, values * mask, algorithm.gamma, lam) * counted
        return whiten(raw, counted).float(), ((raw + values) * mask).float()
    present = scored.view(-1, samples)
    members = present.sum(1, keepdim=True)
    others = (members - 1).clamp(min=1)
    totals = rewards.sum(1).view(-1, samples) * present
    relative = (totals - totals.sum(1, keepdim=True) / members.clamp(min=1)) * present
    first = totals.gather(1, present.int().argmax(1, keepdim=True))
    relative *= ((totals != first) & present).any(1, keepdim=True)  # the mean of equal rewards may round
    if algorithm.advantage == "grpo":
        relative /= (relative.square().sum(1, keepdim=True) / others).sqrt() + 1e-6
    elif algorithm.advantage == "rloo":
        relative *= members.double() / others  # the same as leaving each response out of its own baseline
    return relative.float().view(-1, 1) * mask, totals.float().view(-1, 1) * mask


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Both tables hold zeros after a response's end, so a response that was cut off counts as ended."""
    deltas = rewards - values
    deltas[:, :-1] += gamma * values[:, 1:]
    for token in reversed(range(deltas.shape[1] - 1)):
        deltas[:, token] += gamma * lam * deltas[:, token + 1]
    return deltas


def whiten(table: Tensor, mask: Tensor) -> Tensor:
    present = table[mask]
    if not len(present):
        return table * mask
    variance = present.var(correction=min(1, len(present) - 1))
    return (table - present.mean()) * torch.rsqrt(variance + 1e-8) * mask


def mismatch_weights(old: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """Returns truncated importance weights, which correct for a sampler whose arithmetic differs a little."""
    return (old - sampled).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp().clamp(max=cap)


def policy_loss(
    logprobs: Tensor,
    old: Tensor,
    advantages: Tensor,
    clip: float,
    dual_clip: float,
    clip_high: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the clipped loss, and a mask of the tokens that were clipped."""
    ratio = (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    loss, clipped = _pessimistic(ratio, advantages, clip, clip_high or clip)
    return torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss), clipped


def gspo_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, responses: Tensor, clip: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Clips one ratio for each response, the geometric mean of its tokens'. Each token keeps its gradient.

    The tokens lie end to end, and `responses` has a number for each that changes where a response begins.
    """
    index = (responses.diff(prepend=responses[:1]) != 0).cumsum(0)
    changes = (logprobs - old).detach()
    means = torch.zeros_like(changes).scatter_reduce(0, index, changes, "mean", include_self=False)
    log_ratio = logprobs - logprobs.detach() + means[index]
    return _pessimistic(log_ratio.clamp(max=MAX_RESPONSE_LOG_RATIO).exp(), advantages, clip, clip_high)


def cispo_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """The clipped ratio only weights the log-prob, so a clipped token still has a gradient."""
    ratio = (logprobs.detach() - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    weights = ratio.clamp(1 - clip, 1 + clip_high)
    return -weights * advantages * logprobs, weights != ratio


def _pessimistic(ratio: Tensor, advantages: Tensor, clip: float, clip_high: float) -> tuple[Tensor, Tensor]:
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip, 1 + clip_high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Returns the clipped loss, and a mask of the tokens that were clipped."""
    unclipped = (values - returns).square()
    clipped = (values.clamp(old - clip, old + clip) - returns).square()
    return torch.maximum(unclipped, clipped) / 2, clipped > unclipped


def rate_factor(train: Train, done: int, total: int) -> float:
    """Returns the share of the full learning rate for a model that has taken `done` of its `total` steps."""
    if done < train.warmup_steps:
        return (done + 1) / train.warmup_steps
    progress = (done - train.warmup_steps) / (total - train.warmup_steps)
    if train.schedule == "linear":
        return 1 - progress
    if train.schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0
