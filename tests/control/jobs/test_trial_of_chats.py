"""`try` under small templates that each have one trait of real ones, and what `submit` then trains on."""

import json

import pytest

from tests.common.chat.families import BOS, EOS, tokenizer_for
from tests.control.jobs.test_trial import clusterctl, write
from tests.lab.lab import merged
from tests.trainer import tiny
from tests.trainer.inprocess import lines

__all__ = ["clusterctl", "write"]
TURNS = "{% for m in messages %}<|{{ m.role }}|>@{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
PLAIN = TURNS.replace("@", "{{ m.content }}<|end|>")
OPENS_THINKING = PLAIN.replace("<|assistant|>", "<|assistant|><think>\\n")
CHANNELS = TURNS.replace("@", "{{ '<|to|>user' if m.role == 'assistant' }}<|text|>{{ m.content }}<|end|>")
NEEDS_IDS = "{{ tools | tojson if tools }}" + TURNS.replace(
    "@",
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ raise_exception('no id') if not c.id }}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>",
)
QUESTION = {"prompt": "3 + 4?", "answer": "7"}
JOB = {"model": {"path": "model"}, "data": {"train": "train.jsonl"}}
CLASSES = '''
    class Quiz:
        def reset(self, **row): pass
        def respond(self, text): return f"You said {text!r}"
        def get_reward(self): return 0

    class Desk:
        def reset(self, **row): pass
        def get_reward(self): return 0
        def book(self, guests: int) -> str:
            """Books a table."""
            return repr(guests)
        def call(self) -> str:
            """Calls the kitchen."""
            import os
            raise ConnectionError(f"no way to http://kitchen/?key={os.environ['KITCHEN_KEY']}")
'''


@pytest.fixture
def job(write, tmp_path):
    def make(template, rows, **tables):
        tokenizer_for(template).vocabulary.backend.save(str(tmp_path / "model/tokenizer.json"))
        settings = {"bos_token": BOS, "eos_token": EOS}
        model = {"model/tokenizer_config.json": json.dumps(settings), "model/chat_template.jinja": template}
        write(model | {"train.jsonl": rows, "job.toml": merged(JOB, tables), "env.py": CLASSES})

    return make


def test_it_shows_an_example_with_its_loss(job, clusterctl):
    job(PLAIN, [QUESTION], task="sft")
    [row] = clusterctl("try", "job.toml", "--json")["rows"]
    assert (row["text"], row["trained"]) == ("<|user|>3 + 4?<|end|><|assistant|>7<|end|>", ["7<|end|>"])
    assert "<|assistant|>⟦7<|end|>⟧" in clusterctl("try", "job.toml")


def test_it_refuses_a_row_however_far_down(job, clusterctl):
    lost = {
        "messages": [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "7", "thinking": "So"},
        ]
    }
    job(PLAIN, [QUESTION] * 2000 + [lost], task="sft")
    assert "line 2001: the model's chat template would drop the thinking" in clusterctl(
        "try", "job.toml", code=2
    )


@pytest.mark.parametrize(
    ("tables", "fix"),
    [
        ({}, "the model's context allows no higher limit, so shorten them"),
        ({"data": {"max_prompt_tokens": 9}}, "raise the limit"),
        ({"rollout": {"max_new_tokens": 60}}, "beside rollout.max_new_tokens = 60, so lower that"),
        ({"agent": {"class": "env.py:Quiz", "max_tokens": 20}}, "agent.max_tokens is 20, so raise it"),
    ],
)
@pytest.mark.long
def test_it_names_the_limit_that_leaves_a_prompt_no_room(job, write, clusterctl, tables, fix):
    job(PLAIN, [QUESTION | {"prompt": "3 + " * 20}], reward={"rule": "math"}, **tables)
    write({"model/config.json": json.dumps({"max_position_embeddings": 64})})
    assert fix in " ".join(clusterctl("try", "job.toml", code=2).split())


def test_it_refuses_to_hold_out_the_training_rows(job, clusterctl):
    job(PLAIN, [QUESTION], reward={"rule": "math"}, data={"eval": "train.jsonl"})
    assert "data.overlap" in clusterctl("try", "job.toml", code=2)


