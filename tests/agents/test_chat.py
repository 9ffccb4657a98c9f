"""Conversations as token ids, under real chat templates."""

import enum
import json
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from clusterctl.agents import calls
from clusterctl.agents.calls import ToolCall
from clusterctl.agents.schemas import tool_schema
from clusterctl.config.tasks import ChatData
from clusterctl.data.examples import ExampleBuilder
from clusterctl.data.prompts import Prompt, load_prompts
from clusterctl.errors import BadInput
from tests.agents.models import chat_of, tokenizer_of

PROMPT = Prompt("Find k.", [], None, filled="Find k.")
CALL = ToolCall("look_up", {"key": "7", "count": 2})
HERMES = '<tool_call>\n{"name": "look_up", "arguments": {"key": "7", "count": 2}}\n</tool_call><|im_end|>'
LLAMA = '{"name": "look_up", "parameters": {"key": "7", "count": 2}}<|eot_id|>'
RESULT = {"role": "tool", "name": "look_up", "content": "seven"}
REPLY = {"role": "user", "content": "Again."}


@pytest.mark.parametrize(
    ("name", "call"), [("qwen2_5", HERMES), ("qwen3", HERMES), ("llama3_1", LLAMA), ("llama3_2", LLAMA)]
)
def test_appending_gives_the_ids_of_the_templates_own_rendering(name, call):
    chat = chat_of(name, data={"system": "Be brief."})
    messages, context = chat.opening(PROMPT, " Go.")
    assert messages == [{"role": "user", "content": "Find k. Go."}]
    turns = [
        (call, {"content": "", "tool_calls": [CALL.as_message_part()]}, [RESULT, RESULT]),
        ("It is 7." + chat.ends[0], {"content": "It is 7."}, [REPLY]),
    ]
    for text, message, replies in turns:
        sampled = chat.encode(text)
        assert chat.read(context, sampled)[2] == [CALL] * ("tool_calls" in message)
        context = context + sampled + chat.between(sampled, replies)
        messages += [{"role": "assistant"} | message, *replies]
        whole = [{"role": "system", "content": "Be brief."}, *messages]
        assert context == chat.tokenizer.apply_chat_template(
            whole, tools=chat.tools, add_generation_prompt=True, return_dict=False
        )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3_5_nothink",
            "<tool_call>\n<function=look_up>\n<parameter=key>\n7\n</parameter>\n"
            "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "glm4moe",
            "<tool_call>look_up\n<arg_key>key</arg_key>\n<arg_value>7</arg_value>\n"
            "<arg_key>count</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
        ),
        ("llama3_1", "<|python_tag|>" + LLAMA),
    ],
)
def test_the_template_decides_how_calls_are_read(name, text):
    chat = chat_of(name)
    assert chat.read([], chat.encode(text))[2] == [CALL]


def test_thinking_is_kept_and_a_call_within_it_is_not_run(capsys):
    chat = chat_of("qwen3")
    assert "drops earlier thinking" in capsys.readouterr().out
    call = HERMES.removesuffix("<|im_end|>")
    assert chat.read([], chat.encode(f"<think>{call}</think> Yes<|im_end|>"))[1:] == ("Yes", [])
    assert chat.read([], chat.encode(f"<think>{HERMES}"))[1:] == ("", [])
    assert chat.read(chat.encode("<think>\n"), chat.encode(HERMES))[1:] == ("", [])
    quiet = chat_of("qwen3", data={"chat_options": {"enable_thinking": False}})
    assert not capsys.readouterr().out
    assert quiet.decode(quiet.between([256], [REPLY])).endswith("assistant\n<think>\n\n</think>\n\n")
    assert "</think>\n\n<tool_call>\n" in quiet.example(quiet.opening(PROMPT, "")[1])


