"""SFT on a ShareGPT file and then GRPO from that run, on two hosts and the real vLLM, with default rates."""

import json
import math
import random

import pytest

from clusterctl.common.data.hub import model_folder
from tests.lab.modes import open_to_all
from tests.trainer.inprocess import lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Ann", "Ben", "Cora", "Dev", "Eli", "Fay", "Gus", "Hana"]
THINGS = ["apples", "books", "coins", "pens", "shells", "stamps"]
# SFT sees only the first wording of each operation, so the reward has the others left to teach.
WORDINGS = {
    "+": [
        "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
        "{name} gave away {b} {things} and has {a} left. How many {things} did {name} have at first?",
        "{name} lost {a} {things} on Monday and {b} on Tuesday. How many {things} did {name} lose?",
    ],
    "-": [
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "{name} needs {a} {things} and has {b}. How many more {things} must {name} get?",
        "{name} has {a} {things} and Zoe has {b}. How many more {things} does {name} have?",
    ],
    "*": [
        "{name} has {a} boxes with {b} {things} in each. How many {things} is that?",
        "{name} buys {a} {things} for {b} dollars each. How many dollars does {name} pay?",
        "For {a} days, {name} finds {b} {things} a day. How many {things} does {name} find?",
    ],
}
SFT = {
    "name": "tuned",
    "task": "sft",
    "model": {"path": MODEL},
    "data": {"train": "chats.json"},
    "train": {"epochs": 1, "batch": 16},
    "checkpoint": {"every": 0},
}
GRPO = {
    "model": {"path": "run:tuned"},
    "data": {"train": "train.jsonl", "eval": "test.jsonl"},
    "reward": {"rule": "math"},
    "algorithm": {"advantage": "grpo"},
    "rollout": {"backend": "vllm", "prompts": 8},
    "train": {"steps": 40},
    "placement": {"mode": "split"},
    "checkpoint": {"every": 0},
}


def problems(rng, count, wordings, taken):
    """Returns questions that are not `taken`, each with its working and its answer."""
    found = []
    while len(found) < count:
        sign = rng.choice(sorted(WORDINGS))
        b, a = sorted(rng.sample(range(2, 10), 2))
        wording = rng.choice(WORDINGS[sign][:wordings])
        question = wording.format(name=rng.choice(NAMES), things=rng.choice(THINGS), a=a, b=b)
        answer = {"+": a + b, "-": a - b, "*": a * b}[sign]
        if question not in taken:
            taken.add(question)
            found.append((question, f"{a} {sign} {b} = {answer}", str(answer)))
    return found


def write_files(write):
    rng = random.Random(0)
    taken = set()
    for name, count in (("test.jsonl", 200), ("train.jsonl", 1000)):
        rows = [
            {"prompt": question, "answer": answer} for question, _, answer in problems(rng, count, 3, taken)
        ]
        write(name, "".join(json.dumps(row) + "\n" for row in rows))
    chats = [
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": working}]}
        for question, working, _ in problems(rng, 192, 1, taken)
    ]
    write("chats.json", json.dumps(chats))


@pytest.mark.vllm
@pytest.mark.main_job
@pytest.mark.timeout(7200)
def test_sft_and_then_grpo_raise_the_held_out_score(make_lab):
    open_to_all(model_folder(MODEL).parents[1])  # the lab has no way out, and sees this machine's cache
    lab = make_lab(2)
    write_files(lab.write)
    lab.write("sft.toml", SFT)
    lab.write("grpo.toml", GRPO)
    lab.run("up")

    def score(model):
        found = lab.json("eval", "grpo.toml", "--model", model, timeout=3000)["scores"]["eval"]
        print(model, json.dumps(found), flush=True)
        return found["reward"], found["standard_errors"]["reward"]

    lab.run("submit", "sft.toml", timeout=1500)
    tuned, tuned_error = score("run:tuned")
    run = lab.json("submit", "grpo.toml", timeout=4000)
    steps = lines(lab.run_dir(run["id"]) / "metrics.jsonl")
    print("rewards", [round(step["reward/mean"], 2) for step in steps], flush=True)
    print("seconds a step", round(sum(step["time/step"] for step in steps) / len(steps)), flush=True)
    trained, trained_error = score(f"run:{run['id']}")
    base, base_error = score(MODEL)
    assert trained - tuned > 2 * math.hypot(tuned_error, trained_error)
    assert trained - base > 2 * math.hypot(base_error, trained_error)
