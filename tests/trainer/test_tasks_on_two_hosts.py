"""SFT and a lagged run, through the installed command on two hosts with no shared disk."""

import json

import pytest

from tests.lab.machine import until
from tests.trainer import test_sft, tiny
from tests.trainer.inprocess import lines
from tests.trainer.test_trainer_recovery import ending, log

pytestmark = pytest.mark.slow
STEPS, PROMPTS = 8, 4
# Each prompt has a part of its own, which shows on the line of the step that trains on it.
REWARD = """\
import os, pathlib, time
def score(response, number):
    gate = pathlib.Path.home() / "gate"
    metrics = pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"], "metrics.jsonl")
    while gate.exists() and metrics.read_text().count("\\n") >= 4:
        gate.with_name("at-gate").touch()
        time.sleep(0.1)
    return {"score": response.split().count("yes"), f"prompt {number}": 1}
"""


def test_two_learners_give_the_loss_of_transformers(cluster):
    document = test_sft.sft_job(cluster.shared, test_sft.PAIRS, zero_stage=3) | {"placement": {"learners": 2}}
    (cluster.shared / "few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in test_sft.PAIRS[:5]))
    for file in cluster.shared.rglob("*"):
        file.chmod(0o755)
    document["data"]["eval"] = {"all": document["data"]["eval"], "odd": f"node:{cluster.shared}/few.jsonl"}
    cluster.write("sft.toml", json.loads(json.dumps(document).replace(str(cluster.shared), "/mnt/shared")))
    found = lines(cluster.run_dir(cluster.json("submit", "sft.toml")["id"]) / "metrics.jsonl")
    expected = list(test_sft.own_losses(cluster.shared, test_sft.PAIR_TEXTS, 3))
    assert [line["loss"] for line in found] + [found[-1]["eval/all/loss"]] == pytest.approx(
        expected, rel=1e-4
    )
    [odd] = test_sft.own_losses(cluster.shared, test_sft.PAIR_TEXTS[:5], 0)
    assert found[0]["initial/odd/loss"] == pytest.approx(odd, rel=1e-5)


@pytest.mark.parametrize("mode", ["shared", "split"])
def test_a_lagged_run_that_loses_a_host_trains_on_every_prompt_once(cluster, tmp_path, mode):
    lab = cluster
    for file in tiny.save_model(tmp_path).iterdir():
        lab.write(f"model/{file.name}", file.read_bytes())
    rows = [
        {"prompt": f"a {tiny.WORDS[3 + number % 20]}", "number": number} for number in range(STEPS * PROMPTS)
    ]
    lab.write("train.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    lab.write("reward.py", REWARD)
    job = {
        "model": {"path": "model"},
        "data": {"train": "train.jsonl"},
        "reward": {"function": "reward.py:score", "timeout": 600},
        "algorithm": {"advantage": "grpo"},
        "rollout": {
            "backend": "transformers",
            "prompts": PROMPTS,
            "samples": 2,
            "max_new_tokens": 50,
            "lag": 2,
        },
        "train": {"epochs": 1, "lr": 1e-4},
        "placement": {"mode": mode, "learners": 2, "engines": 2, "cpus": 1},
        "checkpoint": {"every": 1},
        "recovery": {"max_failures": 1},
    }
    lab.write("job.toml", job)
    (lab["n1"].home / "at-gate").unlink(missing_ok=True)
    lab["n1"].write("gate", "")
    folder = lab.run_dir(lab.json("submit", "job.toml", "--no-wait")["id"])
    until((lab["n1"].home / "at-gate").exists, 300, "step 5")
    lab["n2"].power_off()
    (lab["n1"].home / "gate").unlink()
    until(lambda: "starting it again" in log(folder), 300, "the second try")
    lab["n2"].power_on()
    lab.run("up")
    assert ending(folder)["status"] == "SUCCEEDED", log(folder)
    assert "resumed from the checkpoint of step" in log(folder)
    steps = lines(folder / "metrics.jsonl")
    trained = [int(name.split()[-1]) for line in steps for name in line if name.startswith("reward/parts/")]
    assert sorted(trained) == list(range(STEPS * PROMPTS))
    assert max(line["rollout/lag"] for line in steps) in (1, 2)
