"""The shipped job, as a user runs it."""

import json
import re
import subprocess

import pytest
import transformers

from tests.lab import copy_for_all
from tests.lab.lab import CONTROL, REPO
from tests.trainer import tiny


@pytest.fixture(scope="module")
def lab(make_module_lab):
    lab = make_module_lab(3)
    copy_for_all(REPO / "examples", lab.home)
    lab.write("ppo.toml", (REPO / "ppo.toml").read_text())
    lab.run("up")
    return lab


def test_a_reward_that_raises_is_named_with_its_line_and_frees_the_cluster(lab):
    lab.write("bad.py", "def score(prompt, response, answer):\n    return 1 / 0\n")
    lab.write(
        "bad.toml", tiny.save_task(lab.shared, "/mnt/shared") | {"reward": {"function": "bad.py:score"}}
    )
    error = lab.run(
        "submit", "bad.toml", "--set", "placement.learners=1", "--set", "recovery.max_failures=3", code=1
    ).stderr
    assert re.search(r"bad\.py.{0,10}line 2|bad\.py:2", error)
    assert "ZeroDivisionError" in error
    assert "starting it again" not in error
    lab.write("all.toml", {"engine": "command", "command": "true", "needs": {"workers": 3, "cpus": 2}})
    assert lab.json("submit", "all.toml", timeout=120)["status"] == "SUCCEEDED"


def test_a_placement_that_the_cluster_cannot_hold_is_refused(lab):
    assert "placement" in lab.run("submit", "ppo.toml", "--set", "placement.learners=12", code=2).output


def test_up_submit_down_fetch_gives_a_model(lab):
    before = {name: (node.sent("eth0"), node.sent("ib0")) for name, node in lab.hosts.items()}
    said = lab.run("submit", "ppo.toml", "--set", "train.steps=2").stdout
    assert re.search(r"step 2/2  reward \d\.\d+  KL -?\d\.\d+  0s left", said)
    assert re.search(r"Before \(step 0\)(\n  .*){3}\nAfter \(step 2\)", said)
    sent = {
        name: (node.sent("eth0") - before[name][0], node.sent("ib0") - before[name][1])
        for name, node in lab.hosts.items()
    }
    assert sum(fast > 300e6 for _, fast in sent.values()) >= 2, sent  # the model alone is 330 MB
    assert all(slow < 5e6 for slow, _ in sent.values()), sent
    lab.run("down")
    assert [node.leftovers() for node in lab.hosts.values()] == [{}] * 3

    lab.run("fetch", "demo", "out")
    out = lab.home / "out"
    assert {"job.json", "state.json", "code", "metrics.jsonl", "samples.jsonl", "log.txt", "model"} <= {
        p.name for p in out.iterdir()
    }
    assert [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()] == [1, 2]
    prompt = transformers.AutoTokenizer.from_pretrained(out / "model")("The", return_tensors="pt")
    assert transformers.AutoModelForCausalLM.from_pretrained(out / "model")(**prompt).logits.isfinite().all()


@pytest.mark.skipif(CONTROL == REPO / ".venv", reason="`make test` installs the control side alone")
@pytest.mark.long
def test_the_laptop_has_neither_ray_nor_torch():
    listing = subprocess.run([CONTROL / "bin/pip", "list", "--format=json"], capture_output=True, check=True)
    names = {package["name"] for package in json.loads(listing.stdout)}
    assert "clusterctl" in names
    assert not names & {"ray", "torch"}
