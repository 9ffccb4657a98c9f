"""The time that a run has left, its tokens a second, and the setting that would speed it up."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.control.runs import comparison, pace
from clusterctl.control.runs.advice import WORTHWHILE, advise
from tests.control.engines.kit import JOB, inventory, planned
from tests.lab.lab import merged

EVEN = {"time/step": 100, "time/generate": 50, "time/forward": 10, "time/reward": 1, "time/update": 40}
EVEN |= {"response/length": 500, "response/longest": 512, "idle/learners": 0.5, "idle/samplers": 0.5}
TAIL = {"response/longest": 4000}
SCORING = {"time/step": 200, "time/forward": 110, "time/reward": 108}
EVALUATED = {"data": {"eval": "org/prompts"}, "train": {"eval_every": 2}}
SERVICE = {"reward": {"url": "http://scorer/score"}}
SPLIT = {"placement": {"mode": "split", "learners": 4}}


def document(**changes):
    return merged(JOB, changes) | {"reward": changes.get("reward", JOB["reward"])}


def stored(**changes):
    """The job as the views read it from job.json."""
    asked = document(**changes)
    job = planned(inventory(8), asked).launch.job
    return comparison.ppo_job({"job": job.model_dump(mode="json"), "asked": asked})


def steady(row, steps=6):
    return {name: dict.fromkeys(range(1, steps + 1), value) for name, value in row.items()}


BASE = stored(**EVALUATED)


@settings(max_examples=100, derandomize=True)
@given(st.integers(0, 7), st.integers(0, 7), st.booleans(), st.integers(1, 9), st.integers(1, 30))
def test_the_time_left_is_what_a_steady_run_then_takes(eval_every, every, ranks, first, more):
    job = BASE.model_copy(deep=True)
    job.train.eval_every, job.checkpoint.every, job.checkpoint.keep = eval_every, every, int(ranks)
    now, rows = first + 1, {}
    for step in range(1, now + more + 1):
        last = step == now + more
        saving = every and (last or step % every == 0)
        evaluating = last or (eval_every and step % eval_every == 0) or (saving and ranks)
        seconds = 500 if step == first else 10 if step > first else 77  # the earlier attempt had fewer GPUs
        rows[step] = seconds + 30 * bool(evaluating) + 7 * bool(saving), seconds
    curves = {"time/step": {step: rows[step][1] for step in range(1, now + 1)}}
    curves |= {"time/eval": {1: 30}, "time/save": {1: 7}}
    assert pace.seconds_left(job, curves, first, now + more, now) is None
    left = pace.seconds_left(job, curves, now, now + more, first)
    assert left == pytest.approx(sum(whole for step, (whole, _) in rows.items() if step > now))


def test_a_recovery_does_not_count_and_a_command_pauses_as_it_has():
    curves = {"time/step": {1: 99, 2: 10, 3: 10, 4: 400, 5: 10}, "time/eval": {5: 25}}
    assert pace.seconds_left(None, curves, 5, 15, 1) == 10 * (10 + 5)


def test_verls_saves_lie_within_its_steps():
    curves = {
        "time/step": {1: 50, 2: 10, 3: 10, 4: 30},
        pace.VERL_SAVE: {4: 20},
        pace.VERL_EVAL: {2: 5, 4: 5},
    }
    job = stored(engine="verl", checkpoint={"every": 4}, **EVALUATED)
    assert pace.seconds_left(job, curves, 4, 8, 1) == 4 * 10 + 2 * 5 + 20


@pytest.mark.parametrize(
    ("row", "rate"),
    [
        ({"speed/tokens": 7, "response/tokens": 800}, 7),
        ({"response/tokens": 800, "response/length": 3}, 200),
        ({"response/length": 100, "openrlhf/rollout/num_samples": 8}, 200),
        ({"response/length": 100, "verl/prompt_length/mean": 50, "verl/perf/total_num_tokens": 1200}, 200),
        ({"response/length": 100}, None),
        ({"response/tokens": 800, "time/step": 0}, None),
    ],
)
def test_tokens_a_second_from_what_each_trainer_records(row, rate):
    assert pace.tokens_per_second(steady({"time/step": 4} | row)).get(2) == rate


@pytest.mark.parametrize(
    ("changes", "row", "advised"),
    [
        ({}, {}, None),
        ({}, TAIL, {"rollout.lag": 1}),
        ({}, TAIL | {"time/generate": 10}, None),
        ({"rollout": {"lag": 1}}, TAIL, {"rollout.lag": 2}),
        ({"rollout": {"lag": 2}}, TAIL, None),
        ({"engine": "verl"}, TAIL, None),
        (SPLIT, {}, {"rollout.lag": 1}),
        (SPLIT | {"rollout": {"lag": 1}}, {"idle/learners": 0.1, "idle/samplers": 0}, None),
        (
            SPLIT | {"rollout": {"lag": 1}},
            {"idle/learners": 0.7, "idle/samplers": 0},
            {"placement.learners": 2, "placement.engines": 6},
        ),
        (SERVICE, SCORING, {"reward.workers": 4}),
        (SERVICE, {"time/reward": 9}, None),
        ({}, SCORING, None),
        ({"reward": {"rule": "math", "workers": 2}}, SCORING, {"reward.workers": 8}),
        (EVALUATED, {}, None),
        (EVALUATED, {"time/eval": 80}, {"train.eval_every": 8}),
        (EVALUATED | {"engine": "verl"}, {pace.VERL_EVAL: 80}, {"train.eval_every": 8}),
        (EVALUATED | {"checkpoint": {"every": 2, "keep": 1}}, {"time/eval": 80}, None),
        ({"checkpoint": {"every": 1}}, {"time/save": 50}, {"checkpoint.every": 4}),
        ({"rollout": {"backend": "transformers"}}, TAIL, {"rollout.backend": "vllm"}),
        ({"rollout": {"backend": "transformers"}, "placement": {"device": "cpu"}}, {}, None),
        ({"engine": "openrlhf", "rollout": {"enforce_eager": True}}, {}, {"rollout.enforce_eager": False}),
        ({"engine": "verl", "extra": {"trainer.save_freq": 1}}, {pace.VERL_SAVE: 90}, None),
        ({"rollout": {"refill": True}}, TAIL | {"reward/no_signal": 0.9, "rollout/dropped": 500}, None),
    ],
)
def test_the_advice_names_the_bottleneck_and_the_job_takes_it(changes, row, advised):
    advice = advise(stored(**changes), steady(EVEN | row), 100)
    assert (advice and advice.settings) == advised
    if advice:
        words = str(advice).partition(" would")[0].split()
        assert planned(inventory(8), document(**changes), settings=words).problems == []


def test_the_advice_waits_for_three_steps_after_the_warm_up():
    said = [bool(advise(BASE, steady(EVEN | TAIL, 10 + more), 100, first_step=11)) for more in range(6)]
    assert said == [False] * 4 + [True] * 2


JOBS = [BASE, stored(**SPLIT), stored(**SPLIT, **SERVICE, rollout={"lag": 1}), stored(engine="verl")]
numbers = st.floats(-1e38, 1e38) | st.integers(0, 100)


@settings(max_examples=100, derandomize=True)
@given(st.sampled_from(JOBS), st.dictionaries(st.sampled_from([*EVEN, "time/eval", "time/save"]), numbers))
def test_any_numbers_give_a_worthwhile_gain_or_silence(job, row):
    curves = steady(EVEN | row)
    advice = advise(job, curves, 100)
    assert advice is None or WORTHWHILE <= advice.speed_up < float("inf")
    assert pace.seconds_left(job, curves, 6, 100, 1) >= 0
