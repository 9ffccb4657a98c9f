"""Two accounts on one `storage`."""

import json
import os
import random
import signal
import time

import pytest

from tests.control.runs.kit import gate, open_gate, released, restart_head
from tests.lab.machine import run, until

STORAGE = "/mnt/shared/lab"
SAVES_MODEL = 'mkdir "$CLUSTERCTL_RUN_DIR/model" && echo {} > "$CLUSTERCTL_RUN_DIR/model/config.json"'
CONFIG = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1}


def use_storage(lab, user, storage=STORAGE, **cluster):
    lab.inventory(user=user, cluster={"storage": storage} | cluster)


def submit(lab, user, command, *options, code=0, env=None, **keys):
    lab.write("job.toml", {"engine": "command", "command": command} | keys, user=user)
    return lab.json("submit", "job.toml", *options, user=user, code=code, env=env)["id"]


def statuses(lab, user):
    return {job["id"]: job["status"] for job in lab.json("jobs", user=user)["jobs"]}


def readable(lab, user, folder):
    """All that `user` can list below `folder`."""
    return lab["n1"].sh(f"find {folder} -mindepth 1 -readable", user, check=False).stdout.split()


def large_input(lab, user, name="large"):
    """Keys of a job that has an input of 31 MiB, and that queues without loading it."""
    lab.laptop.write(f"{name}/weights.bin", random.Random(0).randbytes(31 << 20), 0o644, user)
    lab.write(f"{name}/config.json", json.dumps(CONFIG), user=user)
    lab.write("train.jsonl", '{"prompt": "1+1", "answer": "2"}\n', user=user)
    job = {"model": {"path": name}, "data": {"train": "train.jsonl"}, "reward": {"rule": "math"}}
    lab.write(f"{name}.toml", job | {"recovery": {"max_failures": 0}}, user=user)
    return f"{name}.toml"


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(1)
    for user in ("ada", "bob"):
        use_storage(lab, user)
        lab.run("up", user=user)
    return lab


def test_each_account_works_and_reads_only_its_own(lab):
    adas = submit(lab, "ada", SAVES_MODEL)
    bobs = submit(lab, "bob", "true")
    assert (statuses(lab, "ada"), statuses(lab, "bob")) == ({adas: "SUCCEEDED"}, {bobs: "SUCCEEDED"})
    assert (lab.shared / "lab/clusterctl-ada/runs" / adas / "log.txt").exists()
    assert not readable(lab, "bob", f"{STORAGE}/clusterctl-ada")
    lab.run("rm", bobs, user="bob")
    assert not any((lab.shared / "lab/clusterctl-bob/runs").glob("[!.]*"))


@pytest.mark.slow
def test_prune_keeps_an_upload_in_progress_and_the_input_of_another_accounts_queued_job(lab):
    ahead = submit(lab, "bob", gate("never"), "--no-wait", needs={"cpus": 2})
    until(lambda: statuses(lab, "bob")[ahead] == "RUNNING", 120)
    queued = lab.json("submit", large_input(lab, "bob"), "--force", "--no-wait", user="bob")["id"]
    [bobs] = lab.shared.glob("lab/clusterctl-bob/inputs/*/large/weights.bin")

    sending = lab.start("submit", large_input(lab, "ada"), "--force", "--no-wait")
    [pid] = until(lambda: run(["ps", "-o", "pid=", "--ppid", sending.pid], check=False).stdout.split())
    deadline = time.monotonic() + 120
    while not any(lab.shared.glob("lab/clusterctl-ada/inputs/[!.]*")):
        assert sending.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)
    os.kill(int(pid), signal.SIGSTOP)
    try:
        [item] = lab.json("prune", "--days=0")["items"]
    finally:
        os.killpg(sending.pid, signal.SIGCONT)  # nsenter has stopped with its child
    assert item["kept"] == "another clusterctl is sending or pruning inputs"
    said = sending.communicate(timeout=120)[0]
    assert sending.returncode == 0, said
    [adas] = lab.shared.glob("lab/clusterctl-ada/inputs/*/large/weights.bin")
    assert adas.read_bytes() == bobs.read_bytes()
    assert not readable(lab, "bob", f"{STORAGE}/clusterctl-ada/inputs")

    lab.run("stop", "last", code=None)
    lab.run("rm", "last")
    lab.run("prune", "--days=0")
    assert not adas.exists() and bobs.exists() and statuses(lab, "bob")[queued] == "QUEUED"
    for run_id in (queued, ahead):
        lab.run("stop", run_id, user="bob")


def test_prune_keeps_an_earlier_releases_input_that_another_accounts_run_may_use(lab):
    old = "/mnt/shared/old"
    lab["n1"].sh(f"mkdir -m 1777 {old} {old}/runs; mkdir -p {old}/inputs/{'a' * 12}/model")
    lab["n1"].sh(f"mkdir -m 700 {old}/runs/waits", "bob")
    lab.inventory(file="old.toml", cluster={"storage": old, "name": "old"})
    [item] = lab.json("prune", "--days=0", "-i", "old.toml")["items"]
    assert item["kept"] == "waits of the account bob may use it"
    (lab.shared / "old/runs/waits").rmdir()
    lab.run("prune", "--days=0", "-i", "old.toml")
    assert not any(lab.shared.glob("old/inputs/*"))


