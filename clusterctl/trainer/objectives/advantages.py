"""The advantage estimators, as plain functions, and the tables in which `algorithm.advantage` finds them.

An estimator in `EPISODE_ESTIMATORS` returns [episodes], and takes by name any of:

    rewards       [episodes], in float64, with the KL and overlong penalties in them
    groups        [episodes], each episode's group id; the episodes come in any order
    group_means   [episodes], the mean reward of each episode's group
    lengths       [episodes], the number of sampled tokens
    parts         for each episode, a dict of its reward's named parts
    rows          for each episode, its row of the data

An estimator in `TOKEN_ESTIMATORS` returns [episodes, tokens], which the caller whitens. It takes by name any
of `token_rewards` and `values`, which have that shape and zeros after an episode's end, `gamma` and `lam`.

An episode without a score is not an estimator's concern: the caller gives it no advantage, and leaves it out
of every baseline.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def dr_grpo(rewards: Tensor, groups: Tensor, group_means: Tensor) -> Tensor:
    """Dr. GRPO: the reward minus the mean of its group."""
    # The mean of equal rewards may round, and such a group must get advantages of exactly zero.
    return (rewards - group_means) * group_varies(rewards, groups)


def grpo(rewards: Tensor, groups: Tensor, group_means: Tensor) -> Tensor:
    """GRPO: the reward minus the mean of its group, over the group's standard deviation."""
    centered = dr_grpo(rewards, groups, group_means)
    others = (group_size(groups) - 1).clamp(min=1)
    deviation = (group_sum(centered.square(), groups) / others).sqrt()
    return centered / (deviation + 1e-6)


def rloo(rewards: Tensor, groups: Tensor, group_means: Tensor) -> Tensor:
    """RLOO: the reward minus the mean of the others in its group, which is Dr. GRPO's times n / (n - 1)."""
    size = group_size(groups).double()
    others = (size - 1).clamp(min=1)
    return dr_grpo(rewards, groups, group_means) * (size / others)


def gae(token_rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalized advantage estimation. An episode that was cut off counts as ended."""
    deltas = token_rewards - values
    deltas[:, :-1] += gamma * values[:, 1:]
    for token in reversed(range(deltas.shape[1] - 1)):
        deltas[:, token] += gamma * lam * deltas[:, token + 1]
    return deltas


def reinforce_plus_plus(token_rewards: Tensor, gamma: float) -> Tensor:
    """REINFORCE++: the discounted return from each token on, with no critic."""
    return gae(token_rewards, torch.zeros_like(token_rewards), gamma, lam=1.0)


EPISODE_ESTIMATORS: dict[str, Callable[..., Tensor]] = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}
TOKEN_ESTIMATORS: dict[str, Callable[..., Tensor]] = {"gae": gae, "reinforce++": reinforce_plus_plus}


def whiten(table: Tensor, mask: Tensor) -> Tensor:
    """Shifts and scales a table's cells within `mask` to mean 0 and variance 1, and zeroes the others."""
    present = table[mask]
    if not len(present):
        return table * mask
    variance = present.var(correction=min(1, len(present) - 1))
    return (table - present.mean()) * torch.rsqrt(variance + 1e-8) * mask


def group_size(groups: Tensor) -> Tensor:
    """Returns, for each episode, the number of episodes in its group."""
    _, group_index, sizes = groups.unique(return_inverse=True, return_counts=True)
    return sizes[group_index]


def group_sum(values: Tensor, groups: Tensor) -> Tensor:
    """Returns, for each episode, the sum of the values of its group."""
    table, group_index = _by_group(values, groups)
    return table.sum(1)[group_index]


def group_mean(values: Tensor, groups: Tensor, counted: Tensor) -> Tensor:
    """Returns, for each episode, the mean of its group's counted values, or 0 if none is counted."""
    return group_sum(values * counted, groups) / group_sum(counted, groups).clamp(min=1)


def group_varies(values: Tensor, groups: Tensor) -> Tensor:
    """Returns, for each episode, whether its group has two different values."""
    table, group_index = _by_group(values, groups)
    differs_from_first = values != table[group_index, 0]
    return group_sum(differs_from_first, groups) > 0


def _by_group(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values as a zero-padded table of [groups, members], and each episode's line in it."""
    _, group_index, sizes = groups.unique(return_inverse=True, return_counts=True)
    is_member = torch.arange(int(sizes.max())) < sizes[:, None]
    table = values.new_zeros(is_member.shape)
    table[is_member] = values[groups.argsort(stable=True)]
    return table, group_index
