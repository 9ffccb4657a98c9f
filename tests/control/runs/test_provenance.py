"""A run is known by its content: its record, a resume, `report`, `submit --like`, and a whole sweep."""

import hashlib
import json
import os
import re
import shutil

import pytest
from safetensors.torch import load_file

from tests.control.runs import test_release_0_1 as release
from tests.control.runs.kit import gate, listed, open_gate, submit
from tests.control.runs.model_kit import write_tiny_job
from tests.fixtures.make_release_0_1 import STORAGE
from tests.lab.lab import merged
from tests.trainer import tiny
from tests.trainer.inprocess import lines

SMALL = {"train": {"steps": 1}, "placement": {"learners": 1}, "checkpoint": {"copies": 1}}
ESTIMATOR = "clusterctl/trainer/objectives/algorithms.py"
LARGE = 160 << 20
OLD, NEW = "a" * 40, "b" * 40
SECOND_SUBMIT_FAILS = """
from clusterctl.errors import Error
from clusterctl.control.ray.ray_api import RayApi

def fail(*_):
    raise Error("the link is down")

def once(*arguments, submit=RayApi.submit):
    RayApi.submit = fail
    return submit(*arguments)

RayApi.submit = once
"""


def stored(lab, run):
    return json.loads((lab.run_dir(run) / "job.json").read_text())


def position(folder):
    """How many prompts the run has drawn, by its checkpoint."""
    [manifest] = folder.glob("checkpoints/step-*/checkpoint.json")
    return json.loads(manifest.read_text())["prompts"]


def rows(*prompts):
    return "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)


def save_model(folder, **changes):
    """Other `changes` give other weights of the same shapes."""
    tiny.save_model(folder, **changes)
    for file in folder.iterdir():
        file.chmod(0o644)
    return folder


def test_a_resume_and_the_report_compare_by_content(cluster):
    lab = cluster
    installed = f"$({lab.control}/bin/python -c 'import clusterctl; print(*clusterctl.__path__)')"
    lab.laptop.sh(f"mkdir edited && cp -r {installed} edited && echo '# an edit' >> edited/{ESTIMATOR}")
    first = lab["n1"].write("rows.jsonl", rows(*"abcdefgh")).read_bytes()
    job = write_tiny_job(lab, **SMALL, data={"train": "node:~/rows.jsonl", "eval": None})
    written = lab.write(job, "# as it was written\n" + (lab.home / job).read_text()).read_bytes()
    run = lab.json("submit", job, env={"PYTHONPATH": "/home/ada/edited"})["id"]
    folder, before = lab.run_dir(run), stored(lab, run)
    assert (folder / "code/clusterctl-job-file/job.toml").read_bytes() == written
    assert before["record"]["inputs"]["data.train"]["digest"] == hashlib.sha256(first).hexdigest()

    save_model(lab.home / "task/b/model", initializer_range=0.2)
    swapped = lab.run("submit", job, "--resume", run, "--set=model.path=b/model", "--force", code=2)
    assert "which has other weights" in swapped.stderr
    lab["n1"].write("rows.jsonl", rows(*"ijklmnop"))
    assert "there is nothing to do" in lab.run("submit", "--resume", run, code=2).stderr
    assert f"{run} cannot be repeated: its data.train, node:~/rows.jsonl, has changed" in (
        lab.run("submit", "--like", run, code=2).stderr
    )
    assert stored(lab, run) == before and position(folder) == 4

    (lab.home / "task/model").rename(lab.home / "task/moved")
    said = lab.run("submit", job, "--resume", run, "--set=model.path=moved", "--set=train.steps=2").output
    lab.run("report", run)
    page = (lab.home / "report.html").read_text()
    for text in (said, page):
        assert f"data.train: other content ({hashlib.sha256(first).hexdigest()[:12]} -" in text
        assert f"s own code: changed in {ESTIMATOR}" in text
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == [1, 2]
    assert position(folder) == 4  # of the new rows


def test_a_sweep_with_one_run_that_does_not_fit_starts_none(cluster):
    cluster.write("sweep.toml", {"name": "swept", "engine": "command", "command": "true"})
    refused = cluster.run("submit", "sweep.toml", "--sweep", "needs.cpus=0,99,1", code=2).stderr
    assert "no run of the sweep was started, since the one with needs.cpus=99 is refused" in refused
    assert not [run for run in listed(cluster) if run.startswith("swept")]


@pytest.mark.slow
def test_a_sweep_whose_second_run_cannot_be_submitted_stops_its_first(cluster):
    cluster.write("sweep.toml", {"name": "halved", "engine": "command", "command": "sleep 600"})
    cluster.write("faults/sitecustomize.py", SECOND_SUBMIT_FAILS)
    env = {"PYTHONPATH": "/home/ada/faults"}
    said = cluster.run("submit", "sweep.toml", "--sweep", "env.N=1,2,3", env=env, code=1).stderr
    assert "the link is down" in said and "No run of the sweep is left running" in said
    assert [run["status"] for run in listed(cluster).values() if run["name"] == "halved"] == ["STOPPED"]


