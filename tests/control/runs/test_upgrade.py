"""The promises of an upgrade.

`up` takes over a running cluster of commit 6533e13, with its running and queued jobs. A run that commit
021fa4c stored opens and can be resumed, even if it was left unfinished. test_release_0_1.py covers what
6533e13 stored.
"""

import json
import shutil

import pytest

from clusterctl.node.runs import run_state
from tests.control.runs import kit
from tests.control.runs.kit import await_log, gate, listed, open_gate, pids, submit
from tests.fixtures.make_released_run import JOB
from tests.lab import REPO
from tests.lab.lab import merged
from tests.lab.machine import until
from tests.trainer import tiny
from tests.trainer.inprocess import lines

STORED = REPO / "tests/fixtures/released_run"
RUN = json.loads((STORED / "job.json").read_text())["id"]
WHOLE_NODE = {"needs": {"cpus": 2}}
RAISES_IN_STEP_4 = """import os, pathlib
def score(prompt, response, answer):
    if pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"], "metrics.jsonl").read_text().count("\\n") == 3:
        raise ValueError("no score today")
    return len(response) / 10
"""


@pytest.fixture(scope="module")
def lab(make_module_lab):
    return make_module_lab(1)


def place_stored_run(lab, run_id):
    for file in STORED.rglob("*"):
        if file.is_file():
            lab["n1"].write(f".clusterctl/lab/runs/{run_id}/{file.relative_to(STORED)}", file.read_bytes())
    return lab.run_dir(run_id)


def start_three_with_the_released_code(lab, name):
    old = kit.released(lab)
    lab.run("down")
    lab.run("up", env=old)
    scripts = [f"echo began; {gate(name)}", "echo second", "echo third"]
    runs = [submit(lab, script, "--no-wait", env=old, **WHOLE_NODE)["id"] for script in scripts]
    await_log(lab, runs[0], "began")
    return runs


def test_a_running_cluster_is_taken_over_with_its_jobs(lab):
    running, queued, unwanted = start_three_with_the_released_code(lab, "taken")
    supervisor, ray = pids(lab["n1"], ".supervisor"), pids(lab["n1"], "raylet/raylet ")
    told = {job["id"]: job["status"] for job in lab.json("up")["jobs"]}
    assert told == {running: "RUNNING", queued: "QUEUED", unwanted: "QUEUED"}
    assert len(pids(lab["n1"], ".supervisor")) == 1 and pids(lab["n1"], ".supervisor") != supervisor
    assert pids(lab["n1"], "raylet/raylet ") == ray

    assert lab.json("stop", unwanted)["status"] == "STOPPED"
    new = submit(lab, "echo new", "--no-wait", **WHOLE_NODE)
    assert new["status"] == "QUEUED"
    open_gate(lab, "taken")
    lab.run("logs", new["id"], "-f")
    found = listed(lab)
    assert [found[run]["status"] for run in (running, queued, new["id"])] == ["SUCCEEDED"] * 3
    assert [(lab.run_dir(run) / "log.txt").read_text() for run in (running, queued)] == [
        "began\n",
        "second\n",
    ]


def test_a_stored_run_is_listed_fetched_reported_and_resumed(lab):
    lab.run("up")
    folder = place_stored_run(lab, RUN)
    place_stored_run(lab, "twin")
    assert listed(lab)[RUN]["status"] == "SUCCEEDED"
    lab.run("fetch", RUN, "out")
    saved = "checkpoints/step-000002/policy.safetensors"
    assert (lab.home / "out" / saved).read_bytes() == (STORED / saved).read_bytes()

    for setting, words in [
        ("train.steps=1", "checkpoint of step 2"),
        ("train.lora_rank=2", "trained with 0"),
    ]:
        assert words in lab.run("submit", "--resume", RUN, "--set", setting, code=2).stderr
    assert (folder / "state.json").read_bytes() == (STORED / "state.json").read_bytes()

    shutil.copytree(
        STORED / "code/inputs/model.path/model", lab.home / "model", copy_function=shutil.copyfile
    )
    lab.write("train.jsonl", (STORED / "code/inputs/data.train/train.jsonl").read_text())
    lab.write("reward.py", RAISES_IN_STEP_4)
    lab.write("job.toml", merged(JOB, {"train": {"steps": 9}}))
    said = lab.run("submit", "job.toml", "--resume", RUN, code=1).output
    assert "Keeping the last attempt's --set train.lr=7.6e-8" in said and "train.steps: 2 -> 9" in said
    assert "not set ->" not in said  # keys that the release did not have
    for changed_default in ("data.max_prompt_tokens", "rollout.max_new_tokens", "data.overlap"):
        assert f"{changed_default}:" not in said  # as a change is listed
    assert "The reward is your /home/ada/reward.py, which is not the last attempt's" in said
    assert "resumed from the checkpoint of step 2" in said and "no score today" in said
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-000003"]
    assert json.loads((folder / "job.json").read_text())["job"]["train"]["lr"] == 7.6e-8
    reward = "code/inputs/reward.function/reward.py"
    assert (folder / "attempts/1" / reward).read_text() == (STORED / reward).read_text()

    lab.run("report", "twin", RUN)
    page = (lab.home / "report.html").read_text()
    assert (
        "<tr><td>inputs/reward.function/reward.py</td>" in page and "+    return len(response) / 10" in page
    )
    assert "<td>inputs/data.train" not in page and "<td>FAILED<td>3\u20133<td" in page

    assert "the run's own copy of reward.py" in lab.run("submit", "--resume", RUN, "--no-wait").stdout
    said = lab.run("stop", RUN, "--timeout", "0").stdout
    assert f"saved step 3. Go on with: clusterctl submit --resume {RUN}" in said


