import json
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.rewards import math_reward
from clusterctl.rewards.maths import rule

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"

RIGHT = [
    (r"So it is \boxed{18}.", "18"),
    (r"First \boxed{3}, no: \boxed{\frac{1}{2}}", "0.5"),
    (r"\boxed{7} is the answer, as 3 + 4 shows", "7"),
    (r"\boxed{7}. Put it in \boxed{} or \boxed{8", "7"),
    (r"\boxed{\$1{,}200}", "1200"),
    (r"\boxed{1,\!200 \text{ apples}}", "1200"),
    (r"\boxed{x = 5}", "5"),
    (r"\boxed{2\sqrt{2}}", r"\sqrt{8}"),
    (r"\boxed{\left(3, \frac{\pi}{2}\right)}", r"(3, \frac{\pi}{2})"),
    (r"\boxed{\{1, 2\}}", r"\{2, 1\}"),
    (r"\boxed{1 + x^2}", "$x^2+1$"),
    (r"\boxed{90^\circ}", "90"),
    (r"\boxed{\text{Yes}}", "yes"),
    ("3 + 4 = 7\n#### 7\nThat took 2 steps.", "Add them: 3 + 4 = <<3+4=7>>7\n#### 7"),
    ("#### 1,234", "#### 1234"),
    ("#### $72 in 3 days", "72"),
    ("#### -3", "-3"),
    ("#### Step 1\nAdd 2.\n#### 2. Total\nShe has 9 eggs.", "9"),
    ("42", r"Since 6 * 7 = 42, it is $\boxed{42}$."),
    ("To answer this, add 5 and 13: she has 18.", "18"),
    ("She pays $2 for one and $1,250.50 for all.", "1250.5"),
    ("It costs 3 * $4 = $12.", "$12.00"),
    ("The answer is 12 after 3 days.", "12"),
    ("The answer is 5 + 7 = 12.", "12"),
    ("**Answer:** 12 (from step 3)", "12"),
    ("The answer is Paris.", "paris"),
    ("The area is 30 m^2.", "30"),
    ("They walk **18 km**.", "18 km"),
    ("It falls to \N{MINUS SIGN}5 degrees.", "-5"),
    ("He loses -$5.", "-5"),
    ("Pages 3-5", "5"),
    ("That leaves 3/4 of it.", "0.75"),
    ("That leaves 1 1/2 cups.", "1.5"),
    (r"We get $\frac{3}{4}$ for $x$.", "3/4"),
    (r"Thus \(2\pi\).", r"2 \pi"),
    ("It grows by 25%.", "25"),
    ("It is 0.001", "1e-3"),
    ("It is .5", "1/2"),
    ("It comes to $ 2/7 $", "2/7"),
    ("He ran 400m.", "400"),
    (r"So the side is 5\sqrt{7} in all.", r"5\sqrt{7}"),
    ("She has 18. I hope that the answer is right.", "18"),
    ("The answer is 12!", "12"),
    ("The answer is 12 (3 * 4).", "12"),
    ("The answer is 12, because 12 + 1 = 13.", "12"),
    ("The answer is 5 pears + 7 pears = 12 pears.", "12"),
    ("The answer is $18 a day.", "18"),
    ("The answer is that she's got 18 eggs.", "18"),
    ("Answer: see below.\nShe has 18.", "18"),
    ("Take 3 steps.\nAnswer: Paris", "Paris"),
    (r"Final Answer: The final answer is $6\pi$. I hope it is correct.", r"6\pi"),
    ("Answer:\n\\[\n\\frac{\\sqrt{3}}{2}\n\\]\nThat took 2 steps.", r"\sqrt{3}/2"),
    ("Answer: $2$ and $3$", "3, 2"),
    ("Answer: x = 2 or x = 3", "2, 3"),
    ("Answer: 18<|im_end|>", "18"),
    ("Answer: C. 12", "12"),
    ("Answer: C. 12", "C"),
    ("Of 4 options, the answer is B because 2 > 1.", "B"),
    ("The answer is option (D).", "D"),
    (r"<think>\boxed{3}?</think> <answer> 5 </answer> in 2 steps", "5"),
    (r"<answer>It is \boxed{5}, of 6</answer>", "5"),
    ("<answer>\nFirst add 2.\nShe has 9 eggs.\n</answer>", "9"),
    (r"5\sqrt{7}</answer>", r"5\sqrt{7}"),
    (r"#### \frac{\pi}{2}", r"\pi/2"),
]
WRONG = [
    ("", "0"),
    ("I do not know.", "18"),
    ("18", ""),
    ("18", None),
    ("180", "18"),
    ("-18", "18"),
    ("1.8", "18"),
    ("It is 1,800", "800"),
    ("3/4", "4"),
    ("18, or is it 19", "18"),
    (r"18 \boxed{19}", "18"),
    (r"\boxed{18} \boxed{19}", "18"),
    (r"\boxed{17, 18, 19}", "18"),
    (r"\boxed{2x}", "2"),
    (r"\boxed{3 \text{ million}}", "3000"),
    (r"\boxed{2 pi}", "2"),
    ("#### 19\n18", "18"),
    ("9", "She sells 9 eggs.\n#### 18"),
    ("10000000000000001", "10000000000000000"),
    (r"So the side is 5\sqrt{7}.", "7"),
    ("So it is 7t.", "7"),
    ("5 is odd.\nAnswer: none", "5"),
    ("Answer: 5, or maybe 6", "5"),
    ("<answer>4</answer> <answer>5</answer>", "4"),
    ("It is 4. <answer>unknown</answer>", "4"),
]
FORMS = [
    r"\boxed{%s}",
    "Step 2 is done.\nAnswer: %s",
    "The answer is $%s$.",
    "Of 2: <answer>%s</answer>",
    "%s",
]
EQUAL = [
    (r"5\sqrt{7}", r"\sqrt{175}"),
    ("5√7", r"5\sqrt7"),
    ("6π", r"6 \pi"),
    ("2*pi", r"2\pi"),
    ("sqrt(2)/2", r"\frac{1}{\sqrt2}"),
    (r"5\sqrt{2} \text{ cm}^2", r"5\sqrt2"),
    ("(1,9)", r"\left( 1, 9 \right)"),
    (r"(-\infty, 2) \cup (3, \infty)", r"(3,\infty)\cup(-\infty,2)"),
    (r"\begin{pmatrix} 1/2 \\ -3 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ -3 \end{pmatrix}"),
    ("3, 5, 7", "7,5,3"),
    ("p - q", "-q+p"),
    ("xy + 1", "1+yx"),
    ("xy", "yx"),
    ("(x+1)^2", "x^2+2x+1"),
    ("y = 2x + 3", "y=3+2x"),
    ("2x + 2y = 2", "x + y = 1"),
    ("a + b = 12", "12"),
    ("f(2) = 12", "12"),
    ("5", "x=5"),
    ("1 < x < 2", "1<x<2"),
    (r"\frac{1}{3} \approx 0.33", "1/3"),
    ("0.333333", "1/3"),
    ("7i - 2", "-2 + 7i"),
    ("C", r"\text{(C)}"),
    ("(C) 12", "C"),
    ("C) Paris", "c"),
    (r"\textbf{(C)}\ 12", "12"),
    ("east", r"\text{East}"),
    (r"3.1 \times 10^{-27}", "3.1e-27"),
    ("3^{-70}", r"\frac{1}{3^{70}}"),
    ("0.0009765625", "2^{-10}"),
    ("9 m", "9"),
    ("9km", "9 kilometres"),
    (r"9\,\mathrm{m/s}", "9"),
    ("90°", r"90 \text{ degrees}"),
    (r"30^\circ, 60^\circ", "60, 30"),
    ("3 million", "3,000,000"),
    (r"12.5\%", "12.5"),
    (r"12.5\%", "1/8"),
    ("31_{5}", "31_5"),
    ("7:15 PM", r"7:15 \text{ p.m.}"),
    ("3:4", "3/4"),
]
DIFFERENT = [
    (r"5\sqrt{7}", "5"),
    (r"6\pi", "6"),
    ("6 pi", "6"),
    ("(1,9)", "9"),
    ("(1,9)", "(9,1)"),
    ("(1,9)", "[1,9]"),
    ("(1,9)", "9, 1"),
    ("2 or 3", "2"),
    ("2x - 3 = 0", "0"),
    ("B", "C"),
    ("(B) or (C)", "B"),
    ("B, C", "B"),
    ("8e-20", "3.1e-27"),
    (r"8 \times 10^{-20}", "0"),
    (r"\frac{1}{3^{71}}", r"\frac{1}{3^{70}}"),
    (r"\frac{1}{90!}", r"\frac{1}{91!}"),
    ("1 - 2^{-300}", "1 - 2^{-301}"),
    ("e^{-90}", "e^{-91}"),
    ("(1, 2^{-90})", "(1, 2^{-91})"),
    ("x = 2^{-90}", "x = 2^{-91}"),
    ("0.0000011", "2^{-20}"),
    *((f"7{letters}", "7") for letters in ("t", "m", "s", "c", "ab", " t", " xy", r"\mathrm{i}", "m^2")),
    (r"\frac{1}{2}h", "0.5"),
    (r"\pi r^2 h", r"\pi r^2"),
    ("post", "stop"),
    ("on", "no"),
    (r"\text{post}", "stop"),
    ("post, go", "stop, go"),
    ("ACB", "ABC"),
    ("31_7", "31_5"),
    ("31_{7}", "31"),
    ("1A_{16}", "1A_{12}"),
    ("31 base 7", "31_5"),
    (r"7:15 \text{ a.m.}", r"7:15 \text{ p.m.}"),
    ("7 am", "7 P.M."),
    ("7:15", "14:30"),
    ("5 cm", "5 km"),
    ("5 east", "5 west"),
    (r"36^\circ", r"\$36"),
    ("3 million", "3"),
]


