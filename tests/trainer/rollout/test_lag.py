"""Runs with a lag or a refill, on the tiny model, in this process."""

import json
import random
import sys
from collections import Counter

import pytest

from clusterctl.common.runfolder.protocol import RESUME
from clusterctl.errors import Error
from clusterctl.rewards.function import FunctionScorer
from clusterctl.trainer import loop
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.lagged import LaggedSource
from clusterctl.trainer.rollout.position import DataPosition
from clusterctl.trainer.rollout.prompt_set import PromptSet
from clusterctl.trainer.sampling import transformers
from clusterctl.trainer.stopping import Stopped
from tests.trainer import tiny
from tests.trainer.inprocess import lines, outcome, resolve, sender, train
from tests.trainer.sampling.test_sleeping_engines import share_a_gpu

__all__ = ["ENGINE", "sender"]
ENGINE = transformers.ENGINE  # this module is the back end of a split job
LONGEST = 40  # one word in 23 ends a response, so that lengths have a long tail


@pytest.fixture
def steps(monkeypatch):
    """The episodes that each step trains on."""
    seen, prepare = {}, Ppo.prepare

    def spy(objective, workers, batch, step, *more):
        seen[step] = batch.episodes
        return prepare(objective, workers, batch, step, *more)

    monkeypatch.setattr(Ppo, "prepare", spy)
    return seen


def lagged(settings, lag, train=None, placement=None, checkpoint=None, **rollout):
    rollout = {"lag": lag, "max_new_tokens": LONGEST, "samples": 2} | rollout
    train = {"steps": 6, "batch": None, "lr": 1e-3} | (train or {})
    more = {"algorithm": {"advantage": "grpo"}, "placement": placement or {}, "checkpoint": checkpoint or {}}
    return resolve(settings, rollout=rollout, train=train, **more)


def positions(steps):
    return sorted(group for batch in steps.values() for group in {t.group for t in batch})


@pytest.mark.parametrize(("lag", "layout"), [(1, "embedded"), (3, "embedded"), (2, "shared"), (1, "split")])
@pytest.mark.long
def test_every_prompt_trains_once_whole_and_within_the_bound(
    settings, tmp_path, monkeypatch, steps, lag, layout
):
    if layout == "shared":
        share_a_gpu(monkeypatch)
    if layout == "split":
        monkeypatch.setattr(loop, "choose_backend", lambda _: sys.modules[__name__])
    mode = {"mode": "split" if layout == "split" else "shared"}
    job = lagged(settings, lag, {"eval_every": 2}, mode, {"every": 3}, max_sequences=12)
    train(job, tmp_path)
    assert positions(steps) == list(range(6 * 4))
    prompts = PromptSet(job)
    for line in outcome(tmp_path):
        batch = steps[line["step"]]
        assert set(Counter(t.group for t in batch).values()) == {2}
        assert line["rollout/lag"] == line["step"] - 1 - min(t.versions[0] for t in batch) <= lag
        assert line.get("rollout/gap", 0) < 1e-5 and ("eval/reward" in line) == (line["step"] in (2, 3, 4, 6))
        for t in batch:
            [sequence] = t.sequences
            response = sequence.tokens[sequence.places[0] :]
            assert sequence.tokens[: sequence.places[0]] == list(prompts.at(t.group).tokens)
            assert t.row == prompts.at(t.group).conversation.row
            assert t.versions == sorted(t.versions)
            assert tiny.END not in response[:-1] and (t.finished or len(response) == LONGEST)
            assert t.reward().total == response.count(tiny.WORDS.index("yes")) / 6
    assert any(len(set(t.versions)) > 1 for batch in steps.values() for t in batch) or layout == "split"


def test_each_token_has_the_log_prob_of_the_weights_that_it_names(settings, tmp_path, monkeypatch, steps):
    import transformers

    models, step = {}, loop.Trainer.step

    def keep(trainer, metrics):
        (folder := tmp_path / str(trainer.step_number)).mkdir()
        trainer.export(folder)
        models[trainer.step_number] = transformers.AutoModelForCausalLM.from_pretrained(folder)
        step(trainer, metrics)

    monkeypatch.setattr(loop.Trainer, "step", keep)
    train(lagged(settings, 2, {"steps": 4, "lr": 1e-2}), tmp_path)
    mixed = [t for batch in steps.values() for t in batch if len(set(t.versions)) > 1]
    assert mixed
    for t in mixed:
        [sequence] = t.sequences
        prompt = sequence.tokens[: sequence.places[0]]
        response = sequence.tokens[sequence.places[0] :]
        under = {v: tiny.plain_logprobs(models[v], prompt, response).tolist() for v in set(t.versions)}
        assert t.logprobs == pytest.approx([under[v][i] for i, v in enumerate(t.versions)], abs=1e-4)


