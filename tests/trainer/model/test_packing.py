from itertools import chain, groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.trainer.model.groups import KEYS_PER_TOKEN, Group, plan_groups
from clusterctl.trainer.model.packing import Pack, plan, plan_padded


@st.composite
def batches(draw):
    ranks, micro_batch, rounds = (draw(st.integers(1, 4)) for _ in range(3))
    count = ranks * micro_batch * rounds
    lengths = draw(st.lists(st.integers(1, 100), min_size=count, max_size=count))
    return dict(enumerate(lengths, 7)), ranks, micro_batch


@given(batches(), st.integers(1, 400))
def test_every_row_is_dealt_once_within_the_budget_and_ranks_stay_in_step(batch, budget):
    lengths, ranks, _ = batch
    shares = plan(lengths, ranks, budget)
    bins = list(chain(*shares))
    sizes = [sum(lengths[row] for row in rows) for rows in bins]
    assert sorted(chain(*bins)) == list(lengths)
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1
    assert all(rows and (size <= budget or len(rows) == 1) for rows, size in zip(bins, sizes, strict=True))
    assert max(sizes) - min(sizes) <= max(lengths.values())


@given(batches())
def test_a_fixed_micro_batch_has_that_many_rows(batch):
    lengths, ranks, micro_batch = batch
    bins = list(chain(*plan(lengths, ranks, 1, micro_batch)))
    assert sorted(chain(*bins)) == list(lengths)
    assert {len(rows) for rows in bins} == {micro_batch}


@given(batches(), st.integers(1, 400), st.booleans())
def test_padded_rows_keep_the_budget_with_their_padding(batch, budget, fixed):
    lengths, ranks, micro_batch = batch
    shares = plan_padded(lengths, ranks, budget, micro_batch if fixed else None)
    assert sorted(chain(*chain(*shares))) == list(lengths)
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1
    for rows in chain(*shares):
        padded = len(rows) * max(lengths[row] for row in rows)
        assert len(rows) == micro_batch if fixed else padded <= budget or len(rows) == 1


@given(batches(), st.integers(1, 8), st.integers(0, 200), st.integers(1, 900), st.booleans())
def test_groups_keep_the_budget_with_each_prompt_counted_once(batch, samples, prompt, budget, fixed):
    responses, ranks, micro_batch = batch
    groups = [Group(list(rows), prompt) for _, rows in groupby(responses, lambda row: row // samples)]
    lengths = {row: prompt + length for row, length in responses.items()}
    shares = plan_groups(lengths, groups, ranks, budget, micro_batch if fixed else None)
    assert sorted(chain(*chain(*shares))) == list(lengths)
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1
    for rows in chain(*shares):
        prompts = len({row // samples for row in rows})
        copies = (len(rows) - prompts) * (prompt // KEYS_PER_TOKEN)
        tokens = prompts * prompt + copies + sum(responses[row] for row in rows)
        assert len(rows) == micro_batch if fixed else rows and (tokens <= budget or len(rows) == 1)


@pytest.mark.parametrize(
    ("count", "ranks", "budget", "micro_batch", "pieces"),
    [
        (8, 1, 2048, None, 8),
        (8, 4, 700, None, 8),
        (8, 2, 1, 16, 8),
        (8, 2, 1, 4, 16),
        (8, 1, 500, None, 16),  # a group does not fit
        (1, 2, 2048, None, 2),  # or a rank would have nothing to do
    ],
)
def test_a_group_is_cut_only_where_it_must_be(count, ranks, budget, micro_batch, pieces):
    groups = [Group(list(range(8 * index, 8 * index + 8)), 256) for index in range(count)]
    shares = plan_groups(dict.fromkeys(range(8 * count), 271), groups, ranks, budget, micro_batch)
    assert sum(len({row // 8 for row in rows}) for rows in chain(*shares)) == pieces


def test_groups_with_short_prompts_are_cut_to_keep_all_ranks_busy():
    groups = [Group(list(range(8 * index, 8 * index + 8)), 10) for index in range(3)]
    shares = plan_groups(dict.fromkeys(range(24), 500), groups, 2, 10_000)
    assert [sum(map(len, share)) for share in shares] == [12, 12]


def test_no_more_micro_batches_than_the_budget_asks_for():
    assert [len(share) for share in plan(dict(enumerate([6, 4, 5, 5, 7, 3, 9, 1])), 2, 10)] == [2, 2]


def test_each_response_token_is_predicted_from_the_place_before_it():
    pack = Pack.of([([1, 2], [3, 4]), ([5], [6])])
    assert pack.tokens.tolist() == [1, 2, 3, 5]
    assert pack.positions.tolist() == [0, 1, 2, 0]
    assert pack.tokens[pack.logit_indexes].tolist() == [2, 3, 5]
    assert pack.targets.tolist() == [3, 4, 6]
