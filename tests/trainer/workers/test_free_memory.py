"""What the trainer chooses from the free memory. A number stands in for a GPU's: no GPU has run this."""

import functools
import random

import pytest
from ray.exceptions import RayTaskError

from clusterctl.common.config import memory_choices
from clusterctl.common.config.memory_choices import (
    GIB,
    LEAST_TOKENS,
    PassMemory,
    Savings,
    choose_pass,
    engine_share,
)
from clusterctl.common.config.training import Train
from clusterctl.control.engines.memory import models
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.control.engines.workload import workload_of
from clusterctl.rewards.base import Grade
from clusterctl.trainer.model import gpu_memory, kernels, loading, logprobs
from clusterctl.trainer.workers.actors import OutOfMemory, _explain
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.reward_model import RemoteScorer
from tests.rewards.kit import totals
from tests.trainer import tiny
from tests.trainer.inprocess import learner_alone, outcome, resolve, train

NOTHING_OPEN = {
    "micro_batch": 2,
    "gradient_checkpointing": True,
    "offload_activations": False,
    "tile_mlp": False,
}


def rank_with(room, per_token=8e6, **changes):
    sizes = {"layers": 32, "activations": per_token, "of_mlps": per_token / 2, "state": per_token / 32 / 25}
    return PassMemory(room * GIB, **sizes | {"vocabulary": 150_000} | changes)


def recomputes(slots):
    return any(module.training for module in slots.groups["learner"].members[0].model.modules())


def test_a_choice_fits_and_shrinks_with_each_backoff():
    rng = random.Random(0)
    for _ in range(300):
        per_token, length = rng.uniform(1e5, 1e7), rng.choice([100, 3000, 9000, 32768])
        ranks, peaks = [rank_with(rng.uniform(1, 80), per_token) for _ in range(3)], []
        for backoff in range(4):
            tokens, savings = choose_pass(Train(), length, ranks, backoff)
            peaks.append(ranks[0].peak(max(tokens, length), savings))
            has_no_more = all(savings) and (tokens == LEAST_TOKENS or tokens <= length)
            assert peaks[-1] <= min(rank.room for rank in ranks) or has_no_more
        assert peaks[3] <= peaks[0]


def test_savings_come_cheapest_first_as_sequences_grow():
    lengths = (512, 20_000, 60_000, 100_000)
    found = [choose_pass(Train(), length, [rank_with(48)]).savings for length in lengths]
    assert found == [Savings(), Savings(True), Savings(True, True), Savings(True, True, True)]


@pytest.mark.parametrize(
    ("given", "room", "expected"),
    [
        ({}, 80, (32768, Savings())),
        ({"micro_tokens": 100}, 80, (100, Savings())),
        ({"micro_tokens": 100_000}, 80, (100_000, Savings(True))),
        ({"micro_batch": 2}, 80, (None, Savings())),
        ({"gradient_checkpointing": True}, 80, (32768, Savings(True))),
        ({"offload_activations": True}, 80, (32768, Savings(True, True))),
        ({"tile_mlp": True}, 80, (32768, Savings(tile_mlp=True))),
        ({"gradient_checkpointing": False}, 0, (1024, Savings(tile_mlp=True))),
        ({"offload_activations": False}, 0, (1024, Savings(True, tile_mlp=True))),
        ({"tile_mlp": False}, 0, (1024, Savings(True, True))),
    ],
)
def test_the_jobs_keys_stay(given, room, expected):
    assert choose_pass(Train(**given), 12, [rank_with(room, 1e6)]) == expected


def test_a_model_gets_only_the_savings_that_it_has():
    plain = rank_with(6, 1e6, can_recompute=False, of_mlps=0)
    assert choose_pass(Train(), 12, [plain]) == (2048, Savings())


def test_a_backoff_saves_more_where_the_size_of_a_pass_is_given():
    found = [choose_pass(Train(micro_tokens=64), 12, [rank_with(80)], count).savings for count in (0, 2, 3)]
    assert found == [Savings(), Savings(True), Savings(True, True)]


def test_the_rule_counts_the_logits_that_the_head_holds():
    assert logprobs.CHUNK_LOGITS["cuda"] == memory_choices.CHUNK_LOGITS


@pytest.mark.parametrize(
    ("role", "helps"),
    [("learner", (True, False)), ("sampler", (False, True)), ("reward model", (True, True))],
)
def test_only_the_side_that_may_help_backs_off(role, helps):
    raised = RayTaskError("call", "", RuntimeError("CUDA out of memory"), pid=1, ip="ip")
    error = _explain(raised, role, "an actor")
    assert (error.passes, error.engine) == helps


def test_an_engine_leaves_room_for_its_second_wake():
    for total in (8, 24, 80):
        for free in range(3, total + 1):
            shares = [engine_share(free * GIB, total * GIB, backoff) for backoff in range(4)]
            assert shares == sorted(shares, reverse=True) and 0 < shares[0] * total <= free - 2 + 1e-9
    assert [engine_share(free * GIB, 80 * GIB) for free in (80, 61, 35)] == [0.9, 0.68, 0.39]


