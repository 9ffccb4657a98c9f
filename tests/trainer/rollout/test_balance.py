"""How groups are divided among samplers of several speeds, on a clock that the test keeps."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from clusterctl.common.config.ppo import PpoJob
from clusterctl.trainer.rollout.lagged import LaggedSource
from clusterctl.trainer.rollout.prompt_set import EVALUATION
from clusterctl.trainer.rollout.source import SynchronousSource
from clusterctl.trainer.sampling import PollResult, Response
from clusterctl.trainer.workers.actors import ActorCall
from clusterctl.trainer.workers.samplers import Samplers

LONGEST = 128
# Seconds for a round, a sampled token and a prefilled one.
COSTS = {"by rounds": (0.03, 0, 0), "by tokens": (0, 1e-3, 2e-4), "by both": (0.01, 3e-4, 1e-4)}


class Engine:
    """Decodes nothing, and counts the time. A response's length follows from its seed."""

    def __init__(self, costs, slowness, capacity):
        self.costs, self.slowness, self.capacity = costs, slowness, capacity
        self.rows, self.batches, self.free_at, self.worked = {}, [], 0.0, 0.0

    def poll(self, added, rounds):
        for key, request in added.items():
            left = 1 + int(random.Random(request.seed).expovariate(1 / 30))
            self.rows[key] = [0, min(left, request.limit - len(request.sampled)), request]
        ended, done, tokens, prefilled = {}, 0, 0, 0
        while self.rows and done < (rounds or 32):
            batch = list(self.rows.items())[: self.capacity]
            self.batches.append([row[2].seed for _, row in batch])
            for key, row in batch:
                prefilled += 0 if row[0] else len(row[2].prompt) + len(row[2].sampled)
                row[0] += 1
                if row[0] == row[1]:
                    ended[key] = response(self.rows.pop(key)[0], True)
            done, tokens = done + 1, tokens + len(batch)
        seconds = self.slowness() * float(np.dot(self.costs, (done, tokens, prefilled)))
        return PollResult(ended, done, seconds, tokens, prefilled)

    def abort(self):
        rows, self.rows = self.rows, {}
        return {key: response(row[0], False) for key, row in rows.items()}


def response(tokens, finished):
    return Response([1] * tokens, [0.0] * tokens, finished)


class TimedSamplers(Samplers):
    def __init__(self, job, engines):
        super().__init__(job, None, [])
        self.engines, self.capacities, self.now = engines, [one.capacity for one in engines], 0.0

    def start_poll(self, sampler, added, rounds):
        engine = self.engines[sampler]
        result = engine.poll(added, rounds)
        end = engine.free_at = max(engine.free_at, self.now) + result.seconds
        engine.worked += result.seconds

        def wait():
            self.now = max(self.now, end)
            return result

        return ActorCall(sampler, wait, end)

    def first_done(self, polls):
        return min(polls, key=lambda poll: poll.reference)

    def abort(self, samplers):
        return [self.engines[sampler].abort() for sampler in samplers]


class Run:
    def __init__(self, slownesses, costs="by both", capacity=1000, device="cuda", mode="shared", **rollout):
        job = {"model": {"path": "a/b"}, "data": {"train": "unused"}, "reward": {"rule": "math"}}
        job["rollout"] = {"prompts": 16, "samples": 4, "max_new_tokens": LONGEST} | rollout
        self.job = PpoJob.model_validate(job | {"placement": {"device": device, "mode": mode}})
        self.engines = [Engine(COSTS[costs], slowness, capacity) for slowness in slownesses]
        self.samplers = TimedSamplers(self.job, self.engines)
        prompts = SimpleNamespace(job=self.job, steps=1000, at=self.prompt, response_limit=lambda _: LONGEST)
        kind = LaggedSource if self.job.rollout.lag else SynchronousSource
        self.source, self.step = kind(None, prompts, self.samplers, None), 0
        self.source.score = lambda groups, _: [None for group in groups for _ in group.episodes]

    def prompt(self, position):
        tokens = [2] * int(2 ** random.Random(position).uniform(3, 8))
        return SimpleNamespace(tokens=tokens, conversation=SimpleNamespace(row={}))

    def tokens(self, steps):
        """Returns how many each sampler gives to the next steps."""
        counts = Counter()
        for _ in range(steps):
            self.step += 1
            episodes = self.source.collect(self.step, np.random.default_rng(self.step), {})
            assert len(episodes) == self.job.rollout.sequences
            for episode in episodes:
                assert self.step - 1 - episode.versions[0] <= self.job.rollout.lag
                counts[episode.sampler] += episode.length
        return [counts[sampler] for sampler in range(len(self.engines))]


def steady(slowness):
    return lambda: slowness


def jittery(seed):
    rng = random.Random(seed)
    return lambda: rng.uniform(0.95, 1.05)


@pytest.mark.parametrize("costs", COSTS)
@pytest.mark.parametrize(("lag", "capacity"), [(0, 1000), (0, 8), (1, 1000), (2, 16)])
@pytest.mark.long
def test_an_engine_slowed_to_a_third_gets_about_a_third(costs, lag, capacity, capsys):
    run = Run([steady(1), steady(3)], costs, capacity, lag=lag)
    run.tokens(4)
    fast, slow = run.tokens(16)
    assert 0.26 < slow / fast < 0.42
    assert capsys.readouterr().out.count("faster ones now get more prompts") == 1


