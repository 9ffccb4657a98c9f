"""`make bench-ppo`: the built-in trainer and TRL's, one after the other, on the same work and cores.

Ours runs through `clusterctl submit` on one lab host, so Ray's costs count. TRL runs for a few steps as it
comes, and on every seed with the CPU settings that our learners make for themselves. The speed-up is against
the faster of the two.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from tests.lab import REPO, Lab, why_not

DEMO = REPO / "examples/demo"
WINDOW = 5  # steps over which the reward is averaged
STOCK_STEPS = 3
JOB = {
    "model": {"path": "distilbert/distilgpt2"},
    "data": {"train": "prompts.jsonl"},
    "reward": {"function": "reward.py:score"},
    "algorithm": {"kl_coef": 0.01, "lam": 0.9, "clip": 0.2, "value_clip": 0.5},
    "rollout": {"backend": "transformers", "prompts": 16, "max_new_tokens": 12, "temperature": 1.0},
    # TRL's loop does not clip gradients.
    "train": {"lr": 2e-4, "critic_lr": 2e-5, "ppo_epochs": 1, "max_grad_norm": 1e9, "precision": "fp32"},
    "placement": {"device": "cpu"},
    "checkpoint": {"every": 0},
}


Run = list[dict[str, float]]  # the metrics of each step


@dataclass(frozen=True)
class Result:
    name: str
    runs: list[Run]  # one for each seed

    @property
    def speed(self) -> float:
        """Response tokens a second, over all runs. The first step of each warms up."""
        steps = [step for run in self.runs for step in run[1:]]
        return sum(step["response/tokens"] for step in steps) / sum(step["time/step"] for step in steps)

    def row(self, target: float) -> str:
        memory = max(run[-1]["memory/learner"] for run in self.runs) / 2**30
        speed = f"{self.name:<24}{self.speed:>10.1f}{memory:>10.2f}"
        if len(self.runs[0]) < WINDOW:
            return speed
        rewards = [reward(run) for run in self.runs]
        final = f"{fmean(rewards):.2f} ({' '.join(f'{one:.2f}' for one in rewards)})"
        return f"{speed}   {final:<26}{', '.join(time_to(target, run) for run in self.runs)}"


def reward(run: Run) -> float:
    return fmean(step["reward/mean"] for step in run[-WINDOW:])


def time_to(target: float, run: Run) -> str:
    for end in range(WINDOW, len(run) + 1):
        if reward(run[:end]) >= target:
            return f"{sum(step['time/step'] for step in run[:end]):.0f} s"
    return "not reached"


def prompts() -> str:
    """The demo's, each after up to 9 whole sentences: real prompts differ in length."""
    rng = random.Random(0)
    starts = [json.loads(line)["prompt"] for line in (DEMO / "train.jsonl").read_text().splitlines()]
    things = ["boat", "garden", "lamp", "horse", "letter", "window"]

    def story(start: str) -> str:
        return (
            "".join(f"{other} {rng.choice(things)}. " for other in rng.sample(starts, rng.randrange(10)))
            + start
        )

    return "".join(json.dumps({"prompt": story(start)}) + "\n" for start in starts)


def job(steps: int, seed: int) -> dict:
    return JOB | {"train": JOB["train"] | {"steps": steps, "seed": seed}}


def read(file: Path) -> Run:
    return [json.loads(line) for line in file.read_text().splitlines()]


def ours(jobs: list[dict], cores: int) -> list[Run]:
    with Lab(1) as lab:
        lab.inventory(nodes={"n1": {"cpus": cores}}, env={"OMP_NUM_THREADS": str(cores)})
        lab.write("prompts.jsonl", prompts())
        lab.write("reward.py", (DEMO / "reward.py").read_text())
        lab.run("up")
        runs = []
        for settings in jobs:
            lab.write("job.toml", settings)
            run = lab.json("submit", "job.toml", timeout=3600)
            runs.append(read(lab.run_dir(run["id"]) / "metrics.jsonl"))
        return runs


def trl(settings: dict, cores: int, tuned: bool) -> Run:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "prompts.jsonl").write_text(prompts())
        (folder / "job.json").write_text(json.dumps(settings | {"tuned": tuned}))
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.ppo_trl", folder],
            env=os.environ | {"OMP_NUM_THREADS": str(cores), "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=3600,
        )
        if done.returncode:
            sys.exit(f"TRL failed:\n{done.stderr}")
        return read(folder / "metrics.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument(
        "--target", type=float, default=0.4, help=f"the mean reward of {WINDOW} steps to reach"
    )
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first only warms up")
    if options.seeds < 1 or options.seed < 0:
        parser.error("--seeds must be 1 or more, and --seed 0 or more")
    if reason := why_not():
        sys.exit(reason)
    cores = len(os.sched_getaffinity(0))
    jobs = [job(options.steps, options.seed + index) for index in range(options.seeds)]

    def shown(result: Result) -> Result:
        print(result.row(options.target), flush=True)
        return result

    print(f"{JOB['model']['path']}, PPO with a critic and a reference, fp32, {cores} cores")
    heads = f"{'tokens/s':>10}{'peak GiB':>10}   {'final reward (by seed)':<26}to reward {options.target}"
    print(f"{'':<24}{heads}", flush=True)
    peers = [
        shown(Result("TRL", [trl(job(min(STOCK_STEPS, options.steps), options.seed), cores, tuned=False)])),
        shown(Result("TRL, our CPU settings", [trl(settings, cores, tuned=True) for settings in jobs])),
    ]
    speed = shown(Result("clusterctl", ours(jobs, cores))).speed
    print(f"speed-up {speed / max(peer.speed for peer in peers):.2f}")


if __name__ == "__main__":
    main()
