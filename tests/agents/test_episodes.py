"""Agents through the real training loop, on tiny models in this process."""

import json
import sys
from collections import Counter
from contextlib import closing

import pytest
import torch
import transformers

from clusterctl.agents import environments
from clusterctl.agents.chat import Chat
from clusterctl.chat.call_syntax import ToolCall
from clusterctl.config.ppo import Agent
from clusterctl.errors import BadInput, Error
from clusterctl.runfolder.protocol import RESUME
from clusterctl.trainer import evaluation, loop
from clusterctl.trainer.objectives.ppo import Ppo
from clusterctl.trainer.rollout.agent import AgentSource
from clusterctl.trainer.rollout.prompt_set import CONTINUATION
from clusterctl.trainer.sampling import decoding, vllm
from clusterctl.trainer.sampling import transformers as backend
from tests.agents import models
from tests.trainer.inprocess import LocalSlots, lines, planned, resolve, sender, train
from tests.trainer.sampling.test_sleeping_engines import share_a_gpu

__all__ = ["ENGINE", "sender"]
ENGINE = backend.ENGINE  # this module is the back end of a split job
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
    """The trajectories that each step trains on."""
    seen, prepare = {}, Ppo.prepare

    def spy(objective, workers, batch, step, *more):
        seen[step] = batch.trajectories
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


@pytest.mark.parametrize("name", [slow("qwen2_5"), "qwen3", "llama3", slow("llama3_1")])
def test_each_turn_extends_the_last_and_only_sampled_tokens_count(tmp_path, monkeypatch, steps, name):
    """Random weights write no call, so here a turn of even length counts as one."""
    has_tools, read = name != "llama3", Chat.read
    monkeypatch.setattr(
        Chat,
        "read",
        lambda *given: (read(*given)[0], [ToolCall("peek")] * (has_tools and len(given[2]) % 2 == 0)),
    )
    asked, row = [], decoding.Decoder._row
    monkeypatch.setattr(decoding.Decoder, "_row", lambda *given: asked.append(row(*given)) or asked[-1])
    monkeypatch.setattr(loop, "choose_backend", lambda _: sys.modules[__name__])
    settings = task(tmp_path, name, "Tools" if has_tools else "Game")
    job = resolve(settings, placement={"mode": "split"}, train={"steps": 1}, agent={"max_tokens": 1500})
    train(job, tmp_path / "run")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    retokenized = 0
    for t in steps[1]:
        turns = [one for one in asked if t.tokens[: len(one.context)] == one.context]
        assert t.places == [len(one.request.prompt) + at for one in turns for at in range(len(one.tokens))]
        assert t.logprobs == [logprob for one in turns for logprob in one.logprobs]
        for one in turns:
            asked.remove(one)
            retokenized += tokenizer.encode(tokenizer.decode(one.tokens)) != one.tokens
    assert not asked and retokenized  # encoding the text again would have given other ids

    [line] = lines(tmp_path / "run/metrics.jsonl")
    assert line["rollout/gap"] < 1e-5 and line["response/tokens"] == sum(len(t.places) for t in steps[1])
    assert line["agent/turns"] > 1.5 and line["agent/ended/max_turns"] > 0 < line["agent/ended/done"]
    assert (line["agent/calls"] > 0) == has_tools and line["agent/failed_calls"] == 0
    sample = max(lines(tmp_path / "run/samples.jsonl"), key=lambda one: len(one["conversation"]))
    first, said, reply, *_ = sample["conversation"]
    assert (first["content"], said["role"]) == (sample["prompt"], "assistant") and " Start " in sample[
        "prompt"
    ]
    assert f"\n[{reply['role']}] {reply['content']}" in sample["response"]