def test_a_turn_that_a_stop_string_ended_is_closed():
    chat = chat_of("qwen2_5", rollout={"stop": ["</move>"]})
    assert chat.between(chat.encode("a</move>"), [REPLY]) == [256, *chat.between([256], [REPLY])]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_an_observation_is_bounded_and_adds_no_control_token(name):
    chat = chat_of(name, agent={"max_observation_tokens": 40})
    pieces = [*chat.tokenizer.get_added_vocab(), "<|", "|>", "a", "é", '"', "\n", "\U000f0f0f", "x" * 2000]

    def controls(tokens):
        return [token for token in tokens if token >= 256]

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(st.lists(st.sampled_from(pieces), max_size=8).map("".join), st.sampled_from([RESULT, REPLY]))
    def check(text, message):
        kept = chat.bounded(text)
        assert len(kept.replace("\U000f0f0f", "").encode()) <= 40 and (kept == text or "[...]" in kept)
        seam = chat.between([256], [message | {"content": kept}])
        assert controls(seam) == controls(chat.between([256], [message]))
        assert controls(chat.opening(PROMPT, text)[1]) == controls(chat.opening(PROMPT, "")[1])

    check()
    assert chat.ends[0] + "!" in chat.decode(chat.between([256], [RESULT | {"content": chat.ends[0] + "!"}]))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("llama3", {}, "would drop its tools"),
        ("gptoss", {}, "writes calls in an unknown form"),
        ("qwen2_5", {"stop_tokens": [258]}, r'set rollout.stop = \["<\|im_end\|>"\]'),
    ],
)
def test_a_template_that_cannot_serve_is_refused(name, keys, message):
    with pytest.raises(BadInput, match=rf"\[agent\] cannot use {name}: .*{message}"):
        chat_of(name, **keys)


@settings(max_examples=100, derandomize=True)
@given(
    st.lists(st.sampled_from([*HERMES.split(" "), *'{}[]":,', "1e999", '"\\ud800"', "[" * 2000]), max_size=12)
)
def test_any_text_is_read_as_calls_that_can_be_recorded(pieces):
    for parser in calls.PARSERS:
        for call in parser("".join(pieces), []):
            assert json.dumps(call.as_message_part(), ensure_ascii=False, allow_nan=False).encode()


def test_a_tools_schema_is_that_of_transformers():
    class Side(enum.Enum):
        LEFT = "left"

    def move(
        a: int,
        b: list[str],
        c: Literal["x", 1],
        d: Side,
        e: tuple[int, float],
        f: dict[str, bool],
        g: int | str | None,
        h: list[int] | str,
        i: str = "tea",
        j: Any = None,
    ) -> list[int]:
        """Moves.

        On two lines.

        Args:
            a (int): The first,
                note: on two lines.
            b: B.
            c: C.
            d: D.
            e: E.
            f: F.
            g: G.
            h: H.
            i: A drink. (choices: ["tea", "milk"])
            j: J.

        Returns:
            The place.

        Raises:
            ValueError: Never.
        """

    assert json.dumps(tool_schema("move", move)) == json.dumps(get_json_schema(move))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "llama3_1"])
def test_sft_trains_on_each_reply_of_a_whole_chat(name, tmp_path):
    tokenizer, data = tokenizer_of(name), ChatData(train=f"node:{tmp_path}/chats.jsonl")
    called = {"role": "assistant", "content": "", "tool_calls": [CALL.as_message_part()]}
    chat = [REPLY, *[called, RESULT] * (name != "llama3"), {"role": "assistant", "content": "One."}]
    chat += [REPLY, {"role": "assistant", "content": "Two."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": chat}))
    [prompt] = load_prompts(data, data.train, tokenizer)
    example = ExampleBuilder(data, tokenizer, [256]).build(prompt)
    thinking, end = "<think>\n\n</think>\n\n", tokenizer.eos_token  # Qwen3 writes it in a last turn
    call = {"qwen": HERMES, "llam": LLAMA}[name[:4]] * (name != "llama3")
    trained = tokenizer.decode([example.tokens[place] for place in example.places])
    assert trained.replace(thinking, "") == f"{call}One.{end}Two.{end}"
    own = tokenizer.apply_chat_template(chat, tokenize=False)
    assert tokenizer.decode(example.tokens).replace(thinking, "") == own.replace(thinking, "").rstrip("\n")
