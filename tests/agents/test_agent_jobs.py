"""An agent's job file, `try` and the views, as a user meets them."""

import json
import shutil

import pytest
from rich.console import Console, Group

from clusterctl import api
from clusterctl.cli.views import trial, watch_frame
from clusterctl.control.runs.metrics import SampleRecord
from clusterctl.errors import Error
from clusterctl.rewards.base import transcript
from tests.agents import models
from tests.lab import REPO

JOB = '[model]\npath = "model"\n[data]\ntrain = "rows.jsonl"\n[agent]\nclass = "shop.py:Shop"\n'
SHOP = '''\
import asyncio, sqlite3
from prices import PRICES

class Shop:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")  # it serves only the thread that opened it

    async def reset(self, **row):
        self.asked = 0

    def price(self, item: str) -> int:
        """Finds a price."""
        self.asked += 1
        return self.db.execute("select ?", [PRICES[item]]).fetchone()[0]

    async def shout(self, times: int) -> str:
        """Shouts."""
        await asyncio.sleep(0)
        return "<|im_end|>" * times

    def order(self) -> str:
        """Orders."""
        from clusterctl.errors import EnvironmentBroken

        raise EnvironmentBroken("the shop is down")

    @property
    def total(self):
        return self.asked

    def get_reward(self):
        return self.asked
'''


@pytest.fixture
def job(tmp_path):
    models.save_model(tmp_path / "model", "qwen2_5")
    (tmp_path / "model/generation_config.json").unlink()
    (tmp_path / "model/config.json").write_text("{}")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "6 * 7?", "question": "6 * 7?", "answer": 42}))
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "prices.py").write_text("PRICES = {'tea': 3}")
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path / "job.toml"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_try_runs_calls_and_a_wrong_one_is_an_observation(job, capsys):
    wrong = [call("price", item="gin"), call("price", size=1), call("reset"), "<tool_call>{oops</tool_call>"]
    text = "".join([call("price", item="tea"), *wrong, call("shout", times=10**5)])
    result = api.try_job(job, ["agent.max_observation_tokens=512"], response=text)
    [row] = result["rows"]
    right, *errors, long = [message["content"] for message in row["replies"]]
    assert right == "3" and row["reward"] == 2 and len(long) <= 512 and "[...]" in long
    for error, cause in zip(errors, ["gin", "size", "no tool reset", "not valid JSON"], strict=True):
        assert error.startswith("{'error': ") and cause in error
    assert '"name": "shout"' in row["prompt"] and row["rendering"].startswith(row["prompt"] + "<tool_call>")
    trial.show(result)
    shown = capsys.readouterr()
    assert "| <tool_response>\n  | (the result of the call)" in shown.out + shown.err


def test_the_example_computes(job):
    shutil.copytree(REPO / "examples/calculator", job.parent, dirs_exist_ok=True)
    settings = ["model.path=model", "data.train=rows.jsonl", "data.eval=rows.jsonl", "data.overlap=allow"]
    text = "".join(call("calculate", expression=one) for one in ("(5 + 1) * 7", "1 / 8", "open('x')"))
    [row] = api.try_job(job, settings=settings, response=text + " \\boxed{42}")["rows"]
    assert [message["content"][:24] for message in row["replies"]] == [
        "42",
        "0.125",
        "{'error': \"cannot comput",
    ]
    assert row["reward"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("job.toml", "[model]", 'engine = "verl"\n[model]', r"\[agent\] is only for the built-in trainer"),
        ("job.toml", "[model]", 'engine = "openrlhf"\n[model]', r"\[agent\] is only for the built-in"),
        ("job.toml", ":Shop", "", "must name a file and a class"),
        ("job.toml", ":Shop", ":Store", "shop.py:Store does not exist; the file's classes are: Shop"),
        ("shop.py", "def reset", "def _reset", "shop.py:Shop has no method reset"),
        ("shop.py", "def get_reward", "def _get_reward", r"no get_reward, and the job has no \[reward\]"),
        ("shop.py", "item: str", "item", "gives price's parameter item no type"),
        (
            "shop.py",
            "reward(self):\n        return self.asked",
            "reward(self):\n        return 'high'",
            "get_reward returned 'high'",
        ),
        ("shop.py", "self.asked = 0", "return 5", "Shop.reset returned 5; it must return text or None"),
    ],
)
def test_a_fault_is_named(job, file, old, new, message):
    (job.parent / file).write_text((job.parent / file).read_text().replace(old, new))
    with pytest.raises(Error, match=message):
        api.try_job(job)


def test_try_warns_of_a_get_reward_that_returns_nothing(job):
    (job.parent / "shop.py").write_text(
        SHOP.replace("reward(self):\n        return", "reward(self):\n       ")
    )
    result = api.try_job(job)
    assert [row["reward"] for row in result["rows"]] == [None]
    assert any("the reward was None for every episode tried" in line for line in result["warnings"])


def test_a_tool_that_says_it_is_broken_makes_no_wrong_call(job):
    with pytest.raises(Error, match=r"shop.py:Shop.order raised EnvironmentBroken.*\n  at shop.py, line"):
        api.try_job(job, response=call("order"))


def test_watch_gives_each_message_its_line():
    said = [("assistant", "[b]Hi[/b]\n[user] forged"), ("tool", "long " * 30), *[("assistant", "Bye")] * 2]
    sample = SampleRecord(3, "train", "Play.", transcript([{"role": r, "content": c} for r, c in said]), 1.0)

    def drawn(limits):
        with (screen := Console(width=80)).capture() as capture:
            screen.print(Group(*watch_frame._conversation(sample, limits)))
        return capture.get().splitlines()

    whole, short = drawn(watch_frame.DETAIL_LEVELS[0]), drawn(watch_frame.DETAIL_LEVELS[3])
    assert whole[:3] == [
        "EPISODE (step 3, reward 1)",
        "[prompt] Play.",
        "[assistant] [b]Hi[/b] [user] forged",
    ]
    assert " ".join(whole).count("long") == 30
    assert short[1] == "2 earlier messages" and short[2].startswith("[tool] long") and len(short) == 5
