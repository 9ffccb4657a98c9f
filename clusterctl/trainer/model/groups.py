"""Divides groups of rows among ranks and micro-batches, so that few prompts are computed more than once."""

import bisect
import heapq
from statistics import fmean
from typing import NamedTuple

from clusterctl.trainer.model.packing import Schedule, balance, in_rounds

KEYS_PER_TOKEN = 8  # so many copies of a key and a value take at most the memory of one token's activations
EVEN_ENOUGH = 1.05  # groups stay whole if the ranks then take at most so many times their mean work


class Group(NamedTuple):
    rows: list[int]
    shared: int  # how many tokens they have in common, before any sampled one


def plan_groups(
    lengths: dict[int, int], groups: list[Group], ranks: int, budget: int, micro_batch: int | None = None
) -> Schedule:
    """Like `plan`, for rows that share prompts. A group is cut only to fit, or to keep the ranks busy."""
    cost = _Cost(lengths, groups)
    whole = [group.rows for group in groups]
    if micro_batch:
        return in_rounds(_fill(whole, cost, micro_batch), cost, ranks)
    found: list[tuple[int, Schedule]] = []
    most_rows = max(map(len, whole))
    while True:
        pieces = [piece for rows in whole for piece in _cut(rows, cost, budget, most_rows)]
        shares = in_rounds(_fit(pieces, cost, ranks, budget), cost, ranks)
        loads = [sum(map(cost, share)) for share in shares]
        found.append((loads[0], shares))  # the first rank has the most work in every round
        if most_rows == 1 or loads[0] <= EVEN_ENOUGH * fmean(loads):
            return min(found, key=lambda pair: pair[0])[1]
        most_rows = -(-most_rows // 2)


class _Cost:
    """Counts the tokens of a micro-batch: each prompt once, and a little for each copy of its keys."""

    def __init__(self, lengths: dict[int, int], groups: list[Group]) -> None:
        self.lengths = lengths
        self.group = {row: index for index, group in enumerate(groups) for row in group.rows}
        self.saved = [group.shared - group.shared // KEYS_PER_TOKEN for group in groups]

    def __call__(self, rows: list[int]) -> int:
        spared = sum(self.saved[self.group[row]] for row in rows)
        spared -= sum(self.saved[group] for group in {self.group[row] for row in rows})
        return sum(self.lengths[row] for row in rows) - spared


def _cut(rows: list[int], cost: _Cost, budget: int, most_rows: int) -> list[list[int]]:
    """Cuts a group into pieces that each fit the budget, or are one row."""
    if len(rows) <= most_rows and cost(rows) <= budget:
        return [rows]
    pieces = [rows[:1]]
    for row in rows[1:]:
        if len(pieces[-1]) < most_rows and cost([*pieces[-1], row]) <= budget:
            pieces[-1].append(row)
        else:
            pieces.append([row])
    return pieces


def _fit(pieces: list[list[int]], cost: _Cost, ranks: int, budget: int) -> list[list[int]]:
    """Puts the pieces into few bins, as many for each rank. It halves a piece where there are too few."""
    costs = dict(enumerate(map(cost, pieces)))

    def fits(rounds: int) -> bool:
        bins = balance(costs, ranks * rounds, len(costs))
        return all(len(held) == 1 or sum(costs[index] for index in held) <= budget for held in bins)

    fewest = -(-sum(min(tokens, budget) for tokens in costs.values()) // (ranks * budget))
    most = len(pieces) // ranks
    rounds = bisect.bisect_left(range(most + 1), True, fewest, key=fits)
    if rounds <= most:
        bins = balance(costs, ranks * rounds, len(costs))
        return [sorted(row for index in held for row in pieces[index]) for held in bins]
    rows = max((rows for rows in pieces if len(rows) > 1), key=cost)
    halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    return _fit([piece for piece in pieces if piece is not rows] + halves, cost, ranks, budget)


def _fill(groups: list[list[int]], cost: _Cost, size: int) -> list[list[int]]:
    """Makes bins of `size` rows. Each group, the largest first, goes into the lightest that have room."""
    bins: list[list[int]] = [[] for _ in range(sum(map(len, groups)) // size)]
    lightest = [(0, index) for index in range(len(bins))]
    for rows in sorted(groups, key=cost, reverse=True):
        while rows:
            _, index = heapq.heappop(lightest)
            room = size - len(bins[index])
            bins[index], rows = bins[index] + rows[:room], rows[room:]
            if len(bins[index]) < size:
                heapq.heappush(lightest, (cost(bins[index]), index))
    return bins
