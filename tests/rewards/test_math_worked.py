"""The rule `math` pays for an answer that is worked out, follows the thinking and was not cut short."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.math_rule import restatements
from clusterctl.rewards import math_reward
from clusterctl.rewards.base import Completion
from clusterctl.rewards.function import RuleScorer
from clusterctl.rewards.maths import rule

FORMS = [
    r"\boxed{%s}",
    "#### %s",
    "The answer is %s.",
    "The answer is $%s$.",
    "<answer>%s</answer>",
    "So we get %s.",
    r"So we get \(%s\).",
    "%s",
]
RESTATED = [
    ("847 times 175", "148225"),
    (r"\frac{148225}{175}", "847"),
    ("x = 847*175", "148225"),
    ("148225 = 847*175", "148225"),
    ("847*175 = 847*175", "148225"),
    ("847*175 = 148000", "148225"),
    (r"847*175 \approx 5", "148225"),
    (r"\$847 \times 175", r"\$148,225"),
    (r"12 \cdot 3 \text{ cm}", "36 cm"),
    ("3 million + 2 million", "5 million"),
    (r"847 \times 10^2", "84700"),
    ("10^3", "1000"),
    ("2^{-10}", "0.0009765625"),
    ("1.5/0.5", "3"),
    ("6/8", "0.75"),
    (r"\frac{6}{8}", r"\frac{3}{4}"),
    (r"\frac{15}{20}", "75%"),
    (r"2\frac{6}{3}", "4"),
    (r"1 + \frac{1}{2}", r"1\frac{1}{2}"),
    (r"\sin 30^\circ", "1/2"),
    ("144:12", "12"),
    ("-(-5)", "5"),
    ("(C) 5+7", "12"),
    ("x = 2+3", "x = 5"),
    ("2x + 3 = 13", "x = 5"),
    ("x - 3 < 2", "x < 5"),
    ("(4, 2+2)", "(4, 4)"),
    (r"(1+2, \pi/2)", r"(3, \pi/2)"),
    (r"\{2^3, 1\}", r"\{1, 8\}"),
    (r"(-\infty, 1+1]", r"(-\infty, 2]"),
    (r"\begin{pmatrix} 1+1 \\ 3 \end{pmatrix}", r"\begin{pmatrix} 2 \\ 3 \end{pmatrix}"),
    # Here the result happens to be one of the operands.
    *((product, "175") for product in ("1*175", "1 x 175", "1·175", "1(175)", "175 times 1", "1 times 175")),
    *((quotient, "12") for quotient in ("144/12", "144 / 12", "144 ÷ 12", "144 over 12", r"\$144/\$12")),
    *((rest, "6") for rest in ("12-6", "12 minus 6", "$12 - $6", "12 pears - 6 pears", "0 pears + 6 pears")),
    *((same, "7") for same in ("|7|", "abs(7)", "⌊7.0⌋", "7 mod 100", "7% of 100", "100 percent of 7")),
    ("the gcd of 84 and 42", "42"),
    ("the square root of 1", "1"),
]
WORKED = [
    *((half, "-1.5") for half in (r"-1\frac{1}{2}", "-1 1/2", r"\frac{-3}{2}", r"-\dfrac32", "-(3/2)")),
    *((large, "1200") for large in (r"1.2 \cdot 10^3", "1.2 x 10^3", r"1.2\times{10}^{3}", "1.2E+3")),
    ("1.2*10^(-3)", "0.0012"),
    ("10^{-3}", "1e-3"),
    (r"12 \times 10^3", "1.2e4"),
    (r"3 \over 4", "0.75"),
    ("3 / 4", "0.75"),
    ("75%", "0.75"),
    (r"33\frac{1}{3}\%", "1/3"),
    (r"\frac{1{,}001}{2}", "500.5"),
    (r"\frac{6}{8}", "6/8"),
    ("3/4", "6/8"),
    ("847 times 175 = 148225", "148225"),
    ("144 divided by 12 = 12", "12"),
    ("20% of 50 = 10", "10"),
    (r"\frac{6}{8} = \frac{3}{4}", "3/4"),
    (r"\int_0^3 x^2 dx = 9", "9"),
    (r"\sqrt{144} \approx 12", "12"),
    ("x = 2+3 = 5", "x = 5"),
    ("5 = x", "x = 5"),
    (r"\pm 3", "3, -3"),
    ("(1.0,200)", "(1,200)"),
    (r"(3.0, \frac{\pi}{2})", r"(3, \pi/2)"),
    ("42", r"\gcd(84,126)"),
    ("4^5", "2^{10}"),
]
THINKING = [
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("<thinking>", "</thinking>"),
    ("<Thought>", "</Thought>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
]


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        (r"\boxed{847*175}", "148225", 0),
        (r"\boxed{(16-3-4)*2}", "#### 18", 0),
        (r"\boxed{\binom{30}{7}}", "2035800", 0),
        (r"\boxed{\int_0^3 x^2 dx}", "9", 0),
        (r"\boxed{\gcd(84,126)}", "42", 0),
        (r"\boxed{847 \times 175 = 148225}", "148225", 1),
        (r"\boxed{\frac{3}{4}}", "0.75", 1),
        (r"\boxed{1.2 \times 10^{3}}", "1200", 1),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", 1),
        ("<think>So 18. But that cannot be right, so let me start over, because the", "18", 0),
        (r"Maybe \boxed{7}. No.</think>The answer is 9.", "7", 0),
        (r"Maybe \boxed{7}. No.</think>The answer is 9.", "9", 1),
        ("The answer is 847*175, which is 148225.", "148225", 1),
        ("The answer is $2^{10}$, which equals $1024$.", "1024", 1),
        ("The answer is 144/12, or 12.", "12", 1),
        ("The answer is 1/3, which is 0.33.", "1/3", 1),
        (r"The answer is $1 + 2\sqrt{3}$, which is 4.46.", r"1+2\sqrt3", 1),
        ("The answer is 18, which is 9 * 2.", "18", 1),
        ("The answer is 18 over 3 days.", "18", 1),
        ("So 847 times 175 is 148225.", "148225", 1),
        ("The gcd of 84 and 126 is 42.", "42", 1),
        ("Which is greater, 3 or 7?", "7", 0),
        ("Which is greater, 3 or 7? It is 7.", "7", 1),
        ("She has 18. Can I help with more?", "18", 1),
    ],
)
def test_whole_responses(response, answer, reward):
    assert rule(response, answer) == reward


@pytest.mark.parametrize(("restated", "answer"), RESTATED)
def test_arithmetic_still_to_be_done_is_not_its_result(restated, answer):
    assert [form for form in FORMS if rule(form % restated, answer)] == []


@pytest.mark.parametrize(("worked", "answer"), WORKED)
def test_a_notation_or_a_finished_calculation_is_paid(worked, answer):
    assert [form for form in FORMS if not rule(form % worked, answer)] == []


def test_no_generated_restatement_is_paid_and_each_result_is():
    cases = restatements(200)
    assert len({*cases}) == 200
    assert [restated for restated, _, answer in cases if rule(restated, answer)] == []
    assert [worked for _, worked, answer in cases if not rule(worked, answer)] == []


def test_no_answer_of_a_list_may_be_restated():
    assert rule(r"\boxed{1+1}", ["2", "3"]) == rule(r"\boxed{1+1, 3}", ["2", "3"]) == 0


@pytest.mark.parametrize(("opening", "closing"), THINKING)
def test_only_what_follows_the_thinking_is_read(opening, closing):
    def paid(response):
        return [answer for answer in ("7", "9") if rule(response, answer)]

    thought = r"<answer>7</answer> \boxed{7}"
    block = f"{opening}{thought}{closing}"
    assert paid(f"{block}It is 9.") == ["9"]
    assert paid(f"{thought}{closing}It is 9.") == ["9"]
    assert paid(f"{block}{thought}{block}It is 9.") == ["9"]
    assert paid(block) == []
    assert paid(f"{opening}{thought}") == []
    assert paid(rf"{block}\boxed{{9}}{opening}{thought}") == []
    assert rule("9", f"{opening}\n#### 7\n{closing}\\boxed{{9}}") == rule("9", f"{block} 9") == 1


def test_thinking_ends_only_at_its_own_mark():
    assert rule(r"<think>Hm.</thought>\boxed{9}", "9") == 0
    assert rule(r"<think>No <thought> tag is needed.</think>\boxed{9}", "9") == 1


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{12}",
        r"It is \boxed{12}. To check, take 5 and",
        "<answer>12</answer> To check",
        "<answer>She has 12 eggs.</answer>",
        "#### 12\n",
        "#### 12\nQuestion: Tom has 5",
        "The answer is 12.\nTo check, take 5",
        "<think>Hm.</think>Answer:\n12\n",
    ],
)
def test_a_whole_marked_answer_counts_though_the_response_was_cut_off(response):
    assert math_reward("", response, "12", finished=False) == 1


@pytest.mark.parametrize(
    "response",
    [
        "12",
        "She has 12 eggs.\nThen",
        r"\boxed{12",
        "<answer>She has 12",
        "#### 12",
        "The answer is 12.",
        "Answer:\n12",
        "Answer: see below.\nShe has 12.\n",
        "#### Step 1\nShe has 12.\n",
    ],
)
def test_anything_less_needs_a_finished_response(response):
    assert math_reward("", response, "12", finished=False) == 0
    assert math_reward("", response, "12") == (response != r"\boxed{12")


def test_an_answer_that_was_being_replaced_does_not_count():
    assert rule("#### 7\nNo, wait.\n#### 12", "7", finished=False) == 0


def test_the_worker_tells_the_rule_of_a_cut():
    scorer = RuleScorer(timeout=60, workers=1)
    try:
        completions = [Completion("", "It is 12", "12", finished=finished) for finished in (True, False)]
        assert [grade.total for grade in scorer.grade(completions)] == [1, 0]
    finally:
        scorer.close()


PIECES = [*"()[]{},=<|/:-. \n01x", r"\frac", r"\pm", "10^", " times ", "#### ", "</think>", ", which is "]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.booleans())
def test_any_text_gets_a_reward_as_a_response_and_as_an_answer(text, finished):
    assert rule(text, "(1, 0.5)", finished) in (0, 1)
    assert rule(rf"\boxed{{{text}}}", "1", finished) in (0, 1)
    assert rule("1", text, finished) in (0, 1)


@pytest.mark.parametrize("reply", ["The sum is 7.", "7", "3+4 = 7"])
def test_an_answer_within_other_tags_is_found(reply):
    response = f"<think>Maybe 8</think><response>{reply}</response>"
    assert [math_reward("", response, answer) for answer in ("7", "8")] == [1, 0]


@pytest.mark.parametrize("cell", ["9 + 6 = 15. The answer is 15.", "Add 9 and 6.\nAnswer: 15"])
def test_a_worked_solution_may_announce_its_answer(cell):
    assert [rule(response, cell) for response in (cell, "15", "9 + 6", "The answer is 6.")] == [1, 1, 0, 0]
