"""The trajectories of one step, as padded tensors for advantages and as micro-batches for the learners."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.config.train_job import MICRO_TOKENS
from clusterctl.trainer.model import packing
from clusterctl.trainer.model.forward_pass import ForwardPass
from clusterctl.trainer.model.groups import Group, plan_groups
from clusterctl.trainer.model.packing import Pack, Prefix, Schedule
from clusterctl.trainer.rollout.trajectory import Trajectory
from clusterctl.trainer.workers.roles import Workers

T = TypeVar("T")
Packs = list[list[Pack]]  # for each rank


class RolloutBatch:
    """A table is a tensor of [trajectories, sampled tokens], with zeros after each trajectory's end."""

    def __init__(self, trajectories: list[Trajectory]) -> None:
        self.trajectories = trajectories
        self.lengths = torch.tensor([len(trajectory.places) for trajectory in trajectories])
        self.mask = torch.arange(self.lengths.max()) < self.lengths[:, None]
        self.sampled = self._table([t.logprobs for t in trajectories], np.float32)  # the sampler's log-probs
        self._arrays: dict[int, tuple[NDArray[np.int64], NDArray[np.int64]]] = {}
        self._laid_out: dict[tuple[object, ...], tuple[Schedule, Packs]] = {}

    def __len__(self) -> int:
        return len(self.trajectories)

    def zeros(self) -> Tensor:
        return torch.zeros(self.mask.shape)

    def sampled_by(self, version: int) -> Tensor:
        """Returns a mask of the tokens that were sampled with the weights after `version` steps."""
        return self.mask & (self._table([t.versions for t in self.trajectories], np.int32) == version)

    def batches(self, size: int, rng: np.random.Generator, samples: int = 1) -> list[list[int]]:
        """Shuffles the groups, which are runs of `samples` rows, into the minibatches of one epoch."""
        groups = np.arange(len(self)).reshape(-1, samples)
        return groups[rng.permutation(len(groups))].reshape(-1, size).tolist()

    def plan(self, job: PpoJob, rows: list[int], ranks: int, way: ForwardPass | None = None) -> Schedule:
        """Divides rows into micro-batches for each data-parallel rank."""
        lengths = {row: len(self.trajectories[row].tokens) - 1 for row in rows}
        budget = job.train.micro_tokens or MICRO_TOKENS[job.placement.device or "cpu"]
        if way and not way.packed:
            return packing.plan_padded(lengths, ranks, budget, 1 if way.alone else job.train.micro_batch)
        if way and job.rollout.samples > 1:
            groups = self._groups(rows, job.rollout.samples)
            return plan_groups(lengths, groups, ranks, budget, job.train.micro_batch)
        return packing.plan(lengths, ranks, budget, job.train.micro_batch)

    def packs(self, plan: Schedule, **tables: Tensor) -> Packs:
        """Returns each rank's packs, which carry their rows of the tables. No prompt is shared."""
        return self._with_columns(
            plan, [[self._pack(rows, None) for rows in share] for share in plan], tables
        )

    def lay_out(
        self, workers: Workers, role: str, rows: list[int], **tables: Tensor
    ) -> tuple[Schedule, Packs]:
        """Plans and packs a minibatch for a role's ranks, with each prompt once where the model allows it.

        All passes get the same layout, so they round alike, and only the first pays for it.
        """
        job = workers.job
        way = workers.forward_pass
        ranks = len(workers.holder(role))
        key = (tuple(rows), ranks, job.train.micro_tokens, job.train.micro_batch)
        if key not in self._laid_out:
            plan = self.plan(job, rows, ranks, way)
            samples = job.rollout.samples if way.packed else None
            self._laid_out[key] = plan, [[self._pack(held, samples) for held in share] for share in plan]
        plan, packs = self._laid_out[key]
        return plan, self._with_columns(plan, packs, tables)

    def start_forward(
        self, workers: Workers, role: str, minibatches: list[list[int]], table: Tensor
    ) -> Callable[[], None]:
        """Starts a role's forward pass. The returned function waits, and writes the outputs into `table`."""
        plans, packs = zip(*(self.lay_out(workers, role, rows) for rows in minibatches), strict=True)
        pending = workers.start_forward(role, _joined(packs))
        return lambda: self.fill(table, _joined(plans), pending())

    def fill(self, table: Tensor, plan: Schedule, outputs: Iterable[list[Tensor]]) -> None:
        """Writes each rank's output for each of its packs into `table`."""
        for rows, output in zip(chain(*plan), chain(*outputs), strict=True):
            table[rows] = table[rows].masked_scatter(self.mask[rows], output)

    def mean(self, table: Tensor, rows: list[int] | slice = slice(None)) -> float:
        """Returns the mean over the sampled tokens."""
        return table[rows][self.mask[rows]].mean().item()

    def _table(self, rows: Sequence[Sequence[float]], dtype: type) -> Tensor:
        table: NDArray[Any] = np.zeros(self.mask.shape, dtype)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return torch.from_numpy(table)

    def _sequence(self, row: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns a row's tokens and sampled places."""
        if row not in self._arrays:
            trajectory = self.trajectories[row]
            self._arrays[row] = np.array(trajectory.tokens, np.int64), np.array(trajectory.places, np.int64)
        return self._arrays[row]

    def _groups(self, rows: list[int], samples: int) -> list[Group]:
        members: dict[int, list[int]] = {}
        for row in rows:
            members.setdefault(row // samples, []).append(row)
        return [Group(group, self._shared(group)) for group in members.values()]

    def _shared(self, rows: list[int]) -> int:
        """Returns how many tokens the rows have in common before any sampled one."""
        end = min(self.trajectories[row].places[0] for row in rows)
        prompts = np.array([self._sequence(row)[0][:end] for row in rows])
        return int((prompts == prompts[0]).all(0).cumprod().sum())

    def _pack(self, rows: list[int], samples: int | None) -> Pack:
        """The first row of each group holds its prompt for the others. With None, nothing is shared."""
        sequences = [self._sequence(row) for row in rows]
        if samples == 1:
            return Pack.at(sequences, packing.common_prefixes(sequences))
        prefixes: dict[int, Prefix] = {}
        for (first, *others), shared in self._groups(rows, samples) if samples else ():
            prefixes |= dict.fromkeys(others, Prefix(rows.index(first), shared))
        return Pack.at(sequences, [prefixes.get(row, Prefix()) for row in rows])

    def _with_columns(self, plan: Schedule, packs: Packs, tables: dict[str, Tensor]) -> Packs:
        lengths, arrays = self.lengths.tolist(), {name: table.numpy() for name, table in tables.items()}

        def filled(rows: list[int], pack: Pack) -> Pack:
            parts = {name: [array[row, : lengths[row]] for row in rows] for name, array in arrays.items()}
            return replace(pack, columns={n: torch.from_numpy(np.concatenate(p)) for n, p in parts.items()})

        return [list(map(filled, *share)) for share in zip(plan, packs, strict=True)]


def _joined(minibatches: Iterable[list[list[T]]]) -> list[list[T]]:
    """Gives each rank its shares of all minibatches, one after the other."""
    return [list(chain(*shares)) for shares in zip(*minibatches, strict=True)]
