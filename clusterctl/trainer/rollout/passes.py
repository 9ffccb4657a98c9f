"""Divides a batch's sequences into passes (micro-batches) for the learners, and collects the outputs."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clusterctl.common.config.train_job import MICRO_TOKENS
from clusterctl.errors import Error
from clusterctl.trainer.model import packing
from clusterctl.trainer.model.groups import Group, plan_groups
from clusterctl.trainer.model.packing import Pack, Prefix, Schedule
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.workers.learner import TokenLoss
from clusterctl.trainer.workers.worker_groups import Workers

# What must stay in one pass. A loss over whole episodes needs "episode". A loss that compares episodes with
# each other, as that of a preference pair does, needs "group".
Unit = Literal["sequence", "episode", "group"]

COUNTED = "counted"  # the column of a pack with filler; it is false for the filler's tokens


class SequenceSpan(NamedTuple):
    """One sequence, and where its sampled tokens lie in the batch's tables."""

    tokens: NDArray[np.int64]
    places: NDArray[np.int64]
    group: int
    episode: int  # the line of a table
    cells: slice  # in that line
    filler: int = 0  # above 0 in a copy that only fills a place; each copy of a unit has its own number


class PlannedPass(NamedTuple):
    """One micro-batch, and the sequences in it."""

    pack: Pack
    spans: list[SequenceSpan]


@dataclass(frozen=True)
class PassPlan:
    """The passes of each data-parallel rank, in order."""

    ranks: list[list[PlannedPass]]

    def packs(self, **tables: Tensor) -> list[list[Pack]]:
        """Returns each rank's packs. Each carries, as columns, its own tokens' cells of the tables."""
        arrays = {name: table.numpy() for name, table in tables.items()}
        return [[_with_columns(planned, arrays) for planned in passes] for passes in self.ranks]

    def fill(self, table: Tensor, outputs: Iterable[list[Tensor]]) -> None:
        """Writes each rank's output for each of its passes into `table`."""
        array = table.numpy()
        for planned, output in zip(chain(*self.ranks), chain(*outputs), strict=True):
            values = output.numpy()
            start = 0
            for span in planned.spans:
                end = start + len(span.places)
                if not span.filler:
                    array[span.episode, span.cells] = values[start:end]
                start = end


class Passes:
    """Plans the passes over one batch, with each prompt computed once where the model allows it.

    The sequences of one `unit` stay in one pass, in the batch's order, and `train.micro_batch` counts units.
    With a unit above the sequence, `Pack.ends` marks the ends of episodes.

    All ranks must make the same number of passes. Where the units do not divide evenly, copies of the
    shortest are added as filler, which an objective removes from its loss with `without_filler`.
    """

    def __init__(self, workers: Workers, batch: RolloutBatch, unit: Unit = "sequence") -> None:
        self.workers = workers
        self.batch = batch
        self.unit = unit
        self._units: list[list[SequenceSpan]] = []
        self._units_of_episode: list[list[int]] = [[] for _ in batch.episodes]
        self._plans: dict[tuple[object, ...], PassPlan] = {}

        spans = _spans_of(batch)
        self._has_groups = len({span.group for span in spans}) < len(spans)
        self._find_units(spans)

    def plan(self, role: str, indices: list[int]) -> PassPlan:
        """Plans the passes of a role's ranks over the episodes with these indices.

        The plan is cached, so that all passes over a minibatch round alike, and only the first pays for it.
        """
        train = self.workers.job.train
        ranks = len(self.workers.holder(role))
        key = (tuple(indices), ranks, train.micro_tokens, train.micro_batch)
        if key not in self._plans:
            self._plans[key] = self._make_plan(indices, ranks)
        return self._plans[key]

    def start_forward(self, role: str, minibatches: list[list[int]], table: Tensor) -> Callable[[], None]:
        """Starts a role's forward passes. The returned function waits, and writes the outputs to `table`."""
        plans = [self.plan(role, indices).ranks for indices in minibatches]
        joined = PassPlan([list(chain(*passes)) for passes in zip(*plans, strict=True)])
        pending = self.workers.start_forward(role, joined.packs())
        return lambda: joined.fill(table, pending())

    def _find_units(self, spans: list[SequenceSpan]) -> None:
        numbers: dict[int, int] = {}
        for index, span in enumerate(spans):
            key = {"sequence": index, "episode": span.episode, "group": span.group}[self.unit]
            if key not in numbers:
                numbers[key] = len(self._units)
                self._units.append([])
            self._units[numbers[key]].append(span)
            self._units_of_episode[span.episode].append(numbers[key])

    def _make_plan(self, indices: list[int], ranks: int) -> PassPlan:
        units = self._units_of(indices)
        self._add_filler(units, ranks * (self.workers.job.train.micro_batch or 1))

        planned_ranks = []
        for share in self._schedule(units, ranks):
            passes = []
            for numbers in share:
                spans = list(chain(*(units[number] for number in numbers)))
                passes.append(PlannedPass(self._pack(spans), spans))
            planned_ranks.append(passes)

        plan = PassPlan(planned_ranks)
        self._check_equal_calls(plan)
        return plan

    def _units_of(self, indices: list[int]) -> dict[int, list[SequenceSpan]]:
        """Returns the units of these episodes, by their numbers."""
        units = {}
        for index in indices:
            for number in self._units_of_episode[index]:
                units[number] = self._units[number]

        wanted = set(indices)
        for span in chain(*units.values()):
            if span.episode not in wanted:
                raise ValueError(f"group {span.group} must stay in one pass, but the minibatch has only part")
        return units

    def _add_filler(self, units: dict[int, list[SequenceSpan]], multiple: int) -> None:
        """Adds copies of the shortest unit, until the number of units is a multiple of `multiple`."""
        lacking = -len(units) % multiple
        if not lacking:
            return
        shortest = min(units.values(), key=_input_tokens)
        for copy in range(1, lacking + 1):
            units[len(self._units) + copy] = [span._replace(filler=copy) for span in shortest]

    def _schedule(self, units: dict[int, list[SequenceSpan]], ranks: int) -> Schedule:
        """Divides the units' numbers among the ranks and their passes."""
        job = self.workers.job
        forward_pass = self.workers.forward_pass
        budget = job.train.micro_tokens or MICRO_TOKENS[job.placement.device or "cpu"]
        micro_batch = job.train.micro_batch

        if not forward_pass.packed:
            # Each sequence is padded to the longest in its pass, so a unit is counted at its worst.
            most = max(map(len, units.values()))
            lengths = {number: most * _longest_input(spans) for number, spans in units.items()}
            return packing.plan_padded(lengths, ranks, budget, 1 if forward_pass.alone else micro_batch)

        lengths = {number: _input_tokens(spans) for number, spans in units.items()}
        if not self._has_groups:
            return packing.plan(lengths, ranks, budget, micro_batch)

        members: dict[int, list[int]] = {}
        for number, spans in units.items():
            members.setdefault(spans[0].group, []).append(number)
        groups = []
        for numbers in members.values():
            spans = list(chain(*(units[number] for number in numbers)))
            groups.append(Group(numbers, shared_length(spans)))
        return plan_groups(lengths, groups, ranks, budget, micro_batch)

    def _pack(self, spans: list[SequenceSpan]) -> Pack:
        sequences = [(span.tokens, span.places) for span in spans]
        if not self.workers.forward_pass.packed:
            prefixes = None
        elif self._has_groups:
            prefixes = _group_prefixes(spans)
        else:
            prefixes = packing.common_prefixes(sequences)

        pack = Pack.from_sequences(sequences, prefixes)
        if self.unit == "sequence":
            return pack
        return replace(pack, ends=_episode_ends(spans))

    def _check_equal_calls(self, plan: PassPlan) -> None:
        """Refuses a plan in which ZeRO-3's ranks would call the model unequally often, and so would hang."""
        if not self.workers.forward_pass.alone or self.workers.job.train.zero_stage != 3:
            return
        for simultaneous in zip(*plan.ranks, strict=True):
            if len({len(planned.spans) for planned in simultaneous}) > 1:
                raise Error(
                    f"this model reads one sequence at a time, and the loss needs each {self.unit} in one "
                    f"pass, so under ZeRO-3 every {self.unit} must have the same number of sequences; "
                    "set train.zero_stage = 2"
                )


