"""The interface through which the training loop gets its episodes, and the source that has no lag."""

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
from clusterctl.rewards.correctness import with_verdicts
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
    """Gives the loop the episodes of each step, and evaluates the policy."""

    position: DataPosition  # after the last `collect`; a checkpoint stores this

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Episode]:
        """Returns the episodes that `step` trains on, and adds its timings to `metrics`."""

    def summarize(self, episodes: list[Episode]) -> Metrics:
        """Returns metrics of the episodes that the last `collect` gave. It is called after the update."""

    def evaluate(self, step: int) -> Metrics:
        """Scores the weights after `step` on the held-out sets."""

    def close(self) -> None:
        """Ends the source's threads."""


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
        drawn = [self.prompts.at(position) for position in positions]
        self.position = self.position.after(set(positions))

        with timed(metrics, "sync"):
            self.workers.sync()
        with timed(metrics, "generate"):
            groups = self.sample(drawn, self.rollout.samples, step - 1, rng)
            self.workers.sleep_engines()

        @functools.cache
        def grades() -> list[Grade]:
            with timed(metrics, "reward"):
                scores = self.score(groups, step - 1)
                return self.record(step, "train", scores, metrics)

        return episodes_of(groups, grades)

    def summarize(self, episodes: list[Episode]) -> Metrics:
        shares = sampler_shares([*episodes, *self.dropped], self.workers.samplers)
        return summarize(episodes, self.dropped) | shares

    def evaluate(self, step: int) -> Metrics:
        return metrics_of(self.prompts.job, self.scores(step))

    def scores(self, step: int) -> dict[str, SetScores]:
        """Scores the weights after `step` on each held-out set, and logs a line for each."""
        scores = {}
        for name, prompts in self.prompts.eval_sets.items():
            episodes = self.held_out(step, name, prompts)
            scores[name] = score_set(episodes, self.rollout.eval_samples)
            if self.prompts.job.reward and "reward" not in scores[name]:
                warn(f"the reward returned None for every response of {name}, so that set has no score")

            shown_name = name if isinstance(self.data.eval, dict) else None
            note(f"step {step}: {summary_of(scores[name], shown_name)}")
        return scores

    def held_out(self, step: int, name: str, prompts: list[Prompt]) -> list[Episode]:
        """Returns `rollout.eval_samples` episodes for each prompt of a set."""
        rng = random(self.prompts.job, EVALUATION, 0)
        groups = self.sample(prompts, self.rollout.eval_samples, step, rng, EVALUATION)
        grades = self.record(step, "eval", self.score(groups, step), {}, name)
        return episodes_of(groups, lambda: grades)

    def close(self) -> None:
        """Does nothing, since this source has no threads."""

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
        completions = []
        for group in groups:
            for episode in group.episodes:
                completions.append(self.completion(group.prompt, episode, progress))

        try:
            grades = grade(self.scorer, completions)
        except OutOfMemory:  # of a reward model; the run may go on with smaller passes
            raise
        except Error as error:
            raise RewardFailed(str(error)) from None
        return list(zip(completions, grades, strict=True))

    def completion(self, prompt: Prompt, episode: RunningEpisode, progress: dict[str, int]) -> Completion:
        """Returns an episode that has ended, in the form in which a reward reads it."""
        response = episode.turns[0].response()
        text = self.prompts.text(prompt, response)
        raw = self.raw(response)
        return completion_of(prompt, text, self.data, raw, response.tokens, progress, response.finished)

    def record(
        self, step: int, split: str, scores: list[Scored], metrics: Metrics, name: str = ""
    ) -> list[Grade]:
        """Writes samples to samples.jsonl, adds the reward's parts to `metrics`, and returns the grades."""
        grades = [grade for _, grade in scores]
        reward = self.prompts.job.reward
        has_fallback = reward is not None and reward.fallback is not None
        metrics |= summary(with_verdicts(grades), counts_errors=has_fallback)

        if split == "train":  # only a few are kept, evenly spread over the step
            stride = max(1, len(scores) // records.TRAIN_SAMPLES)
            scores = scores[::stride][: records.TRAIN_SAMPLES]
        origin = {"step": step, "split": split}
        if name and isinstance(self.data.eval, dict):
            origin["set"] = name

        lines = []
        for completion, own_grade in scores:
            line = origin | sample_record(completion, own_grade)
            if not self.prompts.job.kind.trains:
                line["row"] = as_json(completion.row)
            lines.append(line)
        records.append(self.folder / protocol.SAMPLES, lines)
        return grades

    def raw(self, response: Response) -> str:
        """Returns the response's text with its special tokens, or "" if no reward function could read it."""
        reward = self.prompts.job.reward
        if reward and reward.function:
            return self.prompts.tokenizer.decode(response.tokens)
        return ""


def as_json(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a row with only JSON's types. Parquet's dates become text, and NaN becomes None."""
    return json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)


def episodes_of(groups: list[PromptGroup], grades: Callable[[], list[Grade]]) -> list[Episode]:
    """Returns the finished episodes of these groups. `grades` gives a grade for each, in the same order."""

    def reward(index: int) -> Grade:
        return grades()[index]

    episodes: list[Episode] = []
    for group in groups:
        for member in range(len(group.episodes)):
            episodes.append(group.finished_episode(member, functools.partial(reward, len(episodes))))
    return episodes
