"""The responses of one step, as tables for the algorithms and as packs for the learners."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from clusterctl.config.ppo import MICRO_TOKENS, PpoJob
from clusterctl.trainer import packing
from clusterctl.trainer.packing import Pack, Plan
from clusterctl.trainer.sampling import Response


class Rollout:
    """A table is [responses, tokens], with zeros after each response's end."""

    def __init__(self, prompts: list[list[int]], responses: list[Response]) -> None:
        self.pairs = [(prompt, response.tokens) for prompt, response in zip(prompts, responses, strict=True)]
        self.lengths = torch.tensor([len(response.tokens) for response in responses])
        self.mask = torch.arange(self.lengths.max()) < self.lengths[:, None]
        self.sampled = torch.zeros(self.mask.shape)
        self.sampled[self.mask] = torch.tensor(list(chain.from_iterable(r.logprobs for r in responses)))

    def __len__(self) -> int:
        return len(self.pairs)

    def batches(self, size: int, rng: np.random.Generator) -> list[list[int]]:
        """The rows of each optimizer step of one epoch."""
        return rng.permutation(len(self)).reshape(-1, size).tolist()

    def plan(self, job: PpoJob, rows: list[int], ranks: int) -> Plan:
        lengths = {row: sum(map(len, self.pairs[row])) - 1 for row in rows}
        budget = job.train.micro_tokens or MICRO_TOKENS[job.placement.device or "cpu"]
        return packing.plan(lengths, ranks, budget, job.train.micro_batch)

    def packs(self, plan: Plan, **tables: Tensor) -> list[list[Pack]]:
        """Each rank's packs, with their part of the tables."""

        def pack(rows: list[int]) -> Pack:
            columns = {name: table[rows][self.mask[rows]] for name, table in tables.items()}
            return Pack.of([self.pairs[row] for row in rows], **columns)

        return [[pack(rows) for rows in share] for share in plan]

    def fill(self, table: Tensor, plan: Plan, outputs: Iterable[list[Tensor]]) -> None:
        """Write what each rank found for each of its packs into `table`."""
        for rows, output in zip(chain(*plan), chain(*outputs), strict=True):
            table[rows] = table[rows].masked_scatter(self.mask[rows], output)

    def mean(self, table: Tensor, rows: list[int] | slice = slice(None)) -> float:
        """Over the tokens."""
        return table[rows][self.mask[rows]].mean().item()
