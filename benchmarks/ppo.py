"""`make bench-ppo`: the built-in trainer and TRL's, one after the other, on the same work and cores.

Ours runs through `clusterctl submit` on one lab host, so Ray's costs count. TRL runs twice: as it comes, and
with the CPU settings that our learners make for themselves. The speed-up is against the faster of the two.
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
STOCK_STEPS = 4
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


@dataclass(frozen=True)
class Result:
    name: str
    steps: list[dict[str, float]]

    @property
    def speed(self) -> float:
        """Response tokens a second. The first step warms up."""
        tokens, seconds = (
            sum(step[key] for step in self.steps[1:]) for key in ("response/tokens", "time/step")
        )
        return tokens / seconds

    def row(self, target: float) -> str:
        rewards = [step["reward/mean"] for step in self.steps]
        ends = range(WINDOW, len(rewards) + 1)
        end = next((end for end in ends if fmean(rewards[end - WINDOW : end]) >= target), None)
        reached = f"not in {len(rewards)} steps"
        if end:
            seconds = sum(step["time/step"] for step in self.steps[:end])
            reached = f"{seconds:.0f} s, {end * JOB['rollout']['prompts']} samples"
        memory = self.steps[-1]["memory/learner"] / 2**30
        return (
            f"{self.name:<24}{self.speed:>10.1f}{memory:>10.2f}{fmean(rewards[-WINDOW:]):>13.2f}   {reached}"
        )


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


def read(file: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def ours(settings: dict, cores: int) -> Result:
    with Lab(1) as lab:
        lab.inventory(nodes={"n1": {"cpus": cores}}, env={"OMP_NUM_THREADS": str(cores)})
        lab.write("prompts.jsonl", prompts())
        lab.write("reward.py", (DEMO / "reward.py").read_text())
        lab.write("job.toml", settings)
        lab.run("up")
        run = lab.json("submit", "job.toml", timeout=3600)
        return Result("clusterctl", read(lab.run_dir(run["id"]) / "metrics.jsonl"))


def trl(name: str, settings: dict, cores: int, tuned: bool) -> Result:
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
        return Result(name, read(folder / "metrics.jsonl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--target", type=float, default=0.4, help=f"the mean reward of {WINDOW} steps to reach"
    )
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first only warms up")
    if reason := why_not():
        sys.exit(reason)
    cores = len(os.sched_getaffinity(0))
    settings = job(options.steps, options.seed)

    def shown(result: Result) -> Result:
        print(result.row(options.target), flush=True)
        return result

    print(f"{JOB['model']['path']}, PPO with a critic and a reference, fp32, {cores} cores")
    print(
        f"{'':<24}{'tokens/s':>10}{'peak GiB':>10}{'last reward':>13}   to reward {options.target}",
        flush=True,
    )
    peers = [
        shown(trl("TRL", job(min(STOCK_STEPS, options.steps), options.seed), cores, tuned=False)),
        shown(trl("TRL, our CPU settings", settings, cores, tuned=True)),
    ]
    speed = shown(ours(settings, cores)).speed
    print(f"speed-up {speed / max(peer.speed for peer in peers):.2f}")


if __name__ == "__main__":
    main()
