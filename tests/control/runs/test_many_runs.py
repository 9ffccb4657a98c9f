"""Sweeps as groups, the progress in `jobs`, the step lines of the log, and the nearest inventory."""

import json
import os
import re

import pytest

from clusterctl.common.config.nearest import nearest_inventory
from clusterctl.common.runfolder import records
from clusterctl.common.runfolder.steps import StepLines
from clusterctl.node.runs import progress
from tests.control.runs.kit import listed

SCORE = """echo '{"step": 3, "steps": 5, "reward/mean": '$X'}' > $CLUSTERCTL_RUN_DIR/metrics.jsonl"""


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('{"step": 1, "kl": 1}\n{"step": 2, "loss": 3', {"step": 1}),
        (
            '{"step": 1, "eval/reward": 1}\n{"step": 2, "steps": 9, "reward/mean": 0.5, "loss": 4}\n',
            {"step": 2, "steps": 9, "metric": "reward/mean", "score": 0.5},
        ),
        (
            '{"step": 1, "loss": 2, "eval/loss": 3}\n[1]\n{"step": 2, "loss": NaN, "eval/loss": true}\n',
            {"step": 2, "metric": "eval/loss", "score": 3},
        ),
    ],
)
def test_progress_is_the_last_whole_step_and_the_latest_score(tmp_path, text, found):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/metrics.jsonl").write_text(text)
    assert progress.latest(str(tmp_path), ["a", "gone"]) == {"a": found, "gone": {}}


def test_the_log_gets_each_step_once_also_after_a_resume(tmp_path):
    file = tmp_path / "metrics.jsonl"
    records.append(file, [{"step": step, "steps": 4, "kl": 1} for step in (1, 2, 3)])
    lines = StepLines(tmp_path)
    records.cut_back(file, 2)
    assert lines.new() == []
    records.append(file, [{"step": 3, "steps": 4, "reward/mean": 0.5, "kl": 0.25}])
    assert lines.new() == ["step 3/4  reward 0.500  KL 0.250"]
    assert lines.new() == []


def test_the_nearest_inventory_of_this_user_is_found(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")
    assert nearest_inventory() == "inventory.toml"
    for name in ("../../inventory.toml", "../inventory.toml"):
        (tmp_path / "a/b" / name).touch()
        assert nearest_inventory() == name
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert nearest_inventory() == "inventory.toml"


@pytest.mark.slow
def test_a_sweep_is_a_group(cluster):
    cluster.write("job.toml", {"engine": "command", "name": "scan", "command": SCORE})
    single = cluster.json("submit", "job.toml", "--set", "env.X=9")["id"]
    done = cluster.run("submit", "job.toml", "--json", "--sweep", "env.X=0.25,0.75")
    runs = json.loads(done.stdout)["jobs"]
    ids, sweep = [run["id"] for run in runs], runs[0]["sweep"]
    for run_id, x in zip(ids, ("0.25", "0.75"), strict=True):
        assert re.search(rf"{run_id} +{x} +SUCCEEDED +3/5 +{x} reward/mean", done.stderr)
    assert [(run["sweep"], run["step"], run["score"]) for run in listed(cluster).values()] == [
        (None, 3, 9),
        (sweep, 3, 0.25),
        (sweep, 3, 0.75),
    ]
    below = cluster.laptop.sh(f"mkdir -p a/b && cd a/b && {cluster.control}/bin/clusterctl jobs").stdout
    assert re.search(rf"{ids[1]} .* 3/5 +0.75 reward/mean +{sweep}", below)
    assert cluster.json("report", sweep)["ids"] == cluster.json("report", "scan")["ids"] == ids
    assert "name one of its runs" in cluster.run("logs", sweep, code=2).stderr

    cluster.write("slow.toml", {"engine": "command", "command": "echo ran; sleep 600", "needs": {"cpus": 2}})
    waiting = cluster.json("submit", "slow.toml", "--sweep", "env.X=1,2,3", "--no-wait")
    assert "stop it first" in cluster.run("rm", waiting["sweep"], code=2).stderr
    stopped = cluster.json("stop", waiting["sweep"])["jobs"]
    assert [run["status"] for run in stopped] == ["STOPPED"] * 3
    assert cluster.json("logs", stopped[2]["id"])["lines"] == []  # the two nodes held the others

    assert len(cluster.json("rm", waiting["sweep"])["ids"]) == 3
    assert cluster.json("rm", "scan")["ids"] == ids
    assert list(listed(cluster)) == [single]
