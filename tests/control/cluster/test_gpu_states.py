"""`status`, `watch` and `doctor` say of each GPU whose it is, and which have failed."""

import re

import pytest

from clusterctl.node.gpus import leases
from tests.control.cluster.test_doctor import findings
from tests.lab.machine import until
from tests.lab.vendors import gpu_uuid, nvidia


def lease(node, gpu, user, cluster):
    """Holds a lease as a job of that user's cluster does, and returns the holder's PID."""
    names = [f"card/{leases.key(gpu)}", f"lease/{leases.key(gpu)}/{user}/{cluster}"]
    code = f"""
import os, socket, time
held = [socket.socket(socket.AF_UNIX) for _ in range(2)]
for one, name in zip(held, {names}):
    one.bind("\\0clusterctl/" + name)
if pid := os.fork():
    print(pid)
else:
    os.closerange(0, 3)
    time.sleep(999)
"""
    return int(node.sh("setsid python3 -", user=user, input=code).stdout)


@pytest.fixture(scope="module")
def lab(make_module_lab):
    """n1 gives the cluster six of its seven GPUs. n2's two are only declared."""
    lab = make_module_lab(2)
    n1, n2 = lab.hosts.values()
    job = lease(n1, gpu_uuid(2), "bob", "vision")
    lease(n1, gpu_uuid(1), "ada", "lab")
    lease(n2, "1", "ada", "other")
    lab.notebook = lease(n1, "no gpu", "bob", "none")
    lab.users = {2: job, 3: (lab.notebook, "/usr/bin/jupyter"), 6: (lab.notebook, "/opt/viewer")}
    nvidia(n1, 7, users=lab.users, faults={0: "ecc", 4: "remap", 5: "throttled"})
    nodes = {"n1": {"gpus": [1, 2, 3, 4, 5, 6]}, "n2": {"gpus": 2}}
    lab.inventory(nodes=nodes, env={"CLUSTERCTL_GPU_IGNORE": "viewer"})
    lab.run("up")
    return lab


def states(lab, verb="status"):
    nodes = lab.json(verb)["nodes"]
    return [node["gpu_problem"] or {gpu["index"]: gpu["state"] for gpu in node["gpus"]} for node in nodes]


@pytest.mark.slow
def test_status_and_watch_show_each_gpu(lab):
    n1 = {1: "ours", 2: "leased", 3: "outside", 4: "failed", 5: "free", 6: "free"}
    assert states(lab) == states(lab, "watch") == [n1, {0: "free", 1: "leased"}]
    for verb in ("status", "watch"):
        said = lab.run(verb).stdout
        assert re.findall(r"^(n\d GPU \S+) +(.*?) *$", said, re.M) == [
            ("n1 GPU 4", "failed: a row remap is pending"),
            ("n1 GPU 3", f"outside clusterctl: bob's jupyter (process {lab.notebook})"),
            ("n1 GPU 2", "bob's cluster vision"),
            ("n2 GPU 1", "ada's cluster other"),
            ("n1 GPU 1", "ours"),
            ("n1 GPU 5", "free, throttled by heat"),
            ("n1 GPU 6", "free"),
            ("n2 GPU 0", "free"),
        ]


@pytest.mark.slow
def test_doctor_names_failed_gpus_and_whose_the_others_are(lab):
    found = findings(lab)
    health, use = found["gpu health", "n1"], found["gpus in use", "n1"]
    assert "fail: GPU 4 has failed (a row remap is pending)" in health and "--gpu-reset -i 4" in health
    assert "warn: GPU 5 is throttled by heat" in health and "cooling" in health
    assert "GPU 2 is leased to a job of bob's cluster vision" in use
    assert re.findall(r"GPU (\d) is used by (\w+)", use) == [("3", "bob")]
    assert "GPU 0" not in health


@pytest.mark.slow
def test_a_real_jobs_gpu_is_ours_until_it_ends(lab):
    lab.write("job.toml", {"engine": "command", "command": "sleep 999", "needs": {"gpus": 1}})
    run = lab.json("submit", "job.toml", "--no-wait")["id"]

    def ours():
        return sum(list(node.values()).count("ours") for node in states(lab) if isinstance(node, dict))

    until(lambda: lab.json("status")["jobs"][0]["status"] == "RUNNING" and ours() == 2, 180)
    lab.run("stop", run)
    until(lambda: ours() == 1, 180)


@pytest.mark.slow
def test_a_lost_gpu_and_a_silent_node_hold_nothing_up(lab):
    nvidia(lab["n1"], 7, users=lab.users, faults={4: "lost"})
    lab["n2"].install("nvidia-smi", "#!/bin/sh\nexec sleep 999\n")
    n1, n2 = states(lab)
    assert (n1[3], n1[4], n1[5]) == ("outside", "failed", "free") and "answer in" in n2
    lab["n2"].sh("rm /usr/local/bin/nvidia-smi", user="root")
    said = lab.run("up", code=1).output
    assert "n1: GPU 4 is off the bus" in said and "reboot the node" in said
    wall = "table ip wall { chain arrive { type filter hook input priority 0; tcp dport 22 drop; }; }"
    lab["n2"].sh("nft -f -", user="root", input=wall)
    assert states(lab)[1].startswith("no answer")