@pytest.mark.parametrize("slowness", [1, 3])
def test_large_batches_neither_hide_a_slow_engine_nor_make_the_other_look_slow(slowness):
    """As where engines sample during the update, and the fast one has run out of groups by its end."""
    speeds, rng = Run([steady(1), steady(1)], device="cpu").samplers.speeds, random.Random(0)
    for _ in range(200):
        for sampler, factor, most in ((0, 1, 16), (1, slowness, 48)):
            tokens, prefilled = rng.randint(1, most), rng.choice([0, 0, 0, 4 * most])
            seconds = factor * rng.uniform(0.8, 1.2) * (0.02 + 1e-4 * tokens + 1e-5 * prefilled)
            speeds.record(sampler, PollResult({}, 1, seconds, tokens, prefilled))
    assert speeds.relative == pytest.approx([1, 1 / slowness], rel=0.15) and speeds.differ == (slowness > 1)


@pytest.mark.parametrize("update_seconds", [0.1, 0.5, 3.0])
def test_engines_that_sample_during_the_update_get_their_shares_too(update_seconds):
    run = Run(
        [steady(1), steady(3)], "by rounds", device="cpu", mode="split", lag=1, prompts=8, max_new_tokens=40
    )
    in_flight = run.source.in_flight

    def update():
        end = run.samplers.now + update_seconds
        while in_flight and run.samplers.now < end:
            in_flight.poll()
        run.samplers.now = max(run.samplers.now, end)

    in_flight.poll_in_background = update
    run.tokens(5)
    fast, slow = run.tokens(12)
    assert 0.26 < slow / fast < 0.42


def test_a_few_groups_are_divided_too():
    run = Run([steady(3), steady(1), steady(1)], device="cpu", prompts=2, samples=8)
    run.tokens(6)
    slow, *fast = run.tokens(30)
    assert all(0.24 < slow / one < 0.42 for one in fast)


@pytest.mark.parametrize("costs", COSTS)
def test_a_first_evaluation_is_handed_out_as_engines_finish_and_none_waits(costs):
    run = Run([steady(3), steady(1)], costs, capacity=32)
    groups = run.source.sample([*map(run.prompt, range(2000))], 1, 0, np.random.default_rng(0), EVALUATION)
    counts = Counter(group.episodes[0].sampler for group in groups)
    assert all(group.ended for group in groups) and 0.26 < counts[0] / counts[1] < 0.42
    assert all(engine.worked > 0.85 * run.samplers.now for engine in run.engines)


def test_an_evaluation_that_was_handed_out_whole_moves_to_the_fast_engine():
    seconds = {}
    for balance in (False, True):
        run = Run([steady(3), steady(1)], "by rounds", capacity=300, balance=balance)
        run.engines[0].capacity = run.engines[1].capacity = 20  # their caches hold fewer than they are given
        groups = run.source.sample(
            [*map(run.prompt, range(1000))], 1, 0, np.random.default_rng(0), EVALUATION
        )
        slow, fast = (sum(map(len, engine.batches)) for engine in run.engines)
        assert all(group.ended for group in groups)
        assert slow + fast == sum(group.episodes[0].sampled for group in groups)  # no token is lost
        seconds[balance] = run.samplers.now
    assert 0.26 < slow / fast < 0.42 and seconds[True] < 0.6 * seconds[False]


def test_with_a_lag_a_fast_engine_does_not_keep_the_slow_ones_pace():
    run = Run([steady(1), steady(3)], "by rounds", lag=1)
    run.tokens(4)
    before = [len(engine.batches) for engine in run.engines]
    run.tokens(10)
    fast, slow = (len(engine.batches) - count for engine, count in zip(run.engines, before, strict=True))
    assert fast > 1.4 * slow  # it runs out of groups at times


def test_an_engine_that_recovers_gets_its_share_back():
    run = Run([steady(1), steady(3)], "by tokens")
    run.tokens(5)
    run.engines[1].slowness = steady(1)
    run.tokens(120)
    first, second = run.tokens(10)
    assert 0.8 < second / first < 1.25


@pytest.mark.parametrize("costs", COSTS)
@pytest.mark.parametrize(("lag", "capacity", "prompts"), [(0, 1000, 2), (0, 8, 16), (1, 1000, 2), (1, 8, 16)])
@pytest.mark.long
def test_like_engines_decode_the_same_batches_whatever_the_clock(costs, lag, capacity, prompts):
    """Their prompts differ up to 32 times in length, which must not pass for a difference in speed."""
    runs = [
        Run([jittery(seed), jittery(seed + 1)], costs, capacity, lag=lag, prompts=prompts) for seed in (0, 2)
    ]
    for run in runs:
        run.tokens(12)
        assert not run.samplers.speeds.differ
    assert [one.batches for one in runs[0].engines] == [one.batches for one in runs[1].engines]


def test_like_engines_get_their_whole_share_at_once():
    run = Run([steady(1)] * 4)
    run.tokens(1)
    assert [len(engine.batches[0]) for engine in run.engines] == [16] * 4


def test_one_stall_is_no_proof():
    stalls = iter([1, 1, 1, 100])
    run = Run([steady(1), lambda: next(stalls, 1)])
    run.tokens(10)
    assert not run.samplers.speeds.differ


def test_without_balance_a_slow_engine_changes_no_batch():
    runs = [Run([steady(1), steady(slowness)], capacity=8, balance=False) for slowness in (1, 3)]
    assert runs[0].tokens(6) == runs[1].tokens(6)
    assert [one.batches for one in runs[0].engines] == [one.batches for one in runs[1].engines]
