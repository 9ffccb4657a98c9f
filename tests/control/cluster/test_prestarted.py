"""Clusters and nodes on which somebody else starts Ray."""

import re

import pytest
import transformers

from tests.lab.lab import merged
from tests.trainer import tiny

# A plain head probes cloud metadata addresses unless its home holds this file.
QUIET = (
    "echo '{}' > ray_bootstrap_config.yaml; export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off"
)
SMALL = "--num-cpus=2 --object-store-memory=200000000"


def ppo_job(lab):
    job = merged(
        tiny.save_task(lab.shared, "/mnt/shared"), {"train": {"steps": 2}, "placement": {"learners": 2}}
    )
    lab.write("ppo.toml", job | {"env": {"OMP_NUM_THREADS": "1"}})
    return "ppo.toml"


def plain_ray(node, arguments, auth):
    start = f"{node.lab.runtime}/bin/ray start --node-ip-address={node.ip} {SMALL} {arguments}"
    node.sh(f"{QUIET}; RAY_AUTH_MODE={auth} setsid {start} > ray.log 2>&1")


def obey(up, node, token):
    """Do on `node` what `up` prints."""
    said = ""
    while "ray.scripts" not in said:
        said += (line := up.stdout.readline())
        assert line, said
    if token:
        node.sh(re.search(r"\(umask.*", said)[0], input=token())
        assert token() not in said
    node.sh(f"{QUIET}; {{ {said.splitlines()[-1]}; }} > ray.log 2>&1")


def test_a_cluster_started_by_hand_needs_no_ssh(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts.values()
    for node in (n1, n2):
        node.stop_sshd()
        node.write(".ray/auth_token", "a" * 64)
    cluster = {"address": f"http://{n1.ssh_ip}:8265"}
    lab.write("inventory.toml", {"cluster": cluster})
    assert "no answer from" in lab.run("up", code=1).stderr
    plain_ray(n1, "--head --dashboard-host=0.0.0.0", "token")
    plain_ray(n2, f"--address={n1.ip}:6379", "token")
    assert "wants a token" in lab.run("up", code=2).stderr
    lab.write("inventory.toml", {"cluster": cluster | {"token_file": "token"}})
    lab.write("token", "b" * 64)
    assert "refused the token" in lab.run("up", code=1).stderr
    lab.write("token", "a" * 64 + "\n")
    assert [node["ip"] for node in lab.json("up")["nodes"]] == [n1.ip, n2.ip]

    run = lab.json("submit", ppo_job(lab))["id"]
    lab.run("fetch", run, "out")
    assert transformers.AutoModelForCausalLM.from_pretrained(lab.home / "out/model").config.hidden_size == 32
    assert "note: learner 1 is on" in lab.run("logs", run).stdout

    lab.write("job.toml", {"engine": "command", "command": "sleep 9999"})
    lab.run("submit", "job.toml", "--no-wait")
    assert lab.json("stop", "last")["status"] == "STOPPED"
    assert [job["status"] for job in lab.json("jobs")["jobs"]] == ["SUCCEEDED", "STOPPED"]
    assert "is left running" in lab.run("down").stdout
    lab.run("status")


@pytest.mark.slow
def test_a_prestarted_worker_and_one_that_ssh_no_longer_reaches_both_train(lab):
    n1, n2, n3 = lab.hosts.values()
    n2.stop_sshd()
    lab.inventory(["n1", "n3"], nodes={"n1": {"cpus": 0}})
    lab.run("up")
    lab.inventory(nodes={"n1": {"cpus": 0}, "n2": {"prestarted": True}})
    assert "n2: it did not join in 1 s" in lab.run("up", "--timeout", "1", code=1).stderr
    n3.stop_sshd()
    n3.sh("pkill -x sshd", user="root")

    up = lab.start("up", env={"PYTHONUNBUFFERED": "1"})
    obey(up, n2, (n1.home / ".clusterctl/lab/token").read_text)
    assert "n3: accepted because Ray lists it as alive" in up.stdout.read()
    assert up.wait(120) == 0
    assert lab.json("submit", ppo_job(lab))["status"] == "SUCCEEDED"

    n3.new_host_key()
    n3.sshd()
    assert "n3: its host key has changed" in lab.run("up", code=1).stderr


@pytest.mark.slow
def test_a_prestarted_head_with_no_token_behind_an_ssh_host(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts.values()
    n1.stop_sshd()
    lab.inventory(
        cluster={"address": f"http://{n1.ip}:8266", "via": "n2"}, nodes={"n1": {"prestarted": True}}
    )
    up = lab.start("up")
    obey(up, n1, None)
    assert up.wait(120) == 0, up.stdout.read()
    assert lab.json("submit", ppo_job(lab))["status"] == "SUCCEEDED"
    wall = "table ip wall { chain i { type filter hook input priority 0; tcp dport 8266 reject; }; }"
    n1.sh("nft -f -", user="root", input=wall)  # Ray runs on, but cannot be asked for its jobs
    assert "n2 may be running jobs" in lab.run("down", code=1).stderr
    n1.sh("nft delete table ip wall", user="root")
    assert lab.json("down") == {"stopped": ["n2"], "left_running": ["n1"]}
    assert n2.leftovers() == {}
    assert "gcs_server" in str(n1.processes())
