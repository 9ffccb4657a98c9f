"""Tells which responses are right. A shaped reward may reach 1 for a wrong one, so its total does not say."""

from collections.abc import Sequence
from dataclasses import replace

from clusterctl.rewards.base import Grade

# The parts by which a reward says whether the answer is right. verl's is `acc`.
RIGHT_PARTS = ("acc", "accuracy", "correct", "correctness", "right", "pass", "passed", "success")


def with_verdicts(grades: Sequence[Grade]) -> list[Grade]:
    """Give the part that says what is right, as 0, to each response that lacks it and is surely not right.

    Such a response has failed, or earns less than every right one, as after an early `return 0`.
    """
    part = _right_part(grades)
    if part is None:
        return list(grades)
    right = [one for one in grades if one.parts.get(part, 0) >= 1]
    least = min((one.total for one in right if one.total is not None), default=1)

    def is_wrong(grade: Grade) -> bool:
        return bool(grade.error) or (grade.total is not None and grade.total < least)

    return [replace(one, parts={part: 0.0} | one.parts) if is_wrong(one) else one for one in grades]


def rightness(grades: Sequence[Grade]) -> list[float | None] | None:
    """Return 1 for each right response, 0 for a wrong one and None for one with no score.

    That takes a part that is named for it, or else a reward that has no parts and is either 1 or one of
    0 and -1. Return None if the reward does not tell for every response.
    """
    scored = [one for one in with_verdicts(grades) if one.total is not None and not one.error]
    part = _right_part(grades)
    if part is None:
        totals = {one.total for one in scored}
        if any(one.parts for one in scored) or not (totals <= {0, 1} or totals <= {-1, 1}):
            return None
    elif any(part not in one.parts for one in scored):
        return None

    def is_right(grade: Grade) -> float | None:
        if grade.error:  # whatever `reward.on_error` pays
            return 0.0
        if grade.total is None:
            return None
        return float((grade.total if part is None else grade.parts.get(part, 0)) >= 1)

    return [*map(is_right, grades)]


def _right_part(grades: Sequence[Grade]) -> str | None:
    names = {name.casefold(): name for grade in grades for name in grade.parts}
    return next((names[name] for name in RIGHT_PARTS if name in names), None)