@pytest.mark.parametrize(
    ("response", "reward"),
    [(r"Maybe \boxed{7}. No.</think>The answer is 9.", 0), (r"So \boxed{7}", 0), ("Add.</think>7", 1)],
)
@pytest.mark.parametrize("data", [{}, {"template": "{prompt} <think>"}])
@pytest.mark.long
def test_the_rule_reads_what_follows_the_thinking_that_the_prompt_opened(
    job, clusterctl, response, reward, data
):
    job(OPENS_THINKING, [QUESTION], reward={"rule": "math"}, data=data)
    assert clusterctl("try", "job.toml", "--response", response, "--json")["rows"][0]["reward"] == reward


def test_a_reward_for_the_form_sees_the_tag_that_the_template_wrote(job, write, clusterctl):
    job(OPENS_THINKING, [QUESTION], reward={"function": "grade.py:score"})
    write({"grade.py": "def score(response): return response == '<think>\\nAdd.</think>7'"})
    assert clusterctl("try", "job.toml", "--response", "Add.</think>7", "--json")["rows"][0]["reward"] == 1


def test_respond_gets_only_the_channel_of_the_answer(job, clusterctl):
    job(CHANNELS.replace("<|end|>", "{{ eos_token }}"), [QUESTION], agent={"class": "env.py:Quiz"})
    turn = "<|to|>self<|text|>Perhaps 5.<|assistant|><|to|>user<|text|>7"
    [row] = clusterctl("try", "job.toml", "--response", turn, "--json")["rows"]
    assert row["replies"][0]["content"] == "You said '7'"


def test_calls_get_ids_and_types_and_an_error_keeps_no_secret(job, clusterctl, monkeypatch):
    monkeypatch.setenv("KITCHEN_KEY", "sesame")
    job(NEEDS_IDS, [QUESTION], agent={"class": "env.py:Desk"}, secrets=["KITCHEN_KEY"])
    calls = [{"name": "book", "arguments": {"guests": guests}} for guests in ("2", "two")] + [
        {"name": "call"}
    ]
    turn = "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    [row] = clusterctl("try", "job.toml", "--response", turn, "--json")["rows"]
    booked, refused, failed = (reply["content"] for reply in row["replies"])
    assert booked == "2" and "guests is 'two'" in refused and failed.endswith("key=[KITCHEN_KEY]'}")


def test_try_and_plan_say_that_a_text_template_passes_over_the_chat_template(job, write, clusterctl):
    job(PLAIN, [QUESTION], task="sft", data={"template": "Q: {prompt}"})
    write({"inventory.toml": {"nodes": {"a": {"gpus": 0, "cpus": 2}}}})
    for words in (["try", "job.toml"], ["plan", "job.toml", "--offline"]):
        assert "without its chat template; set data.system" in clusterctl(*words)


def test_a_submitted_run_learns_nothing_from_none(cluster):
    changes = {
        "reward": {"function": "grade.py:score"},
        "algorithm": {"advantage": "grpo", "kl_coef": 0},
        "train": {"steps": 2},
        "placement": {"learners": 1},
    }
    cluster.write("job.toml", merged(tiny.save_task(cluster.shared, "/mnt/shared"), changes))
    cluster.write(
        "grade.py", "def score(completions): return [[-1, None][n % 2] for n in range(len(completions))]"
    )
    steps = lines(cluster.run_dir(cluster.json("submit", "job.toml")["id"]) / "metrics.jsonl")
    assert [(step["reward/no_signal"], step["policy/grad_norm"]) for step in steps] == [(1, 0), (1, 0)]


def test_a_resume_on_another_file_trains_on_all_of_it(cluster):
    model = tiny.save_task(cluster.shared, "/mnt/shared")["model"]
    for name, count in (("train", 8), ("other", 12)):  # each row has its own number of tokens in the loss
        rows = [{"prompt": "a", "answer": "b " * length} for length in range(1, count + 1)]
        cluster.write(f"{name}.jsonl", "\n".join(map(json.dumps, rows)))
    train = {"epochs": 2, "batch": 4}
    cluster.write(
        "sft.toml", JOB | {"task": "sft", "model": model, "train": train, "placement": {"learners": 1}}
    )
    run = cluster.json("submit", "sft.toml")
    said = cluster.run("submit", "sft.toml", "--resume", "last", "--set", "data.train=other.jsonl").output
    tokens = [step["response/tokens"] for step in lines(cluster.run_dir(run["id"]) / "metrics.jsonl")]
    assert len(tokens) == 4 + 6 and sum(tokens[4:7]) == sum(tokens[7:]) == sum(range(2, 14))
    assert "read from their start" in said
