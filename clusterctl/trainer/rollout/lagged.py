"""Sampling that runs ahead of training, by at most `rollout.lag` updates, and that can refill groups."""

import functools
from collections import deque
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

import numpy as np

from clusterctl.common.data.prompts import Prompt
from clusterctl.common.runfolder.records import Metrics, timed
from clusterctl.rewards import Scorer
from clusterctl.rewards.base import Grade
from clusterctl.trainer.rollout.episode import Episode
from clusterctl.trainer.rollout.in_flight import InFlight
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.rollout.running import PromptGroup, RunningEpisode, Turn
from clusterctl.trainer.rollout.source import SynchronousSource
from clusterctl.trainer.rollout.summary import has_no_signal
from clusterctl.trainer.workers.samplers import Samplers


class LaggedSource(SynchronousSource):
    """Samples the groups of `lag + 1` steps at once, and gives each step the oldest that have ended.

    A step waits for a group that is already `lag` updates behind. Dropping that group would be a bias
    against long responses.
    """

    def __init__(self, folder: Path, prompts: PromptSet, workers: Samplers, scorer: Scorer | None) -> None:
        super().__init__(folder, prompts, workers, scorer)
        self.pool: list[PromptGroup] = []  # begun and not yet trained on, the oldest first
        self.chosen: list[PromptGroup] = []  # by the last `collect`
        self.in_flight = InFlight(workers, self._score_soon)
        self.unscored: deque[PromptGroup] = deque()
        self.scoring = futures.ThreadPoolExecutor(1, "scoring")

    def collect(self, step: int, rng: np.random.Generator, metrics: Metrics) -> list[Episode]:
        with timed(metrics, "sync"):
            self.in_flight.pause()
            self.workers.sync()
        self.in_flight.version = step - 1
        self.in_flight.rounds.clear()

        dropped: list[PromptGroup] = []
        with timed(metrics, "generate"):
            self.in_flight.add(self.pool)
            chosen = self._choose(step, dropped)
            while not chosen:
                self._wait()
                chosen = self._choose(step, dropped)
            if self.prompts.job.placement.mode == "shared":
                self.in_flight.pause()
                self.workers.sleep_engines()

        self.pool = [group for group in self.pool if group not in chosen]
        self.chosen = chosen
        self.position = self.position.after({group.position for group in chosen + dropped})

        metrics["rollout/lag"] = step - 1 - min(map(_oldest_version, chosen))
        metrics["rollout/rounds"] = max(self.in_flight.rounds.values(), default=0)
        if self.rollout.refill:
            metrics["rollout/dropped"] = len(dropped)
        self.in_flight.poll_in_background()  # on shared GPUs nothing is left running

        @functools.cache
        def record() -> None:
            with timed(metrics, "reward"):
                scores = []
                for group in chosen + dropped:
                    scores += group.scores.result()
            self.record(step, "train", scores, metrics)

        self.dropped = _episodes(dropped, record)
        return _episodes(chosen, record)

    def evaluate(self, step: int) -> Metrics:
        self.in_flight.pause()
        self.scoring.submit(self._score).result()  # a scorer serves one thread at a time
        return super().evaluate(step)

    def close(self) -> None:
        self.in_flight.close()
        self.scoring.shutdown(cancel_futures=True)

    def begin(self, prompt: Prompt, position: int, count: int) -> list[RunningEpisode]:
        """Returns the new episodes of one group."""
        context = list(prompt.tokens)
        return [RunningEpisode([Turn(context, self.rollout.longest_response)]) for _ in range(count)]

    def _choose(self, step: int, dropped: list[PromptGroup]) -> list[PromptGroup]:
        """Refills the pool. Returns the groups of this step, or none if it must wait for more."""
        rollout = self.rollout
        most_dropped = (rollout.refill_rounds - 1) * rollout.prompts if rollout.refill else 0
        if len(dropped) < most_dropped:
            ready = self._drop_without_signal(dropped, most_dropped - len(dropped))
        else:
            ready = [group for group in self.pool if group.ended]
        self._admit(step, dropped)

        chosen = ready[: rollout.prompts]
        if len(chosen) < rollout.prompts or not self._others_can_wait(step, set(chosen)):
            return []
        return chosen

    def _drop_without_signal(self, dropped: list[PromptGroup], most: int) -> list[PromptGroup]:
        """Moves up to `most` groups of equal rewards to `dropped`. Returns the other scored groups."""
        scored = [group for group in self.pool if group.scores.done()]
        without_signal = [group for group in scored if _has_no_signal(group)][:most]
        dropped += without_signal
        self.pool = [group for group in self.pool if group not in without_signal]
        return [group for group in scored if group not in without_signal]

    def _others_can_wait(self, step: int, chosen: set[PromptGroup]) -> bool:
        """True if the groups that are not chosen fit into the coming steps, each within `rollout.lag`."""
        others = [group for group in self.pool if group not in chosen]
        for index, group in enumerate(others):
            version_when_trained = step + index // self.rollout.prompts
            if version_when_trained - group.version > self.rollout.lag:
                return False
        return True

    def _admit(self, step: int, dropped: list[PromptGroup]) -> None:
        """Fills the pool with new groups, but begins none that the run would end before training on."""
        steps = min(self.rollout.lag, self.prompts.steps - step) + 1
        begun = {group.position for group in self.pool + dropped}
        admitted = []
        for position in self.position.next(steps * self.rollout.prompts - len(self.pool), begun):
            prompt = self.prompts.at(position)
            episodes = self.begin(prompt, position, self.rollout.samples)
            admitted.append(PromptGroup(position, prompt, step - 1, episodes))
        self.pool += admitted
        self.in_flight.add(admitted)

    def _wait(self) -> None:
        """Waits for one poll of the samplers, or, if all groups have ended, for the next scores."""
        if self.in_flight:
            self.in_flight.poll()
        else:  # the scorer has deadlines of its own
            unscored = [group.scores for group in self.pool if not group.scores.done()]
            futures.wait(unscored, return_when=futures.FIRST_COMPLETED)

    def _score_soon(self, groups: list[PromptGroup]) -> None:
        """Hands groups whose episodes have all been sampled to the scoring thread, and does not wait."""
        self.unscored += groups
        self.scoring.submit(self._score)

    def _score(self) -> None:
        """Scores all groups that have ended since its last call together, so a slow reward gets batches."""
        groups = [self.unscored.popleft() for _ in range(len(self.unscored))]
        if not groups:
            return
        try:
            scores = iter(self.score(groups, self.in_flight.version))
        except Exception as error:  # the step that takes one of these groups raises it
            for group in groups:
                group.scores.set_exception(error)
        else:
            for group in groups:
                group.scores.set_result([next(scores) for _ in group.episodes])


def _oldest_version(group: PromptGroup) -> int:
    """Returns the version of the oldest weights that sampled any of the group's tokens."""
    return min(episode.turns[0].versions[0] for episode in group.episodes)


def _has_no_signal(group: PromptGroup) -> bool:
    return has_no_signal([grade.total for _, grade in group.scores.result()])


def _episodes(groups: list[PromptGroup], record: Callable[[], None]) -> list[Episode]:
    """Returns the groups' finished episodes. Reading a reward first calls `record`, which waits for all."""

    def reward(group: PromptGroup, index: int) -> Grade:
        record()
        _, grade = group.scores.result()[index]
        return grade

    episodes = []
    for group in groups:
        for index in range(len(group.episodes)):
            episodes.append(group.finished_episode(index, functools.partial(reward, group, index)))
    return episodes
