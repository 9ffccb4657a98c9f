"""Decides which responses are correct, for pass@k and accuracy.

The total reward alone does not show that, since a shaped reward may reach 1 for a wrong response.
"""

from collections.abc import Sequence
from dataclasses import replace

from clusterctl.rewards.base import Grade

# The parts by which a reward says whether the answer is right. verl's is `acc`.
RIGHT_PARTS = ("acc", "accuracy", "correct", "correctness", "right", "pass", "passed", "success")


def with_verdicts(grades: Sequence[Grade]) -> list[Grade]:
    """Returns the grades, with a correctness part of 0 added to each that lacks one and is surely wrong.

    Such a response has failed, or earns less than every correct one, as after an early `return 0`.
    """
    part = _right_part(grades)
    if part is None:
        return list(grades)

    correct = [grade for grade in grades if grade.parts.get(part, 0) >= 1]
    lowest_correct = min((grade.total for grade in correct if grade.total is not None), default=1)

    completed = []
    for grade in grades:
        earns_less = grade.total is not None and grade.total < lowest_correct
        if grade.error or earns_less:
            completed.append(replace(grade, parts={part: 0.0} | grade.parts))
        else:
            completed.append(grade)
    return completed


def correctness(grades: Sequence[Grade]) -> list[float | None] | None:
    """Returns 1 for each correct response, 0 for a wrong one, and None for one with no score.

    That needs a part with one of the names in RIGHT_PARTS, or else a binary reward. Returns None if the
    reward does not show for every response whether it is correct.
    """
    scored = [grade for grade in with_verdicts(grades) if grade.total is not None and not grade.error]
    part = _right_part(grades)
    if part is None and not _is_binary(scored):
        return None
    if part is not None and any(part not in grade.parts for grade in scored):
        return None
    return [_verdict(grade, part) for grade in grades]


def _is_binary(grades: Sequence[Grade]) -> bool:
    """Returns whether the reward has no parts, and is always 0 or 1, or always -1 or 1."""
    if any(grade.parts for grade in grades):
        return False
    totals = {grade.total for grade in grades}
    return totals <= {0, 1} or totals <= {-1, 1}


def _verdict(grade: Grade, part: str | None) -> float | None:
    if grade.error:  # wrong, whatever reward `reward.on_error` gives it
        return 0.0
    if grade.total is None:
        return None
    value = grade.total if part is None else grade.parts.get(part, 0)
    return 1.0 if value >= 1 else 0.0


def _right_part(grades: Sequence[Grade]) -> str | None:
    """Returns the name of the part that says whether a response is correct, as the reward spells it."""
    spellings = {name.casefold(): name for grade in grades for name in grade.parts}
    for name in RIGHT_PARTS:
        if name in spellings:
            return spellings[name]
    return None
