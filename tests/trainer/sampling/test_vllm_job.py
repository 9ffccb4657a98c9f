import json
import tomllib
from statistics import fmean

import pytest

from clusterctl.common.data.hub import model_folder
from tests.lab import REPO, why_not
from tests.lab.machine import until
from tests.runner import ports

pytestmark = pytest.mark.vllm
STEPS = 25
WAITS_IN_STEP_2 = """import os, pathlib, time
def score(prompt, response, answer):
    if pathlib.Path(os.environ["CLUSTERCTL_RUN_DIR"], "metrics.jsonl").read_text():
        pathlib.Path("/mnt/shared/held").touch()
        time.sleep(3000)
    return len(response)
"""


def demo_lab(request, hosts):
    assert why_not() is None  # and no skip: this is what `make test-vllm` is for
    job = tomllib.loads((REPO / "ppo.toml").read_text())
    model_folder(job["model"]["path"])  # the lab has no way out, and sees this machine's cache
    lab = request.getfixturevalue("make_lab")(hosts)
    for file in [REPO / "ppo.toml", *(REPO / "examples/demo").glob("*.*")]:
        lab.write(str(file.relative_to(REPO)), file.read_text())
    return lab


def test_the_demo_learns_with_an_engine_on_another_host(request):
    lab = demo_lab(request, 2)
    settings = [
        "rollout.backend=vllm",
        "placement.device=cpu",
        "placement.mode=split",
        f"train.steps={STEPS}",
    ]
    lab.run("up")
    run = lab.json("submit", "ppo.toml", *(f"--set={setting}" for setting in settings), timeout=850)

    folder = lab.run_dir(run["id"])
    assert "note: sampling with vllm\n" in (folder / "log.txt").read_text()
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rewards, gap = [line["reward/mean"] for line in metrics], max(line["rollout/gap"] for line in metrics)
    first, last = fmean(rewards[: STEPS // 5]), fmean(rewards[-STEPS // 5 :])
    print(f"reward {first:.2f} to {last:.2f}, KL {metrics[-1]['kl']:.2f}, largest gap {gap:.1e}")
    assert last > first + 0.2
    assert gap < 1e-3 < metrics[-1]["kl"]

    lab.run("down")
    assert lab.packets_to_outside() == 0


def test_on_one_node_it_listens_on_loopback_and_is_saved_at_the_time_out_of_stop(request):
    lab = demo_lab(request, 1)
    lab.write("waits.py", WAITS_IN_STEP_2)
    job = {
        "model": {"path": "distilbert/distilgpt2"},
        "data": {"train": "examples/demo/train.jsonl"},
        "reward": {"function": "waits.py:score", "timeout": 3600},
        "algorithm": {"advantage": "grpo", "kl_coef": 0},
        "rollout": {"backend": "vllm", "prompts": 2, "samples": 2, "max_new_tokens": 4},
        "placement": {"device": "cpu", "learners": 1},
        "train": {"steps": 3},
    }
    lab.write("job.toml", job)
    lab.run("up")
    run = lab.json("submit", "job.toml", "--no-wait", "--force")["id"]
    until((lab.shared / "held").exists, 600, "step 2")
    assert set(ports.listening(lab["n1"])) == {"127.0.0.1"}
    stopped = lab.json("stop", run, "--timeout", "1", timeout=200)
    assert (stopped["status"], stopped["message"], stopped["checkpoint"]) == ("STOPPED", "", 1)
