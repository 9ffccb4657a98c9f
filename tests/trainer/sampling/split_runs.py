"""A job of tiny steps on pretrained weights, in bf16 at the default rate, with engines of their own."""

import json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD = "def score(response):\n    return sum(response.encode()) % 101 / 100\n"
TOPICS = ["the sea", "a cat", "winter", "bread", "trains", "the moon", "a garden"]


def job(lab, model, steps):
    """Its reward differs within every group, so that each step has a gradient."""
    lab.write("prompts.jsonl", "".join(json.dumps({"prompt": f"Tell me of {one}"}) + "\n" for one in TOPICS))
    lab.write("reward.py", REWARD)
    return {
        "model": {"path": model},
        "data": {"train": "prompts.jsonl", "template": "{prompt}"},
        "reward": {"function": "reward.py:score"},
        "algorithm": {"advantage": "grpo", "kl_coef": 0.0},
        "rollout": {"prompts": 2, "samples": 3, "max_new_tokens": 4, "warn_cut_off": 1.0},
        "train": {"steps": steps, "precision": "bf16"},
        "placement": {"device": "cpu", "mode": "split", "learners": 1, "engines": 1, "cpus": 1},
        "checkpoint": {"every": 0},
    }
