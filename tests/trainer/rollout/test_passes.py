"""How sequences are divided into passes, whatever their number and whatever must stay together."""

from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.errors import Error
from clusterctl.trainer.model.forward_pass import ForwardPass
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.episode import Episode
from clusterctl.trainer.rollout.passes import COUNTED, Passes
from tests.trainer.objectives.steps import sequence

PROMPT = [0, 0, 0]
PACKED = ForwardPass()
PADDED = ForwardPass(why_not_packed="a test")
ALONE = ForwardPass(why_not_packed="a test", alone=True)


def workers_of(ranks, forward_pass=PACKED, micro_batch=None, micro_tokens=None, zero_stage=2):
    train = SimpleNamespace(micro_batch=micro_batch, micro_tokens=micro_tokens, zero_stage=zero_stage)
    job = SimpleNamespace(train=train, placement=SimpleNamespace(device="cpu"))
    return SimpleNamespace(job=job, forward_pass=forward_pass, holder=lambda _: range(ranks))


def batch_of(shapes):
    """Takes each episode's group and the lengths of its sequences. The sampled tokens count up from 1."""
    episodes = []
    next_token = 1
    for group, lengths in shapes:
        sequences = []
        for length in lengths:
            tokens = PROMPT + list(range(next_token, next_token + length))
            sequences.append(sequence(tokens, list(range(len(PROMPT), len(tokens)))))
            next_token += length
        episodes.append(Episode({}, group, sequences, lambda: None))
    return RolloutBatch(episodes)


def counted_targets(pack):
    return pack.targets[pack.columns.get(COUNTED, slice(None))].tolist()


@given(
    shapes=st.lists(
        st.tuples(st.integers(0, 4), st.lists(st.integers(1, 9), min_size=1, max_size=3)),
        min_size=1,
        max_size=10,
    ),
    unit=st.sampled_from(["sequence", "episode", "group"]),
    ranks=st.integers(1, 4),
    forward_pass=st.sampled_from([PACKED, PADDED, ALONE]),
    micro_batch=st.sampled_from([None, 1, 3]),
    micro_tokens=st.sampled_from([5, 30, 1000]),
)
def test_each_token_counts_once_and_each_unit_is_in_one_pass(
    shapes, unit, ranks, forward_pass, micro_batch, micro_tokens
):
    batch = batch_of(shapes)
    total = int(batch.lengths.sum())
    ids = batch.zeros().masked_scatter(batch.mask, torch.arange(1.0, total + 1))
    passes = Passes(workers_of(ranks, forward_pass, micro_batch, micro_tokens), batch, unit)
    plan = passes.plan("policy", list(range(len(batch))))
    shares = plan.packs(ids=ids)
    packs = list(chain(*shares))

    assert len(shares) == ranks and len({len(share) for share in shares}) == 1
    assert sorted(chain(*map(counted_targets, packs))) == list(range(1, total + 1))
    assert all(pack.columns["ids"].tolist() == pack.targets.tolist() for pack in packs)

    filled = batch.zeros()
    plan.fill(filled, [[pack.targets * pack.columns.get(COUNTED, 1) for pack in share] for share in shares])
    assert torch.equal(filled, ids)

    if unit == "sequence":
        return
    lines = [line[mask].tolist() for line, mask in zip(ids, batch.mask, strict=True)]
    for pack in packs:
        assert all(piece.tolist() in lines for piece in pack.targets.tensor_split(pack.ends[:-1]))
    if unit == "group":
        for group in batch.groups.unique():
            tokens = set(ids[batch.mask & (batch.groups == group)[:, None]].tolist())
            assert any(tokens <= set(counted_targets(pack)) for pack in packs)


def test_a_pair_stays_in_one_pass_and_in_order_and_its_prompt_passes_once():
    batch = batch_of([(7, [2]), (4, [1]), (4, [3]), (7, [2])])
    shares = Passes(workers_of(2, micro_tokens=1), batch, "group").plan("policy", [3, 2, 1, 0]).packs()
    found = sorted((pack.targets.tolist(), pack.ends, pack.tokens.tolist()) for [pack] in shares)
    assert found == [([1, 2, 7, 8], [2, 4], [*PROMPT, 1, 7]), ([3, 4, 5, 6], [1, 4], [*PROMPT, 4, 5])]


def test_a_minibatch_with_half_a_pair_is_refused():
    passes = Passes(workers_of(1), batch_of([(7, [2]), (7, [2])]), "group")
    with pytest.raises(ValueError, match="group 7 must stay in one pass"):
        passes.plan("policy", [0])


def test_a_plan_on_which_zero_3_would_hang_is_refused():
    passes = Passes(workers_of(2, ALONE, zero_stage=3), batch_of([(0, [2, 2]), (0, [2])]), "episode")
    with pytest.raises(Error, match="every episode must have the same number of sequences"):
        passes.plan("policy", [0, 1])
