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
    """Begins the groups of `lag + 1` steps, and trains on the oldest that have ended.

    A group that has reached the bound is waited for. Dropping it would punish long responses.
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
            while not (chosen := self._choose(step, dropped)):
                self._wait()
            if self.prompts.job.placement.mode == "shared":
                self.in_flight.pause()
                self.workers.sleep_engines()

        self.pool = [group for group in self.pool if group not in chosen]
        self.chosen = chosen
        self.position = self.position.after({group.position for group in chosen + dropped})
        metrics["rollout/lag"] = step - 1 - min(e.turns[0].versions[0] for g in chosen for e in g.episodes)
        metrics["rollout/rounds"] = max(self.in_flight.rounds.values(), default=0)
        if self.rollout.refill:
            metrics["rollout/dropped"] = len(dropped)
        self.in_flight.poll_in_background()  # on shared GPUs nothing is left running

        @functools.cache
        def record() -> None:
            with timed(metrics, "reward"):
                scores = [pair for group in chosen + dropped for pair in group.scores.result()]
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
        context = list(prompt.tokens)
        return [RunningEpisode([Turn(context, self.rollout.longest_response)]) for _ in range(count)]

    def _choose(self, step: int, dropped: list[PromptGroup]) -> list[PromptGroup]:
        """Refills the pool. Returns the groups of this step, or none if it must wait for more."""
        rollout = self.rollout
        spare = (rollout.refill_rounds - 1) * rollout.prompts if rollout.refill else 0  # groups it may drop
        ready = [g for g in self.pool if (g.scores.done() if len(dropped) < spare else g.ended)]
        if len(dropped) < spare:
            flat = [group for group in ready if _has_no_signal(group)][: spare - len(dropped)]
            dropped += flat
            self.pool = [group for group in self.pool if group not in flat]
            ready = [group for group in ready if group not in flat]
        self._admit(step, dropped)

        chosen = set(ready[: rollout.prompts])
        left = [group for group in self.pool if group not in chosen]
        # Those that are left must find room in the coming steps, each within its own bound.
        in_time = (step + at // rollout.prompts - g.version <= rollout.lag for at, g in enumerate(left))
        return ready[: rollout.prompts] if len(chosen) == rollout.prompts and all(in_time) else []

    def _admit(self, step: int, dropped: list[PromptGroup]) -> None:
        """Begins no group that the run will not train on."""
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
        if self.in_flight:
            self.in_flight.poll()
        else:  # the scorer has deadlines of its own
            unscored = [group.scores for group in self.pool if not group.scores.done()]
            futures.wait(unscored, return_when=futures.FIRST_COMPLETED)

    def _score_soon(self, groups: list[PromptGroup]) -> None:
        self.unscored += groups
        self.scoring.submit(self._score)

    def _score(self) -> None:
        """Scores all groups that have ended since its last call together, so a slow reward gets batches."""
        groups = [self.unscored.popleft() for _ in range(len(self.unscored))]
        try:
            scores = iter(self.score(groups, self.in_flight.version) if groups else [])
        except Exception as error:  # the step that takes one of these groups raises it
            for group in groups:
                group.scores.set_exception(error)
        else:
            for group in groups:
                group.scores.set_result([next(scores) for _ in group.episodes])


def _has_no_signal(group: PromptGroup) -> bool:
    return has_no_signal([grade.total for _, grade in group.scores.result()])


def _episodes(groups: list[PromptGroup], record: Callable[[], None]) -> list[Episode]:
    def reward(group: PromptGroup, index: int) -> Grade:
        record()
        return group.scores.result()[index][1]

    return [
        group.finished_episode(index, functools.partial(reward, group, index))
        for group in groups
        for index in range(len(group.episodes))
    ]
