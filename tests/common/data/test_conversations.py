"""Every form of a row gives the same conversation, and what would be lost is refused."""

import json
import re

import pyarrow.parquet
import pytest

from clusterctl.errors import BadInput
from tests.common.chat.families import marked, tokenizer_for, trl_template
from tests.common.data.kit import job_of, load_prompts, sets_of

TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|{{ m.role }}|>{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}{{ mood }}"""


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


S, Q, A = said("system", "S"), said("user", "Q"), said("assistant", "A")
ADD = {"name": "add", "arguments": {"a": 1}}
SCHEMA = {"name": "add", "parameters": {"type": "object"}}


@pytest.fixture
def shown(tmp_path):
    def load(rows, task="sft", file="rows.jsonl", **keys):
        if file.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / file)
        else:
            (tmp_path / file).write_text("\n".join(map(json.dumps, rows)))
        examples = load_prompts({"train": f"node:{tmp_path / file}"} | keys, tokenizer_for(TEMPLATE), task)
        return [marked(one.shown_pieces).replace("<|eos|>", ".") for one in examples]

    return load


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [S, Q, A]},
        {"messages": [S, Q, A]},
        {"messages": json.dumps([S, Q, A])},
        {"prompt": "Q", "messages": [S, Q, A]},
        {"prompt": [S, Q], "completion": [A]},
        {"prompt": [S, Q], "answer": json.dumps([A])},
        {"prompt": [S, Q], "answer": A},
        {"prompt": "Q", "completion": "A", "system_prompt": "S"},
        {"prompt": "Q", "answer": "A", "System": "S", "history": []},
        {"conversations": [shared("system", "S"), shared("human", "Q"), shared("gpt", "A", weight=None)]},
        {"conversations": repr([shared("human", "Q"), shared("gpt", "A")]), "system": "S"},
        {"messages": f"[{S} {Q}\n {A}]"},
        {"messages": [said("developer", "S"), said("user", [{"type": "text", "value": "Q"}]), A]},
        {"messages": [S, said("user", [{"type": "text", "text": "Q"}]), A | {"tool_calls": None}]},
        {"messages": [S, Q, said("assistant", "A<|eos|>")], "image": None},
    ],
)
def test_every_form_gives_one_example(shown, row):
    assert shown([row]) == ["<|system|>S.<|user|>Q.<|assistant|>⟦A.⟧"]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [Q, said("assistant", None, tool_calls=[{"function": ADD}]), said("tool", 1), A],
            "tools": [{"type": "function", "function": SCHEMA}],
        },
        {
            "messages": [
                Q,
                said("assistant", None, function_call=ADD | {"arguments": '{"a": 1}'}),
                said("function", "1", name="add"),
                A,
            ],
            "functions": [SCHEMA],
        },
        {
            "conversations": [
                shared("human", "Q"),
                shared("function_call", json.dumps(ADD)),
                shared("observation", "1"),
                shared("gpt", "A"),
            ],
            "tools": json.dumps([SCHEMA]),
        },
    ],
)
def test_every_form_of_a_call_gives_one_example(shown, row):
    tools = json.dumps([{"type": "function", "function": SCHEMA}])
    assert shown([row]) == [f"{tools}<|user|>Q.<|assistant|>⟦{json.dumps(ADD)}.⟧<|tool|>1.<|assistant|>⟦A.⟧"]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": False}, {"masked": True}, {"loss_weight": 0.0}]
)
def test_a_reply_can_be_marked_as_outside_the_loss(shown, mark):
    [text] = shown([{"messages": [Q, A, Q, A | mark, Q, A | {"weight": 1.0}, Q]}])
    assert text.replace("<|user|>Q.", "").replace("<|assistant|>", " ") == " ⟦A.⟧ A. ⟦A.⟧"


def test_a_history_is_trained_on_and_the_replies_in_a_prompt_are_not(shown):
    rows = [{"prompt": "Q", "answer": "A", "history": [["P", "B"]]}, {"prompt": [Q, A, Q], "answer": "A"}]
    assert [text.count("⟦") for text in shown(rows)] == [2, 1]
    assert shown(rows[:1], "ppo") == ["<|user|>P.<|assistant|>B.<|user|>Q.<|assistant|>"]


def test_alpacas_input_belongs_to_its_instruction(shown):
    rows = [{"instruction": "Add.", "input": text, "output": "3"} for text in ("1, 2", "")]
    expected = ["<|user|>Add.\n1, 2.<|assistant|>⟦3.⟧", "<|user|>Add..<|assistant|>⟦3.⟧"]
    assert shown(rows, prompt="instruction", answer="output") == expected


def test_a_text_template_says_what_it_passes_over(shown, capsys):
    rows = [{"instruction": "Q", "input": "I", "answer": "A", "system": "S"}]
    assert shown(rows, template="{instruction} {input}") == ["Q I⟦A.⟧"]
    printed = capsys.readouterr().out
    assert "without its chat template; set data.system" in printed and "'system' is not read" in printed


def test_a_rows_own_options_reach_the_template(shown):
    rows = [{"prompt": "Q", "chat_template_kwargs": {"mood": mood}} for mood in ("glad", None)]
    assert [text[-4:] for text in shown(rows, "ppo", chat_options={"mood": "calm"})] == ["glad", "calm"]


def test_json_that_is_no_chat_stays_text(shown):
    row = {"prompt": '{"from": "Oslo", "to": "Rome"}', "answer": [{"name": "A"}], "image": "ubuntu:24.04"}
    assert shown([row]) == [f'<|user|>{row["prompt"]}.<|assistant|>⟦[{{"name": "A"}}].⟧']


def test_parquet_adds_no_arguments_and_json_keeps_its_nulls(shown):
    def row(**arguments):
        return {"messages": [Q | {"tool_calls": None}, A | {"tool_calls": [ADD | {"arguments": arguments}]}]}

    first, second = shown([row(city="Oslo"), row(hour=6)], file="rows.parquet")
    assert '{"city": "Oslo"}' in first and '{"hour": 6}' in second
    assert '{"city": null}' in shown([row(city=None)])[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [said("human", "Q"), A]}, 'the role "human", which a chat template drops'),
        (
            {"messages": [Q, said("critic", "Too short"), A]},
            'drop all or part of message 2, whose role is "critic"',
        ),
        ({"messages": [Q, A | {"reasoning_content": "So."}]}, "would drop the thinking of message 2"),
        ({"messages": [Q, said("assistant", "<think>So")]}, "never closes it"),
        ({"messages": [Q, A | {"weight": 0}]}, "no message of the assistant's is in the loss"),
        ({"messages": [Q, A | {"function_calls": "add(a=1)"}]}, "would drop the function_calls of message 2"),
        ({"messages": [said("user", [{"type": "text", "body": "Q"}]), A]}, "has the part"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "weight = 0.5"),
        ({"messages": [Q, said("assistant", " ")]}, "a reply is empty"),
        ({"messages": [S, Q, A], "system": "Other"}, "one system message in a column and another"),
        ({"messages": [Q, A | {"function_call": {"name": "add", "arguments": "{a"}}]}, "a JSON object"),
        ({"messages": [Q | {"images": ["a.png"]}, A]}, "only text is trained on"),
        ({"messages": [said("user", [{"type": "image_url"}]), A]}, "only text is trained on"),
        ({"messages": [Q, A], "image": "pictures/27.png"}, "only text is trained on"),
        ({"messages": [Q, A], "Image_1": {"bytes": "x", "path": None}}, "only text is trained on"),
    ],
)
def test_what_would_be_lost_is_refused_with_its_line_and_cause(shown, row, cause):
    with pytest.raises(BadInput, match=f"line 2: .*{cause}"):
        shown([{"messages": [Q, A]}, row])


def test_an_evaluation_samples_the_last_reply_of_a_whole_chat(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": [Q, A, Q, said("assistant", "7")]}))
    job = job_of({"train": "a", "eval": f"node:{tmp_path}/rows.jsonl"}, "eval", reward={"rule": "math"})
    [prompt] = sets_of(job, tokenizer_for(TEMPLATE)).eval
    assert (prompt.conversation.messages, prompt.conversation.answer) == ([Q, A, Q], "7")


def test_a_rows_system_message_goes_before_the_jobs(shown):
    rows = [{"prompt": "Q", "system": text} for text in ("S", "")]
    assert [text.partition(".")[0] for text in shown(rows, "ppo", system="J")] == [
        "<|system|>S",
        "<|system|>J",
    ]


def test_a_csv_file_of_chats_needs_no_key(tmp_path):
    (tmp_path / "rows.csv").write_text(f'id,messages\n1,"{[Q, A]}"\n')
    [example] = load_prompts({"train": f"node:{tmp_path}/rows.csv"}, tokenizer_for(TEMPLATE), "sft")
    assert example.conversation.messages == [Q, A]


def test_what_a_row_has_twice_is_written_once(tmp_path):
    written = f"<tool_call>\n{json.dumps(ADD)}\n</tool_call>"
    messages = [said("system", f"<tools>{SCHEMA}</tools>"), Q, said("assistant", written, tool_calls=[ADD])]
    messages += [said("tool", "<tool_response>\n1\n</tool_response>"), A]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, "tools": [SCHEMA]}))
    [example] = load_prompts(
        {"train": f"node:{tmp_path}/rows.jsonl"}, tokenizer_for(trl_template("qwen2_5")), "sft"
    )
    assert [example.rendered.count(tag) for tag in ("<tools>", "<tool_call>", "<tool_response>")] == [1, 1, 1]


def test_results_follow_the_order_of_their_calls(shown):
    calls = [{"id": name, "function": ADD} for name in "ab"]
    results = [said("tool", name, tool_call_id=name) for name in "ba"]
    assert "<|tool|>a.<|tool|>b." in shown([{"messages": [Q, A | {"tool_calls": calls}, *results, A]}])[0]


def test_columns_that_look_like_a_part_of_the_example_are_named(shown, capsys):
    shown([{"prompt": "Q", "answer": "7", "completion": "So 7", "context": "C", "level": 1}])
    assert re.findall(r"column '(\w+)' is not read", capsys.readouterr().out) == ["completion", "context"]
