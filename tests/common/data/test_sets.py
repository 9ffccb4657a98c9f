"""Held-out rows stay out of training and in their sets, and the defaults follow the task and the model."""

import json
from dataclasses import replace

import pytest

from clusterctl.common.config.external import ExternalPpoJob
from clusterctl.common.config.limits import context_length, with_limits
from clusterctl.common.data.prompts import PromptBuilder
from clusterctl.errors import BadInput
from tests.common.chat.families import tokenizer_for
from tests.common.data.kit import job_of, sets_of

TOKENIZER = replace(tokenizer_for("{% for m in messages %}{{ m.content }}{% endfor %}"), context=100)
AGENT = {"agent": {"class": "a.py:A"}}


@pytest.fixture
def load(tmp_path):
    def sets(train, held_out, data=None, **tables):
        for name, rows in (("train", train), ("eval", held_out)):
            rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = {name: f"node:{tmp_path}/{name}.jsonl" for name in ("train", "eval")} | (data or {})
        job = job_of(data, **{"rollout": {"prompts": 2}} | tables)
        if job.engine == "builtin":
            job = with_limits(job, TOKENIZER.context, thinks=False)
        return sets_of(job, TOKENIZER)

    return sets


def texts(prompts):
    return [prompt.text for prompt in prompts]


def test_reading_and_tokenizing_give_the_runner_signs_of_progress(load, monkeypatch):
    events, encode = [], PromptBuilder.encode
    monkeypatch.setattr("clusterctl.common.data.sets.PROGRESS_SECONDS", 0)
    monkeypatch.setattr("clusterctl.common.data.sets.BATCH_CHARACTERS", 100)
    monkeypatch.setattr("clusterctl.common.data.sets.progress", lambda: events.append(0))
    monkeypatch.setattr(
        PromptBuilder, "encode", lambda *given: events.append(len(given[1])) or encode(*given)
    )
    sets = load([f"{n:020}" for n in range(40)] + ["held out"] * 200, ["held out"])
    assert len(sets.train) == 40 and max(events) == 5  # rows in one call of the tokenizer
    assert events.count(0) > 240  # also for the rows that are left out


def test_held_out_prompts_are_left_out_of_training_however_they_are_written(load, capsys):
    as_chat = {"prompt": [{"role": "system", "content": "Think."}, {"role": "user", "content": "c"}]}
    sets = load(["a", "What is  B?\n", as_chat, "d", "e"], ["what is b?", "c", "e"], {"max_eval_prompts": 2})
    assert (texts(sets.train), texts(sets.eval), sets.overlap) == (["a", "d"], ["what is b?", "c"], 3)
    assert "3 of the 5 training prompts are also in data.eval, and are left out" in capsys.readouterr().out


@pytest.mark.parametrize(("train", "held_out"), [("abc", "abc"), ("abc", "ab"), ("a", "a")])
def test_too_few_that_are_left_are_refused_unless_the_overlap_is_allowed(load, train, held_out):
    with pytest.raises(BadInput, match=r'set data.overlap = "allow"'):
        load(train, held_out)
    assert texts(load(train, held_out, {"overlap": "allow"}).train) == [*train]


@pytest.mark.parametrize(("column", "tables"), [("system", {}), ("level", AGENT)])
def test_rows_that_share_their_words_are_told_apart_by_their_tasks(load, column, tables):
    rows = [{"prompt": "Go.", column: str(number)} for number in range(6)]
    assert [one.conversation.row for one in load(rows[:4], rows[3:], **tables).train] == rows[:3]


def test_no_held_out_prompt_is_dropped_for_its_length(load):
    held_out = ["x", "y" * 99]
    sets = load(["a", "b" * 50, "c" * 51], held_out)
    assert ([len(one.tokens) for one in sets.train], texts(sets.eval)) == ([1, 50], held_out)
    assert texts(load(["a"], held_out, {"max_prompt_tokens": 5}).eval) == held_out
    with pytest.raises(BadInput, match="line 2: this held-out row has 100 tokens, but the model reads 100"):
        load(["a"], ["x", "y" * 100])


@pytest.mark.parametrize(
    ("context", "thinks", "prompt", "response"),
    [
        (32768, False, 32256, 512),
        (32768, True, 24576, 8192),
        (600, False, 300, 300),
        (4096, True, 2048, 2048),
    ],
)
def test_the_limits_follow_the_model(context, thinks, prompt, response):
    job = with_limits(job_of({"train": "a"}), context, thinks)
    assert (job.data.max_prompt_tokens, job.rollout.max_new_tokens) == (prompt, response)
    assert with_limits(job_of({"train": "a"}, "sft"), context, thinks).data.max_tokens == context
    agent = with_limits(job_of({"train": "a"}, **AGENT), context, thinks).agent
    assert (agent.max_tokens, agent.max_observation_tokens) == (context, context // 8)


def test_the_context_is_found_under_each_name():
    configs = [{"n_positions": 9}, {"text_config": {"max_position_embeddings": 9}}, {}]
    assert [*map(context_length, configs)] == [9, 9, None]


@pytest.mark.parametrize(
    ("task", "train", "rate"),
    [
        ("ppo", {}, 1e-6),
        ("ppo", {"lora_rank": 8}, 1e-5),
        ("sft", {}, 2e-5),
        ("sft", {"lora_rank": 8}, 2e-4),
        ("sft", {"lora_rank": 8, "lr": 1e-6}, 1e-6),
    ],
)
def test_the_rate_follows_the_task_and_lora(task, train, rate):
    job = job_of({"train": "a"}, task, train=train)
    assert job.train.lr == rate and job.model_dump(exclude_unset=True)["train"] == train


@pytest.mark.parametrize(("advantage", "samples"), [("grpo", 8), ("rloo", 8), ("gae", 1)])
def test_an_advantage_alone_is_a_whole_job(advantage, samples):
    assert job_of({"train": "a"}, algorithm={"advantage": advantage}).rollout.samples == samples


def test_another_trainer_gets_numbers_and_refuses_a_held_out_prompt_beyond_them(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "x" * 513}))
    source = f"node:{tmp_path}/rows.jsonl"
    document = {"engine": "verl", "model": {"path": "a/b"}, "data": {"train": source, "eval": source}}
    job = ExternalPpoJob.model_validate(document)
    assert job.length == 512 + 512
    with pytest.raises(BadInput, match=r"has 513 tokens, but data.max_prompt_tokens is 512; raise it"):
        sets_of(job, TOKENIZER)


def test_a_held_out_question_is_found_in_any_turn_of_a_chat(load):
    def chat(*questions):
        turns = [{"role": role, "content": text} for text in questions for role in ("user", "assistant")]
        return {"prompt": turns[:-1]}

    kept = [chat("Hi", "5+4?"), chat("2+4?", "Thanks")]
    held_out = ["0+4?", chat("1+4?", "Thanks")]
    train = [chat("0 + 4 ?", "Thanks"), chat("Hi", "0+4?"), chat("1+4?", "Thanks", "Bye"), "1+4?", *kept]
    assert [prompt.conversation.row for prompt in load(train, held_out).train] == kept


@pytest.mark.parametrize(("train", "warns"), [({}, True), ({"batch": 2}, False)])
def test_fewer_examples_than_the_default_batch_are_warned_of(tmp_path, capsys, train, warns):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "a", "answer": "b"}))
    plain = replace(TOKENIZER, chat_template=None)
    sets_of(job_of({"train": f"node:{tmp_path}/rows.jsonl"}, "sft", train=train), plain)
    assert ("train.batch is 128 and there are 1 examples" in capsys.readouterr().out) == warns
