"""A stuck rank, a node that stays away and a lost head, through the installed command on two hosts."""

import json
import re
import shutil

import pytest

from clusterctl.node.files import file_io
from clusterctl.node.runs import run_backups
from tests.control.runs import kit
from tests.lab.lab import merged
from tests.lab.machine import until
from tests.trainer import tiny
from tests.trainer.inprocess import lines, outcome

pytestmark = pytest.mark.slow

STEPS, SECRET = 6, "open-sesame-1234"
JOB = {
    "model": {"path": "model"},
    "data": {"train": "train.jsonl"},
    "reward": {"function": "reward.py:score", "timeout": 900},
    "rollout": {"backend": "transformers", "prompts": 4, "samples": 4, "max_new_tokens": 6},
    "train": {"steps": STEPS, "batch": 8, "lr": 3e-3, "critic_lr": 1e-3},
    "checkpoint": {"every": 3},
}
GATED_REWARD = f"""
import os, pathlib, time
{tiny.REWARD.replace("def score", "def count")}
def score(*sample):
    gate = pathlib.Path("/mnt/shared/gate")
    metrics = pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"], "metrics.jsonl")
    while gate.exists() and metrics.read_text().count("\\n") == 4:
        gate.with_name("at-gate").touch()
        time.sleep(0.1)
    return count(*sample)
"""
# Python imports this in every process of the job. The rank on n2 hangs once, in step 5, and keeps warning.
SLEEPING_RANK = """
import logging, os, sys, time
def sleep_for_ever():
    open("/mnt/shared/slept", "w").close()
    while True:
        logging.warning("still here at %s", time.time())
        time.sleep(0.5)
if sys.orig_argv[1].endswith("default_worker.py") and os.uname().nodename == "n2":
    from clusterctl.trainer.workers import process
    updates = []
    def use_address(original=process._use_the_nodes_address):
        from clusterctl.trainer.workers.learner import Learner
        update = Learner.update
        def faulty(self, *args):
            updates.append(args)
            if len(updates) == 17 and not os.path.exists("/mnt/shared/slept"):
                sleep_for_ever()
            return update(self, *args)
        Learner.update = faulty
        original()
    process._use_the_nodes_address = use_address
"""


