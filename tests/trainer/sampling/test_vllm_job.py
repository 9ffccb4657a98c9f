import json
import tomllib
from statistics import fmean

import pytest

from clusterctl.data.hub import model_folder
from tests.lab import REPO, why_not

pytestmark = pytest.mark.vllm
STEPS = 25


def test_the_demo_learns_with_an_engine_on_another_host(request):
    assert why_not() is None  # and no skip: this is what `make test-vllm` is for
    job = tomllib.loads((REPO / "ppo.toml").read_text())
    model_folder(job["model"]["path"])  # the lab has no way out, and sees this machine's cache
    lab = request.getfixturevalue("make_lab")(2)
    for file in [REPO / "ppo.toml", *(REPO / "examples/demo").glob("*.*")]:
        lab.write(str(file.relative_to(REPO)), file.read_text())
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