@pytest.mark.parametrize(("response", "answer"), RIGHT)
def test_right(response, answer):
    assert math_reward("", response, answer) == 1.0


@pytest.mark.parametrize(("response", "answer"), WRONG)
def test_wrong(response, answer):
    assert math_reward("", response, answer) == 0.0


@pytest.mark.parametrize(("given", "answer"), EQUAL)
def test_equal_answers_in_every_form(given, answer):
    assert [form for form in FORMS if not math_reward("", form % given, answer)] == []


@pytest.mark.parametrize("pair", DIFFERENT, ids=" ".join)
def test_different_answers_in_every_form_and_both_ways(pair):
    for one, other in (pair, pair[::-1]):
        assert [form for form in FORMS if math_reward("", form % one, other)] == []
        assert [form for form in FORMS if not math_reward("", form % one, one)] == []


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [
        (["4.2\n"], ["4.2"], ["4"]),
        ([4.2], ["4.2"], ["4"]),
        (["2,9"], ["2,9", "9, 2"], ["2"]),
        ([r"\frac{\pi}{2}"], [r"\pi/2"], ["2"]),
        (["1", "2"], ["1", "2", "2, 1", "[1, 2]"], ["12", "3", "1, 3"]),
        (["it's", "é"], ["it's", "é"], ["it"]),
        ([], [], ["0"]),
    ],
)
def test_a_list_of_answers(cell, right, wrong):
    for written in (cell, json.dumps(cell), str(cell), str(cell).replace("', '", "' '")):
        assert [given for given in right + wrong if rule(rf"\boxed{{{given}}}", written)] == right


