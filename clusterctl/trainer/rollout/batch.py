"""The episodes of one step, as padded tensors."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clusterctl.trainer.rollout.episode import Episode, group_members


class RolloutBatch:
    """The episodes of one step. They may come in any order, and their groups may be of any sizes.

    A table is a tensor of [episodes, sampled tokens]. An episode's line holds the sampled tokens of all its
    sequences, one sequence after the other, and then zeros. So advantages, means and metrics cannot depend
    on how many sequences an episode has. Only `passes.Passes` deals with single sequences.
    """

    def __init__(self, episodes: list[Episode]) -> None:
        self.episodes = episodes
        self.groups = torch.tensor([episode.group for episode in episodes])
        self.lengths = torch.tensor([episode.length for episode in episodes])
        self.mask = torch.arange(self.lengths.max()) < self.lengths[:, None]
        self.rollout_log_prob = self._table([episode.logprobs for episode in episodes], np.float32)

    def __len__(self) -> int:
        return len(self.episodes)

    def zeros(self) -> Tensor:
        """Returns a new table of zeros."""
        return torch.zeros(self.mask.shape)

    def sampled_by(self, version: int) -> Tensor:
        """Returns a mask of the tokens that were sampled with the weights after `version` steps."""
        versions = self._table([episode.versions for episode in self.episodes], np.int32)
        return self.mask & (versions == version)

    def count_tokens(self, indices: list[int]) -> int:
        """Returns the number of sampled tokens in the episodes with these indices."""
        return int(self.lengths[indices].sum())

    def mean(self, table: Tensor) -> float:
        """Returns a table's mean over the sampled tokens."""
        return table[self.mask].mean().item()

    def minibatches(self, size: int, rng: np.random.Generator) -> list[list[int]]:
        """Shuffles the groups, and cuts them into the minibatches of one epoch, as indices of episodes.

        A group's episodes stay next to each other, so that they can share their prompt. If `size` does not
        divide the batch, all minibatches get a little smaller, so that no optimizer step has only a few.
        """
        groups = group_members(self.episodes)
        shuffled = [groups[index] for index in rng.permutation(len(groups))]
        indices = list(chain(*shuffled))
        count = math.ceil(len(indices) / size)
        return [part.tolist() for part in np.array_split(indices, count)]

    def _table(self, lines: Sequence[Sequence[float]], dtype: type) -> Tensor:
        table: NDArray[Any] = np.zeros(self.mask.shape, dtype)
        for padded, line in zip(table, lines, strict=True):
            padded[: len(line)] = line
        return torch.from_numpy(table)
