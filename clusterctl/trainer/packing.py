"""Sequences are laid end to end, without padding, in micro-batches of about equal work."""

import heapq
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Self

import torch
from torch import Tensor

Plan = list[list[list[int]]]  # for each rank, for each of its micro-batches, the rows in it


@dataclass(frozen=True)
class Pack:
    """One micro-batch."""

    tokens: Tensor  # each prompt and its response, but for the last token, which predicts nothing
    lengths: list[int]  # of each sequence in `tokens`
    picks: Tensor  # for each response token, the place in `tokens` that predicts it
    targets: Tensor  # the response tokens
    columns: dict[str, Tensor] = field(default_factory=dict)  # numbers that go with the response tokens

    @classmethod
    def of(cls, pairs: list[tuple[list[int], list[int]]], **columns: Tensor) -> Self:
        """Pack (prompt, response) pairs."""
        lengths = [len(prompt) + len(response) - 1 for prompt, response in pairs]
        ends = zip(accumulate(lengths), pairs, strict=True)
        return cls(
            tokens=torch.tensor(list(chain.from_iterable(prompt + reply[:-1] for prompt, reply in pairs))),
            lengths=lengths,
            picks=torch.cat([torch.arange(end - len(response), end) for end, (_, response) in ends]),
            targets=torch.tensor(list(chain.from_iterable(response for _, response in pairs))),
            columns=columns,
        )

    def to(self, device: torch.device) -> Self:
        columns = {name: column.to(device) for name, column in self.columns.items()}
        return type(self)(
            self.tokens.to(device), self.lengths, self.picks.to(device), self.targets.to(device), columns
        )

    @property
    def positions(self) -> Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths]).to(self.tokens.device)


def plan(lengths: dict[int, int], ranks: int, budget: int, micro_batch: int | None = None) -> Plan:
    """Deal rows (the keys of `lengths`) out to ranks. Their number must divide by `ranks`.

    All ranks get as many micro-batches, as ZeRO needs. Each holds `micro_batch` rows if that is given, and
    else at most `budget` tokens, or one row.
    """
    if micro_batch:
        bins = _balance(lengths, len(lengths) // micro_batch, micro_batch)
    else:
        fewest = -(-sum(min(length, budget) for length in lengths.values()) // (ranks * budget))
        for rounds in range(fewest, len(lengths) // ranks + 1):
            bins = _balance(lengths, ranks * rounds, len(lengths))
            if all(len(rows) == 1 or sum(lengths[row] for row in rows) <= budget for rows in bins):
                break
    # Ranks wait for each other after every micro-batch, so those that run together should be alike.
    bins.sort(key=lambda rows: -sum(lengths[row] for row in rows))
    return [bins[rank::ranks] for rank in range(ranks)]


def _balance(lengths: dict[int, int], count: int, most_rows: int) -> list[list[int]]:
    """Longest row first, each into the lightest bin that has room."""
    bins: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, index) for index in range(count)]
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        tokens, index = heapq.heappop(lightest)
        bins[index].append(row)
        if len(bins[index]) < most_rows:
            heapq.heappush(lightest, (tokens + lengths[row], index))
    return bins
