"""`stop` in each long phase of the built-in trainer, through the installed command on one host."""

import json
import shutil
from collections import Counter

import pytest
import safetensors.torch
from torch.testing import assert_close

from clusterctl.common.runfolder.protocol import RESUME
from tests.agents import games
from tests.agents.games import steps
from tests.lab.lab import merged
from tests.lab.machine import until
from tests.runner import ports
from tests.trainer import test_sft, tiny
from tests.trainer.inprocess import lines, outcome, planned, train

__all__ = ["steps"]
pytestmark = pytest.mark.slow

# Python imports this in every process of the job. /mnt/shared/hold names a learner's call that is held up.
HOLDS = """
import ast, difflib, functools, inspect, json, pathlib, sys, time
shared = pathlib.Path("/mnt/shared")

def held(method, number, how):
    calls = []
    @functools.wraps(method)
    def call(*args):
        if method.__name__ == "poll" and not args[1]:  # only those count that bring requests
            return method(*args)
        calls.append(None)
        if len(calls) == number:
            (shared / "held").touch()
            start = time.monotonic()
            while how == "repeats" or (how == "repeats for a while" and time.monotonic() < start + 10):
                method(*args)
            while how == "computes" and time.monotonic() < start + 70:  # beyond the wait for a sign
                ast.unparse(ast.parse(inspect.getsource(difflib)))
            while how == "hangs":
                time.sleep(1)
        return method(*args)
    return call

if sys.orig_argv[1].endswith("default_worker.py"):
    from clusterctl.trainer.workers import process
    def use_address(original=process._use_the_nodes_address):
        from clusterctl.trainer.workers.learner import Learner
        if hold := json.loads((shared / "hold").read_text()):
            setattr(Learner, hold[0], held(getattr(Learner, hold[0]), *hold[1:]))
        original()
    process._use_the_nodes_address = use_address

if sys.orig_argv[-1] == "clusterctl.trainer" and (shared / "slow-disk").exists():
    from clusterctl.trainer import byte_ranges
    def trickle(file, chunk, write=byte_ranges.write):
        receipts = []
        for offset, data in chunk:
            time.sleep(len(data) / 50_000)
            receipts += write(file, [(offset, data)])
        return receipts
    byte_ranges.write = trickle
"""
WAITING_GAME = """
class Waiting(Game):
    def respond(self, text):
        metrics = pathlib.Path(os.environ.get("CLUSTERCTL_RUN_DIR", ""), "metrics.jsonl")
        if os.uname().nodename == "n1" and metrics.read_text().count("\\n") >= 2:
            pathlib.Path("/mnt/shared/held").touch()
            time.sleep(3000)
        return super().respond(text)
"""


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(1)
    (lab.shared / "sitecustomize.py").write_text(HOLDS)
    lab.run("up")
    return lab


def write_job(lab, job):
    for file in lab.shared.rglob("*"):
        file.chmod(0o755)
    seen_there = json.loads(json.dumps(job).replace(str(lab.shared), "/mnt/shared"))
    lab.write("job.toml", seen_there | {"env": {"PYTHONPATH": "/mnt/shared"}})


def hold(lab, call, *submit):
    """Submits, and returns the run once it is in that call."""
    (lab.shared / "held").unlink(missing_ok=True)
    (lab.shared / "hold").write_text(json.dumps(call))
    run = lab.json("submit", *submit, "--no-wait")["id"]
    state = lab.run_dir(run) / "state.json"
    until(lambda: (lab.shared / "held").exists() or (state.exists() and "FAILED" in state.read_text()), 300)
    assert (lab.shared / "held").exists(), (lab.run_dir(run) / "log.txt").read_text()
    return run


def stop(lab, run):
    """Returns the step that is saved, within a time-out that is shorter than any of these phases."""
    stopped = lab.json("stop", run, "--timeout", "2", timeout=200)
    log = (lab.run_dir(run) / "log.txt").read_text()
    assert (stopped["status"], stopped["message"]) == ("STOPPED", "") and "Traceback" not in log, log
    assert len(lines(lab.run_dir(run) / "metrics.jsonl")) == stopped["checkpoint"]
    return stopped["checkpoint"]


