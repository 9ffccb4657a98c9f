"""Reads what a reward function returns: a number or a dict for each response, in any trainer's form."""

from collections.abc import Mapping
from typing import Any

from clusterctl.common.runfolder.redact import blank
from clusterctl.common.user_code import InvalidFunction
from clusterctl.rewards.base import Grade, as_reward, brief
from clusterctl.rewards.conventions import OPENRLHF, OURS, Convention

TOTALS = ("score", "reward", "rewards")  # the first of these in a dict is the reward


def grades(value: Any, logged: dict[str, Any], count: int, convention: Convention) -> list[Grade]:
    """Returns the `count` grades in the result of one call. `logged` has what the call logged as metrics."""
    if not convention.in_lists:
        return [grade_of(value, logged, convention)]
    if convention is OPENRLHF and isinstance(value, Mapping):
        return [grade_of(value, logged, convention)]

    items = _as_list(value)
    if convention is OPENRLHF and items is None:
        items = [value]
    if items is None or len(items) != count:
        raise InvalidFunction(f"returned {brief(value)}; it must return a list with {count} rewards")
    return [grade_of(item, logged, convention) for item in items]


def grade_of(value: Any, logged: dict[str, Any] | None = None, convention: Convention = OURS) -> Grade:
    """Returns the grade in the result for one response: a number, None, or a dict of a score and parts."""
    total = value
    parts = dict(logged or {})
    lacks_total = False
    if isinstance(value, Mapping):
        parts.update(value)
        parts.update(value.get("extra_logs") or {})
        total_key = next((key for key in TOTALS if key in value), "")
        lacks_total = not total_key
        total = parts.pop(total_key, None)
    if convention is OPENRLHF:  # its values are lists or tensors with one item
        total = _unwrapped(total)
        parts = {name: _unwrapped(part) for name, part in parts.items() if name != "scores"}

    reward = as_reward(total)
    has_no_verdict = total is None and not lacks_total
    if reward is None and not has_no_verdict:
        rule = "it must return one finite number, or a dict with one as its score"
        return Grade(0.0, error=f"returned {brief(value)}; {rule}")
    return Grade(reward, _numeric_parts(parts))


def _numeric_parts(parts: dict[Any, Any]) -> dict[str, float]:
    """Returns the parts that are numbers, with any secret hidden in their names."""
    numbers = {blank(str(name)): as_reward(part) for name, part in parts.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _as_list(value: Any) -> list[Any] | None:
    """Returns the items of a list, tuple, array or tensor, or None for any other value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else None


def _unwrapped(value: Any) -> Any:
    """Returns the item of a list that has exactly one, or else the value itself."""
    items = _as_list(value)
    if items and len(items) == 1:
        return items[0]
    return value
