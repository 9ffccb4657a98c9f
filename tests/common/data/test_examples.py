import json
from pathlib import Path

import pytest

from clusterctl.common.config.load import read_toml, validate
from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.data.hub import model_folder
from clusterctl.control.engines.base import Capacity
from clusterctl.control.engines.builtin import prepare

EXAMPLES = Path(__file__).parents[3] / "examples"
GSM8K = Path(__file__).parents[4] / "shared/data/gsm8k"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def place(name, gpus):
    job = validate(PpoJob, read_toml(EXAMPLES / name), name)
    return prepare(job, [Capacity(f"n{index}", 32, count) for index, count in enumerate(gpus)])


@pytest.mark.parametrize(
    ("name", "gpus", "roles"),
    [
        ("gsm8k.toml", [1], (1, 0, 1)),
        ("simplerl-1.5b.toml", [6], (2, 2, 2)),
        ("simplerl-1.5b.toml", [4, 2], (2, 2, 2)),
        ("dapo.toml", [8], (8, 0, 8)),
        ("simplerl-7b.toml", [8] * 4, (8, 8, 16)),
    ],
)
def test_an_example_fills_its_cluster(name, gpus, roles):
    launch = place(name, gpus)
    layout = launch.job.placement
    assert (layout.learners, layout.critics, layout.engines) == roles
    assert sum(bundle["GPU"] for bundle in launch.bundles) == sum(gpus)


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
def test_the_gsm8k_job_runs_a_few_steps(make_lab):
    model_folder(SMALL)  # the lab has no way out, and sees this machine's cache
    lab = make_lab(1)
    for file in (EXAMPLES / "gsm8k.toml", GSM8K / "train.jsonl", GSM8K / "test.jsonl"):
        lab.write(file.name, file.read_text())
    smaller = (
        f"model.path={SMALL} data.train=train.jsonl data.eval=test.jsonl data.max_eval_prompts=8 "
        "data.max_prompt_tokens=100 rollout.prompts=8 rollout.max_new_tokens=96 train.batch=4 "
        "train.steps=3 checkpoint.every=0 checkpoint.keep=0"
    )
    lab.run("up")
    run = lab.json("submit", "gsm8k.toml", *(f"--set={setting}" for setting in smaller.split()), timeout=850)

    folder = lab.run_dir(run["id"])
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert metrics[-1]["kl"] > 0 and 0 <= metrics[-1]["eval/reward"] <= 1
    assert " of 7473 prompts are longer than" in (folder / "log.txt").read_text()
    samples = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
    assert samples[0]["prompt"].startswith("Janet") and {sample["reward"] for sample in samples} <= {0, 1}
    assert (folder / "model/model.safetensors").exists()
