"""What each parameter of a reward function gets, and what may be returned."""

import inspect
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clusterctl.common.chat.renderer import Piece
from clusterctl.common.config.data import Data
from clusterctl.common.config.reward import Reward
from clusterctl.common.data.conversations import Conversation
from clusterctl.common.data.prompts import Prompt
from clusterctl.rewards import completion_of, context_of, grade, load_scorer
from clusterctl.rewards.arguments import InvalidFunction, bind
from clusterctl.rewards.base import Completion, FunctionContext, Grade, summary
from clusterctl.rewards.worker import Caller
from tests.rewards.kit import totals

ROW = {"question": "Q", "answer": 7, "solution": "S", "level": 3, "score": 9}
DATA = Data(train="x", prompt="question")
CHAT = [{"role": "user", "content": "Q"}]


def called(signature, row=ROW, data=DATA, answer="7", messages=None):
    """The arguments that a function with this signature gets for the response R."""
    prompt = Prompt(Conversation(CHAT, "Q", answer, row, messages), [Piece("<u>Q<a>")], [1])
    one = completion_of(prompt, "R", data, "R<end>", [5, 6], {"global_step": 2, "max_steps": 9})
    parameters = inspect.signature(eval(f"lambda {signature}: 0"))
    args, named = bind(parameters, context_of(data, [prompt], None)).arguments([one], {})
    bound = parameters.bind(*args, **named)
    bound.apply_defaults()
    return list(bound.arguments.values())


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("p, r, a", ["Q", "R", "7"]),
        ("question, completion, gold", ["Q", "R", "7"]),
        ("prompt, response, gold=None, scale=2", ["Q", "R", "7", 2]),
        ("prompt, solution, answer", ["Q", "R", "7"]),
        ("q, text, ground_truth", ["Q", "R", "7"]),
        ("*args", [("Q", "R", "7")]),
        ("*args, **named", [("Q", "R", "7"), {}]),
        ("question, answer, reference", ["Q", "R", "7"]),
        ("text, output, target", ["Q", "R", "7"]),
        ("a, b, c, level", ["Q", "R", "7", 3]),
        ("answer, response, prompt", ["7", "R", "Q"]),
        ("response, level, /, *, row", ["R", 3, ROW]),
        ("prompt, response, solution", ["Q", "R", "S"]),
        ("response, **rest", ["R", ROW | {"prompt": "Q", "answer": "7", "row": ROW}]),
        ("solution_str, ground_truth, method='strict', score=1", ["R", "7", "strict", 1]),
        ("predict_str, ground_truth, boxed=True", ["R", "7", True]),
        ("queries, prompts, labels, **rest", [["<u>Q<a>R<end>"], ["<u>Q<a>"], ["7"], {}]),
        ("queries, prompts, answers", [["<u>Q<a>R<end>"], ["<u>Q<a>"], ["7"]]),
        ("prompts, completions, answer", [["Q"], ["R"], [7]]),
        ("completion_ids, solution", [[[5, 6]], ["S"]]),
        ("solution_strs, ground_truths", [["R"], ["7"]]),
    ],
)
def test_each_parameter_gets_what_its_name_means(signature, expected):
    assert called(signature) == expected


@pytest.mark.parametrize(
    "signature",
    [
        "output, target",
        "response, gold, more",
        "answer, text, question",
        "**rest",
        "query, prompt, label",
        "prediction, reference, strict=True",
        "text, gold, extra",
    ],
)
def test_an_ambiguous_signature_is_refused(signature):
    with pytest.raises(InvalidFunction, match="takes"):
        called(signature)


@given(st.permutations(["prompt", "response", "answer", "level", "ground_truth", "row"]), st.integers(0, 5))
def test_the_order_of_known_names_never_matters(names, cut):
    names = [name for place, name in enumerate(names) if place <= cut or name == "response"]
    meant = {"prompt": "Q", "response": "R", "answer": "7", "level": 3, "ground_truth": "7", "row": ROW}
    assert called(", ".join(names)) == [meant[name] for name in names]


def test_verls_names_get_verls_columns():
    truth = {"target": 24, "numbers": [4, 6]}
    row = {
        "question": "Q",
        "data_source": "game",
        "reward_model": {"ground_truth": truth},
        "extra_info": {"i": 1},
    }
    source, response, given_truth, extra = called(
        "data_source, solution_str, ground_truth, extra_info=None", row, answer=None
    )
    assert (source, response, given_truth, extra["i"]) == ("game", "R", truth, 1)
    assert called("prompt, response, ground_truth", row, answer=None) == ["Q", "R", truth]


def test_trls_names_get_chats_or_text_as_the_data_has_them():
    prompts, completions, rest = called("prompts, completions, **rest", messages=CHAT)
    assert (prompts, completions) == ([CHAT], [[{"role": "assistant", "content": "R"}]])
    assert (rest["level"], rest["completion_ids"], rest["trainer_state"].global_step) == ([3], [[5, 6]], 2)
    [[text]] = called("completions")
    assert (text, text[0], text[:1], text[0]["content"], text[-1]["role"]) == (
        "R",
        "R",
        "R",
        "R",
        "assistant",
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda response: {"score": 1, "acc": True, "pred": "7"}, Grade(1, {"acc": 1})),
        (lambda response: {"reward": np.float32(2), "format": 0.5}, Grade(2, {"format": 0.5})),
        (lambda queries: torch.tensor([3.0]), Grade(3)),
        (
            lambda queries: {"rewards": torch.ones(1), "scores": [0], "extra_logs": {"n": [4]}},
            Grade(1, {"n": 4}),
        ),
        (lambda completions, log_metric: log_metric("m", 2) or np.array([5]), Grade(5, {"m": 2})),
        (lambda solution_strs: [{"score": 6, "a": 1}], Grade(6, {"a": 1})),
    ],
)
def test_each_trainers_results_are_read(function, expected):
    assert Caller(function, FunctionContext(), Path()).grade([Completion("Q", "R", "7")]) == [expected]


