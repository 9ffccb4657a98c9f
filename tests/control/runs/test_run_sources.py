"""A run's model as the source of another run, and `eval`."""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from clusterctl.common.config.evaluation import EvalJob
from clusterctl.control.jobs import run_sources
from clusterctl.control.runs.deletion import check_removable
from clusterctl.control.runs.runs import Run
from clusterctl.control.submit import evaluation, submit
from clusterctl.errors import BadInput
from clusterctl.node import Refusal
from clusterctl.node.files import file_io
from clusterctl.node.runs import run_models, run_state
from tests.control.engines.test_real_trainers import GRPO, finished, trainer_lab
from tests.control.runs.kit import gate, listed, open_gate
from tests.control.runs.model_kit import write_tiny_job


@pytest.fixture
def folder(tmp_path):
    """A run that ended at step 6, and kept steps 2 and 4."""
    run = tmp_path / "runs/a"
    scores = {"checkpoints/best/step-000002": (2, 0.9), "checkpoints/best/step-000004": (4, 0.1)}
    for name in ("model", "checkpoints/best/step-000005.partial", *scores):
        for file in ("config.json", "model.safetensors", "adapter/adapter_config.json"):
            file_io.write(run / name / file, name.encode(), parents=True)
        step, score = scores.get(name, (5, 1))
        if name != "model":
            file_io.write_json(run / name / "score.json", {"step": step, "score": score})
    file_io.write(run / "checkpoints/step-000005/policy.safetensors", parents=True)
    (run / "metrics.jsonl").write_text('{"step": 6}\n')
    return run


def chosen(folder, which, status="SUCCEEDED", order="max"):
    run = Run("a", "a", status, "", 0, 0, "a", True)
    return run_sources.choose(run, run_models.saved(str(folder)), which, order)


def test_each_name_means_the_weights_of_its_step_or_is_refused(folder):
    assert [chosen(folder, which)["step"] for which in ("", "best", "4", "6")] == [6, 2, 4, 6]
    assert chosen(folder, "best", "RUNNING", "min")["step"] == 4
    with pytest.raises(BadInput, match=r"no model of step 5: .*; it has @2, @4, @6$"):
        chosen(folder, "5")
    for which in ("", "6"):  # a resume has gone on from what model/ holds
        with pytest.raises(BadInput, match=r"it has @2, @4$"):
            chosen(folder, which, "STOPPED")


@pytest.mark.parametrize("link", [True, False])
def test_a_snapshot_outlasts_pruning_and_goes_with_its_run(folder, link):
    best, snapshot = chosen(folder, "best"), folder.parent / run_models.SNAPSHOTS / "a/best"
    run_models.snapshot(str(folder), best, str(snapshot), link)
    assert (snapshot / "model.safetensors").stat().st_nlink == 1 + link
    file_io.delete(folder / best["folder"])
    assert sorted(file_io.tree(snapshot)) == [
        "adapter/adapter_config.json",
        "config.json",
        "model.safetensors",
    ]
    assert (snapshot / "model.safetensors").read_text() == best["folder"]
    run_state.remove(str(folder))
    assert not snapshot.parent.exists()


def test_the_adapter_beside_a_runs_model_goes_into_its_snapshot(folder, tmp_path):
    (folder / "model/adapter").rename(folder / "adapter")
    file_io.write(folder / "job.json", b"{}")
    run_models.snapshot(str(folder), chosen(folder, ""), str(tmp_path / "kept/model"), True)
    assert run_models.adapter_of(tmp_path / "kept/model") == tmp_path / "kept/model/adapter"


def test_a_model_that_changed_since_it_was_chosen_is_refused(folder, tmp_path):
    model = chosen(folder, "")
    file_io.write(folder / "model/model.safetensors", b"of a later attempt")
    with pytest.raises(Refusal, match="has just replaced"):
        run_models.snapshot(str(folder), model, str(tmp_path / "kept/model"), True)
    assert not any((tmp_path / "kept").iterdir())


