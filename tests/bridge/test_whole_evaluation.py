"""OpenRLHF evaluates on every held-out prompt, however few it trains on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from clusterctl.common.runfolder import protocol
from tests.control.engines.kit import inventory, planned
from tests.lab import REPO

SOURCES = REPO / ".build/trainer-sources"


@pytest.mark.skipif(not SOURCES.exists(), reason="run `make test-setup` first")
@pytest.mark.long
def test_the_limit_on_training_prompts_leaves_unconverted_evaluation_data_whole(tmp_path):
    for name, count in (("train", 30), ("eval", 20)):
        rows = [json.dumps({"input": f"{name} {number}"}) for number in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    plan = planned(
        inventory(8),
        engine="openrlhf",
        reward=None,
        data={"eval": "org/more"},
        rollout={"prompts": 8},
        train={"steps": 1},
    )
    (tmp_path / "openrlhf").symlink_to(SOURCES / "openrlhf")  # without the other packages there
    env = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        protocol.RUN_DIR: str(tmp_path),
    }
    script = Path(__file__).with_name("count_prompts.py")
    command = [sys.executable, script, tmp_path, *plan.demand.command[3:]]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    synchronous, asynchronous = json.loads(done.stdout.splitlines()[-1])
    assert synchronous == asynchronous == [8, 20, 8]
