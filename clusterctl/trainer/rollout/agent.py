"""Episodes of several turns, each episode at its own pace."""

from collections import deque
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean
from typing import cast

from clusterctl.agents.chat import Chat
from clusterctl.agents.environments import Broken, Environments, Isolation, ProcessFailed
from clusterctl.agents.episode import ENDINGS, Player, Steps, TurnRequest
from clusterctl.common.data.prompts import Prompt
from clusterctl.common.runfolder.records import Metrics, warn
from clusterctl.errors import Error
from clusterctl.rewards import Scorer, grade
from clusterctl.rewards.base import brief
from clusterctl.rewards.episodes import episode_completion, episode_scorer
from clusterctl.trainer.rollout.episode import Episode
from clusterctl.trainer.rollout.in_flight import InFlight
from clusterctl.trainer.rollout.lagged import LaggedSource
from clusterctl.trainer.rollout.prompt_set import CONTINUATION, EVALUATION, PromptSet, seed_of
from clusterctl.trainer.rollout.running import PromptGroup, RunningEpisode, Turn
from clusterctl.trainer.rollout.source import RewardFailed, Scored, episodes_of
from clusterctl.trainer.workers.actors import OutOfMemory
from clusterctl.trainer.workers.samplers import Samplers

MOST_WARNINGS = 10  # of environments that broke
MOST_LOSSES = 3  # of shared processes, after which even an episode that was no suspect is isolated


class AgentEpisode(RunningEpisode):
    """An episode that begins again if its environment breaks. Nothing of the earlier try is kept.

    Only its own faults count against `agent.retries`. When a shared process dies or hangs, the cause may be
    any episode in it, so none is charged. A suspect goes on in a process of its own, where guilt is certain.
    """

    def __init__(self, source: "AgentSource", prompt: Prompt, seed: int, isolation: Isolation) -> None:
        super().__init__([])
        self.source = source
        self.prompt = prompt
        self.seed = seed
        self.isolation = isolation
        self.faults = 0  # its own
        self.losses = 0  # of processes that it shared
        self.place: Future[None] | None = None  # in the isolation; it is kept until the episode ends
        self._begin()

    def advance(self) -> None:
        # The player gets and gives only copies, so that it cannot alter the record of what was sampled.
        reply = None
        if not self.awaited:
            reply = (list(self.turns[-1].tokens), self.turns[-1].finished)
        try:
            step = self.steps.send(reply)
        except StopIteration:
            self.ended = True
            self.awaited = None
            self._end_own_process()
            if self.place:
                self.isolation.leave()
        except Broken as error:
            self._end_own_process()
            if isinstance(error, ProcessFailed) and not self.place:
                self._excuse(error)
            else:
                self._charge(error)
            self.restarts += 1
            self._begin()
        except Error as error:
            raise RewardFailed(self._with_prompt(error)) from None
        else:
            if isinstance(step, TurnRequest):
                self.turns.append(Turn(list(step.context), step.limit))
                self.awaited = None
            else:
                self.awaited = step

    @property
    def finished(self) -> bool:
        return self.conversation.finished

    def _excuse(self, error: ProcessFailed) -> None:
        """Notes the loss of a shared process, and isolates the episode if it may be the cause."""
        self.losses += 1
        if error.suspect or self.losses == MOST_LOSSES:
            self.place = self.isolation.enter()
        self.source.note_broken(f"{error} (any episode in that process may be the cause)")

    def _charge(self, error: Broken) -> None:
        """Counts a fault of this episode, and fails the run if it has no retry left."""
        self.faults += 1
        if self.faults > self.source.chat.agent.retries:
            tries = f"\n  in each of {self.faults} tries" if self.faults > 1 else ""
            raise RewardFailed(self._with_prompt(error) + tries) from None
        self.source.note_broken(self._with_prompt(error))

    def _with_prompt(self, error: Error) -> str:
        return f"{error}\n  prompt: {brief(self.prompt.text)}"

    def _begin(self) -> None:
        self.turns = []
        self.steps = self._play()
        self.awaited = next(self.steps)  # type: ignore[assignment]  # its place, or the reply of `reset`

    def _play(self) -> Steps:
        environments = self.source.environments
        if self.place:
            yield self.place
        self.environment = environments.open_alone() if self.place else environments.open()
        player = Player(self.source.chat, self.environment)
        self.conversation = player.conversation
        yield from player.play(self.prompt, self.seed)

    def _end_own_process(self) -> None:
        if self.place:
            self.environment.process.close()


