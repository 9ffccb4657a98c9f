"""The table of an evaluation."""

from typing import Any

from rich.text import Text

from clusterctl import console


def show(scores: dict[str, dict[str, Any]]) -> None:
    """A row for each set. A score has its standard error beside it, unless the set has one prompt."""
    figures = {name: _figures(one) for name, one in scores.items()}
    columns = list({column: 0 for own in figures.values() for column in own})
    rows: list[list[str | Text]] = [
        [name, str(one["prompts"]), *(figures[name].get(c, "") for c in columns), f"{one['length']:.1f}"]
        for name, one in scores.items()
    ]
    console.table(["SET", "PROMPTS", *columns, "LENGTH"], rows)


def _figures(one: dict[str, Any]) -> dict[str, str]:
    errors, passes = one["errors"], f"pass@{one['samples']}"
    found = {key.upper(): (one[key], errors[key]) for key in ("reward", passes)}
    found |= {f"parts/{part}": (mean, errors["parts"].get(part)) for part, mean in one["parts"].items()}
    return {
        key: f"{mean:.3f}" + ("" if error is None else f" ± {error:.3f}")
        for key, (mean, error) in found.items()
    }
