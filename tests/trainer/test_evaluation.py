"""Evaluations within a training run and alone, on the tiny model, in this process."""

import json
from statistics import fmean, stdev

import pytest

from clusterctl.common.config.ppo import PpoJob
from clusterctl.control.engines import engine_of
from clusterctl.control.engines.base import Capacity
from clusterctl.trainer import evaluation
from tests.trainer.inprocess import LocalSlots, lines, outcome, resolve, train

PARTS = """\
def score(response):
    count = response.split().count("yes")
    return {"score": count / 2, "any": float(count > 0), "acc": count > 1}
"""


def evaluate(settings, folder, **changes):
    job = resolve(settings | {"task": "eval"}, **changes)
    folder.mkdir()
    slots = LocalSlots(job)
    evaluation.evaluate(job, folder, lambda *_: slots)
    assert list(slots.groups) == ["sampler"]
    return json.loads((folder / "scores.json").read_text())["scores"]


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 2, "lr": 1e-2}], ids=["whole", "lora"])
@pytest.mark.long
def test_it_gives_the_score_that_training_logged_for_the_same_weights(settings, tmp_path, keys):
    changes = {"rollout": {"eval_samples": 8, "eval_temperature": 0.8, "lag": 1}, "train": keys}
    train(resolve(settings, **changes), tmp_path / "run")
    first, *_, last = outcome(tmp_path / "run")
    before = evaluate(settings, tmp_path / "before", **changes)["eval"]
    after = evaluate(settings, tmp_path / "after", model={"path": f"node:{tmp_path}/run/model"}, **changes)
    assert (before["reward"], before["length"]) == (first["initial/reward"], first["initial/length"])
    assert after["eval"]["reward"] == last["eval/reward"] != before["reward"]
    assert outcome(tmp_path / "after") == [{"step": 0} | {k: v for k, v in last.items() if "eval/" in k}]


def test_named_sets_have_their_own_scores_and_errors(settings, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    sets = {"new": settings["data"]["eval"], "seen": settings["data"]["train"]}
    changes = {
        "data": {"eval": sets, "overlap": "allow"},
        "reward": {"function": f"node:{tmp_path}/parts.py:score"},
        "rollout": {"eval_samples": 16, "eval_temperature": 1.0},
    }
    scores = evaluate(settings, tmp_path / "eval", **changes)
    for name, prompts in (("new", 4), ("seen", 10)):
        rewards = [line["reward"] for line in lines(tmp_path / "eval/samples.jsonl") if line["set"] == name]
        groups = [rewards[first : first + 16] for first in range(0, 16 * prompts, 16)]
        found = scores[name]
        assert (found["prompts"], found["samples"], len(rewards)) == (prompts, 16, 16 * prompts)
        assert found["reward"] == pytest.approx(fmean(rewards))
        assert found["parts"]["any"] == pytest.approx(fmean(reward > 0 for reward in rewards))
        assert found["pass@16"] == fmean(max(group) >= 1 for group in groups)
        assert found["standard_errors"]["reward"] == pytest.approx(stdev(map(fmean, groups)) / prompts**0.5)
    assert 0 < scores["seen"]["pass@16"] < 1

    ranked = {"every": 1, "keep": 1, "score": "eval/seen/reward"}
    train(resolve(settings, **changes, train={"steps": 1}, checkpoint=ranked), tmp_path / "run")
    [line] = outcome(tmp_path / "run")
    assert line["initial/seen/pass@16"] == scores["seen"]["pass@16"]
    assert line["eval/reward"] == fmean([line["eval/new/reward"], line["eval/seen/reward"]])
    assert (
        lines(tmp_path / "run/checkpoints/best/step-000001/score.json")[0]["score"]
        == line["eval/seen/reward"]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout": {"eval_samples": 4}}, "all samples are the same"),
        ({"checkpoint": {"score": "eval/gsm8k/reward"}}, "no set of that name"),
        ({"data": {"train": "a", "eval": {}}}, "a table of named sets"),
        ({"data": {"train": "a", "eval": {"a/b": "c"}}}, "a table of named sets"),
    ],
)
def test_keys_that_cannot_work_are_refused(settings, changes, message):
    with pytest.raises(ValueError, match=message):
        PpoJob.model_validate(settings | changes)


@pytest.mark.parametrize(("given", "engines"), [({}, 7), ({"tensor_parallel": 2}, 3), ({"engines": 2}, 2)])
def test_it_takes_the_gpus_that_fit_for_engines_alone(settings, given, engines):
    document = settings | {
        "task": "eval",
        "rollout": {},
        "placement": {"mode": "split", "learners": 64} | given,
    }
    engine = engine_of(document, "job")
    launch = engine.prepare(engine.model.model_validate(document), [Capacity("a", 8, 4), Capacity("b", 8, 3)])
    assert [(claim.roles, claim.count) for claim in launch.demand.claims] == [(("sampler",), engines)]
    assert engine.model.model_validate(launch.job.model_dump()).placement.bundles() == launch.bundles
