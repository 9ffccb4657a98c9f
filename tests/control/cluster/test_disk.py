"""`du`, `rm` and `prune`, on run folders of a cluster that is down, and on one that is up."""

import json
import os
import re

import pytest

from clusterctl.node.runs import disk
from tests.control.runs.kit import gate, listed, submit
from tests.control.runtimes.kit import OFFLINE, wheel
from tests.lab import REPO

MB = 1 << 20
HOME = ".clusterctl/lab"


def put(node, path, megabytes=1):
    return node.write(path, os.urandom(megabytes * MB))


def state(status="SUCCEEDED", owner="ada", cluster="lab", **more):
    facts = {"name": "job", "message": "", "submission": "job", "started": 1, "queued": 1, "attempt": 1}
    return facts | {"status": status, "owner": owner, "cluster": cluster} | more


def stored_run(node, folder, uses="", checkpoint=0, **facts):
    node.write(f"{folder}/state.json", json.dumps(state(**facts)))
    node.write(f"{folder}/job.json", json.dumps({"job": {"data": {"train": uses}}}))
    node.write(f"{folder}/.lock", "")
    if checkpoint:
        put(node, f"{folder}/checkpoints/step-000001/policy", checkpoint)


def stored_copy(node, run_id, uses="", **facts):
    folder = f"{HOME}/runs/.copies/{run_id}"
    node.write(f"{folder}/copy.json", json.dumps({"format": 1, "state": state(**facts)}))
    node.write(f"{folder}/job.json", json.dumps({"job": {"data": {"train": uses}}}))
    put(node, f"{folder}/checkpoints/step-000001/policy", 2)


def megabytes(row):
    return {
        key: value // MB for key, value in row.items() if key != "free" and type(value) is int and value >= MB
    }


def test_links_count_once_and_deleting_never_follows_them(tmp_path):
    (tmp_path / "doomed/locked").mkdir(parents=True)
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_bytes(os.urandom(4 * MB))
    (tmp_path / "doomed/locked/file").write_bytes(os.urandom(MB))
    (tmp_path / "doomed/again").hardlink_to(tmp_path / "doomed/locked/file")
    (tmp_path / "doomed/link").symlink_to(tmp_path / "outside")
    (tmp_path / "doomed/locked").chmod(0o500)
    assert disk.discard(tmp_path / "doomed") // MB == 1
    assert [path.name for path in tmp_path.rglob("*")] == ["outside", "file"]


def test_du_counts_each_kind_and_rm_frees_it_on_every_node(make_lab):
    lab = make_lab(2)
    lab.inventory(env={"HF_HUB_CACHE": "/mnt/shared/hub"}, runtime={"python": "/usr/bin/python3"})
    n1, n2 = lab.hosts.values()
    for name in "abc":
        stored_run(n1, f"{HOME}/runs/job-{name}", checkpoint=2)
        stored_copy(n2, f"job-{name}")
    stored_copy(n2, "lost-1", owner="bob")
    model = put(n1, f"{HOME}/runs/job-a/model/weights", 3)
    put(n1, f"{HOME}/inputs/{'a' * 12}/data", 4).with_name("snapshot").hardlink_to(model)
    put(n2, f"{HOME}/envs/ray-{'a' * 12}/lib", 5)
    n1.sh("mkdir /mnt/shared/hub; head -c 7M /dev/urandom > /mnt/shared/hub/model")
    found = lab.json("du")
    assert [megabytes(row) for row in found["nodes"]] == [
        {"runs": 3, "checkpoints": 6, "inputs": 4, "caches": 7},
        {"copies": 8, "environments": 5},
    ]
    assert megabytes(found["runs"][0]) == {"bytes": 7, "checkpoints": 2, "copies": 2}
    shown = lab.run("du").stdout
    print(shown)
    assert re.search("lost-1 +bob +LOST ", shown) and "counted once, on n1" in shown

    assert "belongs to bob" in lab.run("rm", "job-b", "lost-1", code=2).stderr
    assert lab.json("rm", "job-a", "--checkpoints")["bytes"] // MB == 4
    assert lab.json("rm", "job-b", "lost-1", "--force")["bytes"] // MB == 6
    assert model.exists() and not (model.parents[1] / "checkpoints").exists()
    assert [path.name for path in (n2.home / HOME / "runs/.copies").iterdir()] == ["job-c"]
    n2.stop_sshd()
    n2.sh("kill $(pgrep -u ada sshd)", user="root")  # and with them the shared login
    assert "n2 keeps any backups" in lab.run("rm", "job-c").stderr
    assert [*listed(lab)] == ["job-a"]
    assert [*lab.json("du", code=1)["errors"]] == ["n2"]


