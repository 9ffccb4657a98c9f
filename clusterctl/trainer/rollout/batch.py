"""The trajectories of one step, as padded tensors for advantages and as micro-batches for the learners."""

from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from clusterctl.config.ppo import MICRO_TOKENS, PpoJob
from clusterctl.trainer.model import packing
from clusterctl.trainer.model.forward_pass import ForwardPass
from clusterctl.trainer.model.packing import Pack, Schedule
from clusterctl.trainer.rollout.trajectory import Trajectory
from clusterctl.trainer.workers.roles import Workers


class RolloutBatch:
    """A table is a tensor of [trajectories, sampled tokens], with zeros after each trajectory's end."""

    def __init__(self, trajectories: list[Trajectory]) -> None:
        self.trajectories = trajectories
        self.lengths = torch.tensor([len(trajectory.places) for trajectory in trajectories])
        self.mask = torch.arange(self.lengths.max()) < self.lengths[:, None]
        self.sampled = self.zeros()  # the sampler's log-probs
        self.sampled[self.mask] = torch.tensor(list(chain.from_iterable(t.logprobs for t in trajectories)))

    def __len__(self) -> int:
        return len(self.trajectories)

    def zeros(self) -> Tensor:
        return torch.zeros(self.mask.shape)

    def sampled_by(self, version: int) -> Tensor:
        """Returns a mask of the tokens that were sampled with the weights after `version` steps."""
        versions = np.fromiter(chain.from_iterable(t.versions for t in self.trajectories), np.int64)
        return self.mask.masked_scatter(self.mask, torch.from_numpy(versions == version))

    def batches(self, size: int, rng: np.random.Generator) -> list[list[int]]:
        """Shuffles the rows into the minibatches of one epoch."""
        return rng.permutation(len(self)).reshape(-1, size).tolist()

    def plan(self, job: PpoJob, rows: list[int], ranks: int, way: ForwardPass | None = None) -> Schedule:
        """Divides rows into micro-batches for each data-parallel rank."""
        lengths = {row: len(self.trajectories[row].tokens) - 1 for row in rows}
        budget = job.train.micro_tokens or MICRO_TOKENS[job.placement.device or "cpu"]
        if way and not way.packed:
            return packing.plan_padded(lengths, ranks, budget, 1 if way.alone else job.train.micro_batch)
        return packing.plan(lengths, ranks, budget, job.train.micro_batch)

    def packs(self, plan: Schedule, **tables: Tensor) -> list[list[Pack]]:
        """Returns each rank's packs, which carry their rows of the tables."""

        def pack(rows: list[int]) -> Pack:
            columns = {name: table[rows][self.mask[rows]] for name, table in tables.items()}
            chosen = [self.trajectories[row] for row in rows]
            return Pack.at([(trajectory.tokens, trajectory.places) for trajectory in chosen], **columns)

        return [[pack(rows) for rows in share] for share in plan]

    def start_forward(
        self, workers: Workers, role: str, minibatches: list[list[int]], table: Tensor
    ) -> Callable[[], None]:
        """Starts a role's forward pass. The returned function waits, and writes the outputs into `table`."""
        # Each minibatch is packed as its update will pack it, so that both passes round alike.
        ranks = len(workers.holder(role))
        plans = [self.plan(workers.job, rows, ranks, workers.forward_pass) for rows in minibatches]
        plan = [list(chain(*shares)) for shares in zip(*plans, strict=True)]
        pending = workers.start_forward(role, self.packs(plan))
        return lambda: self.fill(table, plan, pending())

    def fill(self, table: Tensor, plan: Schedule, outputs: Iterable[list[Tensor]]) -> None:
        """Writes each rank's output for each of its packs into `table`."""
        for rows, output in zip(chain(*plan), chain(*outputs), strict=True):
            table[rows] = table[rows].masked_scatter(self.mask[rows], output)

    def mean(self, table: Tensor, rows: list[int] | slice = slice(None)) -> float:
        """Returns the mean over the sampled tokens."""
        return table[rows][self.mask[rows]].mean().item()
