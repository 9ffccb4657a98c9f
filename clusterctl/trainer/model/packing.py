"""Lays sequences end to end, without padding, in micro-batches of about equal work."""

import heapq
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

Schedule = list[list[list[int]]]  # for each rank, for each of its micro-batches, the rows in it


@dataclass(frozen=True)
class Pack:
    """One micro-batch."""

    tokens: Tensor  # each prompt and its response, but for the last token, which predicts nothing
    lengths: list[int]  # of each sequence in `tokens`
    picks: Tensor  # for each response token, the place in `tokens` that predicts it
    targets: Tensor  # the response tokens
    columns: dict[str, Tensor] = field(
        default_factory=dict
    )  # per-token inputs of the loss, such as advantages

    @classmethod
    def at(cls, sequences: list[tuple[list[int], list[int]]], **columns: Tensor) -> Self:
        """Packs sequences, each given as its tokens and the indices of the sampled ones."""
        inputs: list[int] = []
        picks, targets = [], []
        for tokens, places in sequences:
            picks += [len(inputs) + place - 1 for place in places]
            targets += [tokens[place] for place in places]
            inputs += tokens[:-1]
        lengths = [len(tokens) - 1 for tokens, _ in sequences]
        return cls(torch.tensor(inputs), lengths, torch.tensor(picks), torch.tensor(targets), columns)

    @classmethod
    def of(cls, pairs: list[tuple[list[int], list[int]]], **columns: Tensor) -> Self:
        """Packs (prompt, response) pairs."""
        return cls.at([(p + r, list(range(len(p), len(p + r)))) for p, r in pairs], **columns)

    def to(self, device: torch.device) -> Self:
        columns = {name: column.to(device) for name, column in self.columns.items()}
        tokens, picks, targets = self.tokens.to(device), self.picks.to(device), self.targets.to(device)
        return type(self)(tokens, self.lengths, picks, targets, columns)

    @property
    def positions(self) -> Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths]).to(self.tokens.device)


def plan(lengths: dict[int, int], ranks: int, budget: int, micro_batch: int | None = None) -> Schedule:
    """Divides rows (the keys of `lengths`) among data-parallel ranks. Their number must divide by `ranks`.

    All ranks get the same number of micro-batches, as ZeRO needs. Each holds `micro_batch` rows if that is
    given, and else at most `budget` tokens, or one row.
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


def plan_padded(lengths: dict[int, int], ranks: int, budget: int, micro_batch: int | None = None) -> Schedule:
    """Like `plan`, for rows padded to the longest in their micro-batch. It groups similar lengths."""
    bins: list[list[int]] = []
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        if bins and len(bins[-1]) < (micro_batch or budget // lengths[bins[-1][0]]):
            bins[-1].append(row)
        else:
            bins.append([row])
    while len(bins) % ranks:
        rows = max((rows for rows in bins if len(rows) > 1), key=lambda rows: len(rows) * lengths[rows[0]])
        at, half = bins.index(rows), len(rows) // 2
        bins[at : at + 1] = rows[:half], rows[half:]
    return [bins[rank::ranks] for rank in range(ranks)]


def _balance(lengths: dict[int, int], count: int, most_rows: int) -> list[list[int]]:
    """Puts each row, the longest first, into the lightest bin that has room."""
    bins: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, index) for index in range(count)]
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        tokens, index = heapq.heappop(lightest)
        bins[index].append(row)
        if len(bins[index]) < most_rows:
            heapq.heappush(lightest, (tokens + lengths[row], index))
    return bins