def test_eval_takes_the_job_of_another_engine_and_a_model_from_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file_io.write("mine/config.json", b"{}", parents=True)
    text = 'name = "gsm"\nengine = "verl"\nmodel.path = "a/b"\ndata = {train = "a/c", eval = "a/d"}\n'
    text += "extra.trainer.test_freq = 5\nrollout.max_new_tokens = 7\nplacement.learners = 8\n"
    file_io.write("jobs/job.toml", f'{text}reward.rule = "math"'.encode(), parents=True)
    loaded = evaluation.read(Path("jobs/job.toml"), "mine", ["placement.engines=2"], None)
    job = loaded.job
    assert isinstance(job, EvalJob) and loaded.model[1] == tmp_path / "mine"
    assert (job.name, job.rollout.max_new_tokens, job.placement.engines) == ("gsm-eval", 7, 2)
    with pytest.raises(BadInput, match="a source of a model only"):
        submit.read(Path("jobs/job.toml"), ["data.train=run:a"])
    Path("jobs/job.toml").write_text(text)
    assert evaluation.read(Path("jobs/job.toml"), None, [], None).job.reward is None
    Path("jobs/job.toml").write_text('model.path = "a/b"')
    with pytest.raises(BadInput, match=r"needs a job with data\.eval"):
        evaluation.read(Path("jobs/job.toml"), None, [], None)


def test_eval_takes_an_agent_that_scores_itself(tmp_path):
    file_io.write(
        tmp_path / "game.py", b"class Game:\n  def reset(self, **row): ...\n  def get_reward(self): ..."
    )
    text = 'model.path = "a/b"\ndata = {train = "a/c", eval = "a/d"}\nagent.class = "game.py:Game"'
    file_io.write(tmp_path / "job.toml", text.encode())
    assert evaluation.read(tmp_path / "job.toml", None, [], None).job.agent


@pytest.mark.parametrize(
    ("status", "saved", "kept"),
    [("STOPPED", True, True), ("FAILED", False, False), ("SUCCEEDED", True, False)],
)
def test_rm_keeps_the_model_that_a_resume_would_need(tmp_path, monkeypatch, status, saved, kept):
    monkeypatch.chdir(tmp_path)
    source = SimpleNamespace(id="sft", live=False, sources=[])
    user = SimpleNamespace(id="ppo", live=False, sources=["sft"], status=status)
    if saved:
        file_io.write("ppo/checkpoints/step-000001/checkpoint.json", b"{}", parents=True)
    calls = {run_state.look_all: lambda *_: {"ppo": {"submission": "ppo"}}, file_io.tree: file_io.tree}
    target = SimpleNamespace(store=SimpleNamespace(remote=calls.get), cluster="lab", api=None)
    monkeypatch.setattr("clusterctl.control.runs.runs.from_state", lambda *_: user)
    check_removable(target, [source, user])
    with pytest.raises(BadInput, match="remove that run first") if kept else nullcontext():
        check_removable(target, [source])


def snapshots(node):
    root = node.home / ".clusterctl/lab/inputs" / run_models.SNAPSHOTS
    return {file.parent.name: file.read_bytes() for file in root.glob("*/*/model.safetensors")}


