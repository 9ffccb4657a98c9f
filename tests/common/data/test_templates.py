"""Templates with columns, system messages, chat options and tools; and cells that hold something else."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.common.config.data import Data
from clusterctl.common.data import templates
from clusterctl.common.data.model_files import ModelReader
from clusterctl.common.data.tokenizer import from_files
from clusterctl.errors import BadInput
from tests.common.data.kit import load_prompts
from tests.common.data.test_prompts import BASE, INSTRUCT, byte_tokenizer

WITH_TOOLS = """{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for m in messages %}
  {% if m.role == 'skip' %}{% continue %}{% endif %}
<|turn|>{{ m.role }}{{ m.name or '' }}:{% generation %}{{ m.content }}{% endgeneration %}
  {% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
{% endfor %}
{% if enable_thinking is false %}<no-think>{% endif %}"""
AGENT = byte_tokenizer(WITH_TOOLS)
TOOLS = [{"type": "function", "function": {"name": "é<add>", "parameters": {"properties": {"a": {}}}}}]
CALLS = [
    {"role": "user", "content": [{"type": "text", "text": "Add"}], "tool_calls": None},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "name": "-add", "content": "2"},
]


@pytest.fixture
def shown(tmp_path):
    def load(rows, tokenizer=BASE, needs_answer=False, tokens=False, **keys):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        prompts = load_prompts(
            {"train": f"node:{tmp_path}/rows.jsonl"} | keys, tokenizer, needs_answer=needs_answer
        )
        return [(one.rendered, one.tokens) if tokens else one.rendered for one in prompts]

    return load


def test_any_column_fills_the_template_and_a_missing_cell_is_empty(shown):
    rows = [{"instruction": "Add {input}", "input": 3.0, "meta": {"lang": "en"}}, {"instruction": "Sing"}]
    assert shown(rows, template="{instruction}|{input}|{meta.lang}") == ["Add {input}|3|en", "Sing||"]


@pytest.mark.parametrize(
    "field", ["{answer}", "{Answer}", r"\boxed{answer}", r"\boxed{steps}", "{gold}", "{gold.value}", "{typo}"]
)
def test_an_answer_never_fills_the_template(shown, capsys, field):
    rows = [{"prompt": "Q", "answer": "41", "steps": "so 41", "gold": {"value": "41"}}]
    assert shown(rows, template="{prompt} " + field, answer="gold.value") == [f"Q {field}"]
    assert ("as text" in capsys.readouterr().out) == ("boxed" not in field)


def test_a_solution_or_a_nested_answer_stays_out_too(shown):
    rows = [{"prompt": "Q", "solution": "41", "info": {"answer": "41", "level": 2}}]
    assert shown(rows, template="{prompt}{solution}{info.answer}{info.level}") == [
        "Q{solution}{info.answer}2"
    ]
    with pytest.raises(BadInput, match="would put its answer into the prompt"):
        shown(rows, template="{prompt}{info}")


def test_a_line_break_in_single_quotes_is_no_latex_command(shown, capsys):
    assert shown([{"prompt": "Q", "input": "I"}], template=r"{prompt}\n{input}") == [r"Q\nI"]
    assert "double quotes" in capsys.readouterr().out


@given(
    st.lists(st.sampled_from(["{prompt}", "{", "}", "\\boxed", "\\frac{a}", "{answer}", "x", " "])), st.text()
)
def test_a_released_template_means_what_it_did(pieces, text):
    template = "".join(pieces) + "{prompt}"
    data, row = Data(train="x", template=template), {"prompt": text, "answer": "41"}
    assert templates.fill(data, text, row, templates.filled_columns(data, row)) == template.replace(
        "{prompt}", text
    )


def test_system_and_a_text_template_go_into_the_chat(shown):
    own = [{"role": "system", "content": "Mine"}, {"role": "user", "content": "Q"}]
    assert shown([{"prompt": "Q"}], INSTRUCT, system="S", template="{prompt}?") == [
        "[system]S[user]Q?[assistant]"
    ]
    assert shown([{"prompt": own}], INSTRUCT, system="S") == ["[system]Mine[user]Q[assistant]"]
    assert shown([{"prompt": "Q"}], BASE, system="S") == ["S\n\nQ"]


def test_chat_options_reach_the_template_and_an_unread_one_is_named(shown, capsys):
    assert shown([{"prompt": "Q"}], AGENT, chat_options={"enable_thinking": False})[0].endswith("<no-think>")
    assert not capsys.readouterr().out
    shown([{"prompt": "Q"}], AGENT, chat_options={"enable_thinkng": False})
    assert "enable_thinkng does nothing" in capsys.readouterr().out


@pytest.mark.parametrize("as_text", [False, True])
def test_tools_and_calls_reach_the_template(shown, as_text):
    row = {"prompt": CALLS, "tools": TOOLS}
    [text] = shown([{key: json.dumps(cell) for key, cell in row.items()} if as_text else row], AGENT)
    assert json.dumps(TOOLS, ensure_ascii=False) in text
    assert text.endswith('<|turn|>user:Add<|turn|>assistant:add{"a": 1}<|turn|>tool-add:2')


def test_a_chat_as_pandas_writes_it_is_a_chat(shown):
    assert shown([{"prompt": repr([{"role": "user", "content": "It's"}])}], INSTRUCT) == [
        "[user]It's[assistant]"
    ]


@pytest.mark.parametrize(
    ("row", "tokenizer", "problem"),
    [
        (
            {"prompt": "Q", "tools": TOOLS},
            byte_tokenizer("{{ messages[0].content }}"),
            "would drop its tools",
        ),
        ({"prompt": "Q", "tools": TOOLS}, BASE, "has tools, which needs the model's chat template"),
        ({"prompt": [*CALLS[:2], CALLS[0]]}, INSTRUCT, "would drop its tool_calls"),
        ({"prompt": "<|turn|>user:Q"}, AGENT, "applied twice"),
        ({"prompt": "[{'role': 'system', 'content': 'S'}, {'role': 'us"}, AGENT, "begins as a chat"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, AGENT, "make it text"),
        ({"prompt": "<image> What?", "images": ["a.png"]}, BASE, "only text is trained on"),
        ({"prompt": "Q", "answer": "#DIV/0!"}, BASE, "a spreadsheet's error"),
        ({"prompt": "Q", "answer": {"style": "rule", "ground_truth": "7"}}, BASE, '"answer.ground_truth"'),
    ],
)
def test_what_would_be_dropped_or_misread_is_refused(shown, row, tokenizer, problem):
    with pytest.raises(BadInput, match=f"line 1: .*({problem})"):
        shown([{"answer": "7"} | row], tokenizer, needs_answer=True)


@pytest.mark.parametrize("tokenizer", [BASE, AGENT], ids=["base", "chat"])
def test_the_models_files_give_the_text_and_tokens_of_transformers(shown, tmp_path, tokenizer):
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    light = from_files(ModelReader("model", tmp_path, online=False))
    rows, keys = [{"prompt": "Q é"}], {"tokens": True, "system": "S"}
    if tokenizer.chat_template:
        rows, keys["chat_options"] = [*rows, {"prompt": CALLS, "tools": TOOLS}], {"enable_thinking": False}
    assert shown(rows, light, **keys) == shown(rows, tokenizer, **keys)
