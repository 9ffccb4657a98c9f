"""The table of an evaluation."""

from typing import Any

from rich.text import Text

from clusterctl.control import console

SHARES = {"cut_off": "CUT OFF", "errors": "FAILED"}


def show(scores: dict[str, dict[str, Any]]) -> None:
    """A row for each set. A score has its standard error beside it, unless the set has one prompt."""
    cells = {name: _figures(one) for name, one in scores.items()}
    columns = list(dict.fromkeys(column for own in cells.values() for column in own))
    for name, one in scores.items():
        cells[name] |= _shares(one) | {"LENGTH": f"{one['length']:.1f}"}
    columns += ["LENGTH", *SHARES.values()]
    if any("UNSCORED" in own for own in cells.values()):
        columns.append("UNSCORED")
    rows: list[list[str | Text]] = [
        [name, str(one["prompts"]), *(cells[name].get(column, "") for column in columns)]
        for name, one in scores.items()
    ]
    console.table(["SET", "PROMPTS", *columns], rows)


def _figures(one: dict[str, Any]) -> dict[str, str]:
    errors = one["standard_errors"]
    totals = [key for key in ("reward", f"pass@{one['samples']}") if key in one]
    found = {key.upper(): (one[key], errors[key]) for key in totals}
    found |= {f"parts/{part}": (mean, errors["parts"].get(part)) for part, mean in one["parts"].items()}
    figures = {
        key: f"{mean:.3f}" + ("" if error is None else f" ± {error:.3f}")
        for key, (mean, error) in found.items()
    }
    for part, share in one.get("part_shares", {}).items():
        if share < 1:
            figures[f"parts/{part}"] += f" (of {share:.1%})"
    return figures


def _shares(one: dict[str, Any]) -> dict[str, str]:
    found = {title: f"{one[key]:.1%}" for key, title in SHARES.items() if one[key] is not None}
    if one["unscored"]:
        found["UNSCORED"] = f"{one['unscored']:.1%}"
    return found
