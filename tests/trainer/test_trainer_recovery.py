"""Runs that are broken off, through the installed command on two hosts with no shared disk."""

import json
import re

import pytest
import safetensors.torch
from torch.testing import assert_close

from tests.lab.lab import merged
from tests.lab.machine import until
from tests.runner import ports
from tests.trainer import tiny
from tests.trainer.inprocess import lines, outcome

STEPS = 8
JOB = {
    "model": {"path": "model"},
    "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
    "reward": {"function": "reward.py:score", "timeout": 600},
    "rollout": {"backend": "transformers", "prompts": 4, "samples": 4, "max_new_tokens": 6},
    "train": {"steps": STEPS, "batch": 8, "lr": 3e-3, "critic_lr": 1e-3, "schedule": "linear"},
    "checkpoint": {"every": 3, "keep": 0},
}
# The reward waits at a gate on the head, so that a test can act at a step of its choice.
GATED_REWARD = f"""
import os, pathlib, time
{tiny.REWARD.replace("def score", "def count")}
def score(*sample):
    gate = pathlib.Path.home() / "gate"
    metrics = pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"], "metrics.jsonl")
    while gate.exists() and metrics.read_text().count("\\n") == 4:
        gate.with_name("at-gate").touch()
        time.sleep(0.1)
    return count(*sample)
"""