@pytest.mark.parametrize(("lag", "layout"), [slow(2, "embedded"), slow(1, "shared"), (1, "split")])
def test_a_lagged_run_stops_resumes_and_trains_on_every_prompt_once(
    tmp_path, monkeypatch, steps, lag, layout
):
    if layout == "shared":
        share_a_gpu(monkeypatch)
    if layout == "split":
        monkeypatch.setattr(loop, "choose_backend", lambda _: sys.modules[__name__])
    settings, run = task(tmp_path), tmp_path / "run"
    job = resolve(
        settings,
        data={"eval": settings["data"]["train"], "max_eval_prompts": 2},
        rollout={"lag": lag, "prompts": 2},
        train={"steps": 4, "eval_every": 1},
        placement={"mode": "split" if layout == "split" else "shared"},
    )

    def check(_, metrics):
        if metrics["step"] == 2:
            (run / loop.protocol.STOP).touch()

    monkeypatch.setattr(loop.warnings.Warnings, "check", check)
    with pytest.raises(loop.Stopped):
        train(job, run)
    (run / loop.protocol.STOP).unlink()
    train(job, run, RESUME)
    assert Counter(t.group for batch in steps.values() for t in batch) == dict.fromkeys(range(8), 2)
    for line in lines(run / "metrics.jsonl"):
        assert line["rollout/lag"] <= lag and line.get("rollout/gap", 0) < 1e-5 and "eval/reward" in line
    assert all(t.versions == sorted(t.versions) for batch in steps.values() for t in batch)


@pytest.mark.slow
def test_refill_replaces_groups_and_reward_functions_read_the_episode(tmp_path, steps):
    (tmp_path / "reward.py").write_text(
        "def score(completions, environments, **_):\n"
        "    said = [[m for m in chat if m['role'] == 'assistant'] for chat in completions]\n"
        "    assert all(0 <= len(turns) - len(e.said) <= 1 for turns, e in zip(said, environments))\n"
        "    return [10 * one.number for one in environments]\n"
    )
    reward = {"function": f"node:{tmp_path}/reward.py:score"}
    train(
        resolve(task(tmp_path), reward=reward, rollout={"refill": True}, train={"steps": 1}), tmp_path / "run"
    )
    assert lines(tmp_path / "run/metrics.jsonl")[0]["rollout/dropped"] > 0
    grades = [t.reward() for t in steps[1]]
    assert all(one.total == one.parts["environment"] + 10 * one.parts["number"] for one in grades)
    assert all(one.total != other.total for one, other in zip(grades[::2], grades[1::2], strict=True))


def test_no_episode_waits_for_another(tmp_path):
    """One row's first reply comes only after another row's episode has had several turns, and ended."""
    train(resolve(task(tmp_path, game="Slow"), agent={"timeout": 20}, train={"steps": 1}), tmp_path / "run")
    assert lines(tmp_path / "run/metrics.jsonl")[0]["agent/broken"] == 0


@pytest.mark.slow
def test_eval_gives_the_score_that_training_logged(tmp_path):
    settings = task(tmp_path)
    settings["data"]["eval"] = {"games": settings["data"]["train"]}
    settings["rollout"] |= {"eval_samples": 3, "eval_temperature": 0.7}
    train(resolve(settings, train={"steps": 1}), tmp_path / "run")
    job = planned(settings | {"task": "eval", "model": {"path": f"node:{tmp_path}/run/model"}})
    evaluation.evaluate(job, tmp_path, lambda *_: LocalSlots(job))
    logged, [alone] = lines(tmp_path / "run/metrics.jsonl")[-1], lines(tmp_path / "metrics.jsonl")
    for name in ("reward", "length", "parts/turns"):
        assert alone[f"eval/games/{name}"] == logged[f"eval/games/{name}"]
    assert "eval/games/pass@3" not in alone  # none of this reward's parts says what is right
    assert len(lines(tmp_path / "samples.jsonl")) == 12 and alone["eval/games/parts/turns"] > 1


