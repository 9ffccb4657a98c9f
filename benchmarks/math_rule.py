"""How the rule `math` scores public answers. See docs/benchmarks.md.

python -m benchmarks.math_rule MATH500.jsonl GSM8K_TEST.jsonl [example_model_solutions.jsonl]
"""

import itertools
import json
import math
import random
import re
import sys
import time
from fractions import Fraction
from pathlib import Path
from typing import Any

from clusterctl.rewards import math_reward

FORMS = {
    "boxed": r"After 2 steps, it is $\boxed{%s}$.",
    "after Answer:": "That took 2 steps.\nAnswer: %s",
    "inside <answer>": "<think>That takes 2 steps.</think>\n<answer>%s</answer>",
}

RESTATING_FORMS = [
    r"\boxed{%s}",
    r"So $\boxed{x = %s}$.",
    r"\boxed{%s \text{ dollars}}",
    "#### %s",
    "The answer is %s.",
    "Answer: $%s$",
    "<answer>%s</answer>",
    r"That makes \(%s\).",
    "%s",
]


def rows(file: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def report(title: str, cases: list[tuple[str, str, bool]]) -> None:
    """Each case is a response, an answer, and whether the response is right."""
    start = time.process_time()
    missed = [case for case in cases if math_reward("", case[0], case[1]) != case[2]]
    each = 1000 * (time.process_time() - start) / len(cases)
    print(f"{title}: {len(cases) - len(missed)} of {len(cases)}, {each:.2f} ms each", flush=True)
    for response, answer, _ in missed[:20]:
        print(f"    {response[-80:]!r} for {answer[-40:]!r}")


def digits(answer: str) -> list[str]:
    return sorted(re.findall(r"\d", answer))


def first_number(answer: str) -> list[str]:
    return re.findall(r"\d+", answer)[:1]


def questions(draw: random.Random) -> list[tuple[str, str]]:
    """Return one calculation of each kind, with its result."""
    a = draw.randint(101, 999)
    b = draw.randint(11, 99)
    n = draw.randint(5, 12)
    k = draw.randint(2, 4)
    kinds = [
        (f"{a} + {b}", a + b),
        (f"{2 * b} - {b}", b),
        (f"{a}*{b}", a * b),
        (rf"{a} \times {b}", a * b),
        (f"({a})({b})", a * b),
        (f"({a}-{b}-{n})*{k}", (a - b - n) * k),
        (f"{a} times {b}", a * b),
        (f"{b * b} divided by {b}", b),
        (f"{a * b}/{b}", a),
        (rf"\frac{{{a * b}}}{{{b}}}", a),
        (rf"{a * b} \div {b}", a),
        (f"{b}^{{{k}}}", b**k),
        (f"10^{k}", 10**k),
        (rf"{a} \times 10^{k}", a * 10**k),
        (f"{n}!", math.factorial(n)),
        (rf"\binom{{{b}}}{{{k}}}", math.comb(b, k)),
        (rf"\int_0^{{{n}}} 3x^2 dx", n**3),
        (rf"\sum_{{i=1}}^{{{b}}} i", sum(range(b + 1))),
        (rf"\lim_{{x \to {n}}} x^2", n**2),
        (rf"\gcd({b * n}, {b})", b),
        (rf"{a} \mod {b}", a % b),
        (rf"\lfloor {a}.{b} \rfloor", a),
        (f"|-{a}|", a),
        (rf"\log_{{{k}}} {k**n}", n),
        (rf"\cos({n}\pi)", (-1) ** n),
        (rf"\sqrt{{{b * b}}}", b),
        (rf"\sqrt[3]{{{n**3}}}", n),
        (rf"\begin{{vmatrix}} {a} & {b} \\ {n} & {k} \end{{vmatrix}}", a * k - b * n),
        (rf"{b}\% \text{{ of }} {100 * n}", b * n),
        (f"{b}% of 100", b),
        (f"{a / 10} + {b}", (a + 10 * b) / 10),
        (rf"\frac{{1}}{{{n}}} + \frac{{1}}{{{b}}}", Fraction(1, n) + Fraction(1, b)),
        (rf"\frac{{{k * b}}}{{{n * b}}}", Fraction(k, n)),
        (f"{a * b} = {a}*{b}", a * b),
        (f"{n} = {a}*{b}", a * b),
        (f"({a} + {b}, {n})", f"({a + b}, {n})"),
    ]
    return [(question, str(result)) for question, result in kinds]


def restatements(count: int, seed: int = 0) -> list[tuple[str, str, str]]:
    """Return responses that only restate a calculation, each with the worked response and the answer."""
    draw = random.Random(seed)
    cases: list[tuple[str, str, str]] = []
    while len(cases) < count:
        for question, result in questions(draw):
            form = draw.choice(RESTATING_FORMS)
            case = (form % question, form % result, result)
            if case not in cases:
                cases.append(case)
    return cases[:count]


def restated() -> None:
    cases = restatements(200)
    report("Restated questions", [(response, answer, False) for response, _, answer in cases])
    report("Their results, in the same forms", [(response, answer, True) for _, response, answer in cases])


def math500(file: str) -> None:
    problems = rows(file)
    answers = [row["answer"] for row in problems]
    for name, form in FORMS.items():
        report(f"MATH, own answer {name}", [(form % answer, answer, True) for answer in answers])
    report("MATH, own solution", [(row["solution"], row["answer"], True) for row in problems])
    copied = sum(math_reward("", row["problem"], row["answer"]) for row in problems)
    print(f"MATH, the question as the response: {copied:.0f} of {len(problems)} paid")
    # Each answer meets its neighbours, and all that share its first number or its digits. Some of these
    # pairs are one value in two spellings, so those that match are listed to be read.
    pairs = [
        (one, other)
        for (i, one), (j, other) in itertools.combinations(enumerate(dict.fromkeys(answers)), 2)
        if j - i <= 2 or digits(one) == digits(other) or first_number(one) == first_number(other)
    ]
    paid = [
        pair
        for pair in pairs
        if any(math_reward("", FORMS["boxed"] % one, other) for one, other in (pair, pair[::-1]))
    ]
    print(f"MATH, two answers that are spelt differently: {len(paid)} of {len(pairs)} pairs match")
    print("".join(f"    {one}   and   {other}\n" for one, other in paid), end="")


def gsm8k(file: str) -> None:
    solutions = [row["answer"] for row in rows(file)]
    finals = [solution.rpartition("####")[2].strip() for solution in solutions]
    report("GSM8K, own solution", [(solution, solution, True) for solution in solutions])
    copied = sum(math_reward("", row["question"], row["answer"]) for row in rows(file))
    print(f"GSM8K, the question as the response: {copied:.0f} of {len(solutions)} paid")
    for name, form in FORMS.items():
        cases = [
            (form % given, solution, given.replace(",", "") == finals[index].replace(",", ""))
            for index, solution in enumerate(solutions)
            for given in (finals[index], finals[index - 1])
        ]
        report(f"GSM8K, own and another answer {name}", cases)


def labelled(file: str) -> None:
    """GSM8K's repository has the solutions of four models, each marked right or wrong."""
    cases = [
        (cell["solution"], row["ground_truth"].rpartition("A:")[2], cell["is_correct"])
        for row in rows(file)
        for cell in row.values()
        if isinstance(cell, dict)
    ]
    report("GSM8K, agreement with the marks of models' solutions", cases)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for measure, file in zip((math500, gsm8k, labelled), sys.argv[1:], strict=False):
        measure(file)
    restated()