@pytest.fixture
def graded(tmp_path):
    def run(source, responses, prompts=None, **keys):
        (tmp_path / "reward.py").write_text(textwrap.dedent(source))
        scorer = load_scorer(Reward(function=f"node:{tmp_path}/reward.py:score", **keys))
        try:
            return grade(
                scorer, [Completion(p, r, None) for p, r in zip(prompts or responses, responses, strict=True)]
            )
        finally:
            scorer.close()

    return run


def test_async_calls_overlap_and_keep_their_order(graded):
    source = """
        import asyncio
        all_in = asyncio.Barrier(3)
        async def score(response):
            await all_in.wait()
            return int(response)
    """
    assert [one.total for one in graded(source, ["3", "1", "2"], timeout=20)] == [3, 1, 2]


def test_a_batch_holds_whole_groups(graded):
    source = (
        "def score(prompts, completions): return [prompts.count(p) + len(prompts) / 100 for p in prompts]"
    )
    prompts = [str(index // 10) for index in range(70)]
    assert [one.total for one in graded(source, prompts, prompts)] == [10.6] * 60 + [10.1] * 10


@pytest.mark.parametrize(
    "source",
    [
        "def score(response): return 1 / int(response)",
        "async def score(response): return 1 / int(response)",
        "def score(completions): return [1 / int(one) for one in completions]",
        "import os\ndef score(completions): return [1 / (int(c) or os._exit(1)) for c in completions]",
    ],
)
def test_on_error_stands_in_for_the_failed_sample_alone(graded, capsys, source):
    grades = graded(source, ["1", "0", "2"], on_error=-1)
    assert [one.total for one in grades] == [1, -1, 0.5]
    assert summary(grades, counts_errors=True) == {"reward/errors": 1}
    assert "1 of 3 rewards failed, and count as -1" in capsys.readouterr().out


def test_a_reward_may_have_the_name_of_a_library_that_it_imports(tmp_path):
    (tmp_path / "colorsys.py").write_text(
        "import colorsys\nfrom .near import N\ndef score(response): return colorsys.ONE_THIRD * N"
    )
    (tmp_path / "near.py").write_text("N = 3")
    scorer = load_scorer(Reward(function=f"node:{tmp_path}/colorsys.py:score"))
    assert totals(scorer, ["Q"], ["R"], [None]) == [1.0]
    scorer.close()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_reward_may_hand_its_functions_to_a_process_pool(graded, method):
    source = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        def double(text): return 2 * int(text)
        def score(response):
            with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
                return pool.submit(double, response).result(60)
    """
    assert [one.total for one in graded(source, ["4"])] == [8]


def test_extra_info_may_be_json_text():
    assert called("solution_str, extra_info", ROW | {"extra_info": '{"k": 1}'})[1]["k"] == 1


@pytest.mark.long
def test_the_timeout_is_for_each_async_call(graded):
    source = "import time\nasync def score(response): return time.sleep(0.2) or 1"
    assert [one.total for one in graded(source, ["R"] * 20, timeout=3)] == [1] * 20


@pytest.mark.parametrize(
    "source",
    [
        "def score(completions): return [float(one) or None for one in completions]",
        "def score(response): return float(response) or None",
        "def score(response): return {'score': float(response) or None}",
    ],
)
def test_none_is_no_verdict_and_no_failure(graded, source):
    assert graded(source, ["1", "0"], on_error=-1) == [Grade(1.0), Grade(None)]


@pytest.mark.parametrize(
    "signature", ["response, finished", "prompt, response, finished", "responses, finished"]
)
def test_a_function_can_ask_whether_a_response_has_finished(signature):
    parameters = inspect.signature(eval(f"lambda {signature}: 0"))
    args, named = bind(parameters, FunctionContext()).arguments(
        [Completion("Q", "R", "7", finished=False)], {}
    )
    assert parameters.bind(*args, **named).arguments["finished"] in (False, [False])


def test_a_ground_truth_that_no_row_has_is_refused_if_the_function_reads_it(capsys):
    lacking = FunctionContext(["prompt", "reward_spec"])
    with pytest.raises(InvalidFunction, match=r"reads ground_truth, but no row has one.*reward_spec"):
        Caller(lambda solution_str, ground_truth: solution_str == ground_truth, lacking, Path())
    Caller(lambda solution_str, ground_truth: len(solution_str), lacking, Path())
    Caller(lambda solution_str, ground_truth: ground_truth, FunctionContext(["reward_model"]), Path())
    assert not capsys.readouterr().out
    Caller(lambda response, answer: response == answer, lacking, Path())
    assert "reads answer, which is None" in capsys.readouterr().out
