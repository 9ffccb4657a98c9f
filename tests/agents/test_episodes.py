"""Agents through the real training loop, on tiny models in this process."""

import sys
from collections import Counter

import pytest
import transformers

from clusterctl.agents.chat import Chat
from clusterctl.common.chat.call_syntax import ToolCall
from clusterctl.common.runfolder.protocol import RESUME
from clusterctl.errors import BadInput, Error
from clusterctl.trainer import evaluation, loop
from clusterctl.trainer.sampling import decoding, vllm
from clusterctl.trainer.sampling import transformers as backend
from clusterctl.trainer.stopping import Stopped
from tests.agents.games import one_thread, slow, steps, task
from tests.trainer.inprocess import LocalSlots, lines, planned, resolve, sender, train
from tests.trainer.sampling.test_sleeping_engines import share_a_gpu

__all__ = ["ENGINE", "one_thread", "sender", "steps"]
ENGINE = backend.ENGINE  # this module is the back end of a split job


@pytest.mark.parametrize("name", [slow("qwen2_5"), "qwen3", "llama3", slow("llama3_1")])
@pytest.mark.long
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
    for episode in steps[1]:
        [t] = episode.sequences
        turns = [one for one in asked if t.tokens[: len(one.context)] == one.context]
        assert t.places == [len(one.request.prompt) + at for one in turns for at in range(len(one.tokens))]
        assert t.logprobs == [logprob for one in turns for logprob in one.logprobs]
        for one in turns:
            asked.remove(one)
            retokenized += tokenizer.encode(tokenizer.decode(one.tokens)) != one.tokens
    assert not asked and retokenized  # encoding the text again would have given other ids

    [line] = lines(tmp_path / "run/metrics.jsonl")
    assert line["rollout/gap"] < 1e-5 and line["response/tokens"] == sum(t.length for t in steps[1])
    assert line["agent/turns"] > 1.5 and line["agent/ended/max_turns"] > 0 < line["agent/ended/done"]
    assert (line["agent/calls"] > 0) == has_tools and line["agent/failed_calls"] == 0
    sample = max(lines(tmp_path / "run/samples.jsonl"), key=lambda one: len(one["conversation"]))
    first, said, reply, *_ = sample["conversation"]
    assert (first["content"], said["role"]) == (sample["prompt"], "assistant") and " Start " in sample[
        "prompt"
    ]
    assert f"\n[{reply['role']}] {reply['content']}" in sample["response"]


@pytest.mark.parametrize(("lag", "layout"), [slow(2, "embedded"), slow(1, "shared"), (1, "split")])
@pytest.mark.long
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
    with pytest.raises(Stopped):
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


def test_an_agent_that_rewrites_its_history_ends_the_run_before_any_update(tmp_path, monkeypatch, steps):
    read = Chat.read

    def read_and_rewrite(chat, context, sampled):
        sampled[0] ^= 1  # in place, which would alter the turn's record too if that were the same list
        return read(chat, context, sampled)

    monkeypatch.setattr(Chat, "read", read_and_rewrite)
    with pytest.raises(Error, match=r"differs, at token \d+, from the ids that turn 1 sampled"):
        train(resolve(task(tmp_path), train={"steps": 1}), tmp_path / "run")
    assert not steps


def test_no_episode_waits_for_another(tmp_path):
    """One row's first reply comes only after another row's episode has had several turns, and ended."""
    train(resolve(task(tmp_path, game="Slow"), agent={"timeout": 20}, train={"steps": 1}), tmp_path / "run")
    assert lines(tmp_path / "run/metrics.jsonl")[0]["agent/broken"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("game", "says_what_is_right"), [("Game", False), ("Marked", True)])
def test_eval_gives_the_score_that_training_logged(tmp_path, game, says_what_is_right):
    settings = task(tmp_path, game=game)
    settings["data"]["eval"] = {"games": settings["data"]["train"]}
    settings["rollout"] |= {"eval_samples": 3, "eval_temperature": 0.7}
    train(resolve(settings, train={"steps": 1}), tmp_path / "run")
    job = planned(settings | {"task": "eval", "model": {"path": f"node:{tmp_path}/run/model"}})
    evaluation.evaluate(job, tmp_path, lambda *_: LocalSlots(job))
    logged, [alone] = lines(tmp_path / "run/metrics.jsonl")[-1], lines(tmp_path / "metrics.jsonl")
    for name in ("reward", "length", "parts/turns"):
        assert alone[f"eval/games/{name}"] == logged[f"eval/games/{name}"]
    assert ("eval/games/pass@3" in alone) == says_what_is_right
    assert alone.get("eval/games/pass@3") == logged.get("eval/games/pass@3")
    assert len(lines(tmp_path / "samples.jsonl")) == 12 and alone["eval/games/parts/turns"] > 1


@pytest.mark.slow
def test_an_episode_stays_within_max_tokens(tmp_path, steps):
    settings = task(tmp_path)
    train(resolve(settings, agent={"max_tokens": 110}, train={"steps": 1}), tmp_path / "run")
    assert max(t.longest_sequence for t in steps[1]) <= 110
    assert lines(tmp_path / "run/metrics.jsonl")[0]["agent/ended/max_tokens"] > 0
    with pytest.raises(Error, match=r"has \d+ tokens\); agent.max_tokens is 20, so raise it"):
        train(resolve(settings, agent={"max_tokens": 20}), tmp_path / "run")
    with pytest.raises(BadInput, match=r"the model reads 2048; lower agent\.max_tokens"):
        train(resolve(settings, agent={"max_tokens": 4096}), tmp_path / "run")


@pytest.mark.vllm
def test_vllm_samples_episodes_with_the_gap_of_single_turns(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(vllm, "sender", sender)
    settings, changes = task(tmp_path, "qwen3"), {"placement": {"mode": "split", "cpus": 1}}
    settings["rollout"] |= {"backend": "vllm", "lag": 1}
    settings["data"]["eval"] = settings["data"]["train"]
    train(resolve(settings, agent={"max_tokens": 180}, **changes), tmp_path / "run")
    found = lines(tmp_path / "run/metrics.jsonl")
    assert all(line.get("rollout/gap", 0) < 1e-4 and line["agent/turns"] > 1 for line in found)
    assert (
        "rollout/gap" in found[0]
        and max(t.longest_sequence for batch in steps.values() for t in batch) <= 180
    )
    train(
        resolve(settings, agent={"max_tokens": 180}, rollout={"backend": "transformers"}), tmp_path / "other"
    )
    greedy = [
        [one["response"] for one in lines(tmp_path / f"{run}/samples.jsonl")[:4]] for run in ("run", "other")
    ]
    assert greedy[0] == greedy[1]  # of the evaluation before the first step
