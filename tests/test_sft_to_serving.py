"""Follows docs/guides/go-from-sft-to-serving.md on three hosts with no shared disk.

It uses a tiny model and the real vLLM.
"""

import json
import re
import tomllib

import pytest

from tests.control.runs.model_kit import CHAT, serving, with_openai
from tests.lab import REPO
from tests.lab.lab import merged
from tests.trainer import tiny
from tests.trainer.inprocess import lines

PAGE = (
    (REPO / "docs/guides/go-from-sft-to-serving.md")
    .read_text()
    .replace("Qwen/Qwen2.5-0.5B-Instruct", "model")
)
# SFT teaches to answer "yes a", and the reward pays for every "yes".
SMALL = {
    "sft.toml": {"train": {"epochs": 4, "batch": 10, "lr": 3e-3}},
    "ppo.toml": {
        "reward": {"rule": None, "function": "reward.py:score"},
        "rollout": {"backend": "vllm", "prompts": 8, "samples": 8, "max_new_tokens": 6, "temperature": 1.5},
        "train": {"steps": 12, "lr": 1e-3, "critic_lr": 1e-3},
        "placement": {"mode": "split", "learners": 1, "engines": 1},
    },
}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.vllm
def test_a_user_follows_the_page(make_lab, tmp_path):
    lab = make_lab(3)
    lab.inventory(nodes={"n1": {"cpus": 0}})  # so every model must leave the head
    tiny.save_task(tmp_path)
    (tiny.save_model(tmp_path / "model", hidden_size=128) / "chat_template.jinja").write_text(CHAT)
    (tmp_path / "eval.jsonl").rename(tmp_path / "test.jsonl")
    solutions = [row | {"answer": "yes a"} for row in lines(tmp_path / "train.jsonl")]
    (tmp_path / "solutions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in solutions))
    for file in tmp_path.rglob("*.*"):
        lab.write(str(file.relative_to(tmp_path)), file.read_bytes())
    for text in blocks("toml"):
        lab.write(name := text.split()[1], merged(tomllib.loads(text), SMALL[name]))
    lab.run("up")

    *commands, serve = (line.split()[1:] for line in "".join(blocks("sh")).splitlines())
    _, ppo, *evaluations = (lab.json(*command) for command in commands)
    base, tuned, trained = (found["scores"]["eval"]["reward"] for found in evaluations)
    first, *_, last = lines(lab.run_dir(ppo["id"]) / "metrics.jsonl")
    print(f"held-out rewards: {base:.2f}, {tuned:.2f}, {trained:.2f}")
    assert base < tuned == first["initial/reward"] < trained == last["eval/reward"]
    with serving(lab, *serve[1:]) as (_, server):
        assert with_openai(lab, server, blocks("python")[0]).split()[0] == "yes"
    assert lab.packets_to_outside() == 0
