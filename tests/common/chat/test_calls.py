"""Tool calls are read in the syntax of the model's own template, with the types that the tool declares."""

import enum
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.agents.arguments import as_declared
from clusterctl.common.chat.call_syntax import ToolCall
from clusterctl.common.chat.messages import tool_call
from clusterctl.common.chat.renderer import Renderer
from clusterctl.errors import BadRow
from tests.common.chat import calls
from tests.common.chat.families import tokenizer_for, trl_names, trl_template

WITHOUT_TOOLS = {"cohere", "cohere2", "gemma", "gemma3", "idefics3", "llama3", "llava_next", "phi3", "phi3_5"}
WITHOUT_TOOLS |= {"idefics2", "lfm2_v3", "llama3_1_v2", "mistral", "mistral_v2", "mistral_v3", "olmo3_think"}
WITHOUT_TOOLS |= {"olmo3_think_v2", "olmo3_think_v3", "phi4", "phi4_mini", "phi4_mini_reasoning", "qwen2"}
WITHOUT_TOOLS |= {"qwen2_base", "smollm2", "smolvlm", "smolvlm_v2", "tinyllama"}
UNKNOWN_SYNTAX = ["olmo3_instruct", "olmo3_instruct_v2", "olmo3_instruct_v3"]
WITH_TOOLS = sorted({*trl_names()} - WITHOUT_TOOLS - {"qwen2_5_vl", *UNKNOWN_SYNTAX}) or ["qwen3"]
WITHOUT_ESCAPES = {"lfm2_2_5_vl_v2"}  # a quote within a text is written as it is
BOOK = ToolCall("book", {"guests": 2})
XML = "<tool_call><function=book>{}</function></tool_call>"


def renderer_of(name):
    return Renderer(tokenizer_for(trl_template(name)), {})


def calling(*arguments):
    return {"role": "assistant", "content": "", "tool_calls": [tool_call("book", one) for one in arguments]}


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.long
def test_a_templates_own_calls_are_read_back_and_answered(name):
    renderer = renderer_of(name)
    text = "a b, (c) {d}" if name in WITHOUT_ESCAPES else 'a "b", (c)\n{d}'
    sets = [calls.ARGUMENTS, {"name": text, "note": None}][: 1 + renderer.markup.takes_parallel_calls]
    assert calls.read_back(renderer, calling(*sets)) == [ToolCall("book", one) for one in sets]
    assert calls.read_back(renderer, {"role": "assistant", "content": "Use [f(x) for x in y], or {1}."}) == []
    results = [{"role": "tool", "content": text} for text in ("Booked.", "Full.")]
    _, seam = renderer.after_reply([calls.QUESTION, calling({}, {}), *results], calls.TOOLS)
    assert seam.count("Booked.") == seam.count("Full.") == 1
    assert "book" in renderer.prompt([calls.QUESTION], calls.TOOLS)


@pytest.mark.parametrize("name", UNKNOWN_SYNTAX)
def test_a_syntax_that_is_not_known_is_refused(name):
    with pytest.raises(BadRow, match="syntax that is not supported"):
        calls.read(renderer_of(name), "Hello.")


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_that_breaks_off_is_an_error_and_never_runs_with_less(name):
    renderer = renderer_of(name)
    prompt, text = calls.written(renderer, calling({"guests": 2, "name": "Zoe Li"}))
    [call] = calls.read(renderer, text[: text.index("Zoe") + 2], prompt)
    assert call.problem


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", 'One moment. {"name": "book", "parameters": {"guests": 2}}'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "book", "parameters": {"guests": "2"}}'),
        ("qwen2_5", '<tool_call>{"arguments": "{\\"guests\\": 2}", "name": "book"}'),
        ("gptoss", '<|channel|>commentary to=functions.book <|constrain|>json<|message|>{"guests":2}'),
        ("lfm2", "<|tool_call_start|>[book(guests=2)]<|tool_call_end|>I am booking."),
    ],
)
def test_calls_as_the_models_really_write_them(name, text):
    assert calls.read(renderer_of(name), text) == [BOOK]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", "<tool_call>book it</tool_call>"),
        ("qwen2_5", '{"name": "book", "arguments": {"guests": 2}}'),
        ("qwen2_5", '<tool_call>{"name": "book", "arguments": [2]}</tool_call>'),
        ("llama3_1", "<|python_tag|>book.call(guests=2)"),
        ("llama3_1", "{'name': 'book', 'parameters': {'guests': 2}}"),
        ("qwen3_5_nothink", XML.format("<parameter=guests>2<parameter=name>A</parameter>")),
        ("gptoss", "<|channel|>commentary to=python<|message|>book(2)"),
        ("lfm2", "<|tool_call_start|>[book(2)]<|tool_call_end|>"),
    ],
)
def test_what_was_meant_as_a_call_and_cannot_be_read_is_an_error(name, text):
    [call] = calls.read(renderer_of(name), text)
    assert call.problem and not call.arguments


