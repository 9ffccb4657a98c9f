"""Learners on two hosts make the update that one learner makes, and that plain PyTorch makes."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

from clusterctl.trainer import packing
from clusterctl.trainer.packing import Pack
from tests.trainer import tiny, zero_rank
from tests.trainer.inprocess import LocalLearner, resolve
from tests.trainer.zero_rank import ROLES, tensors

FULL = {f"stage {stage}": {"zero_stage": stage} for stage in range(4)} | {
    "stage 2, offload": {"zero_stage": 2, "offload": True},
    "stage 3, offload, checkpointing": {"zero_stage": 3, "offload": True, "gradient_checkpointing": True},
}
LORA = {f"stage {stage}, LoRA": {"zero_stage": stage, "lora_rank": 3} for stage in (2, 3)}
BF16 = {f"stage {stage}, bf16": {"zero_stage": stage, "precision": "bf16"} for stage in range(4)}
CASES = FULL | LORA | BF16

PAIRS = tiny.pairs(8)
TOKENS = sum(len(response) for _, response in PAIRS)
RATE, MAX_NORM, DECAY, KL_COEF = 1e-3, 0.5, 0.1, 0.3
PLAN = packing.plan({row: sum(map(len, pair)) for row, pair in enumerate(PAIRS)}, 2, 20)


def columns(row):
    noise = torch.randn(3, len(PAIRS[row][1]), generator=torch.Generator().manual_seed(row))
    old = noise[0] / 4 - 3.2
    table = {"old": old, "sampled": old + 0.1, "reference": old - 0.2}
    return table | {"advantages": noise[1], "returns": noise[2] + 1, "values": 0 * old}


def pack(rows):
    joined = {name: torch.cat([columns(row)[name] for row in rows]) for name in columns(0)}
    return Pack.of([PAIRS[row] for row in rows], **joined)


def job(settings, train):
    train = {"max_grad_norm": MAX_NORM, "weight_decay": DECAY} | train
    return resolve(
        settings, train=train, algorithm={"kl_in": "loss", "kl_estimator": "k2", "kl_coef": KL_COEF}
    )


@pytest.fixture(scope="module")
def alone(settings):
    """By LoRA rank: what one learner finds, with the whole batch in one pack."""
    found = {}
    for rank in (0, 3):
        learner = LocalLearner(job(settings, {"lora_rank": rank}), 0, 1)
        learner.load("", 0, ROLES)
        found[rank] = zero_rank.work(
            learner, [pack(list(chain(*chain(*PLAN))))], {"tokens": TOKENS, "rate": RATE}
        )
    return found


@pytest.fixture(scope="module")
def ranks(make_module_lab, alone):
    """For each of two ranks, what it found in each case."""
    lab = make_module_lab(2)
    shutil.copytree(Path(__file__).parents[2] / "clusterctl", lab.shared / "clusterctl")
    shutil.copy(zero_rank.__file__, lab.shared)
    settings = tiny.save_task(lab.shared, "/mnt/shared")
    common = {"tokens": TOKENS, "rate": RATE, "packs": [[pack(rows) for rows in share] for share in PLAN]}
    assert len(PLAN[0]) > 1
    orders = {
        name: common
        | {"job": job(settings, train).model_dump(), "first": alone[train.get("lora_rank", 0)]["first"]}
        for name, train in CASES.items()
    }
    torch.save(orders, lab.shared / "orders.pt")

    def run(rank):
        command = f"{lab.runtime}/bin/python /mnt/shared/zero_rank.py /mnt/shared {rank} {lab['n1'].ip}"
        lab[f"n{rank + 1}"].sh(
            command, env={"GLOO_SOCKET_IFNAME": "ib0", "OMP_NUM_THREADS": "1"}, timeout=240
        )
        return torch.load(lab.shared / f"results{rank}.pt")

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, range(2)))


@pytest.fixture(scope="module")
def pytorch(settings):
    """The same two steps, a sequence at a time, with nothing of the trainer's."""
    folder = settings["model"]["path"].removeprefix("node:")
    policy = torch.nn.ModuleDict({"model": transformers.AutoModelForCausalLM.from_pretrained(folder)})
    critic = torch.nn.ModuleDict(
        {"backbone": transformers.AutoModel.from_pretrained(folder), "value": torch.nn.Linear(32, 1)}
    )
    for parameter in critic.value.parameters():
        torch.nn.init.zeros_(parameter)

    def policy_loss(prompt, response, given):
        logprobs = tiny.plain_logprobs(policy.model, prompt, response)
        ratio, advantages = (logprobs - given["old"]).exp(), given["advantages"]
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        gain = torch.where(advantages < 0, torch.maximum(gain, 3 * advantages), gain)
        weight = (given["old"] - given["sampled"]).exp()
        return -gain * weight + KL_COEF * (logprobs - given["reference"]) ** 2 / 2

    def critic_loss(prompt, response, given):
        states = critic.backbone(torch.tensor([prompt + response])).last_hidden_state[0, len(prompt) - 1 : -1]
        return (critic.value(states)[:, 0] - given["returns"]) ** 2 / 2  # the values stay inside the clip

    state, norms = {}, [{}, {}]
    for role, model, loss in (("policy", policy, policy_loss), ("critic", critic, critic_loss)):
        adam = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY)
        for norm in norms:
            adam.zero_grad()
            (sum(loss(*pair, columns(row)).sum() for row, pair in enumerate(PAIRS)) / TOKENS).backward()
            norm[role] = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()
            assert norm[role] > MAX_NORM
            adam.step()
        for name, parameter in model.named_parameters():
            parts = {"weight": parameter.detach(), **adam.state[parameter]}
            state[f"{role} step"] = parts.pop("step")
            state |= {f"{role} {name}/{part}": tensor for part, tensor in parts.items()}
    return {"state": state, "norms": norms}


def assert_same_state(found, expected, error=1e-3):
    """Weights are judged against the size of a step, and Adam's moments against their own."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        scale = RATE * tensor.numel() ** 0.5 * 10 if name.endswith("/weight") else tensor.norm()
        assert (found[name] - tensor).norm() <= error * scale, name


@pytest.mark.parametrize("case", FULL | BF16)
def test_every_stage_makes_the_update_of_plain_pytorch(ranks, pytorch, case):
    error = 0.15 if case in BF16 else 1e-4
    for found in (rank[case] for rank in ranks):
        assert found["stage"] == CASES[case]["zero_stage"]
        assert_close(found["norms"], pytorch["norms"], rtol=error, atol=0)
        assert_same_state(tensors(found["state"]), pytorch["state"], error)


@pytest.mark.parametrize("case", FULL | LORA)
def test_two_learners_find_what_one_does(ranks, alone, case):
    one = alone[CASES[case].get("lora_rank", 0)]
    assert_same_state(tensors(ranks[0][case]["state"]), tensors(one["state"]))
    for name in ("reference", "logprobs"):
        found = torch.cat([part for rank in ranks for part in rank[case][name]])
        assert_close(found, one[name][0], atol=1e-4, rtol=0)
    weights = (safetensors.torch.load(found["weights"]) for found in (ranks[0][case], one))
    assert_close(*weights, atol=RATE / 10, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_every_stage_goes_on_from_the_state_of_one_learner(ranks, alone, case):
    expected = tensors(alone[CASES[case].get("lora_rank", 0)]["state"])
    assert_same_state(tensors(ranks[1][case]["resumed"]), expected, 0.15 if case in BF16 else 1e-3)
