"""Each architecture, and engines that fail in a sync, through the installed command."""

import time

import peft
import pytest
from torch.testing import assert_close

from tests.lab.lab import merged
from tests.trainer import families, tiny
from tests.trainer.inprocess import outcome

PAIR = [3, 4, 5, 6, 7, 8, 9], [10, 11, 12, 13, 14, 15]
LORA = {"gemma3", "mixtral", "qwen3_5"}
# Python imports this in every process of the job. It acts in Ray's workers.
FAULTY_ENGINE = """
import functools, os, pathlib, sys, time
if sys.orig_argv[1].endswith("default_worker.py"):
    from clusterctl.trainer.sampling.transformers import TransformersEngine
    load = TransformersEngine._copy_in
    @functools.wraps(load)
    def load_once(self, tensors):
        if not hasattr(self, "loaded"):
            self.loaded = True
            return load(self, tensors)
        pathlib.Path("/mnt/shared/faults/time").write_text(str(time.time()))
        if os.environ["FAULT"] == "raise":
            raise KeyError("no such tensor")
    TransformersEngine._copy_in = load_once
"""


@pytest.fixture(scope="module")
def job(cluster):
    settings = tiny.save_task(cluster.shared, "/mnt/shared")
    # For some of Qwen's types, transformers joins the tiny tokenizer's words with no space.
    (cluster.shared / "reward.py").write_text(tiny.REWARD.replace(".split()", ""))
    split = {"mode": "split", "learners": 1, "engines": 1}
    return merged(settings, {"train": {"steps": 2}, "placement": split, "checkpoint": {"every": 0}})


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "gemma3" else pytest.mark.slow) for name in families.NAMED],
)
def test_it_trains_and_transformers_loads_what_is_fetched(cluster, job, name):
    base = families.save(cluster.shared / name, name)
    changes = {"model": {"path": f"node:/mnt/shared/{name}"}, "train": {"lora_rank": 4 * (name in LORA)}}
    cluster.write("job.toml", merged(job, changes))
    run = cluster.json("submit", "job.toml")["id"]
    cluster.run("fetch", run, f"runs/{name}")
    folder = cluster.home / "runs" / name

    [way] = [line for line in (folder / "log.txt").read_text().splitlines() if "forward pass: " in line]
    assert families.NAMED[name][3] in way
    if name != "phi3":  # its first tokens are sampled before the sequence grows past the RoPE's switch
        assert all(line["rollout/gap"] < 1e-4 for line in outcome(folder))
    trained = tiny.plain_logprobs(families.plain(folder / "model", name), *PAIR)
    assert (trained - tiny.plain_logprobs(families.plain(base, name), *PAIR)).abs().max() > 1e-3
    if name in LORA:
        adapted = peft.PeftModel.from_pretrained(families.plain(base, name), folder / "adapter")
        assert_close(tiny.plain_logprobs(adapted, *PAIR), trained, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("skip", "has stale or wrong values"),
        ("raise", "failed in the weight sync with KeyError: 'no such tensor'"),
    ],
)
def test_an_engine_that_fails_in_a_sync_ends_the_run_with_the_cause(cluster, job, fault, cause):
    faults = cluster.shared / "faults"
    faults.mkdir(exist_ok=True)
    faults.chmod(0o777)
    (faults / "sitecustomize.py").write_text(FAULTY_ENGINE)
    cluster.write("job.toml", job | {"env": {"PYTHONPATH": "/mnt/shared/faults", "FAULT": fault}})
    done = cluster.run("submit", "job.toml", code=1)
    assert time.time() - float((faults / "time").read_text()) < 30
    assert cause in done.stderr and "step 2/2" not in done.stdout
