"""Episodes while they are being sampled, and how their turns become sequences to train on."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from clusterctl.common.data.prompts import Prompt
from clusterctl.rewards.base import Completion, Grade
from clusterctl.trainer.rollout.episode import Episode, InvalidEpisode, TokenSequence
from clusterctl.trainer.sampling import Response


@dataclass
class Turn:
    """One response of the model: the ids that the sampler read, and the ids that it has sampled so far.

    The context must begin with the context and the tokens of the turn before, unless `begins_sequence` says
    that the history was rewritten.
    """

    context: list[int]
    limit: int  # the most tokens that it may sample
    begins_sequence: bool = False
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finished: bool = False  # it ended with a stop token or a stop string

    @property
    def ended(self) -> bool:
        return self.finished or len(self.tokens) == self.limit

    def extend(self, more: Response, version: int) -> None:
        """Appends tokens that were sampled with the weights after `version` steps."""
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.versions += [version] * len(more.tokens)
        self.finished = more.finished

    def response(self) -> Response:
        return Response(self.tokens, self.logprobs, self.finished)


def sequences_of(turns: list[Turn]) -> list[TokenSequence]:
    """Joins an episode's turns into sequences. Each turn's tokens are trained on in exactly one of them."""
    for number, (earlier, turn) in enumerate(pairwise(turns), start=2):
        if not turn.begins_sequence:
            _check_continues(earlier, turn, number)

    runs: list[list[Turn]] = []
    for turn in turns:
        if turn.begins_sequence or not runs:
            runs.append([])
        runs[-1].append(turn)
    return [_join(run) for run in runs]


def _check_continues(earlier: Turn, turn: Turn, number: int) -> None:
    """Raises InvalidEpisode unless the turn's context begins with all that the turn before read and sampled.

    A sequence takes its ids from its last turn. Without this check, a rewritten history would train on ids
    that were never sampled, or on sampled ids after a context that the sampler never read.
    """
    history = earlier.context + earlier.tokens
    if turn.context[: len(history)] == history:
        return

    same = 0
    while same < len(turn.context) and turn.context[same] == history[same]:
        same += 1
    action = "read" if same < len(earlier.context) else "sampled"
    raise InvalidEpisode(
        f"the context of turn {number} of an episode differs, at token {same}, from the ids that turn "
        f"{number - 1} {action}; a history may only grow, or training would use ids that the sampler "
        "did not produce"
    )


def _join(turns: list[Turn]) -> TokenSequence:
    """Makes one sequence of turns that each continue the one before."""
    places: list[int] = []
    logprobs: list[float] = []
    versions: list[int] = []
    for turn in turns:
        start = len(turn.context)
        places += range(start, start + len(turn.tokens))
        logprobs += turn.logprobs
        versions += turn.versions

    last = turns[-1]
    return TokenSequence(last.context + last.tokens, places, logprobs, versions)


class RunningEpisode:
    """An episode of a single response, while it is being sampled.

    The subclass for agents has more turns, and waits for its environment between them.
    """

    def __init__(self, turns: list[Turn], seed: int | None = None) -> None:
        self.turns = turns
        self.first_seed = seed  # of its first request, where that does not follow from its place in the data
        self.sampler = 0  # it stays with one sampler, which has its earlier turns in its cache
        self.ended = False
        self.awaited: Future[Any] | None = None  # what it waits for between two turns
        self.restarts = 0

    @property
    def sampled(self) -> int:
        """The number of tokens that have been sampled so far."""
        return sum(len(turn.tokens) for turn in self.turns)

    @property
    def needs_tokens(self) -> bool:
        return bool(self.turns) and not self.turns[-1].ended

    @property
    def finished(self) -> bool:
        """Whether it ended by itself, and not at a limit of tokens."""
        return self.turns[-1].finished

    def advance(self) -> None:
        """Moves the episode on. It is called when its turn has ended, or when `awaited` is done."""
        self.ended = True


@dataclass(eq=False)
class PromptGroup:
    """The running episodes of one prompt."""

    position: int  # of the prompt in the data; it is also the group's id
    prompt: Prompt
    version: int  # of the weights under which it began
    episodes: list[RunningEpisode]
    scores: Future[list[tuple[Completion, Grade]]] = field(default_factory=Future)

    @property
    def ended(self) -> bool:
        return all(episode.ended for episode in self.episodes)

    def finished_episode(self, index: int, reward: Callable[[], Grade]) -> Episode:
        """Returns the record of one of its episodes, which must have ended."""
        running = self.episodes[index]
        return Episode(
            row=self.prompt.conversation.row,
            group=self.position,
            sequences=sequences_of(running.turns),
            reward=reward,
            finished=running.finished,
            sampler=running.sampler,
        )
