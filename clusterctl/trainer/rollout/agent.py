"""The rollout source for agents: episodes of several turns, of which none waits for another."""

from collections import deque
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean
from typing import cast

from clusterctl.agents.chat import Chat
from clusterctl.agents.environments import EnvironmentFailed, Environments, Isolation, ProcessFailed
from clusterctl.agents.episode import ENDINGS, Player, Steps, TurnRequest
from clusterctl.common.data.prompts import Prompt
from clusterctl.common.runfolder.records import Metrics, warn
from clusterctl.errors import Error
from clusterctl.rewards import Scorer
from clusterctl.rewards.base import Completion, brief
from clusterctl.rewards.episodes import episode_completion, episode_scorer
from clusterctl.trainer.rollout.episode import Episode
from clusterctl.trainer.rollout.in_flight import InFlight
from clusterctl.trainer.rollout.lagged import LaggedSource
from clusterctl.trainer.rollout.prompt_set import CONTINUATION, EVALUATION, PromptSet, seed_of
from clusterctl.trainer.rollout.running import PromptGroup, RunningEpisode, Turn
from clusterctl.trainer.rollout.source import RewardFailed, episodes_of
from clusterctl.trainer.workers.samplers import Samplers

MOST_WARNINGS = 10  # about broken environments, in one run
MOST_LOSSES = 3  # an episode that has lost so many shared processes is isolated, even if it was no suspect


class AgentEpisode(RunningEpisode):
    """An agent's episode, which begins again if its environment breaks. Nothing of the failed try is kept.

    Only its own faults count against `agent.retries`. When a shared process dies or hangs, the cause may be
    any episode in it, so the failure counts against none. An episode that may have caused it is retried in a
    process of its own, where a further failure can only be its own.
    """

    def __init__(self, source: "AgentSource", prompt: Prompt, seed: int, isolation: Isolation) -> None:
        super().__init__([])
        self.source = source
        self.prompt = prompt
        self.seed = seed
        self.isolation = isolation
        self.faults = 0  # failures that were certainly its own
        self.losses = 0  # failures of processes that it shared
        self.place: Future[None] | None = None  # in the isolation's queue; it is kept until the episode ends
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
        except EnvironmentFailed as error:
            self._end_own_process()
            if isinstance(error, ProcessFailed) and not self.place:
                self._count_loss(error)
            else:
                self._count_fault(error)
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

    def _count_loss(self, error: ProcessFailed) -> None:
        """Notes the loss of a shared process, and isolates the episode if it may be the cause."""
        self.losses += 1
        if error.suspect or self.losses == MOST_LOSSES:
            self.place = self.isolation.enter()
        self.source.note_broken(f"{error} (any episode in that process may be the cause)")

    def _count_fault(self, error: EnvironmentFailed) -> None:
        """Counts a fault of this episode, and fails the run if it has no retry left."""
        self.faults += 1
        if self.faults > self.source.chat.agent.retries:
            tries = f"\n  in each of {self.faults} tries" if self.faults > 1 else ""
            raise RewardFailed(self._with_prompt(error) + tries) from None
        self.source.note_broken(self._with_prompt(error))

    def _with_prompt(self, error: Error) -> str:
        return f"{error}\n  prompt: {brief(self.prompt.text)}"

    def _begin(self) -> None:
        """Starts a new try, with no turns."""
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
    """Plays each prompt as episodes of the job's `[agent]`."""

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
        self.broken = 0  # how many environments have broken in this run
        self.broken_before = 0  # the same at the end of the last step
        self.warned_of_starts = False
        # Training episodes keep their places while an evaluation runs, so the evaluation has its own queue.
        self.isolations = {use: Isolation(chat.agent.workers) for use in (CONTINUATION, EVALUATION)}

    def begin(
        self, prompt: Prompt, position: int, count: int, use: int = CONTINUATION
    ) -> list[RunningEpisode]:
        seed = seed_of(self.prompts.job, use, position)  # one for the group
        return [AgentEpisode(self, prompt, seed, self.isolations[use]) for _ in range(count)]

    def completion(self, prompt: Prompt, episode: RunningEpisode, progress: dict[str, int]) -> Completion:
        conversation = cast(AgentEpisode, episode).conversation
        first = episode.turns[0]
        last = episode.turns[-1]
        after_prompt = (last.context + last.tokens)[len(first.context) :]
        raw = self.chat.decode(after_prompt)
        return episode_completion(prompt, conversation, self.data, raw, after_prompt, progress)

    def held_out(self, step: int, name: str, prompts: list[Prompt]) -> list[Episode]:
        """Plays a held-out set, with no more environments at a time than a training step has."""
        samples = self.rollout.eval_samples
        groups: list[PromptGroup] = []
        waiting = deque(enumerate(prompts))

        def admit(count: int) -> None:
            admitted = []
            for _ in range(min(count, len(waiting))):
                position, prompt = waiting.popleft()
                episodes = self.begin(prompt, position, samples, EVALUATION)
                admitted.append(PromptGroup(position, prompt, step, episodes))
            groups.extend(admitted)
            in_flight.add(admitted)

        in_flight = InFlight(self.workers, lambda ended: admit(len(ended)), EVALUATION, step)
        self.workers.sync()
        admit(max(1, self.rollout.sequences // samples))
        in_flight.finish()

        grades = self.record(step, "eval", self.score(groups, step), {}, name)
        return episodes_of(groups, lambda: grades)

    def summarize(self, episodes: list[Episode]) -> Metrics:
        running: list[AgentEpisode] = []
        for group in self.chosen:
            running += cast(list[AgentEpisode], group.episodes)
        transcripts = [episode.conversation for episode in running]
        broken = self.broken - self.broken_before
        self.broken_before = self.broken
        self._check_starts()

        metrics = super().summarize(episodes)
        metrics["agent/turns"] = fmean(len(episode.turns) for episode in running)
        metrics["agent/calls"] = fmean(one.calls for one in transcripts)
        metrics["agent/failed_calls"] = fmean(one.failed_calls for one in transcripts)
        metrics["agent/cut_observations"] = fmean(one.cut_observations for one in transcripts)
        metrics["agent/seconds"] = fmean(one.seconds for one in transcripts)
        metrics["agent/broken"] = broken
        for ending in ENDINGS:
            metrics[f"agent/ended/{ending}"] = fmean(one.ending == ending for one in transcripts)
        return metrics

    def note_broken(self, problem: str) -> None:
        """Counts a broken environment, and warns of the first few."""
        self.broken += 1
        if self.broken > MOST_WARNINGS:
            return
        remark = "; agent/broken counts the later ones" if self.broken == MOST_WARNINGS else ""
        on_one_line = " ".join(problem.split())
        warn(f"an episode begins again{remark}: {on_one_line}")

    def _check_starts(self) -> None:
        """Warns, once in a run, if the episodes of one group began with different contexts."""
        if not self.warned_of_starts and any(map(_starts_differ, self.chosen)):
            self.warned_of_starts = True
            warn(
                f"{self.environments.name}.reset gives the episodes of one prompt different starts, so their "
                "rewards compare different tasks; draw the task from the row, or from a parameter `seed`"
            )


def _starts_differ(group: PromptGroup) -> bool:
    starts = {tuple(episode.turns[0].context) for episode in group.episodes}
    return len(starts) > 1
