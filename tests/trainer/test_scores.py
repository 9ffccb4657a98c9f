"""What a reward's gaps, failures and extremes do to a run and to its scores."""

import json
import re
from statistics import fmean

import pytest
import torch

from clusterctl.cli.views.scores import show
from clusterctl.common.config import sources
from clusterctl.common.runfolder import protocol
from clusterctl.control.runs.metrics import read_scores
from clusterctl.errors import Error
from clusterctl.rewards.base import Grade
from clusterctl.trainer.ranking import ranking_digest
from clusterctl.trainer.rollout.scores import score_set
from tests.trainer.inprocess import lines, outcome, resolve, train
from tests.trainer.objectives.steps import advantages_of, episode
from tests.trainer.test_evaluation import evaluate

ESTIMATORS = ["grpo", "dr_grpo", "rloo", "gae", "reinforce++"]


def reward(folder, source, **keys):
    (folder / "judge.py").write_text(source)
    return {"function": f"node:{folder}/judge.py:score"} | keys


def advantages(name, scores):
    """Of one group of responses of one token."""
    rewards = torch.tensor([[score or 0.0] for score in scores])
    episodes = [episode([1, 2], [1], 0, Grade(score)) for score in scores]
    found, _ = advantages_of(episodes, rewards, 0 * rewards, advantage=name)
    return found[:, 0].tolist()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_response_with_no_verdict_is_as_if_it_were_not_in_its_group(name):
    first, second, third = advantages(name, [-1.0, -3.0, -8.0])
    assert advantages(name, [-1.0, None, -3.0, -8.0, None]) == pytest.approx([first, 0, second, third, 0])
    assert advantages(name, [None, None]) == advantages(name, [None, -1.0]) == [0, 0]


@pytest.mark.parametrize("name", ["grpo", "gae", "reinforce++"])
def test_one_huge_reward_leaves_the_advantages_right(name):
    assert advantages(name, [1e20, 0.0, 0.0, 0.0]) == pytest.approx([1.5, -0.5, -0.5, -0.5])


def test_a_reward_that_would_overflow_the_gradient_is_refused(settings, tmp_path):
    job = resolve(settings, reward=reward(tmp_path, "def score(response): return 1e20"))
    with pytest.raises(Error, match=r"a reward is 1e\+20.*bound the reward"):
        train(job, tmp_path / "run")


@pytest.mark.parametrize("rollout", [{}, {"lag": 1}])
def test_none_teaches_nothing(settings, tmp_path, rollout):
    source = "def score(completions): return [None if n % 2 else -1 for n, _ in enumerate(completions)]"
    changes = {"algorithm": {"advantage": "grpo", "kl_coef": 0}, "rollout": rollout}
    train(resolve(settings, reward=reward(tmp_path, source), **changes), tmp_path / "run")
    keys = ("policy/grad_norm", "reward/mean", "reward/no_signal", "reward/unscored")
    assert {tuple(line[key] for key in keys) for line in outcome(tmp_path / "run")} == {(0, -1, 1, 0.5)}


@pytest.mark.parametrize(
    ("gives", "steps", "last", "cause"),
    [("1 / 0", 11, 4, "failed on"), ("None", 11, 5, "returned None for")],
)
def test_a_reward_that_keeps_failing_saves_and_ends_the_run(settings, tmp_path, gives, steps, last, cause):
    source = "def score(completions, trainer_state):\n"
    source += f"    return [{gives} if trainer_state.global_step else len(one) for one in completions]"
    job = resolve(settings, reward=reward(tmp_path, source, on_error=0), train={"steps": steps})
    with pytest.raises(Error, match=f"the reward {cause} every response of {last - 1} steps in a row"):
        train(job, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [f"step-{last:06d}"]


def test_a_short_run_that_never_had_a_score_does_not_succeed(settings, tmp_path):
    failing = reward(tmp_path, "def score(response): return 1 / 0", on_error=0)
    with pytest.raises(Error, match="failed on every response of 2 steps"):
        train(resolve(settings, reward=failing, train={"steps": 2}), tmp_path / "run")
    with pytest.raises(Error, match="failed on every response"):
        evaluate(settings, tmp_path / "eval", reward=failing)


def test_an_evaluation_shows_what_was_cut_off_and_what_failed(settings, tmp_path):
    source = "def score(prompt, response, finished): return 1 / (prompt != 'k') * finished"
    changes = {"rollout": {"eval_samples": 16, "eval_temperature": 1.0}}
    changes["reward"] = reward(tmp_path, source, on_error=0)
    found = evaluate(settings, tmp_path / "eval", **changes)["eval"]
    samples = lines(tmp_path / "eval/samples.jsonl")
    assert 0 < found["cut_off"] == fmean(not one["finished"] for one in samples) < 1
    assert all(one["reward"] == one["finished"] for one in samples if "error" not in one)
    assert found["errors"] == 1 / 4 and samples[0]["row"] == {"prompt": "k"}
    [metrics] = outcome(tmp_path / "eval")
    assert (metrics["eval/cut_off"], metrics["eval/errors"]) == (found["cut_off"], found["errors"])


def test_an_evaluation_needs_no_reward(settings, tmp_path):
    found = evaluate({k: v for k, v in settings.items() if k != "reward"}, tmp_path / "eval")["eval"]
    assert found["prompts"] == len(lines(tmp_path / "eval/samples.jsonl")) == 4 and "reward" not in found


def test_a_held_out_prompt_that_leaves_little_room_gets_a_shorter_response(settings, tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "a " * 62}))
    found = evaluate(settings, tmp_path / "eval", data={"eval": f"node:{tmp_path}/long.jsonl"})["eval"]
    assert found["prompts"] == 1 and found["length"] <= 2


