"""Training uses only the ids that were sampled, after exactly the context that the sampler read."""

import pytest

from clusterctl.trainer.rollout.episode import Episode, InvalidEpisode, TokenSequence
from clusterctl.trainer.rollout.running import Turn, sequences_of
from clusterctl.trainer.sampling import Response


def turn(context, tokens, begins_sequence=False):
    """Each token's log-prob is minus its id."""
    made = Turn(context, 10, begins_sequence)
    made.extend(Response(tokens, [-token for token in tokens], True), version=0)
    return made


def test_a_history_that_grows_is_one_sequence():
    found = sequences_of([turn([1, 2], [3, 4]), turn([1, 2, 3, 4, 5], [6])])
    assert found == [TokenSequence([1, 2, 3, 4, 5, 6], [2, 3, 5], [-3, -4, -6], [0, 0, 0])]


def test_in_a_new_sequence_the_earlier_turns_are_only_context():
    turns = [turn([1, 2], [3, 4]), turn([1, 4], [5], begins_sequence=True), turn([1, 4, 5, 6], [7])]
    assert sequences_of(turns) == [
        TokenSequence([1, 2, 3, 4], [2, 3], [-3, -4], [0, 0]),
        TokenSequence([1, 4, 5, 6, 7], [2, 4], [-5, -7], [0, 0]),
    ]


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ([1, 9, 3, 4, 5], "at token 1, from the ids that turn 1 read"),
        ([1, 2, 3, 9, 5], "at token 3, from the ids that turn 1 sampled"),
        ([1, 2, 3], "at token 3, from the ids that turn 1 sampled"),
        ([1], "at token 1, from the ids that turn 1 read"),
    ],
)
def test_a_rewritten_history_is_refused(context, message):
    with pytest.raises(InvalidEpisode, match=f"the context of turn 2 of an episode differs, {message}"):
        sequences_of([turn([1, 2], [3, 4]), turn(context, [6])])


@pytest.mark.parametrize(
    ("places", "logprobs", "message"),
    [
        ([], [], "no sampled token"),
        ([1, 1], [0.0, 0.0], "could count twice"),
        ([0, 1], [0.0, 0.0], "after its first token"),
        ([1, 3], [0.0, 0.0], "must lie within it"),
        ([1, 2], [0.0], "2 sampled tokens, 1 log-probs"),
    ],
)
def test_a_sequence_that_contradicts_itself_is_refused(places, logprobs, message):
    with pytest.raises(InvalidEpisode, match=message):
        TokenSequence([1, 2, 3], places, logprobs, [0] * len(places))


def test_an_episode_needs_a_sequence():
    with pytest.raises(InvalidEpisode, match="no sequence"):
        Episode({}, 0, [], lambda: None)