@pytest.fixture(scope="module")
def lab(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    tiny.save_task(folder)
    for file in folder.rglob("*.*"):
        cluster.write(str(file.relative_to(folder)), file.read_bytes())
    cluster.write("reward.py", GATED_REWARD)
    return cluster


@pytest.fixture(scope="module")
def unbroken(lab):
    lab.write("job.toml", JOB)
    return lab.run_dir(lab.json("submit", "job.toml")["id"])


def submit_and_hold_in_step_5(lab, **changes):
    (lab["n1"].home / "at-gate").unlink(missing_ok=True)
    lab["n1"].write("gate", "")
    lab.write("job.toml", merged(JOB, changes))
    run = lab.json("submit", "job.toml", "--no-wait")["id"]
    until((lab["n1"].home / "at-gate").exists, 300, "step 5")
    return run, lab.run_dir(run)


def go_on(lab):
    (lab["n1"].home / "gate").unlink()


def ending(folder):
    def state():
        found = json.loads((folder / "state.json").read_text())
        return found["status"] != "RUNNING" and found

    return until(state, 400, "the end of the run")


def log(folder):
    return (folder / "log.txt").read_text()


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def weights(folder):
    return safetensors.torch.load_file(folder / "model/model.safetensors")


def assert_same_run(folder, unbroken):
    assert outcome(folder) == outcome(unbroken)
    assert lines(folder / "samples.jsonl") == lines(unbroken / "samples.jsonl")
    assert_close(weights(folder), weights(unbroken), rtol=0, atol=0)


def test_learners_are_on_both_hosts_and_nothing_leaves_the_lab(lab, unbroken):
    hosts = re.findall(r"note: learner \d is on (\S+) \((\S+)\)", log(unbroken))
    assert sorted(hosts) == [(name, lab[name].ip) for name in ("n1", "n2")]
    assert [line["step"] for line in outcome(unbroken)] == list(range(1, STEPS + 1))
    assert all(line["policy/first_ratio"] == 1 and line["rollout/gap"] < 1e-5 for line in outcome(unbroken))
    assert lab.packets_to_outside() == 0


@pytest.mark.slow
def test_a_power_cut_costs_only_the_steps_since_the_checkpoint(lab, unbroken):
    _, folder = submit_and_hold_in_step_5(lab, recovery={"max_failures": 1})
    saved = lines(folder / "metrics.jsonl")[:3]
    lab["n2"].power_off()
    go_on(lab)
    until(lambda: "a node may be down" in log(folder), 300, "the second try to wait for n2")
    lab["n2"].power_on()
    lab.run("up")
    assert ending(folder)["status"] == "SUCCEEDED", log(folder)
    assert re.search(r"learner \d on n2 .* was lost", log(folder))
    assert "resumed from the checkpoint of step 3" in log(folder)
    assert lines(folder / "metrics.jsonl")[:3] == saved  # with their times: they did not run again
    assert_same_run(folder, unbroken)


def test_stop_abandons_a_reward_and_the_run_goes_on_in_another_layout(lab, unbroken):
    run, folder = submit_and_hold_in_step_5(lab, placement={"learners": 1})
    addresses = [address for node in lab.hosts.values() for address in ports.listening(node)]
    assert len(addresses) >= 2 and set(addresses) == {"127.0.0.1"}  # torch's store and Gloo, on one node
    assert "It has saved step 4" in lab.run("stop", run, "--timeout", "5").stdout  # the reward still waits
    assert ending(folder)["status"] == "STOPPED"
    assert "step-000004" in checkpoints(folder)
    go_on(lab)

    layout = {"mode": "split", "learners": 2, "critics": 1, "engines": 1}
    lab.write("job.toml", merged(JOB, {"placement": layout, "train": {"zero_stage": 3}}))
    lab.run("submit", "job.toml", "--resume", run)
    assert all(f"note: {role} is on" in log(folder) for role in ("learner 1", "critic 0", "sampler 0"))
    for found, expected in zip(outcome(folder), outcome(unbroken), strict=True):
        assert found == pytest.approx(expected, rel=2e-3, abs=1e-4)
    assert_close(weights(folder), weights(unbroken), rtol=0, atol=3e-4)


@pytest.mark.slow
def test_stop_on_two_hosts_abandons_a_step_only_at_the_time_out(lab, unbroken):
    run, folder = submit_and_hold_in_step_5(lab)
    assert f"1 job not ended: {run}" in lab.run("down", code=1).stderr
    assert lab.json("stop", run, "--timeout", "1")["checkpoint"] == 4

    (at_gate := lab["n1"].home / "at-gate").unlink()
    lab.run("submit", "--resume", run, "--no-wait")
    until(at_gate.exists, 300, "step 5")
    stop = lab.start("stop", run)
    until((folder / "stop").exists, 60, "the request to stop")
    go_on(lab)
    assert stop.communicate(timeout=120) and stop.returncode == 0
    assert checkpoints(folder) == ["step-000005"]

    lab.run("submit", "--resume", run)
    assert_same_run(folder, unbroken)


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(lab, unbroken):
    _, folder = submit_and_hold_in_step_5(lab, recovery={"max_failures": 1})
    inside = f"/home/ada/{folder.relative_to(lab['n1'].home)}/checkpoints"
    [driver] = [pid for pid, args in lab["n1"].processes().items() if args.endswith("-m clusterctl.trainer")]
    begun = f"{inside}/step-000006.partial/policy.safetensors*"
    lab["n1"].sh(f"rm gate; until [ -e {begun} ]; do :; done; kill -9 {driver}", timeout=120)
    assert checkpoints(folder) == ["step-000003", "step-000006.partial"]
    assert ending(folder)["status"] == "SUCCEEDED", log(folder)
    assert "resumed from the checkpoint of step 3" in log(folder)
    assert checkpoints(folder) == [f"step-00000{STEPS}"]
    assert_same_run(folder, unbroken)


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_good_checkpoint(lab, unbroken):
    run, folder = submit_and_hold_in_step_5(lab, recovery={"max_failures": 1})
    inside = f"/home/ada/{folder.relative_to(lab['n1'].home)}/checkpoints"
    size = sum(file.stat().st_size for file in folder.glob("checkpoints/*/*")) * 3 // 2
    small_disk = f"cp -a {inside} /tmp/kept && mount -t tmpfs -o size={size} small {inside}"
    lab["n1"].sh(f"{small_disk} && cp -a /tmp/kept/. {inside}", user="root")
    go_on(lab)
    state = ending(folder)
    assert (state["status"], state["failures"]) == ("FAILED", 0)
    assert "No space left on device" in state["message"] and "Traceback" not in log(folder)
    assert lab["n1"].sh(f"ls {inside}").stdout.split() == ["step-000003"]
    lab["n1"].sh(f"mount -o remount,size={4 * size} {inside}", user="root")
    lab.run("submit", "job.toml", "--resume", run)
    assert_same_run(folder, unbroken)


@pytest.mark.slow
def test_a_host_that_stays_off_ends_the_run_at_the_deadline(lab):
    _, folder = submit_and_hold_in_step_5(lab, recovery={"max_failures": 1}, placement={"timeout": 30})
    lab["n2"].power_off()
    go_on(lab)
    state = ending(folder)
    assert state["status"] == "FAILED" and "did not come free within placement.timeout" in state["message"]
    assert checkpoints(folder) == ["step-000003"]
    lab["n2"].power_on()
    lab.run("up")
