"""A secret that an environment or a reward lets slip reaches neither the model nor any record."""

import json

import pytest

from tests.agents import models

SECRET = "QZX/open sesame/XZQ"
SHOP = '''\
import os, urllib.parse

LOGIN = os.environ["SHOP_LOGIN"]

class Shop:
    def reset(self, **row):
        self.turns = 0
        return f" Logged in as {LOGIN}."

    def order(self) -> str:
        """Orders."""
        raise ConnectionError(f"no answer from /order?as={urllib.parse.quote_plus(LOGIN)}")

    def respond(self, text):
        self.turns += 1
        return f"Still {LOGIN!r}." if self.turns == 1 else None

    def get_reward(self):
        return 0
'''
# Pays only for a conversation with no secret. It fails on one row, with a message that is cut in the secret.
REWARD = """\
import os

def score(prompt, response, answer):
    if answer == "fail":
        raise ValueError("." * 1992 + os.environ["SHOP_LOGIN"])
    return float("[SHOP_LOGIN]" in prompt + response and "QZX" not in prompt + response)
"""


@pytest.fixture
def job(cluster):
    for file in models.save_model(cluster.home / "shop/model", "qwen2_5").iterdir():
        file.chmod(0o644)
    rows = [{"prompt": f"Buy {number}.", "answer": "fail" if number == 3 else ""} for number in range(4)]
    cluster.write("shop/rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    cluster.write("shop/shop.py", SHOP)
    cluster.write("shop/reward.py", REWARD)
    settings = {
        "secrets": ["SHOP_LOGIN"],
        "model": {"path": "model"},
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl", "overlap": "allow"},
        "agent": {"class": "shop.py:Shop", "max_tokens": 2048},
        "reward": {"function": "reward.py:score", "on_error": -1},
        "rollout": {"backend": "transformers", "max_new_tokens": 3},
        "placement": {"engines": 1, "cpus": 1},
    }
    cluster.write("shop/job.toml", settings)
    return "shop/job.toml"


@pytest.mark.slow
def test_a_secret_reaches_no_observation_sample_or_report(cluster, job):
    env, order = {"SHOP_LOGIN": SECRET}, '<tool_call>{"name": "order", "arguments": {}}</tool_call>'
    tried = cluster.json("try", job, "--response", order, env=env)["rows"][0]
    assert tried["replies"][0]["content"] == "{'error': 'no answer from /order?as=[SHOP_LOGIN]'}"
    assert "Logged in as [SHOP_LOGIN]." in tried["prompt"]

    done = cluster.run("eval", job, "--json", env=env)
    run = json.loads(done.stdout)["id"]
    samples = [json.loads(line) for line in (cluster.run_dir(run) / "samples.jsonl").read_text().splitlines()]
    assert [sample["reward"] for sample in samples] == [1, 1, 1, -1]
    assert "....[SHOP_LO" in (cluster.run_dir(run) / "log.txt").read_text()
    cluster.run("report", run)
    [report] = cluster.home.glob("*.html")
    written = [file for file in cluster.run_dir(run).rglob("*") if file.is_file() and file.suffix != ".py"]
    assert not [file for file in [report, *written] if b"QZX/" in file.read_bytes()]
    assert "QZX" not in done.output
