"""What a command saves on a worker with a disk of its own reaches the head, or else the laptop."""

import json

import pytest

from tests.control.runs import kit
from tests.lab import vendors
from tests.lab.machine import until

ON_N2 = {"driver": {"labels": {"rack": "b"}}}
# Each try says what it was given. The first saves step 10 and crashes; the second saves step 20 and waits.
STEPS = """cd $CLUSTERCTL_RUN_DIR; step=$(cat checkpoint || echo 0); echo "given $step"
case $step in
  0) echo 10 > checkpoint; touch of-step-10; exit 3;;
  10) echo 20 > checkpoint; rm of-step-10; echo saved; sleep 600;;
esac"""
# What the bridge does around OpenRLHF, whose rank 0 is on n2.
GATHER = """
import os, pathlib, ray
from clusterctl.bridge.collect import collect
from clusterctl.node.files import file_io as files
from clusterctl.runner.copies import mirror; from clusterctl.runner import nodes
folder = pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"])
files.write(folder / "converted/data", b"rows", parents=True)
ray.init()
copies = mirror.Mirror(folder)
copies.lend([*nodes.names().values()], only=("converted",))
def train():
    files.write(folder / "model/weights", b"trained on " + files.contents(folder / "converted/data"), True)
ray.get(nodes.start(*nodes.others(), train))
collect("openrlhf", folder, copies)
"""


@pytest.fixture(scope="module")
def cluster(make_module_lab):
    lab = make_module_lab(2)
    kit.small_home(lab, "160m")
    vendors.nvidia(lab["n2"], 4)
    cards = ",".join(vendors.gpu_uuid(index) for index in (3, 1))
    lab.inventory(nodes={"n2": {"gpus": 2, "labels": {"rack": "b"}, "env": {"CUDA_VISIBLE_DEVICES": cards}}})
    lab.run("up")
    return lab


def copy_of(lab, run_id):
    return lab["n2"].home / ".clusterctl/lab/runs" / run_id


def ended(lab, run_id):
    file = lab.run_dir(run_id) / "state.json"
    return until(lambda: (state := json.loads(file.read_text())).get("ended") and state, 180, "its end")


def given(lab, run_id):
    lines = (lab.run_dir(run_id) / "log.txt").read_text().splitlines()
    return [int(line.split()[1]) for line in lines if line.startswith("given")]


def moved(lab):
    return sum(node.sent(card) for node in lab.hosts.values() for card in ("eth0", "ib0"))


def test_a_killed_try_hands_its_newest_save_to_the_next(cluster):
    run = kit.submit(cluster, STEPS, "--no-wait", recovery={"max_failures": 2}, **ON_N2)["id"]
    kit.await_log(cluster, run, "saved")
    kit.send(cluster["n1"], "KILL", kit.pids(cluster["n1"], "clusterctl.runner.launch.place"))
    assert ended(cluster, run)["status"] == "SUCCEEDED"
    assert given(cluster, run) == [0, 10, 20]
    folder = cluster.run_dir(run)
    assert (folder / "checkpoint").read_text() == "20\n" and not (folder / "of-step-10").exists()
    assert not copy_of(cluster, run).exists()


def test_a_retry_gives_each_rank_its_own_file_back(cluster):
    script = 'printf "$CLUSTERCTL_START-$RANK;" >> $CLUSTERCTL_RUN_DIR/rows; sleep 2'
    script += "; [ $CLUSTERCTL_START = retry ]"
    ranks = {"per_worker": True, "needs": {"workers": 2, "cpus": 2}, "recovery": {"max_failures": 1}}
    cluster.write("ranks.toml", {"engine": "command", "command": script} | ranks)
    folder = cluster.run_dir(cluster.json("submit", "ranks.toml")["id"])
    assert (folder / "rows").read_text() == "fresh-0;retry-0;"
    assert (folder / "ranks/1/rows").read_text() == "fresh-1;retry-1;"


def test_a_line_added_to_50_mb_moves_under_1_mb(cluster):
    command = f"""cd $CLUSTERCTL_RUN_DIR; yes '{{"step": 1}}' | head -c 50000004 > samples.jsonl
    {kit.gate("append")}; echo '{{"step": 2}}' >> samples.jsonl; {kit.gate("end")}"""
    run = kit.submit(cluster, command, "--no-wait", **ON_N2)["id"]
    file = cluster.run_dir(run) / "samples.jsonl"
    until(lambda: file.exists() and file.stat().st_size == 50_000_004, 120, "the file on the head")
    before = moved(cluster)
    kit.open_gate(cluster, "append")
    until(lambda: file.stat().st_size == 50_000_016, 60, "the line on the head")
    live = moved(cluster) - before
    kit.open_gate(cluster, "end")
    assert ended(cluster, run)["status"] == "SUCCEEDED"
    in_all = moved(cluster) - before
    print(f"{live} bytes moved for the line, and {in_all} until the run had ended")
    assert in_all < 1_000_000
    assert file.read_bytes() == b'{"step": 1}\n' * 4_166_667 + b'{"step": 2}\n'
    cluster.run("rm", run)


