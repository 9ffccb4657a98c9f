"""What the trainer chooses from the free memory. A number stands in for a GPU's, so no card has run this."""

import functools
import random

import pytest
from ray.exceptions import RayTaskError

from clusterctl.rewards.base import Grade
from clusterctl.trainer.model import gpu_memory
from clusterctl.trainer.model.gpu_memory import GIB, LEAST_TOKENS, LOGIT_BYTES, PassMemory
from clusterctl.trainer.workers.actors import OutOfMemory, _explain
from clusterctl.trainer.workers.learner import Learner
from clusterctl.trainer.workers.reward_model import RemoteScorer
from tests.rewards.kit import totals
from tests.trainer.inprocess import learner_alone, outcome, resolve, train


def recomputes(slots):
    return any(module.training for module in slots.groups["learner"].members[0].model.modules())


def test_a_choice_fits_keeps_the_jobs_keys_and_shrinks_with_each_backoff(settings):
    rng, free_job = random.Random(0), resolve(settings)
    for _ in range(300):
        per_token = rng.uniform(1e5, 1e7)
        ranks = [PassMemory(rng.uniform(1, 80) * GIB, per_token, per_token / 8) for _ in range(3)]
        room, used = min(rank.room for rank in ranks) - LOGIT_BYTES, []
        for backoff in range(4):
            tokens, recompute = gpu_memory.choose_pass(free_job, ranks, backoff)
            used.append(tokens * per_token / (8 if recompute else 1))
            assert used[-1] <= room / 2**backoff or (tokens, recompute) == (LEAST_TOKENS, True)
        assert used[3] <= used[0]
    plenty = [PassMemory(80 * GIB, 1e6, 1e5)]
    for given, expected in [
        ({}, (32768, False)),
        ({"micro_tokens": 100}, (100, False)),
        ({"micro_tokens": 100_000}, (100_000, True)),
        ({"micro_batch": 2}, (None, False)),
        ({"gradient_checkpointing": True}, (32768, True)),
    ]:
        assert gpu_memory.choose_pass(resolve(settings, train=given), plenty, 0) == expected


def test_a_model_that_cannot_recompute_gets_smaller_passes(settings):
    tight = PassMemory(LOGIT_BYTES + 3e9, 1e6, 1e5, can_recompute=False)
    assert gpu_memory.choose_pass(resolve(settings), [tight], 0) == (2048, False)


@pytest.mark.parametrize(
    ("who", "helps"),
    [("learner 0", (True, False)), ("sampler 1", (False, True)), ("reward model 0", (True, True))],
)
def test_only_the_side_that_may_help_backs_off(who, helps):
    error = _explain(RayTaskError("call", "", RuntimeError("CUDA out of memory"), pid=1, ip="ip"), who)
    assert (error.passes, error.engine) == helps


def test_an_engine_takes_what_is_free_and_no_more():
    for total in (8, 24, 80):
        for free in range(2, total + 1):
            shares = [gpu_memory.engine_share(free * GIB, total * GIB, backoff) for backoff in range(4)]
            assert shares == sorted(shares, reverse=True) and 0 < shares[0] * total <= free - 1 + 1e-9
    assert [gpu_memory.engine_share(free * GIB, 80 * GIB, 0) for free in (80, 61, 35)] == [0.88, 0.65, 0.4]


def test_the_probe_counts_activations_and_not_weights(settings, monkeypatch):
    monkeypatch.setattr(gpu_memory, "free_bytes", lambda _: GIB)
    short, long = (
        learner_alone(resolve(settings, data={"max_prompt_tokens": count})).pass_memory() for count in (6, 54)
    )
    assert short.per_token == pytest.approx(long.per_token, rel=0.15)
    assert 2 * 10 * 32 * 4 < long.per_token < 2 * 40 * 32 * 4  # 2 layers keep 10 to 40 states of 32 floats


@pytest.mark.parametrize(("free", "recomputed"), [(40 * GIB, False), (LOGIT_BYTES + (1 << 20), True)])
def test_the_choice_is_printed_and_changes_no_result(
    settings, tmp_path, monkeypatch, capsys, free, recomputed
):
    train(resolve(settings), tmp_path / "plain")
    monkeypatch.setattr(gpu_memory, "free_bytes", lambda _: free)
    assert recomputes(train(resolve(settings), tmp_path / "chosen")) == recomputed
    assert f"train.gradient_checkpointing = {str(recomputed).lower()}, for " in capsys.readouterr().out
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


@pytest.mark.parametrize(
    ("keys", "tries"), [({}, 3), ({"micro_batch": 2, "gradient_checkpointing": True}, 0)]
)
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