def test_a_run_is_repeated_after_its_files_have_gone(cluster):
    cluster.write("work/say.sh", 'echo "first $WORD"')
    first = submit(cluster, "sh say.sh", "--set", "env.WORD=set", working_dir="work")["id"]
    written = (cluster.home / "job.toml").read_bytes()
    shutil.rmtree(cluster.home / "work")
    (cluster.home / "job.toml").unlink()
    done = cluster.run("submit", "--like", first, "--json")
    again = json.loads(done.stdout)["id"]
    assert again != first and f"Same settings and files as {first}" in done.stderr
    assert (cluster.run_dir(again) / "log.txt").read_text() == "first set\n"
    assert (cluster.run_dir(again) / "code/clusterctl-job-file/job.toml").read_bytes() == written
    assert stored(cluster, again)["record"]["like"] == first


def test_a_job_whose_checkpoints_have_no_room_is_refused(cluster):
    job = write_tiny_job(cluster, **SMALL)
    config = json.loads((cluster.home / "task/model/config.json").read_text())
    cluster.write("task/model/config.json", json.dumps(config | {"vocab_size": 10**12}))
    refused = cluster.run("submit", job, code=2).stderr
    assert "checkpoints and models take" in refused and "add --force" in refused


@pytest.mark.slow
def test_checkpoints_that_verl_could_not_resume_from_are_refused(make_lab):
    lab = make_lab(2)
    lab.inventory(nodes={name: {"gpus": 1, "cpus": 8} for name in lab.hosts})
    job = write_tiny_job(lab, engine="verl", rollout={"backend": None})
    problems = lab.json("plan", job, "--offline", code=2)["problems"]
    assert any("a resume may not find them" in problem for problem in problems)
    assert lab.json("plan", job, "--offline", "--set", "checkpoint.every=0")["fits"]


@pytest.mark.slow
def test_like_takes_a_sweep_and_refuses_what_it_cannot_mean(cluster):
    first = submit(cluster, 'echo "$WORD"')["id"]
    runs = cluster.json("submit", "--like", first, "--sweep", "env.WORD=x,y")["jobs"]
    assert [(cluster.run_dir(run["id"]) / "log.txt").read_text() for run in runs] == ["x\n", "y\n"]
    for words in (["job.toml"], ["--resume", first]):
        assert "give no job file" in cluster.run("submit", "--like", first, *words, code=2).stderr
    assert "nothing-like-it" in cluster.run("submit", "--like", "nothing-like-it", code=2).stderr


@pytest.mark.slow
def test_a_large_model_is_named_by_content_and_its_run_repeated_until_it_is_pruned(cluster):
    lab, job = cluster, write_tiny_job(cluster, **SMALL)
    (lab.home / "task/model/padding.bin").write_bytes(bytes(LARGE))
    first = lab.json("submit", job)["id"]
    source = stored(lab, first)["job"]["model"]["path"]
    counts = lab.laptop.sh(f"{lab.control}/bin/clusterctl submit {job} --no-wait && cat /proc/$$/io").stdout
    assert int(re.search(r"^rchar: (\d+)", counts, re.M)[1]) < LARGE / 2  # all that the submit has read
    lab.run("stop", "last", "--timeout", "0")
    lab.run("rm", "last")
    for file in (lab.home / "task/model").iterdir():
        os.utime(file, (1, 1))
    second = lab.json("submit", job, "--no-wait")["id"]
    lab.run("stop", second, "--timeout", "0")
    assert stored(lab, second)["job"]["model"]["path"] == source
    lab.run("rm", second)

    (lab.home / "task").rename(lab.home / "gone")
    lab.run("prune", "--days", "0")
    on_n2 = lab["n2"].home / source.removeprefix("node:~/")
    shutil.rmtree(on_n2.parent)  # as if the node had joined since
    again = lab.json("submit", "--like", first)["id"]
    assert (on_n2 / "padding.bin").stat().st_size == LARGE
    weights = [(lab.run_dir(run) / "model/model.safetensors").read_bytes() for run in (first, again)]
    assert weights[0] == weights[1] != (lab.home / "gone/model/model.safetensors").read_bytes()

    lab.run("rm", first, again, "--checkpoints")
    lab.run("prune", "--days", "0")
    refused = lab.run("submit", "--like", again, code=2).stderr
    assert "its model.path, /home/ada/task/model, has been pruned from the nodes" in refused
    (lab.home / "gone").rename(lab.home / "task")
    assert f"Same settings and files as {again}" in lab.run("submit", "--like", again, "--no-wait").output
    lab.run("stop", "last", "--timeout", "0")
    assert (on_n2 / "padding.bin").exists()


