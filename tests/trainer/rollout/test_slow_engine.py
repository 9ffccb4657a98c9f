"""Two real engines, of which one is slowed to a third, through the installed command."""

from statistics import fmean

import pytest

from tests.lab.lab import merged
from tests.trainer import tiny
from tests.trainer.inprocess import lines

# Python imports this in every process of the job. A round takes 20 ms or more; thrice that on engine 1.
SLOWS = """
import sys, time

def paced(engine, step):
    def call(*args):
        start = time.perf_counter()
        result = step(*args)
        seconds = time.perf_counter() - start
        time.sleep(max(0.02, seconds) * (1 + 2 * engine.spec.index) - seconds)
        return result
    return call

if sys.orig_argv[1].endswith("default_worker.py"):
    from clusterctl.trainer.workers.process import WorkerProcess
    def call(process, kind, method, *args, call=WorkerProcess.call, **named):
        result, engine = call(process, kind, method, *args, **named), process.held
        if method == "construct" and kind.__name__ == "VllmEngine":
            engine.running.step_core = paced(engine, engine.running.step_core)
        if method == "construct" and kind.__name__ == "TransformersEngine":
            engine.model.get_input_embeddings().register_forward_hook(paced(engine, lambda *_: None))
        return result
    WorkerProcess.call = call
"""
STEPS = 12


@pytest.mark.parametrize(
    ("backend", "lag"),
    [
        pytest.param("transformers", 0, marks=pytest.mark.slow),
        pytest.param("vllm", 1, marks=pytest.mark.vllm),
    ],
)
def test_it_gets_about_a_third_of_the_others_work(make_lab, backend, lag):
    lab = make_lab(1)
    job = tiny.save_task(lab.shared / "task", "/mnt/shared/task")
    if backend == "vllm":  # which has no kernel for smaller heads
        tiny.save_model(lab.shared / "task/model", "llama", hidden_size=128)
    (lab.shared / "sitecustomize.py").write_text(SLOWS)
    for file in lab.shared.rglob("*"):
        file.chmod(0o755)
    changes = {
        "algorithm": {"advantage": "grpo"},
        "rollout": {"backend": backend, "lag": lag, "prompts": 8, "samples": 4, "max_new_tokens": 40},
        "train": {"steps": STEPS, "batch": 32, "lr": 1e-6},
        "placement": {"mode": "split", "learners": 1, "engines": 2, "cpus": 1},
        "env": {"PYTHONPATH": "/mnt/shared"},
    }
    lab.inventory(nodes={"n1": {"cpus": 4}})
    lab.write("job.toml", merged(job, changes))
    lab.run("up")
    folder = lab.run_dir(lab.json("submit", "job.toml", timeout=400)["id"])

    metrics, log = lines(folder / "metrics.jsonl"), (folder / "log.txt").read_text()
    fast, slow = (fmean(line[f"rollout/share/{at}"] for line in metrics[STEPS // 2 :]) for at in (0, 1))
    print(
        f"the slow engine has {slow / fast:.2f} of the other's tokens",
        [line for line in log.splitlines() if "speeds" in line],
    )
    assert log.count("faster ones now get more prompts") == 1
    assert 0.22 < slow / fast < 0.48
    assert max(line.get("rollout/gap", 0) for line in metrics) < 1e-3
