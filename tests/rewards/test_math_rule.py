import json
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterctl.rewards import math_reward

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
]


@pytest.mark.parametrize(("response", "answer"), RIGHT)
def test_right(response, answer):
    assert math_reward("", response, answer) == 1.0


@pytest.mark.parametrize(("response", "answer"), WRONG)
def test_wrong(response, answer):
    assert math_reward("", response, answer) == 0.0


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