def test_the_copies_of_another_cluster_are_not_this_ones_to_remove(tmp_path):
    for name, facts in (("ours", {}), ("theirs", {"cluster": "other"})):
        (tmp_path / ".copies" / name).mkdir(parents=True)
        (tmp_path / ".copies" / name / "copy.json").write_text(json.dumps({"state": state(**facts)}))
    assert disk.backup_owners([str(tmp_path)], "lab") == {"ours": "ada"}


def test_prune_keeps_the_inputs_of_every_run_that_may_go_on(make_lab):
    lab = make_lab(2)
    n1, n2 = lab.hosts.values()
    paths = [f"{HOME}/inputs/{digit * 12}/data" for digit in "012345"]
    for node in (n1, n2):
        for path in paths:
            put(node, path)
    stored_run(n1, f"{HOME}/runs/done", f"node:~/{paths[1]}")
    stored_run(n1, f"{HOME}/runs/stopped", f"node:~/{paths[2]}", checkpoint=1, status="STOPPED")
    stored_run(n1, f"{HOME}/runs/waits", f"node:~/{paths[3]}", status="QUEUED", supervised=True)
    stored_run(n2, ".clusterctl/other/runs/theirs", f"node:~/{paths[4]}", status="RUNNING", cluster="other")
    stored_copy(n2, "lost", f"node:~/{paths[5]}")

    def left():
        return [[number for number, path in enumerate(paths) if (n.home / path).exists()] for n in (n1, n2)]

    assert "--days is nan" in lab.run("prune", "--days", "nan", code=2).stderr
    assert lab.json("prune")["bytes"] == 0  # they are all new
    planned = lab.json("prune", "--days", "0", "--dry-run")
    assert planned["bytes"] // MB == 4 and left() == [[*range(6)]] * 2
    reasons = ["stopped can be resumed", "waits is QUEUED", "theirs is RUNNING"]
    reasons += ["lost can be resumed from its backup"]
    assert [item["kept"] for item in planned["items"]] == ["", "", *reasons] * 2
    print(lab.run("prune", "--days", "0").stdout)
    assert left() == [[2, 3, 4, 5]] * 2 and (n2.home / HOME / "runs/.copies/lost/checkpoints").exists()


@pytest.mark.slow
def test_prune_keeps_the_wanted_environment_and_one_that_another_cluster_is_in(make_lab):
    lab = make_lab(1, runtime=None)
    node, envs = lab["n1"], lab["n1"].home / HOME / "envs"
    wheel(lab.shared / "wheels", "ray", "2.61.0")
    for name in ("old", "new"):
        wheel(lab.shared / "wheels", name)
        lab.inventory(runtime={"preset": "ray", "packages": [name]})
        lab.run("play", REPO / "playbooks/runtime.toml", env=OFFLINE)
    old = next(envs.glob("*/lib/*/site-packages/old.py")).parents[3]
    runtime = {"python": f"~/{HOME}/envs/{old.name}/bin/python"}
    spec = node.write(".clusterctl/other/nodes/n1/spec.json", json.dumps({"runtime": runtime}))
    assert "kept: n1 of the cluster other was last started in it" in lab.run("prune", "--days=0").stdout
    spec.unlink()
    assert lab.json("prune", "--days=0", "--dry-run")["bytes"] and old.exists()
    print(lab.run("prune", "--days=0").stdout)
    assert not old.exists() and not any(envs.glob("store/old-*")) and any(envs.glob("store/new-*"))
    lab.run("exec", "--runtime", "--", "python", "-c", "import new")
    assert lab.json("play", REPO / "playbooks/runtime.toml", env=OFFLINE)["changed"] == 0


@pytest.mark.slow
def test_a_running_job_keeps_its_checkpoints_and_its_input(make_lab):
    lab = make_lab(1)
    lab.run("up")
    data = put(lab["n1"], f"{HOME}/inputs/{'f' * 12}/data")
    command = f"mkdir $CLUSTERCTL_RUN_DIR/checkpoints; {gate('never')}; cat ~/{HOME}/inputs/{'f' * 12}/data"
    run_id = submit(lab, command, "--no-wait")["id"]
    assert "stop it first" in lab.run("rm", run_id, "--checkpoints", code=2).stderr
    assert f"kept: {run_id} is " in lab.run("prune", "--days=0").stdout
    assert lab.json("du")["nodes"][0]["temporary"] > 0
    lab.run("stop", run_id)
    lab.run("rm", run_id)
    lab.run("prune", "--days=0")
    assert not data.exists()
