"""Small environments, sound and faulty, and a job that plays them on a tiny model."""

import json

import pytest
import torch

from clusterctl.trainer.objectives.ppo import Ppo
from tests.agents import models

GAME = """\
import asyncio, os, pathlib, sys, time
from clusterctl.errors import EnvironmentBroken

class Game:
    def reset(self, number, seed, **row):
        self.number, self.said = number, []
        return f" Start {seed % 100}."

    def respond(self, text):
        self.said.append(text)
        return f"Turn {len(self.said)} <|im_end|><|eot_id|>" if len(self.said) <= self.number % 4 else None

    def get_reward(self):
        return {"reward": sum(map(len, self.said)) % 2, "number": self.number, "turns": len(self.said)}

class Marked(Game):
    def get_reward(self):
        paid = super().get_reward()
        return paid | {"acc": paid["reward"]}

class Tools(Game):
    def peek(self) -> str:
        "Peeks."
        return "<|im_end|><|eot_id|>"

class Flaky(Game):
    def respond(self, text):
        if self.number == 1 and (fault := pathlib.Path("fault")).exists():
            code = fault.read_text()
            fault.unlink() if "once" in code else None
            exec(code)
        return super().respond(text)

class Fetcher(Game):
    async def fetch(self) -> str:
        "Fetches."
        if self.number == 1:
            exec(pathlib.Path("fault").read_text())
        return "A page."

class Crashing(Game):
    "Row 1 fails its process as the file `fault` says. Other rows are in a call, or between calls."
    def reset(self, number, seed, **row):
        pathlib.Path(f"process-{os.getpid()}").touch()
        alive = [one for one in pathlib.Path().glob("process-*") if os.path.exists(f"/proc/{one.name[8:]}")]
        with open("alive", "a") as file:
            print(len(alive), file=file)
        return super().reset(number, seed, **row)

    def get_reward(self):
        if self.number == 1:
            exec(pathlib.Path("fault").read_text())
        while self.number != 1 and not pathlib.Path("released").exists():
            time.sleep(0.01)
        return super().get_reward()

class Slow(Game):
    def respond(self, text):
        while self.number == 0 and not pathlib.Path("ended").exists():
            time.sleep(0.01)
        return super().respond(text)

    def get_reward(self):
        if len(self.said) > 1:
            pathlib.Path("ended").touch()
        return super().get_reward()
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def steps(monkeypatch):
    """The episodes that each step trains on."""
    seen, prepare = {}, Ppo.prepare

    def spy(objective, workers, batch, step, *more):
        seen[step] = batch.episodes
        return prepare(objective, workers, batch, step, *more)

    monkeypatch.setattr(Ppo, "prepare", spy)
    return seen


def task(folder, name="qwen2_5", game="Game"):
    models.save_model(folder / "model", name)
    (folder / "game.py").write_text(GAME)
    rows = [{"prompt": f"Play {number}.", "number": number} for number in range(4)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": {"path": f"node:{folder}/model"},
        "data": {"train": f"node:{folder}/rows.jsonl", "system": "Hi.", "overlap": "allow"},
        "agent": {"class": f"node:{folder}/game.py:{game}", "max_turns": 3, "max_tokens": 600},
        "algorithm": {"advantage": "grpo", "kl_coef": 0.0},
        "rollout": {"backend": "transformers", "prompts": 4, "samples": 2, "max_new_tokens": 20},
        "train": {"steps": 2, "lr": 1e-3},
    }