@pytest.mark.slow
def test_an_episode_stays_within_max_tokens(tmp_path, steps):
    settings = task(tmp_path)
    train(resolve(settings, agent={"max_tokens": 110}, train={"steps": 1}), tmp_path / "run")
    assert max(len(t.tokens) for t in steps[1]) <= 110
    assert lines(tmp_path / "run/metrics.jsonl")[0]["agent/ended/max_tokens"] > 0
    with pytest.raises(Error, match=r"has \d+ tokens\); agent.max_tokens is 20, so raise it"):
        train(resolve(settings, agent={"max_tokens": 20}), tmp_path / "run")
    with pytest.raises(BadInput, match=r"the model reads 2048; lower agent\.max_tokens"):
        train(resolve(settings, agent={"max_tokens": 4096}), tmp_path / "run")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        slow("1 / 0", "Flaky.respond raised ZeroDivisionError"),
        ("os._exit(3)", "ended its process with status 3"),
        slow("time.sleep(99)", "Flaky.respond did not return within 2 s"),
    ],
)
def test_an_episode_whose_environment_breaks_begins_again(tmp_path, steps, capsys, fault, message):
    (tmp_path / "fault").write_text(f"{fault}  # once")
    train(resolve(task(tmp_path, game="Flaky"), agent={"timeout": 2}, train={"steps": 1}), tmp_path / "run")
    assert lines(tmp_path / "run/metrics.jsonl")[0]["agent/broken"] >= 1 and len(steps[1]) == 8
    assert message in capsys.readouterr().out


@pytest.mark.parametrize("lag", [0, slow(1)])
def test_an_environment_that_stays_broken_ends_the_run_and_is_never_scored(tmp_path, monkeypatch, steps, lag):
    job, run = (
        resolve(task(tmp_path, game="Flaky"), rollout={"lag": lag}, train={"steps": 4}),
        tmp_path / "run",
    )
    with monkeypatch.context() as patch, pytest.raises(Error) as failure:
        patch.setattr(loop.warnings.Warnings, "check", lambda *_: (tmp_path / "fault").write_text("1 / 0"))
        train(job, run)
    for part in ("the environment game.py:Flaky.respond raised", "at game.py, line", "'Play 1.'", "3 tries"):
        assert part in str(failure.value)
    saved = len(lines(run / "metrics.jsonl"))
    assert list(steps) == list(range(1, saved + 1)) and (run / f"checkpoints/step-{saved:06d}").exists()
    (tmp_path / "fault").unlink()
    train(job, run, RESUME)
    assert len(lines(run / "metrics.jsonl")) == 4


def always_fetch(monkeypatch):
    """Random weights write no call, so here every turn counts as one."""
    read = Chat.read
    monkeypatch.setattr(Chat, "read", lambda *given: (read(*given)[0], [ToolCall("fetch")]))


@pytest.mark.parametrize(
    ("fault", "observation"),
    [
        ("raise ConnectionError('no host made-up.example')", "no host made-up.example"),
        ("raise type('ConnectTimeout', (Exception,), {})('too slow')", "too slow"),
        ("raise ValueError('no page') from ConnectionResetError()", "no page"),
        ("raise TimeoutError", "TimeoutError()"),
        ("raise asyncio.CancelledError", "CancelledError()"),
        ("sys.exit(2)", "SystemExit(2)"),
    ],
)
def test_the_model_reads_any_error_of_a_tool(tmp_path, fault, observation):
    assert fetch(tmp_path, fault) == (str({"error": observation}), True)


@pytest.mark.parametrize(
    "fault",
    [
        "raise EnvironmentBroken('the sandbox is down')",
        "raise type('Down', (EnvironmentBroken,), {})('the sandbox is down')",
        "raise ExceptionGroup('tasks', [ValueError(), EnvironmentBroken('the sandbox is down')])",
    ],
)
def test_a_tool_can_say_that_it_is_broken(tmp_path, fault):
    with pytest.raises(environments.Broken, match=r"Fetcher.fetch raised \w+: the sandbox is down"):
        fetch(tmp_path, fault)


def fetch(folder, fault):
    (folder / "game.py").write_text(GAME)
    (folder / "fault").write_text(fault)
    agent = Agent.model_validate({"class": f"node:{folder}/game.py:Fetcher"})
    with closing(environments.Environments(agent, False)) as pool:
        environment = pool.open()
        environment.ask("reset", {"number": 1}, 0).result()
        return environment.ask("call", "fetch", {}).result()


def test_an_episode_whose_tool_cannot_connect_is_scored(tmp_path, monkeypatch, steps):
    always_fetch(monkeypatch)
    (tmp_path / "fault").write_text("raise ConnectionError('no host made-up.example')")
    job = resolve(task(tmp_path, game="Fetcher"), agent={"max_tokens": 1500}, train={"steps": 1})
    train(job, tmp_path / "run")
    [line] = lines(tmp_path / "run/metrics.jsonl")
    assert line["agent/broken"] == 0 and line["agent/failed_calls"] > 0 and len(steps[1]) == 8