def without_filler(token_loss: TokenLoss, pack: Pack) -> TokenLoss:
    """Returns the loss and its metrics with zeros for the tokens of filler, if the pack has any."""
    counted = pack.columns.get(COUNTED)
    if counted is None:
        return token_loss
    metrics = {name: metric * counted for name, metric in token_loss.metrics.items()}
    return TokenLoss(token_loss.loss * counted, token_loss.output, metrics)


def shared_length(spans: list[SequenceSpan]) -> int:
    """Returns how many first tokens the sequences have in common, before any sampled one."""
    end = min(span.places[0] for span in spans)
    prompts = np.array([span.tokens[:end] for span in spans])
    is_common = (prompts == prompts[0]).all(0)
    return int(is_common.cumprod().sum())


def _spans_of(batch: RolloutBatch) -> list[SequenceSpan]:
    spans = []
    for index, episode in enumerate(batch.episodes):
        start = 0
        for sequence in episode.sequences:
            tokens = np.array(sequence.tokens, np.int64)
            places = np.array(sequence.places, np.int64)
            end = start + len(places)
            spans.append(SequenceSpan(tokens, places, episode.group, index, slice(start, end)))
            start = end
    return spans


def _input_tokens(spans: list[SequenceSpan]) -> int:
    """Returns how many tokens the model reads. A sequence's last token predicts nothing, and is not read."""
    return sum(len(span.tokens) - 1 for span in spans)


def _longest_input(spans: list[SequenceSpan]) -> int:
    return max(len(span.tokens) - 1 for span in spans)


def _group_prefixes(spans: list[SequenceSpan]) -> list[Prefix]:
    """Returns each sequence's prefix in a pack. The first of each group holds the prompt for the others."""
    members: dict[int, list[int]] = {}
    for index, span in enumerate(spans):
        members.setdefault(span.group, []).append(index)

    prefixes = [Prefix()] * len(spans)
    for indices in members.values():
        shared = shared_length([spans[index] for index in indices])
        for index in indices[1:]:
            prefixes[index] = Prefix(indices[0], shared)
    return prefixes


def _episode_ends(spans: list[SequenceSpan]) -> list[int]:
    """Returns where each episode ends among a pack's sampled tokens. Its sequences must be neighbours."""
    lengths: Counter[tuple[int, int]] = Counter()
    for span in spans:
        lengths[span.episode, span.filler] += len(span.places)
    return np.cumsum(list(lengths.values())).tolist()


def _with_columns(planned: PlannedPass, tables: dict[str, NDArray[np.generic]]) -> Pack:
    spans = planned.spans
    columns = {}
    for name, table in tables.items():
        parts = [table[span.episode, span.cells] for span in spans]
        columns[name] = torch.from_numpy(np.concatenate(parts))

    if any(span.filler for span in spans):
        counted = np.repeat([not span.filler for span in spans], [len(span.places) for span in spans])
        columns[COUNTED] = torch.from_numpy(counted)
    return replace(planned.pack, columns=columns)