@pytest.mark.slow
def test_another_account_reads_a_run_that_was_opened_and_cannot_change_it(lab):
    adas, bobs = submit(lab, "ada", "true"), statuses(lab, "bob")
    use_storage(lab, "ada", run_readers="everyone")
    opened = submit(lab, "ada", f"echo hello; {SAVES_MODEL}")
    live = submit(lab, "ada", gate("end"), "--no-wait")
    use_storage(lab, "ada")
    until(lambda: statuses(lab, "ada")[live] == "RUNNING", 120)
    assert statuses(lab, "bob") == bobs | {opened: "SUCCEEDED"}  # though his cluster is "lab" too
    open_gate(lab, "end")
    seen = " ".join(readable(lab, "bob", f"{STORAGE}/clusterctl-ada"))
    assert f"{opened}/log.txt" in seen and adas not in seen and "clusterctl-ada/inputs" not in seen
    assert lab.run("logs", opened, user="bob").stdout == "hello\n"
    lab.run("fetch", opened, "out", "--only", "model", user="bob")
    model = "--set", f"model.path=run:{opened}"
    planned = lab.run("plan", large_input(lab, "bob"), *model, user="bob", code=None)
    assert f"model.path: the model of {opened}" in planned.output
    assert "belongs to the account ada" in lab.run("rm", opened, "--force", user="bob", code=1).stderr


def test_a_folder_of_our_name_that_another_account_made_is_refused(lab):
    lab["n1"].sh("mkdir -m 1777 /mnt/shared/taken; mkdir -m 777 /mnt/shared/taken/clusterctl-ada", "bob")
    lab.inventory(file="taken.toml", cluster={"storage": "/mnt/shared/taken"})
    lab.write("job.toml", {"engine": "command", "command": "true"})
    for verb in (("submit", "job.toml"), ("doctor",)):
        said = " ".join(lab.run(*verb, "-i", "taken.toml", code=1).output.split())
        assert "clusterctl-ada belongs to bob" in said
    assert not any((lab.shared / "taken/clusterctl-ada").iterdir())


def test_doctor_checks_the_folders_that_will_be_written(lab):
    own = "/mnt/shared/closed/clusterctl-ada"
    lab["n1"].sh(f"mkdir -p {own}/runs; mkdir -m 500 {own}/inputs")
    lab.inventory(file="closed.toml", cluster={"storage": "/mnt/shared/closed"})
    said = " ".join(lab.run("doctor", "-i", "closed.toml", code=1).output.split())
    assert f"cannot write in {own}/inputs: Permission denied" in said


@pytest.mark.slow
def test_what_the_last_release_stored_goes_on_in_its_place_and_is_closed(make_lab):
    lab = make_lab(1)
    for user in ("ada", "bob"):
        use_storage(lab, user, "/mnt/shared")
    old = released(lab, "6533e13")
    lab.run("up", env=old)
    live = submit(
        lab, "ada", f"echo $CLUSTERCTL_START; {gate('end')}", "--no-wait", env=old, needs={"cpus": 2}
    )
    until(lambda: statuses(lab, "ada")[live] == "RUNNING", 120)
    queued = lab.json("submit", large_input(lab, "ada"), "--force", "--no-wait", env=old)["id"]
    assert "weights.bin" in " ".join(readable(lab, "bob", "/mnt/shared/inputs"))

    assert "restart" not in lab.run("up").output.lower()
    assert not readable(lab, "bob", "/mnt/shared/inputs") + readable(lab, "bob", "/mnt/shared/runs")
    lab.run("stop", queued)
    new = submit(lab, "ada", f"echo $CLUSTERCTL_START; {gate('end')}", "--no-wait")
    until(lambda: statuses(lab, "ada")[new] in ("QUEUED", "RUNNING"), 120)
    restart_head(lab)
    open_gate(lab, "end")
    until(lambda: [*map(statuses(lab, "ada").get, (live, new))] == ["SUCCEEDED"] * 2, 180)
    lab.run("submit", "--resume", live)
    assert (lab.shared / "runs" / live / "log.txt").read_text().split() == ["fresh", "retry", "resume"]
    lab.run("fetch", live, "out")
    assert {row["id"] for row in lab.json("du")["runs"]} == {live, queued, new}

    lab.run("up", user="bob")
    bobs = submit(lab, "bob", "true")
    assert "keeps" not in lab.run("rm", bobs, user="bob").stderr
    lab.run("rm", live, queued, new)
    lab.run("prune", "--days=0")
    assert not [*lab.shared.glob("runs/*"), *lab.shared.glob("inputs/*"), *lab.shared.glob("*/runs/*")]
