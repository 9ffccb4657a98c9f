"""The classes of release 0.1 whose constructors or methods have changed. Only `released.MOVED` leads here."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from clusterctl.config.ppo import PpoJob
from clusterctl.data.prompts import Prompt
from clusterctl.rewards import Scorer
from clusterctl.rewards.base import Grade
from clusterctl.runfolder.records import Metrics
from clusterctl.trainer.checkpoints import Checkpoints
from clusterctl.trainer.loop import Trainer
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.rollout.source import SynchronousSource, single_turns
from clusterctl.trainer.sampling import Backend, Response
from clusterctl.trainer.workers import learner
from clusterctl.trainer.workers.actors import Slots
from clusterctl.trainer.workers.learner import POLICY, REFERENCE
from clusterctl.trainer.workers.roles import Workers

MAX_PACKING_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.25}  # `forward_pass.MAX_ERROR` decides instead


class ReleasedRun(Trainer):
    def __init__(
        self, folder: Path, work: PromptSet, team: Workers, scorer: Scorer, store: Checkpoints
    ) -> None:
        self.synchronous = SynchronousSource(folder, work, team, scorer)
        super().__init__(folder, work, team, self.synchronous, Ppo(work.job))
        self.saver.store = store

    def conclude(self, metrics: Metrics) -> None:
        self.after_step(metrics)
        self.saver.wait()

    def sample(
        self, prompts: list[Prompt], samples: int, temperature: float, rng: np.random.Generator
    ) -> tuple[list[Prompt], list[Response]]:
        return self.synchronous.sample(prompts, samples, temperature, rng)

    def score(self, split: str, prompts: list[Prompt], responses: list[Response]) -> list[float]:
        scores = self.synchronous.grade(self.step_number - (split == "train"), prompts, responses)
        return [grade.total for grade in self.synchronous.record(self.step_number, split, scores, {})]


class ReleasedRollout(RolloutBatch):
    def __init__(self, prompts: list[list[int]], responses: list[Response]) -> None:
        self.scores: list[float] = []
        super().__init__(single_turns(prompts, responses, lambda: [*map(Grade, self.scores)], 1, 0))


class ReleasedStep:
    def __init__(
        self, team: Workers, rollout: ReleasedRollout, step: int, steps: int, rng: np.random.Generator
    ) -> None:
        self.team, self.rollout, self.when = team, rollout, (step, steps, rng)

    def begin(self) -> None:
        """`learn` runs the forward passes too."""

    measure = begin

    def learn(self, scores: list[float]) -> Metrics:
        self.rollout.scores, ppo = scores, Ppo(self.team.job)
        return ppo.update(self.team, ppo.prepare(self.team, self.rollout, *self.when))


class ReleasedTeam(Workers):
    def __init__(self, job: PpoJob, site: Slots, backend: Backend, stop_tokens: list[int]) -> None:
        super().__init__(job, site, backend, stop_tokens, Ppo(job).roles, Ppo(job).loss)


class ReleasedLearner(learner.Learner):
    def __init__(self, job: PpoJob, rank: int, ranks: int) -> None:
        super().__init__(job, rank, ranks, Ppo(job).loss)

    def build(self, roles: list[str]) -> None:
        super().build([*roles, REFERENCE] if POLICY in roles and self.job.algorithm.kl_coef else roles)

    def next_chunk(self) -> Any:
        pieces = next(self.chunks, None)
        return None if pieces is None or self.rank else torch.cat([piece.cpu() for piece in pieces]).numpy()
