"""Where the training loop gets its episodes."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from clusterctl.common.data.prompts import Prompt
from clusterctl.common.runfolder import protocol, records
from clusterctl.common.runfolder.records import Metrics, note, timed, warn
from clusterctl.errors import Error
from clusterctl.rewards import Scorer, completion_of, grade
from clusterctl.rewards.base import Completion, Grade, sample_record, summary
from clusterctl.rewards.rightness import with_verdicts
from clusterctl.trainer.rollout.episode import Episode
from clusterctl.trainer.rollout.in_flight import InFlight
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import EVALUATION, SAMPLING, PromptSet, random
from clusterctl.trainer.rollout.running import PromptGroup, RunningEpisode, Turn
from clusterctl.trainer.rollout.scores import SetScores, metrics_of, score_set, summary_of
from clusterctl.trainer.rollout.summary import sampler_shares, summarize
from clusterctl.trainer.sampling import Response
from clusterctl.trainer.workers.actors import OutOfMemory
from clusterctl.trainer.workers.samplers import Samplers

Scored = tuple[Completion, Grade]


class RewardFailed(Error):
    """The reward gave no scores. The weights are still those of the last finished step."""


class RolloutSource(Protocol):
    position: DataPosition  # after the last `collect`; a checkpoint stores this

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Episode]:
        """Returns the episodes that `step` trains on, and adds its timings to `metrics`."""

    def summarize(self, episodes: list[Episode]) -> Metrics:
        """Describes what the last `collect` gave, once it has been trained on."""

    def evaluate(self, step: int) -> Metrics:
        """Scores the weights after `step` on the held-out sets."""

    def close(self) -> None:
        """Ends its threads."""


class SynchronousSource:
    """Samples single-turn responses with the newest weights, and waits for all of them."""

    def __init__(self, folder: Path, prompts: PromptSet, workers: Samplers, scorer: Scorer | None) -> None:
        self.folder = folder
        self.prompts = prompts
        self.workers = workers
        self.scorer = scorer
        self.rollout = prompts.job.sampling.rollout
        self.data = prompts.job.data
        self.position = DataPosition()
        self.dropped: list[Episode] = []  # those that the last `collect` scored and left out

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Episode]:
        positions = self.position.next(self.rollout.prompts)
        drawn = [*map(self.prompts.at, positions)]
        self.position = self.position.after(set(positions))
        with timed(metrics, "sync"):
            self.workers.sync()
        with timed(metrics, "generate"):
            groups = self.sample(drawn, self.rollout.samples, step - 1, rng)
            self.workers.sleep_engines()

        @functools.cache
        def scores() -> list[Grade]:
            with timed(metrics, "reward"):
                return self.record(step, "train", self.score(groups, step - 1), metrics)

        return episodes_of(groups, scores)

    def summarize(self, episodes: list[Episode]) -> Metrics:
        shares = sampler_shares([*episodes, *self.dropped], self.workers.samplers)
        return summarize(episodes, self.dropped) | shares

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

    def held_out(self, step: int, name: str, prompts: list[Prompt]) -> list[Episode]:
        """Returns `rollout.eval_samples` episodes for each prompt of a set."""
        rng = random(self.prompts.job, EVALUATION, 0)
        groups = self.sample(prompts, self.rollout.eval_samples, step, rng, EVALUATION)
        grades = self.record(step, "eval", self.score(groups, step), {}, name)
        return episodes_of(groups, lambda: grades)

    def close(self) -> None:
        """It has no threads."""

    def sample(
        self, prompts: list[Prompt], samples: int, version: int, rng: np.random.Generator, use: int = SAMPLING
    ) -> list[PromptGroup]:
        """Returns `samples` responses to each prompt, from the weights after `version` steps."""
        groups = []
        for number, prompt in enumerate(prompts):
            tokens = list(prompt.tokens)
            limit = self.prompts.response_limit(prompt)
            seeds = rng.integers(1 << 31, size=samples).tolist()
            episodes = [RunningEpisode([Turn(tokens, limit)], seed) for seed in seeds]
            groups.append(PromptGroup(number, prompt, version, episodes))
        self.workers.sync()
        in_flight = InFlight(self.workers, use=use, version=version)
        in_flight.add(groups)
        in_flight.finish()
        return groups

    def score(self, groups: list[PromptGroup], version: int) -> list[Scored]:
        """Scores the groups' episodes, at a time when the run has taken `version` steps."""
        progress = {"global_step": version, "max_steps": self.prompts.steps}
        responses = [(group.prompt, one.turns[0].response()) for group in groups for one in group.episodes]
        completions = []
        for prompt, one in responses:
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
        if not self.prompts.job.kind.trains:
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


def episodes_of(groups: list[PromptGroup], grades: Callable[[], list[Grade]]) -> list[Episode]:
    """`grades` gives one for each episode, in order."""

    def reward(index: int) -> Grade:
        return grades()[index]

    episodes: list[Episode] = []
    for group in groups:
        for member in range(len(group.episodes)):
            episodes.append(group.finished_episode(member, functools.partial(reward, len(episodes))))
    return episodes
