"""Learners on two hosts make the update that one learner makes, and that plain PyTorch makes."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

from clusterctl.trainer.model import packing
from clusterctl.trainer.model.packing import Pack
from tests.lab import copy_for_all
from tests.trainer import families, tiny
from tests.trainer.inprocess import learner_alone, resolve
from tests.trainer.workers import zero_rank
from tests.trainer.workers.zero_rank import tensors

FULL = {f"stage {stage}": {"zero_stage": stage} for stage in range(4)} | {
    "stage 2, offload": {"zero_stage": 2, "offload": True},
    "stage 3, offload, checkpointing": {"zero_stage": 3, "offload": True, "gradient_checkpointing": True},
}
LORA = {f"stage {stage}, LoRA": {"zero_stage": stage, "lora_rank": 3} for stage in (2, 3)}
BF16 = {f"stage {stage}, bf16": {"zero_stage": stage, "precision": "bf16"} for stage in range(4)}
CASES = FULL | LORA | BF16
DEFAULTS = {"fp32": 0, "bf16": 1}  # the stage of each precision
SUMMING = BF16 | {
    f"stage {stage}, bf16, offload": {"zero_stage": stage, "precision": "bf16", "offload": True}
    for stage in (1, 2, 3)
}
BF16_LORA = {"zero_stage": 3, "lora_rank": 3, "precision": "bf16"}
MICRO_BATCHES = 256
SPLIT = {  # under ZeRO-3
    "mixtral": {},
    "gemma3": {"lora_rank": 3},
    "qwen3_5": {},
    "deepseek_v3": {"lora_rank": 3},
}

PAIRS = tiny.pairs(8)
TOKENS = sum(len(response) for _, response in PAIRS)
RATE, MAX_NORM, DECAY, KL_COEF = 1e-3, 0.5, 0.1, 0.3
PLAN = packing.plan({row: sum(map(len, pair)) for row, pair in enumerate(PAIRS)}, 2, 20)


def columns(row):
    noise = torch.randn(3, len(PAIRS[row][1]), generator=torch.Generator().manual_seed(row))
    old = noise[0] / 4 - 3.2
    table = {"old_log_prob": old, "rollout_log_prob": old + 0.1, "ref_log_prob": old - 0.2}
    return table | {"advantages": noise[1], "returns": noise[2] + 1, "values": 0 * old}


def pack(rows):
    joined = {name: torch.cat([columns(row)[name] for row in rows]) for name in columns(0)}
    return Pack.of([PAIRS[row] for row in rows], **joined)


def liked(pairs):
    """A pack in which every token has the advantage 1."""
    ones = torch.ones(sum(len(response) for _, response in pairs))
    return Pack.of(pairs, advantages=ones, rollout_log_prob=-100 * ones)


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
        learner = learner_alone(job(settings, {"lora_rank": rank}))
        found[rank] = zero_rank.work(
            learner, [pack(list(chain(*chain(*PLAN))))], {"tokens": TOKENS, "rate": RATE}
        )
    return found


@pytest.fixture(scope="module")
def ranks(make_module_lab, alone):
    """For each of two ranks, what it found in each case."""
    lab = make_module_lab(2)
    copy_for_all(Path(__file__).parents[3] / "clusterctl", lab.shared)
    copy_for_all(zero_rank.__file__, lab.shared)
    settings = tiny.save_task(lab.shared, "/mnt/shared")
    common = {"tokens": TOKENS, "rate": RATE, "packs": [[pack(rows) for rows in share] for share in PLAN]}
    assert len(PLAN[0]) > 1
    cases = {
        name: common
        | {"job": job(settings, train).model_dump(), "first": alone[train.get("lora_rank", 0)]["first"]}
        for name, train in CASES.items()
    }
    for precision in DEFAULTS:
        default = job(settings, {"precision": precision}).model_dump()
        cases[f"default, {precision}"] = common | {"job": default, "function": "steps"}
    cases["bf16, LoRA"] = common | {"job": job(settings, BF16_LORA).model_dump(), "function": "steps"}
    for name, train in SPLIT.items():
        families.save(lab.shared / name, name)
        train = train | {"zero_stage": 3, "gradient_checkpointing": True}
        there = settings | {"model": {"path": f"node:/mnt/shared/{name}"}}
        cases[name] = common | {"job": job(there, train).model_dump(), "function": "steps"}
    rows = tiny.pairs(MICRO_BATCHES)
    shares = [
        {"many": [liked([row]) for row in rows[rank::2]], "one": [liked(rows[rank::2])]} for rank in (0, 1)
    ]
    for case, train in SUMMING.items():
        given = {
            "job": resolve(settings, train=train, algorithm={"kl_coef": 0}).model_dump(),
            "packs": shares,
        }
        cases[f"sums, {case}"] = common | given | {"function": "sums"}
    torch.save(cases, lab.shared / "cases.pt")

    def run(rank):
        command = f"{lab.runtime}/bin/python /mnt/shared/zero_rank.py /mnt/shared {rank} {lab['n1'].ip}"
        lab[f"n{rank + 1}"].sh(
            command, env={"GLOO_SOCKET_IFNAME": "ib0", "OMP_NUM_THREADS": "1"}, timeout=560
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
        ratio, advantages = (logprobs - given["old_log_prob"]).exp(), given["advantages"]
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        gain = torch.where(advantages < 0, torch.maximum(gain, 3 * advantages), gain)
        weight = (given["old_log_prob"] - given["rollout_log_prob"]).exp()
        return -gain * weight + KL_COEF * (logprobs - given["ref_log_prob"]) ** 2 / 2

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


@pytest.mark.parametrize(("precision", "stage"), DEFAULTS.items())
def test_the_default_stage_reduces_once_and_gives_the_weights_of_stage_2(ranks, precision, stage):
    found, expected = (
        ranks[0][f"default, {precision}"],
        ranks[0]["stage 2" + ", bf16" * (precision == "bf16")],
    )
    assert found["stage"] == stage
    assert_close(found["norms"], expected["norms"], rtol=1e-3, atol=0)
    ours, theirs = (safetensors.torch.load(one["weights"]) for one in (found, expected))
    assert_close(ours, theirs, atol=RATE / 10, rtol=2**-7 * (precision == "bf16"))  # one step of rounding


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


def test_lora_in_bf16_under_zero_3_has_the_gradients_of_fp32(ranks, alone):
    assert_close(ranks[0]["bf16, LoRA"]["norms"], alone[3]["norms"], rtol=0.15, atol=0)


@pytest.mark.parametrize("case", SUMMING)
def test_many_micro_batches_in_bf16_give_the_gradient_of_one_batch(ranks, case):
    many, one = (ranks[0][f"sums, {case}"][key] for key in ("many", "one"))
    print(f"error {(many - one).norm() / one.norm():.2%}")
    assert (many - one).norm() < 0.01 * one.norm()


@pytest.mark.parametrize("name", SPLIT)
def test_zero_3_loads_a_model_split_and_trains_it_as_one_learner_does(ranks, settings, tmp_path, name):
    model = {"model": {"path": f"node:{families.save(tmp_path, name)}"}}
    learner = learner_alone(job(settings | model, SPLIT[name]))
    one = zero_rank.steps(learner, [pack(list(chain(*chain(*PLAN))))], {"tokens": TOKENS, "rate": RATE})
    two = ranks[0][name]
    assert two["split at load"] == [True] * (2 if SPLIT[name] else 3)  # with LoRA there is no reference
    assert_close(two["norms"], one["norms"], rtol=1e-3, atol=0)
    weights = [safetensors.torch.load(found["weights"]) for found in (two, one)]
    assert weights[0].keys() == safetensors.torch.load_file(tmp_path / "model.safetensors").keys()
    assert_close(*weights, atol=RATE, rtol=0)