@pytest.mark.long
def test_a_lag_on_shared_devices_is_repeatable_and_needs_fewer_rounds(settings, tmp_path):
    for name, lag in (("none", 0), ("one", 2), ("other", 2)):
        train(lagged(settings, lag, {"lr": 1e-6}), tmp_path / name)
    assert outcome(tmp_path / "one") == outcome(tmp_path / "other")
    waited = sum(line["response/longest"] for line in outcome(tmp_path / "none"))
    assert sum(line["rollout/rounds"] for line in outcome(tmp_path / "one")) < 0.6 * waited


@pytest.mark.parametrize("lag_after", [0, 2])
@pytest.mark.long
def test_a_stopped_run_goes_on_with_the_prompts_in_flight(settings, tmp_path, monkeypatch, steps, lag_after):
    after_step = loop.Trainer.after_step
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(loop.Trainer, "after_step", lambda *a: (after_step(*a), (tmp_path / "stop").touch()))
        train(lagged(settings, 2), tmp_path)
    manifest = json.loads((tmp_path / "checkpoints/step-000001/checkpoint.json").read_text())
    assert manifest["format"] == 2 and manifest["prompts"] - len(manifest["untrained"]) == 4
    (tmp_path / "stop").unlink()
    job, drawn, at = lagged(settings, lag_after), [], PromptSet.at
    monkeypatch.setattr(
        PromptSet, "at", lambda prompts, position: drawn.append(position) or at(prompts, position)
    )
    first = positions(steps)
    train(job, tmp_path, RESUME)
    assert sorted(first + drawn) == list(range(6 * 4))


def test_a_reward_that_fails_under_a_lag_loses_no_prompt(settings, tmp_path, monkeypatch, steps):
    grade = FunctionScorer.grade

    def failing(*args):
        if len(steps) >= 2:
            raise Error("the judge is down")
        return grade(*args)

    with monkeypatch.context() as patch, pytest.raises(Error, match="the judge is down"):
        patch.setattr(FunctionScorer, "grade", failing)
        train(lagged(settings, 1), tmp_path)
    train(lagged(settings, 1), tmp_path, RESUME)
    assert positions(steps) == list(range(6 * 4))
    assert [line["step"] for line in outcome(tmp_path)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("lag", [0, 1])
def test_a_refill_trains_on_groups_that_differ_and_reports_all(settings, tmp_path, monkeypatch, steps, lag):
    dropped, collect = {}, LaggedSource.collect

    def spy(source, step, *args):
        episodes, dropped[step] = collect(source, step, *args), source.dropped
        return episodes

    monkeypatch.setattr(LaggedSource, "collect", spy)
    train(lagged(settings, lag, refill=True, max_new_tokens=8), tmp_path)
    for line in outcome(tmp_path):
        kept, left = ([t.reward().total for t in part[line["step"]]] for part in (steps, dropped))
        assert len(kept) == 8 and all(a != b for a, b in zip(kept[::2], kept[1::2], strict=True))
        assert left[::2] == left[1::2] and line["rollout/dropped"] == len(left) / 2
        assert line["reward/mean"] == pytest.approx(sum(kept + left) / len(kept + left))
        assert line["reward/no_signal"] == pytest.approx(len(left) / len(kept + left))
    every = sorted(positions(steps) + positions(dropped))
    assert every == list(range(len(every))) and positions(dropped)


def test_a_refill_gives_up_at_its_limit_and_says_so(settings, tmp_path, capsys):
    (tmp_path / "flat.py").write_text("def score(response):\n    return 1\n")
    flat = settings | {"reward": {"function": f"node:{tmp_path}/flat.py:score"}}
    train(lagged(flat, 0, {"steps": 2}, refill=True, refill_rounds=3, max_new_tokens=3), tmp_path)
    assert [line["rollout/dropped"] for line in lines(tmp_path / "metrics.jsonl")] == [8, 8]
    assert capsys.readouterr().out.count("all that rollout.refill_rounds = 3 allows") == 1


def test_positions_are_each_given_once_in_whatever_order_they_are_done():
    rng = random.Random(0)
    for _ in range(200):
        position, done = DataPosition(), []
        for _ in range(8):
            batch = rng.sample(position.next(rng.randint(3, 9)), 3)
            position, done = position.after(batch), done + batch
        assert sorted(done + list(position.untrained)) == list(range(position.drawn))