@pytest.mark.slow
def test_a_run_goes_on_from_another_on_two_hosts_and_eval_gives_its_score(cluster):
    tables = {"algorithm": {"advantage": "grpo", "kl_coef": 0}, "checkpoint": {"every": 2, "keep": 2}}
    job = write_tiny_job(cluster, placement={"learners": 1, "cpus": 1}, **tables)
    first = cluster.json("submit", job)["id"]
    assert "step 4/4  reward " in cluster.run("logs", first).stdout
    folder = cluster.run_dir(first)
    logged = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert "it has @2, @4" in cluster.run("eval", job, "--model", "run:tiny@3", code=2).stderr
    plan = cluster.run("plan", job, "--set", "model.path=run:last@best").output
    assert f"the model of {first} after step" in plan and "cannot be read" not in plan

    hold = {"engine": "command", "command": gate("free"), "needs": {"cpus": 2, "workers": 2}}
    cluster.write("hold.toml", hold)
    cluster.run("submit", "hold.toml", "--no-wait")
    settings = [
        "name=next",
        "model.path=run:tiny@2",
        "train.steps=1",
        "placement.learners=2",
        "placement.cpus=2",
    ]
    second = cluster.json("submit", job, "--no-wait", *(f"--set={one}" for one in settings))["id"]
    assert f"{second} is QUEUED, and uses the model" in cluster.run("rm", first, code=2).stderr
    open_gate(cluster, "free")

    done = cluster.run("eval", job, "--model", "run:tiny", "--json", "--set", "placement.engines=2")
    result = json.loads(done.stdout)
    assert result["scores"]["eval"]["reward"] == pytest.approx(logged[-1]["eval/reward"])
    assert re.search(r"SET +PROMPTS +REWARD +LENGTH +CUT OFF +FAILED *\neval +4 +[\d.]+ ± ", done.stderr)
    runs = listed(cluster)
    assert (runs[second]["status"], runs[second]["sources"]) == ("SUCCEEDED", [first])
    assert runs[result["id"]]["score"] == pytest.approx(logged[-1]["eval/reward"])
    began = json.loads((cluster.run_dir(second) / "metrics.jsonl").read_text())["initial/reward"]
    assert began == pytest.approx(logged[1]["eval/reward"])
    stored = json.loads((cluster.run_dir(second) / "job.json").read_text())
    assert stored["asked"]["model"]["path"] == stored["sources"]["model.path"]["source"] == f"run:{first}@2"
    name = Path(stored["sources"]["model.path"]["path"]).name
    weights = (folder / "checkpoints/best/step-000002/model.safetensors").read_bytes()
    assert snapshots(cluster["n2"])[name] == weights

    cluster.run("report", result["id"], first)
    cluster.run("watch", result["id"])
    cluster.run("fetch", result["id"], "scored")
    assert (cluster.home / "scored/scores.json").exists()
    other = cluster.run("submit", "--resume", second, "--set=model.path=run:tiny", code=2)
    assert f"began from run:{first}@2" in other.stderr
    cluster.run("submit", "--resume", second, "--set=train.steps=2")
    cluster.run("rm", first)
    assert snapshots(cluster["n1"]) == snapshots(cluster["n2"]) == {}
    assert "has been deleted" in cluster.run("submit", "--resume", second, code=2).stderr


@pytest.mark.slow
def test_a_model_of_many_pieces_reaches_a_worker_of_a_cluster_known_by_its_address(cluster):
    job = write_tiny_job(cluster)
    pad = f"head -c {(80 << 20) + 7} /dev/urandom > $CLUSTERCTL_RUN_DIR/model/padding"
    made = {
        "engine": "command",
        "command": f"cp -r model $CLUSTERCTL_RUN_DIR && {pad}",
        "working_dir": "task",
    }
    cluster.write("made.toml", made)
    source = cluster.json("submit", "made.toml")["id"]
    cluster.write("token", (cluster["n1"].home / ".clusterctl/lab/token").read_text())
    keys = {"name": "lab", "address": "http://127.0.0.1:8265", "via": "n1", "token_file": "token"}
    cluster.write("far.toml", {"cluster": keys})
    sent = cluster.laptop.sent("eth0")
    layout = "--set=placement.engines=2", "--set=placement.cpus=2"
    result = cluster.json("eval", job, "--model", f"run:{source}", *layout, "-i", "far.toml")
    assert result["scores"]["eval"]["prompts"] == 4
    [copy] = cluster["n2"].home.glob(f".clusterctl/lab/runs/{run_models.SNAPSHOTS}/{source}/*/padding")
    assert copy.read_bytes() == (cluster.run_dir(source) / "model/padding").read_bytes()
    assert cluster.laptop.sent("eth0") - sent < 16 << 20


@pytest.mark.slow
def test_verl_trains_a_runs_model_on_a_node_that_does_not_share_its_disk(make_lab):
    keys = GRPO | {"train": {"steps": 1, "critic_lr": None}, "model": {"path": "run:made"}}
    lab = trainer_lab(make_lab, "verl", {"n1": {"cpus": 2}, "n2": {"gpus": 1, "cpus": 5}}, **keys)
    made = {"name": "made", "engine": "command", "command": "cp -r /mnt/shared/model $CLUSTERCTL_RUN_DIR"}
    lab.write("made.toml", made)
    lab.run("submit", "made.toml")
    (lab.shared / "model").rename(lab.shared / "moved")
    folder, _ = finished(lab)
    assert (folder / "model/config.json").exists()
    assert [*snapshots(lab["n2"]).values()] == [(lab.shared / "moved/model.safetensors").read_bytes()]