class AgentSource(LaggedSource):
    def __init__(
        self,
        folder: Path,
        prompts: PromptSet,
        workers: Samplers,
        scorer: Scorer | None,
        environments: Environments,
        chat: Chat,
    ) -> None:
        super().__init__(folder, prompts, workers, episode_scorer(environments, scorer))
        self.environments = environments
        self.chat = chat
        self.broken = self.broken_before = 0  # environments so far, and up to the last step
        self.warned_of_starts = False
        # Training's episodes keep their places while they pause for an evaluation, so that needs its own.
        self.isolations = {use: Isolation(chat.agent.workers) for use in (CONTINUATION, EVALUATION)}

    def begin(
        self, prompt: Prompt, position: int, count: int, use: int = CONTINUATION
    ) -> list[RunningEpisode]:
        seed = seed_of(self.prompts.job, use, position)  # one for the group
        return [AgentEpisode(self, prompt, seed, self.isolations[use]) for _ in range(count)]

    def score(self, groups: list[PromptGroup], version: int) -> list[Scored]:
        episodes = _agent_episodes(groups)
        progress = {"global_step": version, "max_steps": self.prompts.steps}
        completions = []
        for episode in episodes:
            first = episode.turns[0]
            last = episode.turns[-1]
            tokens = (last.context + last.tokens)[len(first.context) :]
            raw = self.chat.decode(tokens)
            completions.append(
                episode_completion(episode.prompt, episode.conversation, self.data, raw, tokens, progress)
            )
        try:
            grades = grade(self.scorer, completions)
        except OutOfMemory:  # a reward model's, from which the run may back off
            raise
        except Error as error:
            raise RewardFailed(str(error)) from None
        return list(zip(completions, grades, strict=True))

    def held_out(self, step: int, name: str, prompts: list[Prompt]) -> list[Episode]:
        """Holds no more environments at a time than a training step does."""
        samples, groups = self.rollout.eval_samples, list[PromptGroup]()
        waiting = deque(enumerate(prompts))

        def admit(count: int) -> None:
            admitted = [
                PromptGroup(position, prompt, step, self.begin(prompt, position, samples, EVALUATION))
                for position, prompt in (waiting.popleft() for _ in range(min(count, len(waiting))))
            ]
            groups.extend(admitted)
            in_flight.add(admitted)

        in_flight = InFlight(self.workers, lambda ended: admit(len(ended)), EVALUATION, step)
        self.workers.sync()
        admit(max(1, self.rollout.sequences // samples))
        in_flight.finish()
        grades = self.record(step, "eval", self.score(groups, step), {}, name)
        return episodes_of(groups, lambda: grades)

    def summarize(self, episodes: list[Episode]) -> Metrics:
        running = _agent_episodes(self.chosen)
        played = [episode.conversation for episode in running]
        broken = self.broken - self.broken_before
        self.broken_before = self.broken
        self._check_starts()
        return super().summarize(episodes) | {
            "agent/turns": fmean(len(episode.turns) for episode in running),
            "agent/calls": fmean(one.calls for one in played),
            "agent/failed_calls": fmean(one.failed_calls for one in played),
            "agent/cut_observations": fmean(one.cut_observations for one in played),
            "agent/seconds": fmean(one.seconds for one in played),
            "agent/broken": broken,
            **{f"agent/ended/{name}": fmean(one.ending == name for one in played) for name in ENDINGS},
        }

    def note_broken(self, problem: str) -> None:
        self.broken += 1
        if self.broken <= MOST_WARNINGS:
            last = "; agent/broken counts the later ones" * (self.broken == MOST_WARNINGS)
            warn(f"an episode begins again{last}: {' '.join(problem.split())}")

    def _check_starts(self) -> None:
        starts = ({tuple(one.turns[0].context) for one in group.episodes} for group in self.chosen)
        if not self.warned_of_starts and any(len(different) > 1 for different in starts):
            self.warned_of_starts = True
            warn(
                f"{self.environments.name}.reset gives the episodes of one prompt different starts, so their "
                "rewards compare different tasks; draw the task from the row, or from a parameter `seed`"
            )


def _agent_episodes(groups: list[PromptGroup]) -> list[AgentEpisode]:
    return [cast(AgentEpisode, episode) for group in groups for episode in group.episodes]
