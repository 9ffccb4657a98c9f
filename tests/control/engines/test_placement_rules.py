"""The placement, batch and memory rules by themselves."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.common.config.memory_choices import GIB
from clusterctl.control.engines import placement
from clusterctl.control.engines.base import PACK, PINNED, STRICT_SPREAD, Capacity, Claim
from clusterctl.control.engines.batches import JOB_KEYS, Batches
from clusterctl.control.engines.memory import external
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.memory.work import cache_room
from tests.control.engines.kit import QWEN

CLAIMS = st.builds(
    lambda count, gpus, cpus, strategy: Claim(
        ("role",), count, {"CPU": cpus} | ({"GPU": gpus} if gpus else {}), strategy
    ),
    st.integers(1, 3),
    st.integers(0, 4),
    st.integers(1, 4),
    st.sampled_from([PACK, PACK, STRICT_SPREAD, PINNED]),
)
NODES = st.builds(Capacity, st.just("n"), st.integers(3, 12), st.integers(2, 8))


def endings(claims, free):
    """Whether all is placed, for every choice that a scheduler could make."""
    if not claims:
        return {True}
    claim, found = claims[0], set()
    choose = itertools.combinations_with_replacement if claim.strategy == PACK else itertools.combinations
    for homes in choose(range(len(free)), claim.count):
        left = [
            {name: amount - homes.count(index) * claim.bundle.get(name, 0) for name, amount in node.items()}
            for index, node in enumerate(free)
        ]
        if all(amount >= 0 for node in left for amount in node.values()):
            found |= endings(claims[1:], left)
        elif claim.strategy == PINNED:
            found.add(False)
    return found or {False}


@settings(max_examples=400)
@given(st.lists(CLAIMS, min_size=1, max_size=3), st.lists(NODES, min_size=2, max_size=4))
def test_the_verdict_is_what_trying_every_choice_gives(claims, nodes):
    outcome = placement.place(claims, nodes)
    expected = {"always": {True}, "maybe": {True, False}, "never": {False}}[outcome.verdict]
    assert endings(claims, [node.offer for node in nodes]) == expected
    if outcome.verdict != "never":
        assert [sum(counts) for counts in zip(*outcome.homes, strict=True)] == [c.count for c in claims]
        for node, counts in zip(nodes, outcome.homes, strict=True):
            for name, amount in node.offer.items():
                assert sum(c.bundle.get(name, 0) * n for c, n in zip(claims, counts, strict=True)) <= amount


def test_a_share_of_a_gpu_does_not_span_two():
    assert placement.room(Claim(("worker",), 9, {"GPU": 0.4}), [Capacity("n", 8, 2)]) == 4


@pytest.mark.parametrize(
    ("selector", "room"), [("a", 1), ("!a", 2), ("in(a, b)", 2), ("!in(a,b)", 1), ("c", 0)]
)
def test_label_selectors(selector, room):
    nodes = [Capacity("n", 1, 0, labels=labels) for labels in ({"rack": "a"}, {"rack": "b"}, {})]
    assert placement.room(Claim(("driver",), 1, {}, labels={"rack": selector}), nodes) == room


@given(*[st.integers(1, most) for most in (200, 4, 12, 100, 8)], st.booleans())
def test_every_offered_size_divides_and_none_nearer_does(batch, micro, ranks, prompts, samples, groups):
    roles = {"policy": ranks}
    batches = Batches(batch, micro, roles, prompts, samples, micro, roles, whole_groups=groups)
    assert bool(batches.nearest()) == bool(batches.problems()) != batches.divide
    for fix in batches.nearest():
        sizes = {size: fix[key] for size, key in JOB_KEYS.items() if key in fix}
        assert replace(batches, **sizes).divide
        if list(sizes) == ["batch"]:
            between = range(min(batch, sizes["batch"]) + 1, max(batch, sizes["batch"]))
            assert not any(replace(batches, batch=size).divide for size in between)


@pytest.mark.parametrize(
    ("size", "parameters", "kv", "stage_2", "stage_3", "estimator"),
    [
        ("0.5B", 494_032_768, 12_288, [7.4, 4.1, 1.7], [3.7, 0.9], [4.6, 1.5]),
        ("1.5B", 1_543_714_304, 28_672, [23.0, 12.9, 5.4], [11.5, 2.9], [13.8, 4.1]),
        ("7B", 7_615_616_512, 57_344, [113.5, 63.8, 26.6], [56.7, 14.2], [65.9, 18.0]),
    ],
)
def test_the_sizes_of_qwen(size, parameters, kv, stage_2, stage_3, estimator):
    shape = Shape.of(QWEN[size])
    assert (shape.parameters, shape.kv_bytes()) == (parameters, kv)
    assert [round(sum(external.zero_bytes(parameters, 2, n)) / GIB, 1) for n in (1, 2, 8)] == stage_2
    assert [round(sum(external.zero_bytes(parameters, 3, n)) / GIB, 1) for n in (2, 8)] == stage_3
    embedding = shape.vocabulary * shape.hidden
    assert [
        round(external.trained_bytes(parameters, embedding, 3, n, False) / GIB, 1) for n in (2, 8)
    ] == estimator


def test_the_figures_of_the_zero_paper():
    found = [sum(external.zero_bytes(7.5e9, stage, 64)) / 1e9 for stage in range(4)]
    assert [round(size, 1) for size in found] == [120, 31.4, 16.6, 1.9]


def test_the_figures_of_deepspeeds_estimator():
    found = [external.trained_bytes(2851e6, 32e6, stage, 8, off) for stage in (2, 3) for off in (False, True)]
    assert [size / GIB for size in found] == pytest.approx([15.93, 5.31, 6.09, 0.78], abs=0.01)
    assert external.trained_bytes(2851e6, 32e6, 3, 8, True, True) / GIB == pytest.approx(0.12, abs=0.005)
    assert 8 * external.host_bytes(2851e6, 8, offload=True) / GIB == pytest.approx(127.45, abs=0.01)


def test_a_budget_with_which_vllm_refused_to_start():
    assert cache_room(8 * 0.7, 5.20, 0.03 + 1.42) == pytest.approx(-1.05)


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        ({"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}, 124e6),
        (QWEN["7B"] | {"model_type": "llama"}, 7.616e9),
        (
            QWEN["7B"]
            | {"model_type": "mixtral", "hidden_size": 4096, "num_hidden_layers": 32, "vocab_size": 32000}
            | {"num_attention_heads": 32, "num_key_value_heads": 8}
            | {"intermediate_size": 14336, "num_local_experts": 8},
            46.7e9,
        ),
    ],
)
def test_other_families_come_within_a_percent(config, parameters):
    assert Shape.of(config).parameters == pytest.approx(parameters, rel=0.01)
