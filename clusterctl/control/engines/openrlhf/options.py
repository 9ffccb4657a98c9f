"""Checks flags against OpenRLHF's own parsers, which `make option-lists` writes to options.json."""

from collections.abc import Collection
from typing import Any

from clusterctl.control.engines import dialects
from clusterctl.control.engines.external import Options, option_list, suggestion, unresolved

CORRECTION = "algo.advantage.is_correction_"
_COUNTS: dict[Any, tuple[range, str]] = {  # by argparse's nargs
    0: (range(1), "no value"),
    1: (range(1, 2), "one value"),
    2: (range(2, 3), "two values"),
    "+": (range(1, 1 << 31), "a value or several"),
    "*": (range(1 << 31), "any values"),
}


def known(sft: bool) -> dict[str, dict[str, Any]]:
    """Returns the flags that OpenRLHF's SFT parser or PPO parser accepts, with their types and choices."""
    return option_list("openrlhf")["sft" if sft else "ppo"]


def problems(flags: Options, sft: bool, prefix: str = "", extra: Collection[str] = ()) -> list[str]:
    """Returns a message for each flag that OpenRLHF's argument parser would refuse.

    An abbreviated flag is reported too, because the plan would misread it. A flag that is in `extra` is named
    as a key of the job's [extra].
    """
    found = []
    for name, value in flags.items():
        fault = _fault(name, value, sft, prefix)
        if fault:
            key = f"extra.{name}" if name in extra else name
            found.append(f"{key} {fault}")
    return found


def _fault(name: str, value: Any, sft: bool, prefix: str) -> str | None:
    """Returns what is wrong with one flag's name or value, as the end of a sentence; or None."""
    flags = known(sft)
    version = option_list("openrlhf")["version"]
    if name not in flags:
        new = (dialects.FLAT_SFT if sft else dialects.FLAT_PPO).get(name)
        if new in flags:
            return f"is a flag of OpenRLHF before 0.10.2; write {prefix}{new}"
        if value is False:  # which removes a flag
            return None
        advice = (
            f"use {CORRECTION}level and _mode" if name.startswith(CORRECTION) else suggestion(name, flags)
        )
        return f"is not a flag of OpenRLHF {version}'s {'SFT' if sft else 'PPO'}; {advice}"
    if value is False or unresolved(name, value):
        return None
    flag = flags[name]
    if isinstance(value, list):
        values = value
    elif value is True:
        values = []
    else:
        values = [value]

    counts, wanted = _COUNTS[flag["values"]]
    if len(values) not in counts:
        fix = "correct it" if flag["values"] else "write true"
        return f"takes {wanted}, and has {len(values)}; {fix}"

    parse = {"int": int, "float": float}.get(flag.get("type", ""), str)
    for one in values:
        if one not in flag.get("choices", [one]):
            return (
                f"is {one!r}, which OpenRLHF {version} does not have; use one of {', '.join(flag['choices'])}"
            )
        try:
            parse(str(one))
        except ValueError:
            kind = "whole number" if flag["type"] == "int" else "number"
            return f"is {one!r}, but must be a {kind}; correct it"
    return None
