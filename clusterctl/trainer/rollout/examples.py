"""The examples of an SFT job, as trajectories that nothing has sampled."""

from itertools import chain
from statistics import fmean

import numpy as np

from clusterctl.common.data.prompts import Prompt
from clusterctl.common.data.sets import fits
from clusterctl.common.runfolder.records import Metrics, note
from clusterctl.rewards.base import Grade
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.rollout.scores import prefix_of
from clusterctl.trainer.rollout.trajectory import Trajectory
from clusterctl.trainer.workers.role_table import POLICY
from clusterctl.trainer.workers.roles import Workers


def _trajectory(example: Prompt) -> Trajectory:
    places = list(chain(*example.trained))
    return Trajectory(list(example.tokens), places, [], [], 0, True, lambda: Grade(None))


class ExampleSource:
    """Implements `RolloutSource`."""

    def __init__(self, prompts: PromptSet, workers: Workers) -> None:
        self.prompts = prompts
        self.workers = workers
        self.position = DataPosition()

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Trajectory]:
        job = self.prompts.job
        examples: list[Prompt] = []
        while len(examples) < job.batch:
            positions = self.position.next(job.batch - len(examples))
            self.position = self.position.after(set(positions))
            examples += [one for one in map(self.prompts.at, positions) if fits(one, job.data)]
        return [*map(_trajectory, examples)]

    def summarize(self, trajectories: list[Trajectory]) -> Metrics:
        lengths = [len(trajectory.places) for trajectory in trajectories]
        return {"response/tokens": sum(lengths), "response/length": fmean(lengths)}

    def evaluate(self, step: int) -> Metrics:
        losses = {name: self._loss(prompts) for name, prompts in self.prompts.eval_sets.items()}
        for name, loss in losses.items():
            count = len(self.prompts.eval_sets[name])
            note(
                f"step {step}: loss {loss:.3f} on {count} held-out examples"
                + f" of {name}" * (len(losses) > 1)
            )
        named = {f"{prefix_of(self.prompts.job, name)}loss": loss for name, loss in losses.items()}
        return {"eval/loss": fmean(losses.values())} | named

    def _loss(self, prompts: list[Prompt]) -> float:
        """Returns the mean over all tokens. The last batch is filled with copies, which do not count."""
        size = self.prompts.job.batch
        total = 0.0
        tokens = 0
        for first in range(0, len(prompts), size):
            own = [*map(_trajectory, prompts[first : first + size])]
            lacking = -len(own) % (len(self.workers.learners) * (self.prompts.job.train.micro_batch or 1))
            batch = RolloutBatch(own + own[:1] * lacking)
            logprobs = batch.zeros()
            batch.start_forward(self.workers, POLICY, [list(range(len(batch)))], logprobs)()
            total -= logprobs[: len(own)].double().sum().item()
            tokens += sum(len(example.places) for example in own)
        return total / tokens

    def close(self) -> None:
        """It has no threads."""
