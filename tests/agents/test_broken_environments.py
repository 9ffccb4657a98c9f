"""Environments and tools that raise, hang or crash, through the real training loop."""

import json
from contextlib import closing

import pytest

from clusterctl.agents import environments
from clusterctl.agents.chat import Chat
from clusterctl.common.chat.call_syntax import ToolCall
from clusterctl.common.config.reward import Agent
from clusterctl.common.runfolder.protocol import RESUME
from clusterctl.errors import Error
from clusterctl.trainer import loop
from clusterctl.trainer.rollout.agent import AgentSource
from clusterctl.trainer.rollout.prompt_set import CONTINUATION
from tests.agents.games import GAME, one_thread, slow, steps, task
from tests.trainer.inprocess import lines, resolve, train

__all__ = ["one_thread", "steps"]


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
@pytest.mark.long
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
@pytest.mark.long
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
    with pytest.raises(
        environments.EnvironmentFailed, match=r"Fetcher.fetch raised \w+: the sandbox is down"
    ):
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
@pytest.mark.long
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
@pytest.mark.long
def test_an_episode_that_always_fails_its_process_is_the_one_named(tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(environments, "ISOLATED", 2)
    (tmp_path / "fault").write_text(f"time.sleep(0.5); pathlib.Path('released').touch(); {fault}")
    job = resolve(task(tmp_path, game="Crashing"), agent={"timeout": 2}, train={"steps": 1})
    with pytest.raises(Error, match=rf"{message}.*\n  prompt: 'Play 1.'\n  in each of 3 tries"):
        train(job, tmp_path / "run")
    assert max(map(int, (tmp_path / "alive").read_text().split())) <= 2 + 2  # shared: one old, one new


@pytest.mark.long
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
