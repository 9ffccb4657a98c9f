"""Reads what a reward function returns: a number or a dict for each response, in any trainer's form."""

from collections.abc import Mapping
from typing import Any

from clusterctl.rewards.arguments import OPENRLHF, Convention, InvalidFunction
from clusterctl.rewards.base import Grade, as_reward, brief
from clusterctl.runfolder.redact import blank

TOTALS = ("score", "reward", "rewards")  # the first of these in a dict is the reward


def grades(value: Any, logged: dict[str, Any], count: int, convention: Convention) -> list[Grade]:
    if not convention.in_lists or (convention is OPENRLHF and isinstance(value, Mapping)):
        return [_grade(value, logged, convention)]
    items = _items(value)
    if convention is OPENRLHF and items is None:
        items = [value]
    if items is None or len(items) != count:
        raise InvalidFunction(f"returned {brief(value)}; it must return a list with {count} rewards")
    return [_grade(item, logged, convention) for item in items]


def _grade(value: Any, logged: dict[str, Any], convention: Convention) -> Grade:
    total = value
    parts = dict(logged)
    if isinstance(value, Mapping):
        parts |= {**value, **(value.get("extra_logs") or {})}
        total = parts.pop(next((key for key in TOTALS if key in value), ""), None)
    if convention is OPENRLHF:  # its values are lists or tensors of one
        total = _only(total)
        parts = {name: _only(part) for name, part in parts.items() if name != "scores"}
    has_no_verdict = total is None and (not isinstance(value, Mapping) or any(key in value for key in TOTALS))
    reward = as_reward(total)
    if reward is None and not has_no_verdict:
        rule = "it must return one finite number, or a dict with one as its score"
        return Grade(0.0, error=f"returned {brief(value)}; {rule}")
    numbers = {blank(str(name)): as_reward(part) for name, part in parts.items()}
    return Grade(reward, {name: number for name, number in numbers.items() if number is not None})


def _items(value: Any) -> list[Any] | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else None


def _only(value: Any) -> Any:
    items = _items(value)
    return items[0] if items and len(items) == 1 else value