@pytest.mark.parametrize(
    ("grades", "passed"),
    [
        ([Grade(0), Grade(1), Grade(0), Grade(0)], 0.5),
        ([Grade(-1), Grade(1), Grade(None), Grade(None)], 1),
        ([Grade(1, {"acc": 0})] * 3 + [Grade(3, {"acc": 1})], 0.5),
        ([Grade(1, error="down"), Grade(0), Grade(0), Grade(0)], 0),
        ([Grade(1.1), Grade(0.1), Grade(1), Grade(0)], None),
        ([Grade(1, {"format": 1})] * 4, None),
        ([Grade(1, {"acc": 1}), Grade(0), Grade(0), Grade(0.1, {"format": 1})], 0.5),
        ([Grade(1, {"acc": 1}), Grade(0), Grade(1), Grade(0)], None),
    ],
)
def test_pass_at_k_counts_right_answers_or_is_not_shown(grades, passed):
    episodes = [episode([1, 2], [1], index // 2, grade) for index, grade in enumerate(grades)]
    assert score_set(episodes, 2).get("pass@2") == passed


def test_a_part_that_some_responses_lack_is_not_shown_as_of_all(capsys):
    grades = [Grade(1, {"acc": 1, "style": 0.5}), Grade(0), Grade(0, error="down"), Grade(0, {"acc": 0})]
    episodes = [episode([1, 2], [1], index, grade) for index, grade in enumerate(grades)]
    found = score_set(episodes, 1)
    assert (found["parts"], found["pass@1"]) == ({"acc": 0.25, "style": 0.5}, 0.25)
    show({"eval": found})
    table = capsys.readouterr().out
    assert "0.500 (of 25.0%)" in table and table.count("(of") == 1


def test_an_evaluation_with_only_none_does_not_succeed(settings, tmp_path, capsys):
    with pytest.raises(Error, match="returned None for every response"):
        evaluate(settings, tmp_path / "eval", reward=reward(tmp_path, "def score(response): return None"))
    show(json.loads((tmp_path / "eval/scores.json").read_text())["scores"])
    assert re.search(r"UNSCORED.*100\.0%", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("change", ["nothing", "rows", "reward"])
def test_a_resume_ranks_only_scores_that_can_be_compared(settings, tmp_path, change):
    def run(steps, start, held_out, source):
        (tmp_path / "held.jsonl").write_text(json.dumps({"prompt": held_out}))
        tables = {"data": {"eval": f"node:{tmp_path}/held.jsonl"}, "reward": reward(tmp_path, source)}
        job = resolve(settings, train={"steps": steps}, checkpoint={"every": 1, "keep": 1}, **tables)
        train(job, tmp_path / "run", start)

    falling = "def score(completions, trainer_state): return [-trainer_state.global_step] * len(completions)"
    run(1, protocol.FRESH, "k k", falling)
    run(2, protocol.RESUME, "l l" if change == "rows" else "k k", falling + "#" * (change == "reward"))
    saved = tmp_path / "run/checkpoints"
    kept = {str(path.relative_to(saved)) for path in saved.glob("best*/*")}
    anew = {"best/step-000002", "best-until-step-000001/step-000001"}
    assert kept == ({"best/step-000001"} if change == "nothing" else anew)


@pytest.mark.parametrize("change", ["notes.md", "OTHER", "helper.py", "weights.json", "SCALE"])
def test_the_ranking_follows_what_the_reward_reads(settings, tmp_path, change):
    (tmp_path / "helper.py").write_text("import os; FILE, SCALE = 'weights.json', os.environ['SCALE']\n")
    (tmp_path / "weights.json").write_text("1")
    function = reward(tmp_path, "import helper\ndef score(response): return 0")
    before = ranking_digest(resolve(settings, reward=function, env={"SCALE": "1"}), "rows")
    variables = {"SCALE": "1"} | ({change: "2"} if change.isupper() else {})
    with (tmp_path / change).open("a") as file:
        file.write("0")
    after = ranking_digest(resolve(settings, reward=function, env=variables), "rows")
    assert (after == before) == (change in ("notes.md", "OTHER"))


def test_a_resume_cannot_hold_out_what_it_has_trained_on(settings, tmp_path):
    train(resolve(settings, train={"steps": 1}), tmp_path / "run")
    first_row = sources.local_path(settings["data"]["train"]).read_text().splitlines()[0]
    (tmp_path / "held.jsonl").write_text(first_row)
    job = resolve(settings, train={"steps": 2}, data={"eval": f"node:{tmp_path}/held.jsonl"})
    with pytest.raises(Error, match="may have trained already"):
        train(job, tmp_path / "run", protocol.RESUME)


def test_scores_of_format_1_keep_their_standard_errors():
    errors = {"reward": 0.1, "pass@1": 0.2, "parts": {}}
    old = {"prompts": 4, "samples": 1, "length": 5.0, "reward": 0.5, "pass@1": 0.25, "parts": {}}

    class Stored:
        def read(self, path):
            return [json.dumps({"format": 1, "scores": {"eval": old | {"errors": errors}}}).encode()]

    unknown = {"cut_off": None, "errors": None, "unscored": None}
    assert read_scores(Stored(), "run") == {"eval": old | {"standard_errors": errors} | unknown}
