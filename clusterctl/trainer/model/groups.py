"""Assigns rows that share a prompt to ranks and micro-batches, so that few prompts are computed twice.

Rows of one group that land in the same micro-batch compute their common prompt only once.
"""

import bisect
import heapq
import itertools
import math
from statistics import fmean
from typing import NamedTuple

from clusterctl.trainer.model.packing import Schedule, balance, deal_to_ranks

KEYS_PER_TOKEN = 8  # this many copies of a key and a value take at most the memory of one token's activations
EVEN_ENOUGH = 1.05  # groups stay whole if the busiest rank then has at most this many times the mean work


class Group(NamedTuple):
    """The rows of a batch that begin with the same prompt, such as several samples for one question."""

    rows: list[int]
    shared: int  # how many tokens they have in common, before any sampled one


def plan_groups(
    lengths: dict[int, int], groups: list[Group], ranks: int, budget: int, micro_batch: int | None = None
) -> Schedule:
    """Divides rows that share prompts into micro-batches for each rank, and keeps each group together.

    A group is split only to fit the token `budget`, or to balance the ranks. The arguments are those of
    `packing.plan`.
    """
    cost = _Cost(lengths, groups)
    whole = [group.rows for group in groups]
    if micro_batch:
        return deal_to_ranks(_fill(whole, cost, micro_batch), cost, ranks)

    # Halve the largest allowed piece of a group until the ranks are balanced, and take the best schedule.
    candidates: list[tuple[int, Schedule]] = []
    most_rows = max(map(len, whole))
    while True:
        pieces = []
        for rows in whole:
            pieces += _cut(rows, cost, budget, most_rows)
        schedule = deal_to_ranks(_fit(pieces, cost, ranks, budget), cost, ranks)
        loads = [sum(map(cost, micro_batches)) for micro_batches in schedule]
        heaviest = loads[0]  # the first rank has the most work in every round
        candidates.append((heaviest, schedule))

        if most_rows == 1 or heaviest <= EVEN_ENOUGH * fmean(loads):
            _, best = min(candidates, key=lambda candidate: candidate[0])
            return best
        most_rows = math.ceil(most_rows / 2)


class _Cost:
    """A function that estimates the size in tokens of a micro-batch whose rows may share prompts.

    Each shared prompt counts once, plus a little for each further row's copy of its keys and values.
    """

    def __init__(self, lengths: dict[int, int], groups: list[Group]) -> None:
        self.lengths = lengths
        self.group = {row: index for index, group in enumerate(groups) for row in group.rows}
        self.saved = [group.shared - group.shared // KEYS_PER_TOKEN for group in groups]

    def __call__(self, rows: list[int]) -> int:
        # Every row but one of each group is spared its prompt.
        spared = sum(self.saved[self.group[row]] for row in rows)
        spared -= sum(self.saved[group] for group in {self.group[row] for row in rows})
        return sum(self.lengths[row] for row in rows) - spared


def _cut(rows: list[int], cost: _Cost, budget: int, most_rows: int) -> list[list[int]]:
    """Splits a group's rows into pieces of at most `most_rows` rows and `budget` tokens.

    A single row that exceeds the budget becomes a piece of its own.
    """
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
    """Packs pieces of groups into as few micro-batches as fit the token budget, equally many for each rank.

    If there are too few pieces for that, it halves the largest piece and tries again.
    """
    costs = dict(enumerate(map(cost, pieces)))

    def fits(rounds: int) -> bool:
        """Returns True if the pieces fit the token budget with `rounds` micro-batches for each rank."""
        bins = balance(costs, ranks * rounds, len(costs))
        return all(len(held) == 1 or sum(costs[index] for index in held) <= budget for held in bins)

    total = sum(min(tokens, budget) for tokens in costs.values())
    fewest = math.ceil(total / (ranks * budget))
    most = len(pieces) // ranks
    rounds = bisect.bisect_left(range(most + 1), True, fewest, key=fits)
    if rounds <= most:
        bins = balance(costs, ranks * rounds, len(costs))
        micro_batches = []
        for held in bins:
            rows = itertools.chain.from_iterable(pieces[index] for index in held)
            micro_batches.append(sorted(rows))
        return micro_batches

    largest = max((piece for piece in pieces if len(piece) > 1), key=cost)
    middle = len(largest) // 2
    others = [piece for piece in pieces if piece is not largest]
    return _fit([*others, largest[:middle], largest[middle:]], cost, ranks, budget)


def _fill(groups: list[list[int]], cost: _Cost, size: int) -> list[list[int]]:
    """Packs groups of rows into micro-batches of exactly `size` rows each.

    Each group, the largest first, goes into the lightest micro-batch with room, and overflows into the next.
    """
    bins: list[list[int]] = [[] for _ in range(sum(map(len, groups)) // size)]
    lightest = [(0, index) for index in range(len(bins))]
    for rows in sorted(groups, key=cost, reverse=True):
        while rows:
            _, index = heapq.heappop(lightest)
            room = size - len(bins[index])
            bins[index] = bins[index] + rows[:room]
            rows = rows[room:]
            if len(bins[index]) < size:
                heapq.heappush(lightest, (cost(bins[index]), index))
    return bins
