"""The rollout source of an SFT job, which takes its episodes from the data and samples nothing."""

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
from clusterctl.trainer.workers.worker_groups import Workers


def _episodes_of(examples: list[Prompt]) -> list[Episode]:
    """Returns an episode for each example, with no reward and in a group of its own."""
    episodes = []
    for group, example in enumerate(examples):
        places = list(chain(*example.trained))
        sequence = TokenSequence(list(example.tokens), places, logprobs=[], versions=[])
        episodes.append(Episode(example.conversation.row, group, [sequence], lambda: Grade(None)))
    return episodes


class ExampleSource:
    """The `RolloutSource` that gives each step the next examples that fit the job's limits of length."""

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
            drawn = [self.prompts.at(position) for position in positions]
            examples += [example for example in drawn if fits(example, job.data)]
        return _episodes_of(examples)

    def summarize(self, episodes: list[Episode]) -> Metrics:
        lengths = [episode.length for episode in episodes]
        return {"response/tokens": sum(lengths), "response/length": fmean(lengths)}

    def evaluate(self, step: int) -> Metrics:
        losses = {name: self._loss(prompts) for name, prompts in self.prompts.eval_sets.items()}
        metrics = {"eval/loss": fmean(losses.values())}
        for name, loss in losses.items():
            count = len(self.prompts.eval_sets[name])
            of_set = f" of {name}" if len(losses) > 1 else ""
            note(f"step {step}: loss {loss:.3f} on {count} held-out examples{of_set}")
            metrics[f"{prefix_of(self.prompts.job, name)}loss"] = loss
        return metrics

    def _loss(self, prompts: list[Prompt]) -> float:
        """Returns the mean loss of a set's tokens. The last batch is filled with copies that do not count."""
        job = self.prompts.job
        multiple = len(self.workers.learners) * (job.train.micro_batch or 1)
        total = 0.0
        tokens = 0
        for first in range(0, len(prompts), job.batch):
            examples = prompts[first : first + job.batch]
            copies = [examples[0]] * (-len(examples) % multiple)
            batch = RolloutBatch(_episodes_of(examples + copies))
            indices = list(range(len(batch)))

            log_prob = batch.zeros()
            wait = Passes(self.workers, batch).start_forward(POLICY, [indices], log_prob)
            wait()
            total -= log_prob[: len(examples)].double().sum().item()
            tokens += batch.count_tokens(indices[: len(examples)])
        return total / tokens

    def close(self) -> None:
        """Does nothing, since this source has no threads."""
