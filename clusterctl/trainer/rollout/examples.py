"""The examples of an SFT job, as episodes that nothing has sampled."""

from itertools import chain
from statistics import fmean

import numpy as np

from clusterctl.common.data.prompts import Prompt
from clusterctl.common.data.sets import fits
from clusterctl.common.runfolder.records import Metrics, note
from clusterctl.rewards.base import Grade
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.episode import Episode, TokenSequence
from clusterctl.trainer.rollout.passes import Passes
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.rollout.scores import prefix_of
from clusterctl.trainer.workers.role_table import POLICY
from clusterctl.trainer.workers.roles import Workers


def _episodes_of(examples: list[Prompt]) -> list[Episode]:
    """Returns an episode for each example, with no reward and in a group of its own."""
    episodes = []
    for group, example in enumerate(examples):
        places = list(chain(*example.trained))
        sequence = TokenSequence(list(example.tokens), places, logprobs=[], versions=[])
        episodes.append(Episode(example.conversation.row, group, [sequence], lambda: Grade(None)))
    return episodes


class ExampleSource:
    """Implements `RolloutSource`."""

    def __init__(self, prompts: PromptSet, workers: Workers) -> None:
        self.prompts = prompts
        self.workers = workers
        self.position = DataPosition()

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Episode]:
        job = self.prompts.job
        examples: list[Prompt] = []
        while len(examples) < job.batch:
            positions = self.position.next(job.batch - len(examples))
            self.position = self.position.after(set(positions))
            examples += [one for one in map(self.prompts.at, positions) if fits(one, job.data)]
        return _episodes_of(examples)

    def summarize(self, episodes: list[Episode]) -> Metrics:
        lengths = [episode.length for episode in episodes]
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
            own = prompts[first : first + size]
            lacking = -len(own) % (len(self.workers.learners) * (self.prompts.job.train.micro_batch or 1))
            batch = RolloutBatch(_episodes_of(own + own[:1] * lacking))
            logprobs = batch.zeros()
            Passes(self.workers, batch).start_forward(POLICY, [list(range(len(batch)))], logprobs)()
            total -= logprobs[: len(own)].double().sum().item()
            tokens += batch.count_tokens(list(range(len(own))))
        return total / tokens

    def close(self) -> None:
        """It has no threads."""