def test_bare_numbers_in_brackets_are_one_answer_unless_the_cell_is_a_list():
    assert rule("1", [1, 2]) == rule("[1,2]", [1, 2]) == rule(r"\left[1, 2\right]", "[1, 2]") == 1.0
    assert rule("1", "[1, 2]") == rule("(1, 2)", "[1, 2]") == rule("1", "[1, 2, 3]") == 0.0


@settings(derandomize=True, deadline=None)
@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from(["{}", "{:,}", "{}.00"]),
    st.sampled_from(["It is {}.", "2 + 2\n#### {}", "\\boxed{{{}}} of 3", "The answer is {} eggs in 2 days"]),
)
def test_a_number_equals_itself_and_not_its_neighbour(number, spelling, sentence):
    response = sentence.format(spelling.format(number))
    assert math_reward("", response, str(number)) == 1.0
    assert math_reward("", response, str(number + 1)) == 0.0


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"${}\\()[]/=%-.,# \n10x", r"\boxed{", "####", "answer is", r"\frac"])))
def test_any_response_gets_a_reward(pieces):
    assert math_reward("", "".join(pieces), "1") in (0.0, 1.0)


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "babble",
    ["1 " * 4000, "a" * 90 + "1", "1" + " eggs" * 60 + " + 1", "x 1" + "-" * 9000, "9" * 16000],
    ids=lambda babble: babble[:9],
)
def test_babble_is_wrong_at_once(babble):
    assert not any(math_reward("", form % babble, answer) for form in FORMS for answer in ("7", "stop"))


def test_works_outside_the_main_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(math_reward("", "1/2", "0.5")))
    thread.start()
    thread.join(60)
    assert found == [1.0]


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
def test_gsm8k_solutions_are_right_for_their_own_answer_only():
    solutions = [json.loads(line)["answer"] for line in GSM8K.read_text().splitlines()]
    finals = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    for index, solution in enumerate(solutions):
        assert math_reward("", solution, solution) == 1.0
        assert math_reward("", f"So she has ${finals[index]:,}.".replace("$-", "-$"), solution) == 1.0
        assert math_reward("", solutions[index - 1], solution) == (finals[index - 1] == finals[index])


@pytest.mark.parametrize(
    ("response", "paid"),
    [
        ("The answer is negative 5.", "-5"),
        (r"\boxed{5 \text{ Million}}", "5000000"),
        ("Answer: 5 millions", "5000000"),
        *[(f"Answer: {words}", None) for words in ("not 5", "less than 5", "5 or more", "5 and maybe 7")],
        (r"\boxed{5 \text{ eighths}}", None),
        ("Answer: 5 eighths", None),
    ],
)
def test_words_that_change_a_number(response, paid):
    assert math_reward("", response, "5") == 0
    assert paid is None or math_reward("", response, paid) == 1
