"""Conversations as token ids, under real chat templates."""

import enum
import json
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from clusterctl.agents.schemas import tool_schema
from clusterctl.common.chat.call_syntax import ToolCall
from clusterctl.common.chat.messages import tool_call
from clusterctl.common.data.conversations import Conversation
from clusterctl.common.data.prompts import Prompt
from clusterctl.errors import BadInput
from tests.agents.models import chat_of, tokenizer_of
from tests.common.data.kit import load_prompts

ASKED = {"role": "user", "content": "Find k."}
SYSTEM = {"role": "system", "content": "Be brief."}
PROMPT = Prompt(Conversation([ASKED]), [], [])
CALL = ToolCall("look_up", {"key": "7", "count": 2})
CALLED = {"role": "assistant", "content": "", "tool_calls": [tool_call(CALL.name, CALL.arguments)]}
SAID = {"role": "assistant", "content": "It is 7."}
HERMES = '<tool_call>\n{"name": "look_up", "arguments": {"key": "7", "count": 2}}\n</tool_call><|im_end|>'
LLAMA = '{"name": "look_up", "parameters": {"key": "7", "count": 2}}<|eot_id|>'
RESULT = {"role": "tool", "name": "look_up", "content": "seven"}
REPLY = {"role": "user", "content": "Again."}


@pytest.mark.parametrize(
    ("name", "call"), [("qwen2_5", HERMES), ("qwen3", HERMES), ("llama3_1", LLAMA), ("llama3_2", LLAMA)]
)
def test_appending_gives_the_ids_of_the_templates_own_rendering(name, call):
    chat = chat_of(name)
    prompt = Prompt(Conversation([SYSTEM, ASKED]), [], [])
    messages, context = chat.opening(prompt, " Go.")
    assert messages == [SYSTEM, {"role": "user", "content": "Find k. Go."}]
    turns = [(call, CALLED, [RESULT, RESULT]), ("It is 7." + chat.builder.end_of_reply, SAID, [REPLY])]
    for text, message, replies in turns:
        sampled = chat.encode(text)
        assert chat.read(context, sampled)[1] == [CALL] * ("tool_calls" in message)
        messages += [message, *replies]
        context = context + sampled + chat.between(prompt, sampled, messages)
        assert context == tokenizer_of(name).apply_chat_template(
            messages, tools=chat.tools, add_generation_prompt=True, return_dict=False
        )


def between(chat, sampled, message):
    return chat.between(PROMPT, sampled, [ASKED, CALLED if message["role"] == "tool" else SAID, message])


def answer_and_calls(chat, prompt, text):
    reply, calls = chat.read(chat.encode(prompt), chat.encode(text))
    return reply.answer, calls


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
    assert chat.read([], chat.encode(text))[1] == [CALL]


def test_thinking_is_kept_and_a_call_within_it_is_not_run(capsys):
    chat = chat_of("qwen3")
    assert "drops earlier thinking" in capsys.readouterr().out
    call = HERMES.removesuffix("<|im_end|>")
    assert answer_and_calls(chat, "", f"<think>{call}</think> Yes<|im_end|>") == ("Yes", [])
    assert answer_and_calls(chat, "", f"<think>{HERMES}") == ("", [])
    assert answer_and_calls(chat, "<think>\n", HERMES) == ("", [])
    quiet = chat_of("qwen3", data={"chat_options": {"enable_thinking": False}})
    assert not capsys.readouterr().out
    assert quiet.decode(between(quiet, [256], REPLY)).endswith("assistant\n<think>\n\n</think>\n\n")
    assert "</think>\n\n<tool_call>\n" in quiet.example(PROMPT, [ASKED])


def test_a_turn_that_a_stop_string_ended_is_closed():
    chat = chat_of("qwen2_5", rollout={"stop": ["</move>"]})
    assert between(chat, chat.encode("a</move>"), REPLY) == [256, *between(chat, [256], REPLY)]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_an_observation_is_bounded_and_adds_no_control_token(name):
    chat = chat_of(name, agent={"max_observation_tokens": 40})
    pieces = [*chat.vocabulary.controls, "<|", "|>", "a", "é", '"', "\n", "\U000f0f0f", "x" * 2000]

    def controls(tokens):
        return [token for token in tokens if token >= 256]

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(st.lists(st.sampled_from(pieces), max_size=8).map("".join), st.sampled_from([RESULT, REPLY]))
    def check(text, message):
        kept = chat.bounded(text)
        assert len(kept.replace("\U000f0f0f", "").encode()) <= 40 and (kept == text or "[...]" in kept)
        seam = between(chat, [256], message | {"content": kept})
        assert controls(seam) == controls(between(chat, [256], message))
        assert controls(chat.opening(PROMPT, text)[1]) == controls(chat.opening(PROMPT, "")[1])

    check()
    spelled = chat.builder.end_of_reply + "!"
    assert spelled in chat.decode(between(chat, [256], RESULT | {"content": spelled}))


def test_a_template_that_writes_no_calls_is_refused():
    with pytest.raises(BadInput, match=r"\[agent\] cannot use llama3: .*would drop its tools"):
        chat_of("llama3")


def test_a_turn_ends_where_the_template_ends_it_though_the_model_lists_another_stop_token():
    assert chat_of("qwen2_5", stop_tokens=[258]).stop_tokens == [256, 258]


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
    tokenizer = tokenizer_of(name)
    chat = [REPLY, *[CALLED, RESULT] * (name != "llama3"), {"role": "assistant", "content": "One."}]
    chat += [REPLY, {"role": "assistant", "content": "Two."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": chat}))
    [example] = load_prompts({"train": f"node:{tmp_path}/chats.jsonl"}, tokenizer, "sft")
    thinking, end = "<think>\n\n</think>\n\n", tokenizer.eos_token  # Qwen3 writes it in a last turn
    call = {"qwen": HERMES, "llam": LLAMA}[name[:4]] * (name != "llama3")
    trained = tokenizer.decode([example.tokens[place] for span in example.trained for place in span])
    assert trained.replace(thinking, "") == f"{call}One.{end}Two.{end}"
    own = tokenizer.apply_chat_template(chat, tokenize=False)
    assert tokenizer.decode(list(example.tokens)).replace(thinking, "") == own.replace(thinking, "").rstrip(
        "\n"
    )