def leave_unfinished(folder, status):
    """Rewrite the stored state as it was when the run's runner went down."""
    state = json.loads((STORED / "state.json").read_text())
    state |= {"status": status, "ended": None}
    (folder / "state.json").write_text(json.dumps(state))


@pytest.mark.parametrize("status", ["QUEUED", "RUNNING"])
@pytest.mark.parametrize(
    ("was_stopped", "ending"), [(False, ("FAILED", run_state.LOST)), (True, ("STOPPED", run_state.UNSAVED))]
)
def test_a_stored_run_that_was_left_unfinished_ends_at_the_first_look(tmp_path, status, was_stopped, ending):
    leave_unfinished(tmp_path, status)
    if was_stopped:
        (tmp_path / "stop").touch()

    assert run_state.look(str(tmp_path), "another cluster")["status"] == status
    state = run_state.look(str(tmp_path), "lab")
    assert (state["status"], state["message"]) == ending
    assert run_state.read(tmp_path) == state


def test_a_stored_run_that_was_left_unfinished_is_resumed(lab):
    lab.run("down", "--force")
    folder = place_stored_run(lab, "unfinished")
    leave_unfinished(folder, "RUNNING")
    lab.run("up")
    run = listed(lab)["unfinished"]
    assert (run["status"], run["message"]) == ("FAILED", "the cluster went down before the run ended")

    said = lab.run("submit", "--resume", "unfinished", "--set", "train.steps=3").output
    assert "resumed from the checkpoint of step 2" in said
    assert listed(lab)["unfinished"]["status"] == "SUCCEEDED"


@pytest.mark.slow
def test_stop_names_the_step_that_the_trainer_saved_for_it(lab):
    lab.run("up")
    folder = place_stored_run(lab, "longer")
    lab.run("submit", "--resume", "longer", "--set", "train.steps=99999", "--no-wait")
    until(lambda: (folder / "metrics.jsonl").read_text().count("\n") > 2, 600)
    said = lab.run("stop", "longer").stdout
    step = (folder / "metrics.jsonl").read_text().count("\n")
    assert f"It has saved step {step}. Go on with: clusterctl submit --resume longer" in said
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [f"step-{step:06d}"]


@pytest.mark.slow
def test_the_released_codes_jobs_outlast_a_restart_of_the_head_unless_they_have_ended(lab):
    killed, *others = start_three_with_the_released_code(lab, "never")
    lab.run("up")
    blocker = submit(lab, gate("restarted"), "--no-wait", env=kit.released(lab))["id"]
    kit.send(lab["n1"], "KILL", kit.runners(lab)[:1])
    until(lambda: json.loads((lab.run_dir(killed) / "state.json").read_text())["status"] == "FAILED", 120)
    kit.restart_head(lab)
    open_gate(lab, "restarted")
    until(lambda: {listed(lab)[run]["status"] for run in (*others, blocker)} == {"SUCCEEDED"}, 400)
    assert listed(lab)[killed]["status"] == "FAILED"
    assert (lab.run_dir(killed) / "log.txt").read_text() == "began\n"


@pytest.mark.slow
def test_a_run_of_0_1_keeps_its_rows_and_its_defaults_through_every_resume(lab):
    job = merged(tiny.save_task(lab.shared, "/mnt/shared"), {"placement": {"learners": 1}})
    job["data"]["eval"] = job["data"]["train"]
    job["train"] = {"steps": 1, "lora_rank": 2}
    lab.write("old.toml", job)
    lab.run("up")
    run = lab.json("submit", "old.toml", env=kit.released(lab))
    folder = lab.run_dir(run["id"])
    for words in (["old.toml", "--set", "train.steps=2"], ["--set", "train.steps=3"]):
        lab.run("submit", *words, "--resume", run["id"])
        data = json.loads((folder / "job.json").read_text())["job"]["data"]
        assert (data["overlap"], data["max_prompt_tokens"]) == ("allow", 512)
    assert [line["policy/lr"] for line in lines(folder / "metrics.jsonl")] == [1e-6] * 3
    rescaled = lab.run(
        "submit", "--resume", run["id"], "--set=train.steps=4", "--set=train.lora_alpha=8", code=2
    )
    assert "train.lora_alpha is 8, but the checkpoint was trained with 4" in rescaled.stderr


def test_a_checkpoint_with_prompts_in_flight_is_resumed(lab):
    lab.run("up")
    manifest = place_stored_run(lab, "lagged") / "checkpoints/step-000002/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2, "untrained": [0]}))
    said = lab.run("submit", "--resume", "lagged", "--set", "train.steps=3").output
    assert "resumed from the checkpoint of step 2" in said
