"""The work that both trainers get: rows made of GSM8K's problems, and a job."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
SHOTS = 2  # solved problems before the question of a long prompt
WINDOW = 3  # steps over which a reward is averaged

Problem = dict[str, str]  # a `question` and an `answer`
Row = dict[str, Any]


def question(problems: list[Problem]) -> Row:
    return {"prompt": [{"role": "user", "content": problems[0]["question"]}]}


def last_sentence(problems: list[Problem]) -> Row:
    """The system message replaces the template's own, which is longer than the sentence."""
    sentence = re.split(r"(?<=\.) ", problems[0]["question"])[-1]
    return {"prompt": [{"role": "system", "content": "Explain."}, {"role": "user", "content": sentence}]}


def after_solved_ones(problems: list[Problem]) -> Row:
    """Each row has solved problems of its own, so that prompts have no more in common than short ones."""
    solved = "".join(f"{one['question']}\n{one['answer']}\n\n" for one in problems[1:])
    return {"prompt": [{"role": "user", "content": solved + problems[0]["question"]}]}


@dataclass(frozen=True)
class Case:
    task: str  # "grpo" or "sft"
    prompt: Callable[[list[Problem]], Row]
    steps: int  # the first only warms up
    trl_pass: int  # sequences in one of TRL's passes. It is fastest with about 500 tokens
    rows_a_step: int = 2
    new_tokens: int = 48
    lr: float = 1e-6
    target: float | None = None  # the reward whose time is taken
    seeds: int = 1

    def rows(self, problems: list[Problem]) -> list[Row]:
        """Returns as many rows as the job reads."""
        starts = range(0, self.steps * self.rows_a_step * (1 + SHOTS), 1 + SHOTS)
        chosen = [problems[start : start + 1 + SHOTS] for start in starts]
        if self.task == "grpo":
            return [self.prompt(own) for own in chosen]
        return [
            self.prompt(own) | {"completion": [{"role": "assistant", "content": own[0]["answer"]}]}
            for own in chosen
        ]

    def job(self, seed: int) -> dict[str, Any]:
        train = {"steps": self.steps, "lr": self.lr, "seed": seed, "precision": "fp32"}
        job = {"model": {"path": MODEL}, "data": {"train": "rows.jsonl"}, "placement": {"device": "cpu"}}
        job |= {"checkpoint": {"every": 0}}
        if self.task == "sft":
            return {"task": "sft", **job, "train": train | {"batch": self.rows_a_step}}
        rollout = {"prompts": self.rows_a_step, "samples": SAMPLES, "max_new_tokens": self.new_tokens}
        return job | {
            "reward": {"function": "reward.py:digits_and_capitals"},
            "algorithm": {"advantage": "grpo", "kl_coef": 0},
            "rollout": rollout | {"backend": "transformers"},
            "train": train,
        }


CASES = {
    "grpo": Case("grpo", question, steps=7, trl_pass=4),
    "grpo-short": Case("grpo", last_sentence, steps=4, trl_pass=8),
    "grpo-long": Case("grpo", after_solved_ones, steps=3, trl_pass=1),
    "sft": Case("sft", question, steps=4, trl_pass=1, rows_a_step=16, lr=2e-5),
    "sft-long": Case("sft", after_solved_ones, steps=3, trl_pass=1, rows_a_step=4, lr=2e-5),
    "reward": Case("grpo", question, steps=8, trl_pass=4, new_tokens=16, lr=3e-5, target=0.1, seeds=2),
}
