"""Runs with and without a lag, on a task whose response lengths have a long tail.

The real vLLM samples from a random model of two layers, in this process. One word in 23 ends a response, and
the reward is the share of its words that are among the first ten letters, which favours no length.
"""

import argparse
import contextlib
import io
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch

from clusterctl.trainer import loop
from clusterctl.trainer.sampling import vllm
from tests.trainer import tiny
from tests.trainer.inprocess import lines, resolve, sender, train

__all__ = ["ENGINE", "sender"]
ENGINE = vllm.ENGINE  # this module is the back end
REWARD = """\
def score(response):
    words = response.split()
    return sum(word in set("abcdefghij") for word in words) / len(words) if words else 0.5
"""
STEPS = 30
MORE_STEPS = 33
ALIVE: list[object] = []  # an engine that ends takes the process group with it
Line = dict[str, float]


def save_task(folder: Path, rate: float) -> dict:
    settings = tiny.save_task(folder)
    shape = {"hidden_size": 128, "max_position_embeddings": 512, "initializer_range": 0.02}
    tiny.save_model(folder / "model", "llama", **shape, tie_word_embeddings=False, attention_dropout=0.0)
    rng = random.Random(0)
    for name, count in (("train", 1024), ("eval", 64)):
        rows = [{"prompt": " ".join(rng.choices(tiny.WORDS[2:], k=6))} for _ in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    return settings | {
        "algorithm": {"advantage": "grpo", "kl_coef": 0.0},
        "rollout": {
            "prompts": 16,
            "samples": 4,
            "max_new_tokens": 192,
            "eval_temperature": 1.0,
            "eval_samples": 4,
        },
        "train": {"lr": rate},
        "checkpoint": {"every": 0},
    }


def run(settings: dict, folder: Path, lag: int, seed: int) -> list[Line]:
    """A lagged run is evaluated after as many steps as the other, and after a tenth more."""
    keys = {"seed": seed, "steps": MORE_STEPS if lag else STEPS, "eval_every": STEPS}
    job = resolve(settings, rollout={"lag": lag, "backend": "vllm"}, train=keys)
    with contextlib.redirect_stdout(io.StringIO()):
        ALIVE.append(train(job, folder))
    return lines(folder / "metrics.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lags", type=int, nargs="+", default=[1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--lr", type=float, default=2e-4, help="1e-12 compares lengths under one policy")
    options = parser.parse_args()
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_CPU_OMP_THREADS_BIND="nobind")
    torch.set_num_threads(1)
    vllm.CPU_CACHE_BYTES = 256 << 20
    print("seed  lag  rounds for a token  mean length  held-out reward: before, at 30, at 33")
    with tempfile.TemporaryDirectory() as name, mock.patch.object(loop, "choose_backend") as choice:
        choice.return_value, settings = sys.modules[__name__], save_task(Path(name), options.lr)
        for seed in options.seeds:
            costs = []
            for lag in [0, *options.lags]:
                found = run(settings, Path(name, f"{seed}-{lag}"), lag, seed)
                # Without a lag, a step takes at least a round for each token of its longest response.
                rounds = sum(line["rollout/rounds" if lag else "response/longest"] for line in found)
                costs.append(rounds / sum(line["response/tokens"] for line in found))
                length = fmean(line["response/length"] for line in found[:STEPS])
                rewards = [
                    found[0]["initial/reward"],
                    *(one["eval/reward"] for one in found if "eval/reward" in one),
                ]
                scores = "  ".join(f"{reward:.3f}" for reward in rewards)
                print(
                    f"{seed:4}  {lag:3}  {costs[-1] / costs[0]:18.2f}  {length:11.1f}  {scores}", flush=True
                )


if __name__ == "__main__":
    main()