def test_a_result_that_the_head_has_no_room_for_is_named_kept_and_fetched(cluster):
    command = f"""cd $CLUSTERCTL_RUN_DIR; echo up; {kit.gate("full")}; mkdir model checkpoints
    head -c 3000000 /dev/urandom > model/weights; echo 1 > checkpoints/1"""
    run = kit.submit(cluster, command, "--no-wait", **ON_N2)["id"]
    kit.await_log(cluster, run, "up")
    with kit.full_disk(cluster):
        kit.open_gate(cluster, "full")
        listed = until(lambda: (one := kit.listed(cluster)[run])["status"] != "RUNNING" and one, 120)
        assert listed["status"] == "FAILED"
        assert (
            f"on n2, in /home/ada/.clusterctl/lab/runs/{run}; `clusterctl fetch {run}`" in listed["message"]
        )
        weights = (copy_of(cluster, run) / "model/weights").read_bytes()
        for options in ([], ["--checkpoints"]):
            assert f"`clusterctl fetch {run}` first" in cluster.run("rm", run, *options, code=2).stderr
        cluster.run("prune", "--days", "0")
        cluster.run("fetch", run, "part", "--only", "model")
        assert (cluster.home / "part/model/weights").read_bytes() == weights
        cluster.run("rm", run, code=2)
        cluster.run("fetch", run, "all")
        assert (cluster.home / "all/checkpoints/1").read_text() == "1\n"
        assert not list((cluster.home / "all").glob(".working*"))
        cluster.run("rm", run)
    assert not copy_of(cluster, run).exists()


def test_a_launcher_gets_the_numbers_of_gpus_that_are_named_by_uuid(cluster):
    """The command places a launcher as OpenRLHF's SFT does. This one shows its arguments."""
    order = {"count": 2, "bundle": {"GPU": 1}, "labels": {}, "ranks": True}
    show = "sh -c 'echo $1 $(cat $2) $CUDA_DEVICE_ORDER' {node_rank} {devices} {hostfile}"
    command = f"python -m clusterctl.runner.launch.place '{json.dumps(order)}' {show}"
    run = kit.submit(cluster, command, needs={"workers": 2, "gpus": 1, "cpus": 0})["id"]
    assert "node0:1,3 node0 slots=4 PCI_BUS_ID\n" in (cluster.run_dir(run) / "log.txt").read_text()


@pytest.mark.slow
def test_a_copy_worker_that_dies_or_freezes_is_replaced(cluster):
    command = f"""cd $CLUSTERCTL_RUN_DIR; echo up; {kit.gate("killed")}; echo '{{"step": 1}}' > metrics.jsonl
    {kit.gate("frozen")}; echo newest > result"""
    run = kit.submit(cluster, command, "--no-wait", **ON_N2)["id"]
    kit.await_log(cluster, run, "up")
    node, folder = cluster["n2"], cluster.run_dir(run)
    kit.send(node, "KILL", until(lambda: kit.pids(node, "ray::CopyWorker")))
    kit.open_gate(cluster, "killed")
    until((folder / "metrics.jsonl").exists, 120, "the metrics")
    [frozen] = kit.pids(node, "ray::CopyWorker")
    kit.send(node, "STOP", [frozen])
    kit.open_gate(cluster, "frozen")
    assert ended(cluster, run)["status"] == "SUCCEEDED" and (folder / "result").read_text() == "newest\n"
    until(lambda: frozen not in node.processes(), 60, "the end of the frozen one")


@pytest.mark.slow
@pytest.mark.parametrize("resumed_on", ["n2", "the head"])
def test_what_a_killed_runner_left_on_a_worker_is_fetched_and_resumed(cluster, resumed_on):
    run = kit.submit(cluster, STEPS, "--no-wait", recovery={"max_failures": 1}, **ON_N2)["id"]
    kit.await_log(cluster, run, "saved")
    kit.send(cluster["n1"], "KILL", kit.runners(cluster))
    until(lambda: kit.listed(cluster)[run]["status"] == "FAILED", 120)
    cluster.run("fetch", run, run)
    assert (cluster.home / run / "checkpoint").read_text() == "20\n"
    assert not (cluster.home / run / "of-step-10").exists()
    cluster.write("job.toml", {"engine": "command", "command": STEPS} | (ON_N2 if resumed_on == "n2" else {}))
    cluster.run("submit", "job.toml", "--resume", run)
    assert given(cluster, run) == [0, 10, 20] and not copy_of(cluster, run).exists()


@pytest.mark.slow
def test_without_ssh_fetch_brings_a_workers_files_through_the_head(cluster):
    run = kit.submit(cluster, STEPS, "--no-wait", recovery={"max_failures": 1}, **ON_N2)["id"]
    kit.await_log(cluster, run, "saved")
    kit.send(cluster["n1"], "KILL", kit.runners(cluster))
    until(lambda: kit.listed(cluster)[run]["status"] == "FAILED", 120)
    cluster.write("token", (cluster["n1"].home / ".clusterctl/lab/token").read_text())
    keys = {"name": "lab", "address": "http://127.0.0.1:8265", "via": "n1", "token_file": "token"}
    cluster.write("far.toml", {"cluster": keys})
    cluster.run("fetch", run, run, "-i", "far.toml")
    assert (cluster.home / run / "checkpoint").read_text() == "20\n"


@pytest.mark.slow
def test_a_trainers_model_is_gathered_from_the_node_that_wrote_it(cluster):
    cluster.write("src/gather.py", GATHER)
    run = kit.submit(cluster, "python gather.py", working_dir="src")["id"]
    assert (cluster.run_dir(run) / "model/weights").read_text() == "trained on rows"
    assert not copy_of(cluster, run).exists()
