"""Where the training loop gets its trajectories."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from clusterctl.data.prompts import Prompt
from clusterctl.errors import Error
from clusterctl.rewards import Scorer, completion_of, grade
from clusterctl.rewards.base import Grade, sample_record, summary
from clusterctl.runfolder import protocol, records
from clusterctl.runfolder.records import Metrics, timed
from clusterctl.trainer.rollout.prompt_set import EVALUATION, PromptSet, random
from clusterctl.trainer.rollout.trajectory import Trajectory
from clusterctl.trainer.sampling import Request, Response
from clusterctl.trainer.workers.roles import Workers


class RewardFailed(Error):
    """The reward gave no scores. The weights are still those of the last finished step."""


class RolloutSource(Protocol):
    position: int  # how many prompts it has drawn from the data; a checkpoint stores this

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Trajectory]:
        """Returns the trajectories that `step` trains on, and adds its timings to `metrics`."""

    def evaluate(self, step: int) -> list[Trajectory]:
        """Returns a trajectory for each held-out prompt, sampled with the weights after `step`."""


class SynchronousSource:
    """Samples single-turn responses with the newest weights, and waits for all of them."""

    def __init__(self, folder: Path, prompts: PromptSet, workers: Workers, scorer: Scorer) -> None:
        self.folder, self.prompts, self.workers, self.scorer = folder, prompts, workers, scorer
        self.rollout, self.data = prompts.job.rollout, prompts.job.data
        self.position = 0

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Trajectory]:
        drawn = self.prompts.draw(self.position)
        self.position += len(drawn)
        with timed(metrics, "sync"):
            self.workers.sync()
        with timed(metrics, "generate"):
            prompts, responses = self.sample(drawn, self.rollout.samples, self.rollout.temperature, rng)
            self.workers.sleep_engines()

        @functools.cache
        def scores() -> list[Grade]:
            with timed(metrics, "reward"):
                grades = self.score(step, "train", prompts, responses)
            metrics.update(summary(grades, counts_errors=self.prompts.job.reward.fallback is not None))
            return grades

        return single_turns([p.tokens for p in prompts], responses, scores, self.rollout.samples, step - 1)

    def evaluate(self, step: int) -> list[Trajectory]:
        rng = random(self.prompts.job, EVALUATION, 0)
        prompts, responses = self.sample(self.prompts.eval, 1, self.rollout.eval_temperature, rng)
        scores = self.score(step, "eval", prompts, responses)
        return single_turns([p.tokens for p in prompts], responses, lambda: scores, 1, step)

    def sample(
        self, prompts: list[Prompt], samples: int, temperature: float, rng: np.random.Generator
    ) -> tuple[list[Prompt], list[Response]]:
        """Returns each prompt repeated `samples` times, and a response to each repetition."""
        groups = [
            [Request(prompt.tokens, seed) for seed in rng.integers(1 << 31, size=samples).tolist()]
            for prompt in prompts
        ]
        repeated = [prompt for prompt in prompts for _ in range(samples)]
        return repeated, self.workers.generate(groups, temperature)

    def score(self, step: int, split: str, prompts: list[Prompt], responses: list[Response]) -> list[Grade]:
        """Scores the responses, and records them in samples.jsonl."""
        progress = {"global_step": step - (split == "train"), "max_steps": self.prompts.steps}
        completions = [
            completion_of(prompt, self.prompts.text(one), self.data, self.raw(one), one.tokens, progress)
            for prompt, one in zip(prompts, responses, strict=True)
        ]
        try:
            scores = grade(self.scorer, completions)
        except Error as error:
            raise RewardFailed(str(error)) from None
        pairs = zip(completions, scores, strict=True)
        lines = [{"step": step, "split": split} | sample_record(*pair) for pair in pairs]
        if split == "train":
            lines = lines[:: max(1, len(lines) // records.TRAIN_SAMPLES)][: records.TRAIN_SAMPLES]
        records.append(self.folder / protocol.SAMPLES, lines)
        return scores

    def raw(self, response: Response) -> str:
        """The response with its special tokens, which only a reward function can ask for."""
        return self.prompts.tokenizer.decode(response.tokens) if self.prompts.job.reward.function else ""


def single_turns(
    prompts: list[list[int]],
    responses: list[Response],
    scores: Callable[[], list[Grade]],
    samples: int,
    version: int,
) -> list[Trajectory]:
    def trajectory(row: int, prompt: list[int], response: Response) -> Trajectory:
        tokens = prompt + response.tokens
        return Trajectory(
            tokens=tokens,
            places=list(range(len(prompt), len(tokens))),
            logprobs=response.logprobs,
            versions=[version] * len(response.tokens),
            group=row // samples,
            finished=response.finished,
            reward=lambda: scores()[row],
        )

    return [trajectory(row, *pair) for row, pair in enumerate(zip(prompts, responses, strict=True))]
