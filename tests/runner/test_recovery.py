"""A stuck rank, a job that only looks stuck and a node that stays away, through the installed command."""

import json
import re

import pytest

from tests.control.runs import kit
from tests.lab.machine import until
from tests.trainer import tiny
from tests.trainer.inprocess import lines

# At first rank 1 only retries. In the next try each rank works for over twice the limit, in words of failure.
RANK = """import itertools, os, time
def connect():
    for count in itertools.count():
        print(f"ConnectionError: refused, retry {count}, timeouts={count}", flush=True)
        time.sleep(0.2)
if os.environ["CLUSTERCTL_START"] == "fresh" and os.environ["RANK"] == "1":
    connect()
for count in range(60 if os.environ["CLUSTERCTL_START"] == "retry" else 0):
    print(f"top-1 error: 0.{count} timeouts=0", flush=True)
    time.sleep(0.2)
"""
SLOW_TOKENIZER = """import sys, time
if sys.orig_argv[-1] == "clusterctl.trainer":
    from clusterctl.common.data.prompts import PromptBuilder
    def render(*row, original=PromptBuilder.render):
        print("tokenizes a row", flush=True)
        time.sleep(3)
        return original(*row)
    PromptBuilder.render = render
"""
GATED_REWARD = f"""
import os, pathlib, time
{tiny.REWARD.replace("def score", "def count")}
def score(*sample):
    metrics = pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"], "metrics.jsonl")
    while metrics.read_text().count("\\n") == 1 and not os.path.exists("/mnt/shared/go"):
        time.sleep(0.1)
    return count(*sample)
"""


def test_a_rank_that_only_retries_is_named_and_one_that_reports_an_error_rate_runs_on(cluster):
    cluster.write("src/rank.py", RANK)
    keys = {"per_worker": True, "needs": {"workers": 2, "cpus": 2}, "working_dir": "src"}
    run = kit.submit(cluster, "python rank.py", recovery={"stall": 5, "max_failures": 1}, **keys)
    folder = cluster.run_dir(run["id"])
    log = (folder / "log.txt").read_text()
    [stuck] = re.findall(r"warning: stuck: .*", log)
    assert "rank 1 on n2, in connect (rank.py:" in stuck
    assert "in connect" in (folder / "stacks/1.txt").read_text()
    assert run["status"] == "SUCCEEDED" and log.count("top-1 error: 0.59") == 2


@pytest.mark.slow
def test_a_trainer_that_tokenizes_for_twice_its_stall_runs_on_to_its_first_save(cluster):
    job = tiny.save_task(cluster.shared / "tokenizes", seen_as="/mnt/shared/tokenizes")
    (cluster.shared / "tokenizes/sitecustomize.py").write_text(SLOW_TOKENIZER)
    del job["data"]["eval"]
    job["train"]["steps"] = 1
    job |= {"env": {"PYTHONPATH": "/mnt/shared/tokenizes"}, "recovery": {"stall": 15}}
    cluster.write("job.toml", job | {"placement": {"learners": 1}})
    run = cluster.json("submit", "job.toml", "--no-wait")["id"]
    kit.await_log(cluster, run, "tokenizes a row")
    stopped = cluster.json("stop", run, timeout=400)
    assert (stopped["status"], stopped["message"], stopped["checkpoint"]) == ("STOPPED", "", 0)
    log = (cluster.run_dir(run) / "log.txt").read_text()
    assert log.count("tokenizes a row") >= 10 and "stuck" not in log


def test_a_run_shrinks_to_the_node_that_is_left(cluster):
    """It comes last, since n2 stays away."""
    job = tiny.save_task(cluster.shared / "task", seen_as="/mnt/shared/task")
    (cluster.shared / "task/reward.py").write_text(GATED_REWARD)
    del job["data"]["eval"]
    job["train"]["steps"] = 2
    job["reward"]["timeout"] = 600
    job["placement"] = {"learners": 2, "cpus": 2, "timeout": 15}
    job |= {"algorithm": {"advantage": "grpo"}, "checkpoint": {"every": 1}, "recovery": {"shrink": True}}
    cluster.write("job.toml", job)
    run = cluster.json("submit", "job.toml", "--no-wait", "--force")["id"]
    folder = cluster.run_dir(run)
    kit.await_log(cluster, run, "saved the checkpoint of step 1")
    [first] = lines(folder / "metrics.jsonl")

    kit.send(cluster["n2"], "KILL", cluster["n2"].processes())  # Ray sees this sooner than a power cut
    kit.open_gate(cluster, "go")
    until(lambda: json.loads((folder / "state.json").read_text())["ended"], 300, "the end of the run")
    log = (folder / "log.txt").read_text()
    assert kit.listed(cluster)[run]["status"] == "SUCCEEDED", log
    assert re.search(r"n2 stayed away for \d+ s, so the run shrinks, .*learners 2 -> 1", log)
    assert "resumed from the checkpoint of step 1" in log.partition("shrinks")[2]
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == [1, 2]
    assert lines(folder / "metrics.jsonl")[0] == first and (folder / "model/model.safetensors").exists()
