"""The upper clip, GSPO, CISPO and the overlong penalty in a whole step, against verl's numbers."""

import dataclasses
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch.testing import assert_close

from clusterctl.common.config.ppo import PpoJob
from clusterctl.common.config.training import Algorithm
from clusterctl.rewards.base import Grade
from clusterctl.trainer.model.forward_pass import ForwardPass
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.batch import RolloutBatch
from clusterctl.trainer.workers.role_table import POLICY
from tests.trainer.inprocess import lines, resolve, train
from tests.trainer.objectives.steps import episode
from tests.trainer.objectives.test_algorithms import stored, table

VERL = stored("recipes")
TABLES = {name: table(rows) for name, rows in VERL["tables"].items()}


class StoredWorkers:
    """Ranks whose policy is the stored log-probs. Each token's id is its place in that table."""

    exact, forward_pass, backend, samplers = False, ForwardPass(), None, 1

    def __init__(self, job, ranks):
        self.job, self.ranks, self.new = job, ranks, TABLES["new"].clone().requires_grad_()

    def holder(self, role):
        return range(self.ranks)

    def start_forward(self, role, packs):
        known = TABLES["old" if role == POLICY else role].flatten()
        return lambda: [[known[pack.targets] for pack in share] for share in packs]

    def start_update(self, role, packs, divisor, rate):
        def policy(pack, *_):
            return self.new.flatten()[pack.targets][None]

        results = []
        for share in packs:
            sums = Counter()
            for pack in share:
                loss, _, metrics = Ppo(self.job).loss(role, policy, pack)
                (loss.sum() / divisor).backward()
                sums.update({name: metric.sum().item() for name, metric in metrics.items()})
            results.append(SimpleNamespace(sums=sums, grad_norm=0.0))
        return lambda: results


def take_step(settings, algorithm, ranks=1, train=None, **replaced):
    rollout = {"prompts": 2, "samples": 4, "max_new_tokens": VERL["longest"]}
    algorithm = VERL["algorithm"] | {"advantage": "dr_grpo", "max_mismatch": 9.0} | algorithm
    job = resolve(settings, algorithm=algorithm, rollout=rollout, train=train or {})
    workers, ppo, episodes = StoredWorkers(job, ranks), Ppo(job), []
    for row, logprobs in enumerate(VERL["tables"]["sampled"]):
        tokens = [0, 0, *range(row * VERL["longest"], row * VERL["longest"] + len(logprobs))]
        episodes.append(episode(tokens, list(range(2, len(tokens))), row // 4, Grade(1.0), logprobs))
    prepared = ppo.prepare(workers, RolloutBatch(episodes), 1, 1, np.random.default_rng(0))
    prepared = dataclasses.replace(
        prepared, old_log_prob=TABLES["old"], recomputed=list(range(8)), **replaced
    )
    return prepared, ppo.update(workers, prepared), workers.new.grad


@pytest.mark.parametrize(("ranks", "train"), [(1, {}), (2, {"micro_tokens": 12}), (4, {"micro_batch": 1})])
@pytest.mark.parametrize("case", VERL["losses"], ids=lambda case: str([*case["algorithm"].values()]))
def test_the_loss_and_its_gradient_are_verls_on_any_ranks_and_micro_batches(settings, case, ranks, train):
    algorithm = case["algorithm"] | {"advantage": "grpo"}
    _, metrics, gradient = take_step(settings, algorithm, ranks, train, advantages=TABLES["advantages"])
    assert metrics["policy/loss"] == pytest.approx(case["loss"], abs=1e-6)
    assert metrics["policy/clipped"] == pytest.approx(case["clipped"]) and case["clipped"] > 0
    assert_close(gradient, table(case["gradient"]), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("case", VERL["overlong"])
def test_the_overlong_penalty_is_verls_and_reaches_the_advantages(settings, case):
    prepared, metrics, _ = take_step(settings, case["algorithm"])
    rewards = torch.tensor(case["rewards"]).view(2, 4)
    assert_close(prepared.returns[:, 0], rewards.flatten())
    assert_close(prepared.advantages[:, 0], (rewards - rewards.mean(1, keepdim=True)).flatten())
    assert metrics["reward/overlong"] == pytest.approx(rewards.mean().item() - 1)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gspo", "cispo"])
def test_each_loss_learns_and_the_penalty_stays_out_of_the_reward(settings, tmp_path, loss):
    algorithm = {"advantage": "grpo", "loss": loss, "overlong_tokens": 2, "overlong_penalty": 0.1}
    train(resolve(settings, algorithm=algorithm, train={"steps": 25}), tmp_path)
    first, *_, last = lines(tmp_path / "metrics.jsonl")
    assert first["reward/min"] == 0 > first["reward/overlong"]
    assert last["reward/mean"] > first["reward/mean"] + 0.3


@pytest.mark.parametrize(
    ("keys", "clips"),
    [
        ({"loss": "gspo"}, (3e-4, 4e-4)),
        ({"loss": "gspo", "clip_high": 1e-3}, (3e-4, 1e-3)),
        ({"loss": "gspo", "clip": 0.01}, (0.01, None)),
        ({"loss": "cispo"}, (0.2, None)),
    ],
)
def test_gspo_has_narrow_clips_unless_one_is_given(keys, clips):
    algorithm = Algorithm.model_validate(Algorithm.model_validate(keys).model_dump())
    assert (algorithm.clip, algorithm.clip_high) == clips


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"overlong_tokens": 7}, "overlong_tokens is 7, above rollout.max_new_tokens = 6; lower it"),
        ({"overlong_penalty": 0.5}, "overlong_penalty is 0.5, but algorithm.overlong_tokens is 0"),
    ],
)
def test_a_penalty_that_cannot_apply_is_refused(settings, keys, message):
    with pytest.raises(ValidationError, match=message):
        PpoJob.model_validate(settings | {"algorithm": keys})
