"""The examples of an SFT job, as trajectories that nothing has sampled."""

from statistics import fmean

import numpy as np

from clusterctl.config.tasks import BuiltinSftJob
from clusterctl.data.cells import BadRow
from clusterctl.data.examples import ExampleBuilder
from clusterctl.data.prompts import Prompt
from clusterctl.errors import BadInput
from clusterctl.rewards.base import Grade, brief
from clusterctl.runfolder.records import Metrics, note, warn
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.rollout.scores import prefix_of
from clusterctl.trainer.rollout.trajectory import Trajectory
from clusterctl.trainer.workers.learner import POLICY
from clusterctl.trainer.workers.roles import Workers

Examples = dict[int, Trajectory]  # by the `id` of their prompts


def build_examples(job: BuiltinSftJob, prompts: PromptSet) -> Examples:
    """Builds all of them, so that a bad row shows before any GPU is taken."""
    builder, limit = ExampleBuilder(job.data, prompts.tokenizer, prompts.stop_tokens), job.data.max_tokens

    def build(prompt: Prompt) -> Trajectory:
        try:
            example = builder.build(prompt)
        except BadRow as problem:
            raise BadInput(f"the row that begins {brief(prompt.text, 80)}: {problem}") from None
        places = [place for place in example.places if place < limit]
        tokens, whole = example.tokens[: places[-1] + 1], len(example.tokens) <= limit
        return Trajectory(tokens, places, [], [], 0, whole, lambda: Grade(0.0))

    examples = {id(prompt): build(prompt) for prompt in prompts.train + prompts.eval}
    prompts.check_length(
        max(len(one.tokens) for one in examples.values()), "the longest example has", "data.max_tokens"
    )
    if cut := sum(not example.finished for example in examples.values()):
        warn(
            f"{cut} of {len(examples)} examples are cut to data.max_tokens = {limit}, and so lose their ends"
        )
    return examples


class ExampleSource:
    """Implements `RolloutSource`."""

    def __init__(self, prompts: PromptSet, workers: Workers, examples: Examples) -> None:
        self.prompts, self.workers, self.examples = prompts, workers, examples
        self.position = DataPosition()

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Trajectory]:
        positions = self.position.next(self.prompts.job.batch)
        self.position = self.position.after(set(positions))
        return [self.examples[id(self.prompts.at(position))] for position in positions]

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
        size, total, tokens = self.prompts.job.batch, 0.0, 0
        for first in range(0, len(prompts), size):
            own = [self.examples[id(prompt)] for prompt in prompts[first : first + size]]
            lacking = -len(own) % (len(self.workers.learners) * (self.prompts.job.train.micro_batch or 1))
            batch = RolloutBatch(own + own[:1] * lacking)
            logprobs = batch.zeros()
            batch.start_forward(self.workers, POLICY, [list(range(len(batch)))], logprobs)()
            total -= logprobs[: len(own)].double().sum().item()
            tokens += sum(len(example.places) for example in own)
        return total / tokens

    def close(self) -> None:
        """It has no threads."""
