"""Agents through the installed command, on two hosts."""

import json
from pathlib import Path
from statistics import fmean

import pytest

from tests.agents import games, password
from tests.trainer.inprocess import lines

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_distilgpt2_learns_from_what_an_earlier_turn_tells_it(cluster, seed):
    job = password.save_task(cluster.shared, "/mnt/shared")
    cluster.write("password.py", password.GAME)
    job["agent"]["class"] = "password.py:Password"
    job["rollout"] |= {"backend": "transformers", "lag": int(seed == 2)}
    job["train"]["seed"] = seed
    cluster.write("job.toml", job | {"placement": {"learners": 2, "cpus": 1}})
    run = cluster.json("submit", "job.toml", timeout=480)["id"]

    steps = lines(cluster.run_dir(run) / "metrics.jsonl")
    before, after = steps[0]["initial/reward"], steps[-1]["eval/reward"]
    print(
        f"seed {seed}: {before:.2f} -> {after:.2f}, {fmean(one['time/step'] for one in steps):.1f} s a step"
    )
    assert after - max(before, 1 / len(password.WORDS.split())) >= 0.3 and steps[-1]["agent/turns"] > 1.9
    assert "[user] The word is" in cluster.run("watch", run, "--once").stdout
    cluster.run("report", run, "-o", "report.html")
    assert "[user] The word is" in (cluster.home / "report.html").read_text()


def test_two_engines_play_and_a_run_resumes_with_its_own_copy_of_the_class(cluster, tmp_path):
    job = json.loads(json.dumps(games.task(tmp_path)).replace(f"node:{tmp_path}", "tiny"))
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        cluster.write(f"tiny/{file.relative_to(tmp_path)}", file.read_bytes())
    job["rollout"]["lag"] = 1
    cluster.write("tiny.toml", job | {"placement": {"mode": "split", "learners": 1, "engines": 2, "cpus": 1}})
    run = cluster.json("submit", "tiny.toml")["id"]
    (cluster.home / "tiny/game.py").unlink()
    cluster.run("submit", "--resume", run, "--set", "train.steps=3")
    steps = lines(cluster.run_dir(run) / "metrics.jsonl")
    assert len(steps) == 3 and all(
        one["agent/turns"] > 1 and one.get("rollout/gap", 0) < 1e-5 for one in steps
    )