@pytest.fixture(scope="module")
def lab(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    tiny.save_task(folder)
    for file in folder.rglob("*.*"):
        cluster.write(str(file.relative_to(folder)), file.read_bytes())
    cluster.write("reward.py", GATED_REWARD)
    return cluster


def state(folder):
    return json.loads((folder / "state.json").read_text())


def ended(folder):
    return until(lambda: state(folder)["ended"] and state(folder)["status"], 400, "the end of the run")


def log(folder):
    return (folder / "log.txt").read_text()


def hold_in_step_5(lab, **changes):
    (lab.shared / "at-gate").unlink(missing_ok=True)
    (lab.shared / "gate").touch()
    lab.write("job.toml", merged(JOB, changes))
    run = lab.json("submit", "job.toml", "--no-wait", env={"KEY": SECRET})["id"]
    until((lab.shared / "at-gate").exists, 300, "step 5")
    return run, lab.run_dir(run)


def copy_of(lab, run):
    return lab["n2"].home / ".clusterctl/lab/runs/.copies" / run


def assert_went_on(folder, before):
    """Step 4 came after the checkpoint, so it was made twice, and must be the same."""
    steps = outcome(folder)
    assert [line["step"] for line in steps] == list(range(1, STEPS + 1))
    assert lines(folder / "metrics.jsonl")[:3] == before[:3]  # with their times: they did not run again
    assert lines(folder / "metrics.jsonl")[3] != before[3]
    assert steps[3] == pytest.approx({name: before[3][name] for name in steps[3]}, rel=2e-3, abs=1e-4)


def test_a_rank_that_sleeps_for_ever_is_named_and_the_run_finishes(lab):
    (lab.shared / "sitecustomize.py").write_text(SLEEPING_RANK)
    changes = {"recovery": {"stall": 20, "max_failures": 1}, "env": {"PYTHONPATH": "/mnt/shared"}}
    lab.write("job.toml", merged(JOB, changes))
    run = lab.json("submit", "job.toml", "--no-wait")["id"]
    folder = lab.run_dir(run)
    message = until(lambda: "stuck" in (text := state(folder)["message"]) and text, 400, "the stall")
    assert ended(folder) == "SUCCEEDED", log(folder)
    steps = outcome(folder)
    [learner] = set(re.findall(r"note: (learner \d) is on n2", log(folder).partition("stuck")[0]))
    assert f"the others wait for {learner} on n2, in sleep_for_ever (sitecustomize.py:7)" in message
    assert f"warning: {message}" in log(folder) and "resumed from the checkpoint of step 3" in log(folder)
    sections = (folder / "stacks/1.txt").read_text().split("\n== ")
    assert [one for one in sections if one.startswith(f"n2, {learner},") and "in sleep_for_ever" in one]
    assert [one for one in sections if one.startswith("n1, learner") and "in wait_for_collective" in one]
    assert [one for one in sections if "-m clusterctl.trainer" in one and "loop.py" in one]
    assert [line["step"] for line in steps] == [1, 2, 3, 4, 5, 6] and state(folder)["failures"] == 1
    last = copy_of(lab, folder.name) / "checkpoints"
    until(lambda: [path.name for path in last.glob("*")] == ["step-000006"], 120, "the last step's copy")


def test_a_command_is_ended_only_if_its_job_sets_the_key(lab):
    """The default of 1800 s is lowered in the runner, by a file of the job's."""
    lab.write(
        "work/sitecustomize.py",
        "import sys\nif sys.orig_argv[-1] == 'clusterctl.runner':\n"
        "    from clusterctl.runner.stalls import watchdog as stalls; stalls.DEFAULT_SECONDS = 2\n",
    )
    run = kit.submit(lab, f"{kit.gate('go')}; echo on; {kit.gate('end')}", "--no-wait", working_dir="work")[
        "id"
    ]
    until(lambda: kit.listed(lab)[run]["message"].startswith("stuck: no progress for"), 180, "the warning")
    kit.open_gate(lab, "go")
    kit.await_log(lab, run, "note: it makes progress again")
    kit.open_gate(lab, "end")
    assert ended(lab.run_dir(run)) == "SUCCEEDED"

    program = 'python -c \'import os, time\ndef nap(): time.sleep(900)\nif os.environ["RANK"] == "1": nap()\''
    keys = {"per_worker": True, "needs": {"workers": 2, "cpus": 2}, "recovery": {"stall": 8}}
    done = kit.submit(lab, program, code=1, **keys)
    assert done["status"] == "FAILED" and "rank 1 on n2, in nap (<string>:2)" in done["message"]
    assert not kit.pids(lab["n2"], "nap()")


def test_a_run_whose_node_stays_away_finishes_with_fewer_learners(lab):
    run, folder = hold_in_step_5(
        lab, recovery={"shrink": True}, placement={"learners": 2, "cpus": 2, "timeout": 20}
    )
    before = lines(folder / "metrics.jsonl")
    lab["n2"].power_off()
    try:
        (lab.shared / "gate").unlink()
        until(lambda: "so the run shrinks" in log(folder), 400, "the smaller layout")
        kit.restart_head(lab)
        assert ended(folder) == "SUCCEEDED", log(folder)
        assert re.search(r"n2 stayed away for \d+ s, so the run shrinks, .*learners 2 -> 1", log(folder))
        assert (
            log(folder).count("so the run shrinks") == 1
            and "learner 1 is" not in log(folder).split("shrinks")[1]
        )
        stored = json.loads((folder / "job.json").read_text())
        assert [table["learners"] for table in (stored["shrunk_from"], stored["job"]["placement"])] == [2, 1]
        assert len(stored["bundles"]) == 1 and "fewer backups than checkpoint.copies: n2" in log(folder)
        assert_went_on(folder, before)

        said = lab.run("submit", "--resume", run, "--set", "train.steps=9", "--no-wait").output
        assert "so it shrinks" in said
        assert json.loads((folder / "job.json").read_text())["job"]["placement"]["learners"] == 1
        lab.run("stop", run, "--timeout", "1")
    finally:
        lab["n2"].power_on()
        lab.run("up")


def test_a_copier_that_is_killed_or_frozen_is_replaced(lab):
    def strike(signal):
        kit.send(
            lab["n1"],
            signal,
            until(lambda: kit.pids(lab["n1"], "-m clusterctl.runner.copies.backup_process")),
        )

    run, folder = hold_in_step_5(lab)
    until(lambda: "step 3 has a backup on n2" in log(folder), 120, "the copy")
    strike("KILL")
    until(lambda: log(folder).count("step 3 has a backup on n2") == 2, 120, "another copier")
    strike("STOP")
    kit.send(lab["n2"], "STOP", kit.pids(lab["n2"], "ray::CopyWorker"))
    (lab.shared / "gate").unlink()
    assert ended(folder) == "SUCCEEDED"
    assert "backup process has died; starting another" in log(folder)
    assert "backup process is frozen; starting another" in log(folder)
    manifest = copy_of(lab, run) / "copy.json"
    until(lambda: file_io.read_json(manifest).get("step") == STEPS, 120, "the copy of the last step")
    assert not run_backups.damaged(str(manifest.parent), file_io.read_json(manifest)["files"])
    until(
        lambda: not kit.pids(lab["n1"], "-m clusterctl.runner.copies.backup_process"),
        60,
        "the end of all copiers",
    )


def test_a_run_finishes_from_its_backup_after_the_heads_disk_is_wiped(lab):
    (lab.home / "model/padding.bin").write_bytes(bytes(31 << 20))  # so the model goes to the nodes by SSH
    lab["n1"].write("held-out.jsonl", (lab.home / "eval.jsonl").read_text())
    run, folder = hold_in_step_5(lab, secrets=["KEY"], data={"eval": "node:~/held-out.jsonl"})
    until(lambda: "the checkpoint of step 3 has a backup on n2" in log(folder), 120, "the copy")
    before, copy = lines(folder / "metrics.jsonl"), copy_of(lab, run)
    assert copy.stat().st_mode & 0o777 == 0o700
    assert not [file for file in copy.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    lab["n1"].power_off()
    shutil.rmtree(lab["n1"].home / ".clusterctl")
    (lab.shared / "gate").unlink()
    lab["n1"].power_on()

    lab.inventory(["n2", "n1"])
    lab.run("up")
    refused = lab.run("submit", "--resume", run, env={"KEY": SECRET}, code=2).output
    assert "from the backup of step 3 on n2" in refused and "Copying model.path from n2 to n1" in refused
    assert "data.eval is node:~/held-out.jsonl, which the head n2 lacks" in refused
    lab.run("submit", "--resume", run, "--set", "data.eval=eval.jsonl", env={"KEY": SECRET})
    folder = copy.parents[1] / run
    assert "resumed from the checkpoint of step 3" in log(folder) and (folder / "model/config.json").exists()
    assert_went_on(folder, before)

    # Now n1 has the copy, which must travel to the head.
    theirs = lab["n1"].home / ".clusterctl/lab/runs/.copies" / run
    until(
        lambda: "step 6 has a backup on n1" in log(folder) and not (theirs / ".next").exists(),
        120,
        "the copy",
    )
    shutil.rmtree(folder)
    again = lab.run("submit", "--resume", run, "--set", "train.steps=2", env={"KEY": SECRET}, code=2).output
    assert "from the backup of step 6 on n1" in again and "has a checkpoint of step 6" in again