def test_untyped_values_get_the_types_of_the_schema():
    values = {"diets": "['vegan']", "note": "null", "code": "007", "name": "None", "window": "False"}
    text = XML.format("".join(f"<parameter={key}>{value}</parameter>" for key, value in values.items()))
    [call] = calls.read(renderer_of("qwen3_5_nothink"), text)
    assert call.arguments == {
        "diets": ["vegan"],
        "note": None,
        "code": "007",
        "name": "None",
        "window": False,
    }


def test_a_tool_gets_its_declared_types_or_the_model_gets_an_error():
    class Side(enum.Enum):
        LEFT = "left"

    def move(steps: int, side: Side, to: tuple[int, int], label: str, scale: float, note: str = None):  # noqa: RUF013
        pass

    given = {"steps": 2.0, "side": "left", "to": [1, "2"], "label": 7, "scale": 10**20 + 1, "note": None}
    typed = {"steps": 2, "side": Side.LEFT, "to": (1, 2), "label": "7", "scale": 10**20 + 1, "note": None}
    assert repr(as_declared(move, given)) == repr(typed)
    for wrong in ({"steps": "two"}, {"steps": 2.5}, {"side": "up"}, {"label": ["a"]}):
        with pytest.raises(TypeError, match=f"{min(wrong)} is "):
            as_declared(move, wrong)


PIECES = [
    "book",
    "guests",
    "1e999",
    '"\\ud800"',
    "[" * 2000,
    "9" * 5000,
    '"name"',
    '"arguments"',
    *"{}[]()\":,='\\",
]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma4", "glm4moe", "lfm2", "qwen3_6"])
def test_any_text_is_read_as_calls_that_can_be_recorded(name):
    renderer = renderer_of(name)
    _, text = calls.written(renderer, calling({"guests": 2, "diets": ["a"]}))

    @settings(max_examples=100)
    @given(st.lists(st.sampled_from(PIECES), max_size=5), st.integers(0, len(text)), st.integers(0, 3))
    def check(pieces, at, removed):
        for call in calls.read(renderer, text[:at] + "".join(pieces) + text[at + removed :]):
            assert json.dumps([call.name, call.arguments], ensure_ascii=False, allow_nan=False).encode()

    check()


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gptoss", "lfm2"])
@pytest.mark.parametrize("text", ["a<think>b</think>c", "split('</think>')", "<think>"])
def test_a_tag_of_thinking_in_an_argument_is_text(name, text):
    assert calls.read_back(renderer_of(name), calling({"name": text})) == [ToolCall("book", {"name": text})]


@pytest.mark.parametrize("name", ["qwen3_6", "muse_glimmer", "glm4moe"])
def test_an_argument_keeps_its_line_breaks(name):
    assert calls.read_back(renderer_of(name), calling({"name": "\nA\n"})) == [
        ToolCall("book", {"name": "\nA\n"})
    ]
