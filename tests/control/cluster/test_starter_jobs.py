"""The jobs that `init` leaves beside a new inventory."""

import json
import runpy

import pytest

from clusterctl.control.cluster.starter_jobs import DEMO_FILES, GRPO_FILES, write_starter_jobs

GRPO_PATHS = [f"grpo/{name}" for name in GRPO_FILES]


def write(folder):
    return [str(path.relative_to(folder)) for path in write_starter_jobs(folder)]


def test_both_jobs_are_written_once(tmp_path):
    assert write(tmp_path) == [*GRPO_PATHS, *DEMO_FILES]
    assert write(tmp_path) == []


def test_a_ppo_toml_of_the_users_is_kept_and_the_grpo_job_is_still_written(tmp_path):
    (tmp_path / "ppo.toml").write_text("mine")
    assert write(tmp_path) == GRPO_PATHS
    assert (tmp_path / "ppo.toml").read_text() == "mine"


@pytest.mark.parametrize("kind", ["folder", "file", "broken link"])
def test_anything_named_grpo_is_left_alone(tmp_path, kind):
    taken = tmp_path / "grpo"
    if kind == "folder":
        taken.mkdir()
    elif kind == "file":
        taken.touch()
    else:
        taken.symlink_to("nowhere")

    assert write(tmp_path) == list(DEMO_FILES)
    assert not (taken / "job.toml").exists()


def test_the_grpo_reward_pays_for_the_right_last_number_and_for_ending(tmp_path):
    write(tmp_path)
    score = runpy.run_path(str(tmp_path / "grpo/reward.py"))["score"]
    assert score("5 - 3 = 2.", "2", True) == {"score": 1.1, "correct": 1}
    assert score("5 - 3 = 2", "2", False) == {"score": 1, "correct": 1}
    assert score("2 or 12", "2", True) == {"score": 0.1, "correct": 0}
    assert score("", "2", False) == {"score": 0, "correct": 0}
    assert score("It is 2.5", "5", False)["correct"] == 0
    assert score("It is 1,200.", "1200", False)["correct"] == 1


def test_the_grpo_data_has_no_question_twice(tmp_path):
    write(tmp_path)
    questions = []
    for name in ("train.jsonl", "eval.jsonl"):
        for line in (tmp_path / "grpo" / name).read_text().splitlines():
            questions.append(json.loads(line)["question"])
    assert len(set(questions)) == len(questions) > 100