@pytest.mark.slow
def test_no_run_starts_on_nodes_that_hold_different_models(cluster):
    lab = cluster
    for name, node in lab.hosts.items():
        save_model(node.home / "model", initializer_range=0.1 if name == "n1" else 0.2)
    job = write_tiny_job(lab, **SMALL, model={"path": "node:~/model"})
    assert "which is not the same on all nodes" in lab.run("submit", job, code=2).stderr

    save_model(lab["n2"].home / "model")
    submit(lab, gate("swapped"), "--no-wait", needs={"workers": 2, "cpus": 2})
    run = lab.json("submit", job, "--no-wait")
    assert run["status"] == "QUEUED"
    save_model(lab["n2"].home / "model", initializer_range=0.2)
    open_gate(lab, "swapped")
    lab.run("logs", run["id"], "-f")
    ended = listed(lab)[run["id"]]
    assert ended["status"] == "FAILED" and "which on n2 does not have the content" in ended["message"]


@pytest.mark.slow
def test_a_finished_epoch_is_not_resumed_unless_there_are_other_rows(cluster):
    lab = cluster
    job = write_tiny_job(lab, **merged(SMALL, {"train": {"epochs": 1}}))
    lab.write(job, (lab.home / job).read_text().replace("steps = 1\n", ""))
    run = lab.json("submit", job)["id"]
    assert "there is nothing to do; raise train.epochs" in lab.run("submit", "--resume", run, code=2).stderr
    train = lab.home / "task/train.jsonl"
    lab.write("task/train.jsonl", train.read_text().replace('": "', '":  "'))  # other bytes, the same rows
    said = lab.run("submit", job, "--resume", run, code=1).output
    assert "there is nothing to do" in said and "stays SUCCEEDED" in said
    lab.write("task/train.jsonl", rows(*"abcdefgh"))
    lab.run("submit", job, "--resume", run)
    assert len(lines(lab.run_dir(run) / "metrics.jsonl")) == 3 + 2 and position(lab.run_dir(run)) == 8


def cache(node, commit, is_main):
    """Put a revision of lab/tiny in a node's own cache, and return its weights."""
    repo = "hub/models--lab--tiny"
    node.sh(f"mkdir -p {repo}/snapshots")
    folder = save_model(node.home / repo / "snapshots" / commit, initializer_range=0.1 + (commit == NEW) / 10)
    if is_main:
        node.write(f"{repo}/refs/main", commit)
    return load_file(folder / "model.safetensors")


@pytest.mark.slow
def test_nodes_with_different_revisions_load_the_recorded_one(make_lab):
    lab = make_lab(2)
    lab.inventory(env={"HF_HUB_CACHE": "/home/ada/hub"}, nodes={name: {"cpus": 1} for name in lab.hosts})
    weights = cache(lab["n1"], OLD, is_main=True)
    cache(lab["n2"], NEW, is_main=True)
    lab.run("up")
    tables = {"model": {"path": "lab/tiny"}, "algorithm": {"kl_coef": 0.1}, "placement": {"learners": 2}}
    job = write_tiny_job(lab, **tables, train={"steps": 1, "lr": 1e-9})
    run = lab.json("submit", job)["id"]
    assert stored(lab, run)["job"]["model"]["revision"] == OLD
    assert lines(lab.run_dir(run) / "metrics.jsonl")[0]["kl"] == pytest.approx(0, abs=1e-6)
    for name, tensor in load_file(lab.run_dir(run) / "model/model.safetensors").items():
        assert tensor.allclose(weights[name], atol=1e-6)

    cache(lab["n1"], NEW, is_main=True)
    other = lab.run("submit", "--resume", run, "--set=train.steps=2", f"--set=model.revision={NEW}", code=2)
    assert "which has other weights" in other.stderr
    for words in (["--resume", run, "--set=train.steps=2"], ["--like", run], [job]):
        new = lab.json("submit", *words, "--no-wait")["id"]
        lab.run("stop", new, "--timeout", "0")
        assert stored(lab, new)["job"]["model"]["revision"] == (NEW if words == [job] else OLD)


@pytest.mark.slow
def test_a_run_of_0_1_refuses_other_weights_and_reads_other_data_from_its_start(make_lab):
    lab, run = make_lab(1), release.only(release.STORED / "storage/runs").name
    release.place("storage", lab.shared / "storage")
    (lab.shared / "storage").chmod(0o1777)
    lab.inventory(cluster={"storage": STORAGE})
    lab.run("up")
    folder, more = lab.shared / "storage/runs" / run, ("--resume", run, "--set=train.steps=3")
    save_model(lab.home / "b/model")
    assert "which has other weights" in lab.run("submit", *more, "--set=model.path=b/model", code=2).stderr
    assert "there is nothing to do" in lab.run("submit", "--resume", run, code=2).stderr
    each_step = position(folder) // 2
    lab.write("other.jsonl", rows(*"abcdefghijklmnop"))
    assert "read from their start" in lab.run("submit", *more, "--set=data.train=other.jsonl").output
    assert position(folder) == each_step
    assert lab.json("submit", "--like", run)["status"] == "SUCCEEDED"
