"""What the trainer optimizes.

`algorithms.py` is PPO and its relatives as a paper gives them, over the plain functions of `advantages.py`
and `losses.py`. `ppo.py` schedules that algorithm's passes on the learners.
"""

from typing import Protocol, TypeVar

import numpy as np
from torch import nn

from clusterctl.common.runfolder.records import Metrics
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.workers.learner import TokenLoss
from clusterctl.trainer.workers.worker_groups import Workers

Prepared = TypeVar("Prepared")


class Objective(Protocol[Prepared]):
    """A way to train on a batch of episodes. The loop calls `prepare` and then `update` in each step."""

    roles: list[str]  # the models that it needs, of POLICY, REFERENCE and CRITIC; no other is loaded

    def prepare(
        self, workers: Workers, batch: RolloutBatch, step: int, steps: int, rng: np.random.Generator
    ) -> Prepared:
        """Computes the loss's inputs, such as advantages, for `step` of `steps`. It changes no weights."""

    def update(self, workers: Workers, prepared: Prepared) -> Metrics:
        """Takes the optimizer steps of one training step."""

    def loss(self, role: str, model: nn.Module, pack: Pack) -> TokenLoss:
        """Returns the loss of each token of a micro-batch, after `passes.without_filler`.

        It runs on a learner, and the objective is pickled to get there.
        """
