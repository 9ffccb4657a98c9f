"""Supervised fine-tuning: one optimizer step a batch, on the mean cross-entropy of the assistant's tokens."""

import numpy as np
from torch import Tensor, nn

from clusterctl.common.config.train_job import TrainJob
from clusterctl.common.runfolder.records import Metrics
from clusterctl.trainer.model.logprobs import FusedLoss
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.learning_rate import rate_factor
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.passes import Passes, without_filler
from clusterctl.trainer.workers.learner import TokenLoss
from clusterctl.trainer.workers.role_table import POLICY
from clusterctl.trainer.workers.worker_groups import Workers


class Sft:
    """The `Objective` of supervised fine-tuning. What it prepares is the batch and its learning rate."""

    def __init__(self, job: TrainJob) -> None:
        self.train = job.train
        self.roles = [POLICY]

    def prepare(
        self, workers: Workers, batch: RolloutBatch, step: int, steps: int, rng: np.random.Generator
    ) -> tuple[RolloutBatch, float]:
        return batch, self.train.lr * rate_factor(self.train, step - 1, steps)

    def update(self, workers: Workers, prepared: tuple[RolloutBatch, float]) -> Metrics:
        batch, rate = prepared
        indices = list(range(len(batch)))
        tokens = batch.count_tokens(indices)
        packs = Passes(workers, batch).plan(POLICY, indices).packs()

        wait = workers.start_update(POLICY, packs, tokens, rate)
        ranks = wait()
        loss = sum(rank.sums["loss"] for rank in ranks) / tokens
        return {"loss": loss, "policy/grad_norm": ranks[0].grad_norm, "policy/lr": rate}

    def loss(self, role: str, model: nn.Module, pack: Pack) -> TokenLoss:
        def loss_of(output: Tensor) -> TokenLoss:
            log_prob = output[0]
            return without_filler(TokenLoss(-log_prob, log_prob, {"loss": -log_prob}), pack)

        fused_loss = FusedLoss(lambda output: loss_of(output).loss)
        return loss_of(model(pack, 1.0, fused_loss=fused_loss))
