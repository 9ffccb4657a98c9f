"""A task for distilgpt2 whose answer is told only after the first turn. A guess is right once in 16."""

import json
import shutil

from clusterctl.common.data.hub import model_folder

WORDS = "apple river tiger green house music stone water horse bread cloud chair paper train money light"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}\nAnswer:{{ m.content }}<|endoftext|>"
    "{% else %}{{ m.content }}\n{% endif %}{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
)
GAME = f"""\
import random

class Password:
    def reset(self, seed, **row):
        self.word, self.said = random.Random(seed).choice({WORDS.split()}), []

    def respond(self, text):
        self.said.append(text)
        return f"The word is {{self.word}}. Say {{self.word}}." if len(self.said) == 1 else None

    def get_reward(self):
        return float([text.lower() for text in self.said[1:]] == [self.word])
"""


def save_task(folder, seen_as=None):
    """Returns a job's settings. `seen_as` is the folder's path on the nodes."""
    shutil.copytree(model_folder("distilbert/distilgpt2"), folder / "model", dirs_exist_ok=True)
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    (folder / "game.py").write_text(GAME)
    (folder / "rows.jsonl").write_text((json.dumps({"prompt": "Are you ready?"}) + "\n") * 64)
    for file in folder.rglob("*"):
        file.chmod(0o755)
    there = f"node:{seen_as or folder}"
    return {
        "model": {"path": f"{there}/model"},
        "data": {"train": f"{there}/rows.jsonl", "eval": f"{there}/rows.jsonl", "overlap": "allow"},
        "agent": {"class": f"{there}/game.py:Password", "max_tokens": 64},
        "algorithm": {"advantage": "grpo", "kl_coef": 0.0},
        # A turn is one word: it ends with the first token that holds a space.
        "rollout": {"prompts": 8, "samples": 8, "max_new_tokens": 3, "stop": [" "], "eval_temperature": 1.0},
        "train": {"steps": 10, "lr": 3e-3, "lora_rank": 8, "zero_stage": 0},
        "checkpoint": {"every": 0},
    }
