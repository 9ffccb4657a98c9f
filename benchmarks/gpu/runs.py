"""One run: a cluster of its own on this machine, `submit`, and a watch on its metrics and on memory."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks.gpu import verl_tuning
from benchmarks.gpu.machine import Gpus, memory_used
from benchmarks.gpu.results import OURS, VERL, Result, Run, cycle
from benchmarks.gpu.work import Work
from clusterctl.common.runfolder import protocol
from clusterctl.common.runfolder.records import Metrics
from clusterctl.node.runs import run_state
from tests.gpu_check import gpu_memory
from tests.gpu_check.gpu_clusters import Cluster
from tests.gpu_check.gpu_rows import Failed
from tests.lab import REPO

BUILD_SECONDS = 4 * 3600  # verl's preset compiles flash-attn
POLL_SECONDS = 0.25
CPU_VLLM = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}


@dataclass(frozen=True)
class Limits:
    steps: int  # to measure, as far as the run's share of the time allows
    share: float  # when that ends, by time.monotonic(); a run goes on until it has measured one cycle
    deadline: float  # when the whole benchmark ends


@dataclass(frozen=True)
class Bench:
    folder: Path  # holds the run folders, commands.log and verl's preset
    gpus: Gpus | None
    verl_env: Path | None
    own: dict[str, list[str]]  # the user's settings for each trainer

    def prepare(self) -> None:
        """Has `up` build verl's preset, unless there is an environment for it."""
        if not self.verl_env:
            print("Building verl's environment, unless it is there. That is not timed.", flush=True)
            with self.cluster(VERL, BUILD_SECONDS):
                pass

    def inventory(self, trainer: str) -> dict[str, Any]:
        node: dict[str, Any] = {"host": "local", "data_dir": str(self.folder)}
        node["gpus"] = self.gpus.indices if self.gpus else int(trainer == VERL)  # a logical one
        runtime = {"python": sys.executable}
        env = {"HF_HUB_OFFLINE": "1"}
        if trainer == VERL:
            runtime = {"python": f"{self.verl_env}/bin/python"} if self.verl_env else {"preset": "verl"}
            # It reserves three CPUs a GPU and nine for its queue, and would not start on a small machine.
            node["cpus"] = max(os.cpu_count() or 1, 3 * (len(self.gpus.indices) if self.gpus else 1) + 9)
        if not self.gpus:
            env |= CPU_VLLM | {"OMP_NUM_THREADS": "1"}
            env |= (
                _verl_on_cpus()["env"] | {"PYTHONPATH": str(REPO / "tests/control/engines")}
                if trainer == VERL
                else {}
            )
        return {"cluster": {"name": "bench-gpu"}, "runtime": runtime, "env": env, "nodes": {"here": node}}

    def settings(self, run: Run, work: Work) -> list[str]:
        if run.trainer == OURS:
            return [*work.settings, f"rollout.lag={run.lag}", *self.own[OURS]]
        options = verl_tuning.options(work, run.lag, self.gpus, self.has_liger())
        options |= {} if self.gpus else _verl_on_cpus()["job"]["extra"]
        return [*work.settings, *verl_tuning.settings(options), *self.own[VERL]]

    def has_liger(self) -> bool:
        if not self.gpus or not self.verl_env:  # they need a GPU, and the preset has them
            return bool(self.gpus)
        look = "import importlib.util as i; raise SystemExit(not i.find_spec('liger_kernel'))"
        return subprocess.run([self.verl_env / "bin/python", "-c", look], timeout=60).returncode == 0

    @contextmanager
    def cluster(self, trainer: str, seconds: float) -> Iterator[Cluster]:
        """Taking it down ends the run, with no time spent on saving a model, and frees the GPUs."""
        cluster = Cluster(self.folder / "inventory.toml", self.folder)
        cluster.inventory.write_text(tomlkit.dumps(self.inventory(trainer)))
        try:
            cluster.call("up", timeout=seconds)
            yield cluster
        finally:
            cluster.call("down", "--force")

    def measure(self, run: Run, work: Work, limits: Limits) -> Result:
        if time.monotonic() >= limits.deadline:
            raise Failed("no time was left for it; raise --minutes, or choose a part with --only or --lags")
        flags = [f"--set={setting}" for setting in self.settings(run, work)]
        with self.cluster(run.trainer, limits.deadline - time.monotonic()) as cluster:
            readings = [memory_used(self.gpus)]
            began = time.monotonic()
            first = 0.0
            folder = self.folder / "runs" / cluster.call("submit", "--no-wait", work.file, *flags)["id"]
            for steps in follow(folder, cycle(run.lag), limits):
                readings.append(memory_used(self.gpus))
                first = first or (time.monotonic() - began if steps else 0.0)
        return Result(steps[cycle(run.lag) :], work.job.rollout.sequences, first, gpu_memory.peak(readings))


def follow(folder: Path, length: int, limits: Limits) -> Iterator[list[Metrics]]:
    """Yields the run's steps so far, a few times a second, and last its whole cycles of that `length`."""
    while True:
        state = json.loads(_text(folder / run_state.COPY) or "{}")
        steps = [json.loads(line) for line in _text(folder / protocol.METRICS).split("\n")[:-1]]
        whole = steps[: len(steps) // length * length]
        now = time.monotonic()
        another = sum(step["time/step"] for step in whole[-length:]) if whole == steps else 0
        if len(whole) > length and (len(whole) - length >= limits.steps or now + another > limits.share):
            yield whole
            return
        yield steps
        if state.get("status") in run_state.ENDED:
            raise Failed(f"{state['message'] or 'it ended early'}; see {folder / protocol.LOG}")
        if now > limits.deadline:
            raise Failed(f"the time ran out after {len(steps)} steps; raise --minutes, or choose a part")
        time.sleep(POLL_SECONDS)


def _text(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def _verl_on_cpus() -> dict[str, Any]:
    from tests.control.engines.test_real_trainers import ON_CPUS  # needs pytest, which a GPU machine may lack

    return ON_CPUS[VERL]
