"""The finished episode, which a rollout source gives to an objective."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clusterctl.errors import Error
from clusterctl.rewards.base import Grade


class InvalidEpisode(Error):
    """An episode's record contradicts itself, so training on it would give a wrong gradient."""


@dataclass(frozen=True)
class TokenSequence:
    """Token ids that the model reads from left to right. Only the sampled tokens are trained on.

    An SFT example was never sampled. Its `places` are the tokens in the loss, and it has no `logprobs` and
    no `versions`.
    """

    tokens: list[int]  # from the start of the prompt to the last sampled token
    places: list[int]  # the indices in `tokens` of the sampled tokens, in ascending order
    logprobs: list[float]  # the sampler's, for each sampled token
    versions: list[int]  # for each sampled token, how many training steps the sampler's weights had taken

    def __post_init__(self) -> None:
        places = self.places
        if not places:
            raise InvalidEpisode("a sequence has no sampled token, so there is nothing in it to train on")
        if not all(map(operator.lt, places, places[1:])):
            raise InvalidEpisode("a sequence's sampled places do not ascend, so a token could count twice")
        if places[0] < 1 or places[-1] >= len(self.tokens):
            raise InvalidEpisode(
                f"a sequence of {len(self.tokens)} tokens has sampled places from {places[0]} to "
                f"{places[-1]}; they must lie within it, and after its first token"
            )

        counts = (len(self.logprobs), len(self.versions))
        if counts not in ((len(places), len(places)), (0, 0)):
            raise InvalidEpisode(
                f"a sequence has {len(places)} sampled tokens, {counts[0]} log-probs and {counts[1]} "
                "weight versions; each sampled token needs one of each"
            )


@dataclass(frozen=True)
class Episode:
    """One attempt at one row of the data. It has one reward, and one or more sequences.

    A history that only grows is one sequence, and a history that is rewritten begins another. Each sampled
    token is in the `places` of exactly one sequence. In any later sequence it is only context.
    """

    row: dict[str, Any]  # of the data
    group: int  # an id that the episodes of one prompt share; their rewards are compared with each other
    sequences: list[TokenSequence]  # in the order in which they were sampled
    reward: Callable[[], Grade]  # the first call scores the whole step, so other work can start before it
    finished: bool = True  # it ended with a stop token or a stop string, and was not cut off
    sampler: int = 0  # the engine that sampled all of it, or the learner where learners sample

    def __post_init__(self) -> None:
        if not self.sequences:
            raise InvalidEpisode(f"an episode of group {self.group} has no sequence to train on")

    @property
    def length(self) -> int:
        """The number of its sampled tokens."""
        return sum(len(sequence.places) for sequence in self.sequences)

    @property
    def longest_sequence(self) -> int:
        """The number of tokens in its longest sequence, sampled or not."""
        return max(len(sequence.tokens) for sequence in self.sequences)

    @property
    def logprobs(self) -> list[float]:
        """The sampler's log-prob of each sampled token."""
        joined: list[float] = []
        for sequence in self.sequences:
            joined += sequence.logprobs
        return joined

    @property
    def versions(self) -> list[int]:
        """The version of the weights that sampled each token."""
        joined: list[int] = []
        for sequence in self.sequences:
            joined += sequence.versions
        return joined


def group_members(episodes: list[Episode]) -> list[list[int]]:
    """Returns the indices of each group's episodes, with the groups in the order of their ids."""
    members: dict[int, list[int]] = {}
    for index, episode in enumerate(episodes):
        members.setdefault(episode.group, []).append(index)
    return [members[group] for group in sorted(members)]
