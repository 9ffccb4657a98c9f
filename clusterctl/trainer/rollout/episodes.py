"""Episodes while they are sampled, and their groups."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from clusterctl.common.data.prompts import Prompt
from clusterctl.rewards.base import Completion, Grade
from clusterctl.trainer.rollout.trajectory import Trajectory
from clusterctl.trainer.sampling import Response


@dataclass
class Turn:
    context: list[int]  # it begins with the context and the tokens of the turn before
    limit: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finished: bool = False

    @property
    def ended(self) -> bool:
        return self.finished or len(self.tokens) == self.limit

    def extend(self, more: Response, version: int) -> None:
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.versions += [version] * len(more.tokens)
        self.finished = more.finished

    def response(self) -> Response:
        return Response(self.tokens, self.logprobs, self.finished)


class Episode:
    """A single response. An agent's episode has more turns, and waits for its environment between them."""

    def __init__(self, turns: list[Turn], seed: int | None = None) -> None:
        self.turns = turns
        self.first_seed = seed  # of its first request, where that does not follow from its place in the data
        self.sampler = 0  # it stays with one, which has its earlier turns in its cache
        self.ended = False
        self.awaited: Future[Any] | None = None
        self.restarts = 0

    @property
    def sampled(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns)

    @property
    def needs_tokens(self) -> bool:
        return bool(self.turns) and not self.turns[-1].ended

    @property
    def finished(self) -> bool:
        """Whether it ended by itself, and not at a limit of tokens."""
        return self.turns[-1].finished

    def advance(self) -> None:
        """Goes on, once its turn has ended or what it awaited is done."""
        self.ended = True

    def trajectory(self, group: int, reward: Callable[[], Grade]) -> Trajectory:
        turns = self.turns
        return Trajectory(
            tokens=turns[-1].context + turns[-1].tokens,
            places=[len(turn.context) + at for turn in turns for at in range(len(turn.tokens))],
            logprobs=[logprob for turn in turns for logprob in turn.logprobs],
            versions=[version for turn in turns for version in turn.versions],
            group=group,
            finished=self.finished,
            reward=reward,
            sampler=self.sampler,
        )


@dataclass(eq=False)
class PromptGroup:
    """The episodes of one prompt."""

    position: int  # of the prompt in the data
    prompt: Prompt
    version: int  # of the weights under which it began
    episodes: list[Episode]
    scores: Future[list[tuple[Completion, Grade]]] = field(default_factory=Future)

    @property
    def ended(self) -> bool:
        return all(episode.ended for episode in self.episodes)