CRASH_THREE_TIMES = """
crashes = len(list(pathlib.Path().glob("crash-*")))
pathlib.Path(f"crash-{crashes}" if crashes < 3 else "released").touch()
if crashes < 3:
    os._exit(3)
"""


@pytest.mark.parametrize("most_suspects", [16, 0])
def test_crashes_use_up_no_retries_of_other_episodes(tmp_path, monkeypatch, steps, most_suspects):
    """No healthy episode can end until the third crash is over."""
    monkeypatch.setattr(environments, "MOST_SUSPECTS", most_suspects)
    monkeypatch.setattr(environments, "ISOLATED", 8)
    (tmp_path / "fault").write_text(CRASH_THREE_TIMES)
    train(resolve(task(tmp_path, game="Crashing"), train={"steps": 1}), tmp_path / "run")
    assert lines(tmp_path / "run/metrics.jsonl")[0]["agent/broken"] >= 3 and len(steps[1]) == 8


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os._exit(3)", "ended its process with status 3"),
        slow("import ctypes; ctypes.PyDLL(None).sleep(99)", "did not return within 2 s"),  # it keeps the GIL
    ],
)
def test_an_episode_that_always_fails_its_process_is_the_one_named(tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(environments, "ISOLATED", 2)
    (tmp_path / "fault").write_text(f"time.sleep(0.5); pathlib.Path('released').touch(); {fault}")
    job = resolve(task(tmp_path, game="Crashing"), agent={"timeout": 2}, train={"steps": 1})
    with pytest.raises(Error, match=rf"{message}.*\n  prompt: 'Play 1.'\n  in each of 3 tries"):
        train(job, tmp_path / "run")
    assert max(map(int, (tmp_path / "alive").read_text().split())) <= 2 + 2  # shared: one old, one new


def test_an_evaluation_does_not_wait_for_the_places_of_paused_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "ISOLATED", 1)
    settings = task(tmp_path, game="Flaky")
    (tmp_path / "held.jsonl").write_text(json.dumps({"prompt": "Play again.", "number": 1}))
    settings["data"]["eval"] = f"node:{tmp_path}/held.jsonl"
    evaluate = AgentSource.evaluate

    def evaluate_with_no_place_left(source, step):
        source.isolations[CONTINUATION].enter()
        (tmp_path / "fault").write_text("os._exit(3)  # once")
        metrics = evaluate(source, step)
        assert source.broken
        source.isolations[CONTINUATION].leave()
        return metrics

    monkeypatch.setattr(AgentSource, "evaluate", evaluate_with_no_place_left)
    settings["rollout"] |= {"eval_samples": 2, "eval_temperature": 1.0}
    train(resolve(settings, train={"steps": 1}), tmp_path / "run")


@pytest.mark.vllm
def test_vllm_samples_episodes_with_the_gap_of_single_turns(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(vllm, "sender", sender)
    settings, changes = task(tmp_path, "qwen3"), {"placement": {"mode": "split", "cpus": 1}}
    settings["rollout"] |= {"backend": "vllm", "lag": 1}
    settings["data"]["eval"] = settings["data"]["train"]
    train(resolve(settings, agent={"max_tokens": 180}, **changes), tmp_path / "run")
    found = lines(tmp_path / "run/metrics.jsonl")
    assert all(line.get("rollout/gap", 0) < 1e-4 and line["agent/turns"] > 1 for line in found)
    assert "rollout/gap" in found[0] and max(len(t.tokens) for batch in steps.values() for t in batch) <= 180
    train(
        resolve(settings, agent={"max_tokens": 180}, rollout={"backend": "transformers"}), tmp_path / "other"
    )
    greedy = [
        [one["response"] for one in lines(tmp_path / f"{run}/samples.jsonl")[:4]] for run in ("run", "other")
    ]
    assert greedy[0] == greedy[1]  # of the evaluation before the first step
