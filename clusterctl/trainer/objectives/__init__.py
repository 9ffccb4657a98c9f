"""What the trainer optimizes."""

from typing import Protocol, TypeVar

import numpy as np
from torch import nn

from clusterctl.common.runfolder.records import Metrics
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.workers.learner import TokenLoss
from clusterctl.trainer.workers.roles import Workers

Prepared = TypeVar("Prepared")


class Objective(Protocol[Prepared]):
    roles: list[str]  # the models that it needs, of POLICY, REFERENCE and CRITIC; no other is loaded

    def prepare(
        self, workers: Workers, batch: RolloutBatch, step: int, steps: int, rng: np.random.Generator
    ) -> Prepared:
        """Computes the loss's inputs, such as advantages, for `step` of `steps`. It changes no weights."""

    def update(self, workers: Workers, prepared: Prepared) -> Metrics:
        """Takes the optimizer steps of one training step."""

    def loss(self, role: str, model: nn.Module, pack: Pack) -> TokenLoss:
        """Runs on a learner, for each micro-batch. The objective is pickled to get there."""
