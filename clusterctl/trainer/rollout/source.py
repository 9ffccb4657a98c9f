"""Where the training loop gets its trajectories."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from clusterctl.config.tasks import EvalJob
from clusterctl.data.prompts import Prompt
from clusterctl.errors import Error
from clusterctl.rewards import Scorer, completion_of, grade
from clusterctl.rewards.base import Completion, Grade, sample_record, summary
from clusterctl.rewards.rightness import with_verdicts
from clusterctl.runfolder import protocol, records
from clusterctl.runfolder.records import Metrics, note, timed, warn
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import EVALUATION, PromptSet, random
from clusterctl.trainer.rollout.scores import SetScores, metrics_of, score_set, summary_of
from clusterctl.trainer.rollout.trajectory import Trajectory, summarize
from clusterctl.trainer.sampling import Request, Response
from clusterctl.trainer.workers.actors import OutOfMemory
from clusterctl.trainer.workers.samplers import Samplers

Scored = tuple[Completion, Grade]


class RewardFailed(Error):
    """The reward gave no scores. The weights are still those of the last finished step."""


class RolloutSource(Protocol):
    position: DataPosition  # after the last `collect`; a checkpoint stores this

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Trajectory]:
        """Returns the trajectories that `step` trains on, and adds its timings to `metrics`."""

    def summarize(self, trajectories: list[Trajectory]) -> Metrics:
        """Describes what the last `collect` gave, once it has been trained on."""

    def evaluate(self, step: int) -> Metrics:
        """Scores the weights after `step` on the held-out sets."""

    def close(self) -> None:
        """Ends its threads."""


class SynchronousSource:
    """Samples single-turn responses with the newest weights, and waits for all of them."""

    def __init__(self, folder: Path, prompts: PromptSet, workers: Samplers, scorer: Scorer | None) -> None:
        self.folder, self.prompts, self.workers, self.scorer = folder, prompts, workers, scorer
        self.rollout, self.data = prompts.job.rollout, prompts.job.data
        self.position = DataPosition()
        self.dropped: list[Trajectory] = []  # those that the last `collect` scored and left out

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Trajectory]:
        positions = self.position.next(self.rollout.prompts)
        drawn, self.position = [*map(self.prompts.at, positions)], self.position.after(set(positions))
        with timed(metrics, "sync"):
            self.workers.sync()
        with timed(metrics, "generate"):
            prompts, responses = self.sample(drawn, self.rollout.samples, self.rollout.temperature, rng)
            self.workers.sleep_engines()

        @functools.cache
        def scores() -> list[Grade]:
            with timed(metrics, "reward"):
                return self.record(step, "train", self.grade(step - 1, prompts, responses), metrics)

        return single_turns(prompts, responses, scores, self.rollout.samples, step - 1)

    def summarize(self, trajectories: list[Trajectory]) -> Metrics:
        return summarize(trajectories, self.dropped)

    def evaluate(self, step: int) -> Metrics:
        return metrics_of(self.prompts.job, self.scores(step))

    def scores(self, step: int) -> dict[str, SetScores]:
        scores = {}
        for name, prompts in self.prompts.eval_sets.items():
            scores[name] = score_set(self.held_out(step, name, prompts), self.rollout.eval_samples)
            if self.prompts.job.reward and "reward" not in scores[name]:
                warn(f"the reward returned None for every response of {name}, so that set has no score")
            note(
                f"step {step}: {summary_of(scores[name], name if isinstance(self.data.eval, dict) else None)}"
            )
        return scores

    def held_out(self, step: int, name: str, prompts: list[Prompt]) -> list[Trajectory]:
        """Returns `rollout.eval_samples` trajectories for each prompt of a set."""
        rng, samples = random(self.prompts.job, EVALUATION, 0), self.rollout.eval_samples
        prompts, responses = self.sample(prompts, samples, self.rollout.eval_temperature, rng)
        grades = self.record(step, "eval", self.grade(step, prompts, responses), {}, name)
        return single_turns(prompts, responses, lambda: grades, samples, step)

    def close(self) -> None:
        """It has no threads."""

    def sample(
        self, prompts: list[Prompt], samples: int, temperature: float, rng: np.random.Generator
    ) -> tuple[list[Prompt], list[Response]]:
        """Returns each prompt repeated `samples` times, and a response to each repetition."""
        groups = []
        for prompt in prompts:
            tokens = list(prompt.tokens)
            limit = self.prompts.response_limit(prompt)
            seeds = rng.integers(1 << 31, size=samples).tolist()
            groups.append([Request(tokens, seed, limit=limit) for seed in seeds])
        repeated = [prompt for prompt in prompts for _ in range(samples)]
        return repeated, self.workers.generate(groups, temperature)

    def grade(self, version: int, prompts: list[Prompt], responses: list[Response]) -> list[Scored]:
        """Scores responses, at a time when the run has taken `version` steps."""
        progress = {"global_step": version, "max_steps": self.prompts.steps}
        completions = []
        for prompt, one in zip(prompts, responses, strict=True):
            text = self.prompts.text(prompt, one)
            raw = self.raw(one)
            completions.append(
                completion_of(prompt, text, self.data, raw, one.tokens, progress, one.finished)
            )
        try:
            return list(zip(completions, grade(self.scorer, completions), strict=True))
        except OutOfMemory:  # a reward model's, from which the run may back off
            raise
        except Error as error:
            raise RewardFailed(str(error)) from None

    def record(
        self, step: int, split: str, scores: list[Scored], metrics: Metrics, name: str = ""
    ) -> list[Grade]:
        """Writes samples to samples.jsonl, and adds the reward's parts to `metrics`."""
        grades = [grade for _, grade in scores]
        reward = self.prompts.job.reward
        metrics |= summary(with_verdicts(grades), counts_errors=bool(reward and reward.fallback is not None))
        if split == "train":
            scores = scores[:: max(1, len(scores) // records.TRAIN_SAMPLES)][: records.TRAIN_SAMPLES]
        place = {"step": step, "split": split} | (
            {"set": name} if name and isinstance(self.data.eval, dict) else {}
        )
        lines = [place | sample_record(*pair) for pair in scores]
        if isinstance(self.prompts.job, EvalJob):
            lines = [line | {"row": as_json(one.row)} for line, (one, _) in zip(lines, scores, strict=True)]
        records.append(self.folder / protocol.SAMPLES, lines)
        return grades

    def raw(self, response: Response) -> str:
        """The response with its special tokens, which only a reward function can ask for."""
        reward = self.prompts.job.reward
        return self.prompts.tokenizer.decode(response.tokens) if reward and reward.function else ""


def as_json(row: dict[str, Any]) -> dict[str, Any]:
    """Parquet has dates and NaN, which JSON lacks."""
    return json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)


def single_turns(
    prompts: list[Prompt],
    responses: list[Response],
    scores: Callable[[], list[Grade]],
    samples: int,
    version: int,
) -> list[Trajectory]:
    def trajectory(row: int, prompt: Prompt, response: Response) -> Trajectory:
        tokens = [*prompt.tokens, *response.tokens]
        return Trajectory(
            tokens=tokens,
            places=list(range(len(prompt.tokens), len(tokens))),
            logprobs=response.logprobs,
            versions=[version] * len(response.tokens),
            group=row // samples,
            finished=response.finished,
            reward=lambda: scores()[row],
        )

    return [trajectory(row, *pair) for row, pair in enumerate(zip(prompts, responses, strict=True))]
