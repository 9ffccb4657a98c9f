"""Learners that split the policy by ZeRO-3 feed engines on several hosts, through the installed command."""

import pytest

from tests.lab.lab import merged
from tests.trainer import tiny
from tests.trainer.inprocess import lines

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["split", "shared"])
def test_only_patches_cross_the_network(cluster, mode):
    changes = {
        "train": {"steps": 3, "zero_stage": 3, "lr": 1e-3},
        "placement": {"mode": mode, "learners": 2, "engines": 2, "cpus": 1},
        "checkpoint": {"every": 0},
    }
    cluster.write("job.toml", merged(tiny.save_task(cluster.shared, "/mnt/shared"), changes))
    folder = cluster.run_dir(cluster.json("submit", "job.toml")["id"])
    log, metrics = (folder / "log.txt").read_text(), lines(folder / "metrics.jsonl")
    assert len({line.split(" is on ")[1] for line in log.splitlines() if "note: sampler" in line}) == 2
    assert ("weight transfer: patches" in log) == (mode == "split") and "full weight sync" not in log
    assert [line["sync/bytes"] > 0 for line in metrics] == [False, mode == "split", mode == "split"]
    assert max(line["rollout/gap"] for line in metrics) < 1e-4 < metrics[-1]["kl"]
