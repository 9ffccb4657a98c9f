"""A head is lost, another goes on with its run, and the first comes back."""

import json

import pytest

from tests.control.cluster.test_soak import WALL
from tests.control.cluster.test_up_and_down import daemons
from tests.control.runs import kit
from tests.lab.machine import until

RUNS = ".clusterctl/lab/runs"
# Only the built-in trainer gets backups unasked, so this job starts the runner's copier itself.
BACK_UP = f"""python -m clusterctl.runner.copies.backup_process $CLUSTERCTL_RUN_DIR \
'{json.dumps({"count": 1, "folders": {"n2": f"~/{RUNS}"}})}' < /dev/null | cat"""
JOB = f"""
cd $CLUSTERCTL_RUN_DIR
echo "started on $(hostname)"
save() {{ mkdir -p checkpoints/step-00000$1; echo "step $1" > checkpoints/step-00000$1/weights; }}
if [ ! -d checkpoints ]; then
    save 3; (cd - && {BACK_UP}); save 4
    echo saved; sleep 9999
fi
mkdir -p model; cat checkpoints/*/weights > model/weights; hostname >> model/weights
"""


def start_run(lab):
    """Returns a running job's ID. n1 has its step 4, and n2 a backup of step 3."""
    run = kit.submit(lab, JOB, "--no-wait")["id"]
    kit.await_log(lab, run, "saved")
    assert (lab["n2"].home / RUNS / ".copies" / run / "copy.json").exists(), lab.run("logs", run).stdout
    return run


def finish_on_n2(lab, run):
    lab.run("up")
    assert "from the backup of step 3 on n2" in lab.run("submit", "--resume", run).output


def fetched(lab, run, name, folder):
    lab.run("fetch", run, folder)
    return (lab.home / folder / name).read_text()


def statuses(lab):
    return {name: run["status"] for name, run in kit.listed(lab).items()}


def starts_on_n1(lab, run):
    return (lab.run_dir(run) / "log.txt").read_text().count("started on n1")


def boot_as_head(n1):
    n1.power_on()
    n1.sh("cd .clusterctl/lab/nodes/n1 && python3 -m clusterctl_node.service")  # as `start_at_boot` does


def cut_ssh(node):
    node.stop_sshd()
    node.sh("kill $(pgrep -u ada sshd)", user="root", check=False)  # and with them the shared login


