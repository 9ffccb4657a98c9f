"""Runs a case by either trainer, on all the cores that this process may use."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.beside_trl.cases import Row
from clusterctl.trainer.rollout.prompt_set import ORDER
from tests.lab import REPO, Lab

CORES = len(os.sched_getaffinity(0))
TIMEOUT = 3600
STEPS = REPO / ".build/bench-trl.jsonl"

Run = list[dict[str, float]]  # the metrics of each step


def start(lab: Lab) -> None:
    lab.inventory(nodes={"n1": {"cpus": CORES}}, env={"OMP_NUM_THREADS": str(CORES)})
    lab.write("reward.py", Path(__file__).with_name("reward.py").read_text())
    lab.run("up")


def ours(lab: Lab, job: dict[str, Any], rows: list[Row]) -> Run:
    lab.write("rows.jsonl", _lines(rows))
    lab.write("job.toml", job)
    run = lab.json("submit", "job.toml", timeout=TIMEOUT)
    return _read(lab.run_dir(run["id"]))


def trl(job: dict[str, Any], rows: list[Row], pass_size: int) -> Run:
    """TRL gets the rows in the order into which our trainer shuffles them."""
    order = np.random.default_rng([job["train"]["seed"], ORDER, 0]).permutation(len(rows))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "rows.jsonl").write_text(_lines([rows[index] for index in order]))
        (folder / "job.json").write_text(
            json.dumps(job | {"trl": {"per_device_train_batch_size": pass_size}})
        )
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.beside_trl.peer", folder],
            env=os.environ | {"OMP_NUM_THREADS": str(CORES), "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        if done.returncode:
            sys.exit(f"TRL failed:\n{done.stderr}")
        return _read(folder)


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _read(folder: Path) -> Run:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
