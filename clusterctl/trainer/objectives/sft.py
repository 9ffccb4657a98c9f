"""Supervised fine-tuning: one optimizer step a batch, on the mean cross-entropy of the assistant's tokens."""

import numpy as np
import torch
from torch import nn

from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.trainer.model.logprobs import LossAhead
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives import algorithms
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.workers.learner import TokenLoss
from clusterctl.trainer.workers.role_table import POLICY
from clusterctl.trainer.workers.roles import Workers


class Sft:
    """Implements `Objective`. What it prepares is the batch and its learning rate."""

    def __init__(self, job: PpoJob) -> None:
        self.train = job.train
        self.roles = [POLICY]

    def prepare(
        self, workers: Workers, batch: RolloutBatch, step: int, steps: int, rng: np.random.Generator
    ) -> tuple[RolloutBatch, float]:
        return batch, self.train.lr * algorithms.rate_factor(self.train, step - 1, steps)

    def update(self, workers: Workers, prepared: tuple[RolloutBatch, float]) -> Metrics:
        batch, rate = prepared
        tokens = int(batch.lengths.sum())
        _, packs = batch.lay_out(workers, POLICY, list(range(len(batch))))
        ranks = workers.start_update(POLICY, packs, tokens, rate)()
        loss = sum(rank.sums["loss"] for rank in ranks) / tokens
        return {"loss": loss, "policy/grad_norm": ranks[0].grad_norm, "policy/lr": rate}

    def loss(self, role: str, model: nn.Module, pack: Pack) -> TokenLoss:
        logprobs = model(pack, 1.0, ahead=LossAhead(torch.neg))[0]
        return TokenLoss(-logprobs, logprobs, {"loss": -logprobs})