def test_a_run_finishes_on_another_head_and_the_lost_one_returns(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts.values()
    lab.run("up")
    run, before = start_run(lab), (daemons(n1), daemons(n2))

    cut_ssh(n1)
    assert "n2 may be running jobs" in lab.run("down", code=1).stderr
    lab.inventory(["n2", "n1"])
    assert "n2 may be running jobs" in lab.run("up", code=1).stderr
    n1.sshd()
    assert f"n1 still runs as the head, with {run}" in lab.run("up", code=1).stderr
    assert (daemons(n1), daemons(n2)) == before and statuses(lab) == {run: "RUNNING"}

    n1.power_off()
    lab.inventory(["n2"])
    assert "clusterctl up" in lab.run("status", code=1).output
    assert "clusterctl up" in lab.run("submit", "job.toml", code=1).stderr
    assert statuses(lab) == {run: "FAILED"}
    assert fetched(lab, run, "checkpoints/step-000003/weights", "backup") == "step 3\n"
    finish_on_n2(lab, run)

    n1.power_on()
    lab.inventory()
    assert f"its earlier history is kept as {run}@n1" in lab.run("up").stdout
    assert statuses(lab) == {run: "SUCCEEDED"}
    assert f"`clusterctl rm {run}@n1`" in lab.run("rm", run, code=2).stderr
    assert fetched(lab, f"{run}@n1", "checkpoints/step-000004/weights", "earlier") == "step 4\n"
    assert json.loads((lab.home / "earlier/state.json").read_text())["status"] == "STOPPED"
    assert starts_on_n1(lab, run) == 1
    lab.run("rm", f"{run}@n1")
    assert fetched(lab, run, "model/weights", "latest") == "step 3\nn2\n"
    lab.run("rm", run)
    assert statuses(lab) == {} and not [*n1.home.rglob("weights"), *n2.home.rglob("weights")]


@pytest.mark.slow
def test_every_verb_answers_while_a_worker_is_named_as_the_head_and_a_former_heads_run_goes_on(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts.values()
    lab.run("up")
    run = start_run(lab)
    n1.power_off()
    n1.power_on()
    lab.inventory(cluster={"head": "n2"})
    for verb in ("jobs", "du", "prune", f"logs {run}", f"stop {run}", f"report {run}", "plan job.toml"):
        lab.run(*verb.split())
    for verb in ("status", "submit job.toml", "shell true", "dashboard", "serve any/model"):
        assert "clusterctl up" in lab.run(*verb.split(), code=1).output
    lab.run("doctor", code=None)

    lab.run("up")
    assert "from its folder of step 4 on n1" in lab.run("submit", "--resume", run).output
    assert fetched(lab, run, "model/weights", "latest") == "step 3\nstep 4\nn2\n"
    assert not lab.run_dir(run).exists()
    lab.run("rm", run)
    assert statuses(lab) == {} and not [*n1.home.rglob("weights"), *n2.home.rglob("weights")]


@pytest.mark.slow
def test_a_head_that_starts_by_itself_revives_no_run_that_has_gone_on(make_lab):
    lab = make_lab(2)
    n1 = lab["n1"]
    lab.run("up")
    run = start_run(lab)
    n1.power_off()
    lab.inventory(["n2"])
    finish_on_n2(lab, run)

    boot_as_head(n1)
    log = n1.home / ".clusterctl/lab/nodes/n1/supervisor.log"
    until(lambda: "another node may be the head now" in log.read_text(), 180, "the head's doubt")
    lab.inventory()
    assert statuses(lab) == {run: "SUCCEEDED"}
    lab.inventory(["n2", "n1"])
    assert [(node["name"], node["head"]) for node in lab.json("up")["nodes"]] == [("n2", True), ("n1", False)]
    assert statuses(lab) == {run: "SUCCEEDED"} and starts_on_n1(lab, run) == 1
    assert fetched(lab, run, "model/weights", "latest") == "step 3\nn2\n"


@pytest.mark.slow
def test_a_head_that_was_only_cut_off_has_its_stale_run_stopped(make_lab):
    lab = make_lab(2)
    n1 = lab["n1"]
    lab.run("up")
    run = start_run(lab)
    n1.sh("nft -f -", user="root", input=WALL)
    lab.inventory(["n2"])
    finish_on_n2(lab, run)

    n1.sh("nft delete table ip wall", user="root")
    lab.inventory(["n2", "n1"])
    assert f"{run}@n1" in lab.run("up").stdout
    assert not kit.pids(n1, "sleep 9999") and statuses(lab) == {run: "SUCCEEDED"}
    assert fetched(lab, f"{run}@n1", "checkpoints/step-000004/weights", "earlier") == "step 4\n"


@pytest.mark.slow
def test_a_head_that_starts_by_itself_goes_on_once_its_worker_has_joined(make_lab):
    lab = make_lab(2)
    lab.run("up")
    run = start_run(lab)
    for node in lab.hosts.values():
        node.power_off()
    lab["n2"].power_on()
    boot_as_head(lab["n1"])
    lab["n2"].sh("cd .clusterctl/lab/nodes/n2 && python3 -m clusterctl_node.service")
    until((lab.run_dir(run) / "model/weights").exists, 180, "the run's end, with no command from the laptop")


@pytest.mark.slow
def test_with_storage_the_next_head_goes_on_with_the_run(make_lab):
    lab, storage = make_lab(2), {"storage": "/mnt/shared"}
    lab.inventory(cluster=storage)
    lab.run("up")
    run = kit.submit(lab, "hostname; [ $(hostname) = n2 ] || sleep 9999", "--no-wait")["id"]
    until(lambda: "n1" in lab.run("logs", run).stdout, 120, "the run's start")
    lab["n1"].power_off()
    lab.inventory(["n2"], cluster=storage)
    lab.run("up")
    until(lambda: statuses(lab) == {run: "SUCCEEDED"}, 180, "the run's end")


@pytest.mark.slow
def test_a_worker_that_becomes_the_head_resumes_from_what_it_had_saved(make_lab):
    lab = make_lab(2)
    racks = {"n2": {"labels": {"rack": "b"}}}
    lab.inventory(nodes=racks)
    lab.run("up")
    script = "cd $CLUSTERCTL_RUN_DIR; [ -e work ] && echo more >> work && exit; echo some > work"
    run = kit.submit(lab, f"{script}; echo saved; sleep 9999", "--no-wait", driver=racks["n2"])["id"]
    kit.await_log(lab, run, "saved")
    lab["n1"].power_off()
    lab.inventory(["n2", "n1"], nodes=racks)
    lab.run("up", code=None)
    lab["n1"].power_on()
    lab.run("up")
    lab.run("submit", "--resume", run, timeout=300)
    assert fetched(lab, run, "work", "out") == "some\nmore\n"
    lab.run("rm", run)
    assert not any(lab["n2"].home.rglob("work"))