def probed(settings, monkeypatch, prompt_tokens, **train):
    monkeypatch.setattr(gpu_memory, "free_bytes", lambda _: GIB)
    job = resolve(
        settings, data={"max_prompt_tokens": prompt_tokens}, algorithm={"advantage": "grpo"}, train=train
    )
    learner = learner_alone(job)
    return learner, learner.pass_memory()


@pytest.mark.parametrize("train", [{}, {"precision": "bf16"}, {"precision": "bf16", "lora_rank": 2}])
def test_the_probe_finds_the_activations_that_plan_counts(settings, tmp_path, monkeypatch, train):
    monkeypatch.setattr(kernels, "install", lambda *_: None)  # it cannot know which will pass their checks
    tiny.save_model(
        tmp_path, "qwen3", head_dim=32, num_key_value_heads=2, hidden_size=128, intermediate_size=384
    )
    learner, found = probed(settings | {"model": {"path": f"node:{tmp_path}"}}, monkeypatch, 40, **train)
    job = learner.job.model_copy(update={"train": Train(**{"precision": "fp32"} | train)})
    counted = models.pass_memory(Shape.of(loading.config_of(job.model.path).to_dict()), workload_of(job), 0)
    assert counted.activations == pytest.approx(found.activations, rel=0.15)
    assert counted.of_mlps == pytest.approx(found.of_mlps, rel=0.15)
    assert (counted.state, counted.layers, counted.vocabulary) == (
        found.state,
        found.layers,
        found.vocabulary,
    )


def test_short_probes_foresee_what_eager_attention_keeps_of_a_long_sequence(settings, tmp_path, monkeypatch):
    tiny.save_model(tmp_path, "gemma2", head_dim=8, num_key_value_heads=2, max_position_embeddings=1024)
    learner, found = probed(settings | {"model": {"path": f"node:{tmp_path}"}}, monkeypatch, 994)
    policy = learner.trained["policy"]
    short, long = (
        gpu_memory.saved_by(
            functools.partial(learner._forward_on_zeros, "policy", tokens), policy.engine, tokens
        )[1]
        for tokens in (128, 1000)
    )
    assert long.in_all > 3 * short.in_all
    assert found.activations == pytest.approx(long.in_all, rel=0.05)


@pytest.mark.parametrize(
    ("free", "printed"),
    [
        (40 * GIB, "train.micro_tokens = 32768, train.gradient_checkpointing = false, for 40.0 GiB"),
        (1000, "checkpointing = true, train.offload_activations = true, train.tile_mlp = true, for 0.0 GiB"),
    ],
)
@pytest.mark.long
def test_the_choice_is_printed_and_changes_no_result(settings, tmp_path, monkeypatch, capsys, free, printed):
    train(resolve(settings), tmp_path / "plain")
    monkeypatch.setattr(gpu_memory, "free_bytes", lambda _: free)
    assert recomputes(train(resolve(settings), tmp_path / "chosen")) == (free < GIB)
    assert printed in capsys.readouterr().out
    for found, expected in zip(outcome(tmp_path / "chosen"), outcome(tmp_path / "plain"), strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def run_out_of_memory(monkeypatch, when):
    @functools.wraps(Learner.update)  # a call to an actor goes by the method's name
    def update(*args, update=Learner.update):
        if when():
            raise OutOfMemory("learner 0 ran out of memory")
        return update(*args)

    monkeypatch.setattr(gpu_memory, "free_bytes", lambda _: 40 * GIB)
    monkeypatch.setattr(Learner, "update", update)


def test_a_full_gpu_costs_only_the_steps_since_the_checkpoint(settings, tmp_path, monkeypatch, capsys):
    job, calls = resolve(settings, checkpoint={"every": 2}), iter(range(1000))
    train(job, tmp_path / "plain")
    run_out_of_memory(monkeypatch, lambda: next(calls) == 13)  # in step 4
    train(job, tmp_path / "full")
    printed = capsys.readouterr().out
    assert printed.index("= 32768") < printed.index("the run goes on from step 2") < printed.index("= 16384")
    assert outcome(tmp_path / "full") == outcome(tmp_path / "plain")


@pytest.mark.parametrize(("keys", "tries"), [({}, 3), (NOTHING_OPEN, 0)])
def test_backing_off_ends_and_never_overrides_the_job(settings, tmp_path, monkeypatch, capsys, keys, tries):
    run_out_of_memory(monkeypatch, lambda: True)
    with pytest.raises(OutOfMemory):
        train(resolve(settings, train=keys), tmp_path)
    assert capsys.readouterr().out.count("the run goes on from step 0") == tries


@pytest.mark.parametrize("count", [1, 2, 7])
def test_copies_of_a_reward_model_score_a_share_each(count):
    class Copies(list):
        def scatter(self, method, shares):
            assert all(shares) and len(shares) == min(3, count)
            return lambda: [[Grade(float(sample.response)) for sample in share] for share in shares]

    scorer = object.__new__(RemoteScorer)
    scorer.group, scorer.loaded = Copies(range(3)), lambda: None
    assert totals(scorer, ["p"] * count, [*map(str, range(count))], [None] * count) == list(range(count))
