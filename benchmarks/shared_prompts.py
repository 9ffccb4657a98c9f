"""`make bench-shared-prompts`: a PPO step on shared prompts, beside one on as many distinct prompts.

Both run in this process, in turn, through the trainer's own objective and learner. A step has the passes of
the reference and the critic, and the updates of the policy and the critic with their optimizer steps.
"""

import argparse
import math
import os
import sys
import time
from statistics import median

import numpy as np
import torch

from clusterctl.common.config.ppo import PpoJob
from clusterctl.rewards.base import Grade
from clusterctl.trainer.model import networks
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.rollout.passes import Passes
from clusterctl.trainer.workers.role_table import POLICY
from clusterctl.trainer.workers.worker_groups import Workers
from tests.trainer.inprocess import resolve
from tests.trainer.objectives.steps import episode, workers_of

MODEL = "distilbert/distilgpt2"
PROMPT = 256
SAMPLES = 8
RESPONSE = 16
VOCABULARY = 1000  # the ids that are drawn
MOST_TIME = 1 / 3
MOST_ERROR = 1e-3


def job_of(model: str, groups: int) -> PpoJob:
    return resolve(
        {
            "model": {"path": model},
            "data": {"train": "unread.jsonl", "max_prompt_tokens": PROMPT},
            "reward": {"rule": "math"},
            "algorithm": {"max_mismatch": 1e9},  # no sampler drew these tokens
            "rollout": {"prompts": groups, "samples": SAMPLES, "max_new_tokens": RESPONSE},
        }
    )


def batch_of(groups: int, shared: bool) -> RolloutBatch:
    rng = np.random.default_rng(0)
    tokens = rng.integers(VOCABULARY, size=(groups * SAMPLES, PROMPT + RESPONSE))
    if shared:
        tokens[:, :PROMPT] = tokens[::SAMPLES, :PROMPT].repeat(SAMPLES, 0)
    places = list(range(PROMPT, PROMPT + RESPONSE))
    rows = enumerate(tokens.tolist())
    return RolloutBatch([episode(ids, places, row // SAMPLES, Grade(rng.random())) for row, ids in rows])


def seconds(workers: Workers, batch: RolloutBatch) -> float:
    ppo = Ppo(workers.job)
    start = time.perf_counter()
    ppo.update(workers, ppo.prepare(workers, batch, 1, 1, np.random.default_rng(0)))
    return time.perf_counter() - start


def gradient_error(workers: Workers) -> float:
    """Of the policy's gradient on one group, relative to that with a copy of the prompt for each sample."""
    policy = networks.Policy(networks.load(workers.job.model.path, torch.float32, torch.device("cpu")))
    batch = batch_of(1, shared=True)
    rows = list(range(SAMPLES))
    advantages = torch.randn(batch.mask.shape, generator=torch.Generator().manual_seed(0))
    [shared] = Passes(workers, batch).plan(POLICY, rows).packs(advantages=advantages)
    sequences = [episode.sequences[0] for episode in batch.episodes]
    copied = [
        Pack.from_sequences([(one.tokens, one.places) for one in sequences], advantages=advantages.flatten())
    ]
    found, expected = (
        torch.autograd.grad(
            sum(policy(pack, 1.0)[0] @ pack.columns["advantages"] for pack in packs), [*policy.parameters()]
        )
        for packs in (shared, copied)
    )
    errors = [(one - other).norm() for one, other in zip(found, expected, strict=True)]
    return math.hypot(*errors) / math.hypot(*(part.norm() for part in expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(options.groups, options.repeats) < 1:
        parser.error("--groups and --repeats must be 1 or more")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    workers = workers_of(job_of(options.model, options.groups))
    error = gradient_error(workers)
    seconds(workers, batch_of(options.groups, shared=True))  # warms up
    times = [
        [seconds(workers, batch_of(options.groups, shared)) for shared in (True, False)]
        for _ in range(options.repeats)
    ]
    shared, distinct = map(median, zip(*times, strict=True))
    print(
        f"{options.model}, {options.groups} x {SAMPLES} responses of {RESPONSE} tokens, prompts of {PROMPT}"
    )
    print(f"shared prompts {shared:.2f} s, distinct prompts {distinct:.2f} s; gradient error {error:.1e}")
    print(f"share of the time {shared / distinct:.2f}")
    if not (shared / distinct <= MOST_TIME and error <= MOST_ERROR):
        sys.exit(f"the time must be at most {MOST_TIME:.2f}, and the gradient's error at most {MOST_ERROR:g}")


if __name__ == "__main__":
    main()
