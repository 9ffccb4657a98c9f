"""The product works when installed outside the checkout, on the oldest Python and on a new one."""

import os
import sys

import pytest

from tests.lab.lab import REPO
from tests.lab.machine import run

UV = f"{sys.prefix}/bin/uv"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_init_play_up_submit_down(make_lab, tmp_path, source):
    """CLUSTERCTL_TEST_PYTHON names another interpreter for the laptop."""
    if source == "wheel":
        run([UV, "build", "-q", "--out-dir", tmp_path, REPO])  # by way of the source archive
    package = next(tmp_path.glob("*.whl"), f"clusterctl @ git+file://{REPO}")
    install = tmp_path / "install"
    run([UV, "venv", "-q", "-p", os.environ.get("CLUSTERCTL_TEST_PYTHON", sys.executable), install])
    run([UV, "pip", "install", "-q", "--compile-bytecode", "-p", install, package])
    lab = make_lab(2, control=install)
    (lab.home / "inventory.toml").unlink()
    for node in lab.hosts.values():
        node.sh(f"ln -s {lab.runtime} env")
    lab.run("init", "n[1-2]")
    assert (lab.home / "examples/demo/reward.py").is_file()
    assert (lab.home / "grpo/train.jsonl").is_file()
    assert lab.json("play", "runtime")["changed"] == 0
    lab.run("up")
    lab.write(
        "job.toml",
        {"engine": "command", "command": "python -c 'import clusterctl.common.data.prompts; print(6 * 7)'"},
    )
    assert "\n42\n" in lab.run("submit", "job.toml").stdout
    assert lab.json("down")["stopped"] == ["n1", "n2"]
