"""How the rule `math` scores public answers. See docs/benchmarks.md.

python -m benchmarks.math_rule MATH500.jsonl GSM8K_TEST.jsonl [example_model_solutions.jsonl]
"""

import itertools
import json
import re
import sys
from pathlib import Path
from typing import Any

from clusterctl.rewards import math_reward

FORMS = {
    "boxed": r"After 2 steps, it is $\boxed{%s}$.",
    "after Answer:": "That took 2 steps.\nAnswer: %s",
    "inside <answer>": "<think>That takes 2 steps.</think>\n<answer>%s</answer>",
}


def rows(file: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def report(title: str, cases: list[tuple[str, str, bool]]) -> None:
    """Each case is a response, an answer, and whether the response is right."""
    missed = [case for case in cases if math_reward("", case[0], case[1]) != case[2]]
    print(f"{title}: {len(cases) - len(missed)} of {len(cases)}", flush=True)
    for response, answer, _ in missed[:20]:
        print(f"    {response[-80:]!r} for {answer[-40:]!r}")


def digits(answer: str) -> list[str]:
    return sorted(re.findall(r"\d", answer))


def first_number(answer: str) -> list[str]:
    return re.findall(r"\d+", answer)[:1]


def math500(file: str) -> None:
    problems = rows(file)
    answers = [row["answer"] for row in problems]
    for name, form in FORMS.items():
        report(f"MATH, own answer {name}", [(form % answer, answer, True) for answer in answers])
    report("MATH, own solution", [(row["solution"], row["answer"], True) for row in problems])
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