def assert_same_run(folder, unbroken, *models):
    assert outcome(folder) == outcome(unbroken)
    assert lines(folder / "samples.jsonl") == lines(unbroken / "samples.jsonl")
    for model in models:
        files = (run / model / "model.safetensors" for run in (folder, unbroken))
        assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)


def test_ppo_stopped_in_a_rollout_an_update_and_an_evaluation_equals_an_unbroken_run(lab, tmp_path):
    job = tiny.save_task(lab.shared / "ppo")
    job["data"]["eval"] = {"first": job["data"]["eval"], "second": job["data"]["eval"]}
    job |= {"placement": {"learners": 1}, "checkpoint": {"every": 4, "keep": 1}}
    write_job(lab, job)
    (lab.shared / "slow-disk").touch()
    run = hold(lab, ["poll", 4, "repeats"], "job.toml")  # after two held-out sets and one step
    assert stop(lab, run) == 1
    (lab.shared / "slow-disk").unlink()

    hold(lab, ["update", 7, "computes"], "--resume", run)  # in step 3, after two of its four updates
    assert stop(lab, run) == 3

    hold(lab, ["poll", 3, "repeats"], "--resume", run)  # the second set, after the last step
    assert stop(lab, run) == 4
    assert lines(lab.run_dir(run) / "metrics.jsonl")[-1]["evaluation_pending"]

    (lab.shared / "hold").write_text("[]")
    lab.run("submit", "--resume", run)
    train(planned(job), tmp_path)
    assert_same_run(lab.run_dir(run), tmp_path, "model", "checkpoints/best/step-000004")


def test_a_lagged_agent_stopped_in_its_episodes_trains_on_each_prompt_once(lab, tmp_path, steps):
    (lab.shared / "agent").mkdir()
    changes = {
        "rollout": {"backend": "transformers", "lag": 1, "prompts": 2},
        "train": {"steps": 6},
        "agent": {"timeout": 3600},
        "placement": {"mode": "split", "learners": 1, "engines": 1, "cpus": 1},
    }
    job = merged(games.task(lab.shared / "agent"), changes)
    file = job["agent"]["class"].removeprefix("node:").rpartition(":")[0]
    (lab.shared / file).write_text(games.GAME + WAITING_GAME)
    job["agent"]["class"] = f"node:{file}:Waiting"
    write_job(lab, job)
    run = hold(lab, [], "job.toml")
    assert set(ports.listening(lab["n1"])) == {"127.0.0.1"}
    saved = stop(lab, run)
    assert 2 <= saved < 6

    shutil.copytree(lab.run_dir(run), tmp_path / "run", ignore=shutil.ignore_patterns("stop"))
    manifest = json.loads((tmp_path / f"run/checkpoints/step-{saved:06d}/checkpoint.json").read_text())
    trained = set(range(manifest["prompts"])) - set(manifest.get("untrained", ()))
    assert len(trained) == 2 * saved
    train(planned(merged(job, {"placement": {"mode": "shared"}})), tmp_path / "run", RESUME)
    later = Counter(one.group for batch in steps.values() for one in batch)
    assert later == dict.fromkeys(set(range(12)) - trained, 2)


def test_sft_is_saved_in_an_evaluation_and_never_within_an_update_that_hangs(lab, tmp_path):
    (lab.shared / "sft").mkdir()
    job = test_sft.sft_job(lab.shared / "sft", test_sft.PAIRS, steps=4, batch=2, eval_every=2)
    write_job(lab, job)
    run = hold(lab, ["forward", 4, "repeats for a while"], "job.toml")  # an evaluation has three batches
    assert stop(lab, run) == 2
    assert lines(lab.run_dir(run) / "metrics.jsonl")[-1]["evaluation_pending"]

    hold(lab, ["update", 2, "hangs"], "--resume", run)
    killed = lab.json("stop", run, "--timeout", "2", timeout=200)
    assert (killed["message"], killed["checkpoint"]) == ("it was ended without saving", 2)

    shutil.copytree(lab.run_dir(run), tmp_path / "run", ignore=shutil.ignore_patterns("stop"))
    train(planned(job), tmp_path / "run", RESUME)
    train(planned(job), tmp_path / "unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", "model")
